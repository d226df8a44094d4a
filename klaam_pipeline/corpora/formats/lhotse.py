"""lhotse manifests in JSON lines: cuts, or recordings with supervisions."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from klaam_pipeline.corpora.parsing.columns import Record, in_native_script, to_row
from klaam_pipeline.corpora.parsing.json_lines import read_objects
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds
from klaam_pipeline.corpora.parsing.wav_scp import read_pipe
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import AudioRef, Origin, Reason, Rejection, Row, RowError

_NOT_LHOTSE = (KeyError, TypeError, AttributeError, IndexError)


def find(source: Source) -> list[Path]:
    kinds = _by_kind(source)
    return [file for files in kinds.values() for file in files] if kinds["cuts"] or _are_paired(kinds) else []


def read(source: Source) -> Iterator[Row]:
    kinds = _by_kind(source)
    # Cuts are made from the other two, and often trimmed or perturbed.
    paired = _are_paired(kinds)
    recordings: dict[tuple[str, str], Record] = {}
    for file in kinds["recordings"] if paired else ():
        for item in read_objects(source, file):
            if isinstance(item, Rejection):
                yield item
            else:
                id = str(item[1].get("id"))
                recordings[source.split_of(file), id] = recordings["", id] = item[1]
    for file in kinds["supervisions" if paired else "cuts"]:
        yield from in_native_script(source, file, list(_read_file(source, file, recordings)))


def _are_paired(kinds: dict[str, list[Path]]) -> bool:
    return bool(kinds["recordings"] and kinds["supervisions"])


def _by_kind(source: Source) -> dict[str, list[Path]]:
    kinds: dict[str, list[Path]] = {"cuts": [], "recordings": [], "supervisions": []}
    marks = {'"supervisions"': "cuts", '"sources"': "recordings", '"recording_id"': "supervisions"}
    for file in source.with_suffix(".jsonl", ".jsonl.gz"):
        first = next(filter(str.strip, source.peek_lines(file)), "")
        if kind := next((kind for mark, kind in marks.items() if mark in first), None):
            kinds[kind].append(file)
    return kinds


def _read_file(source: Source, file: Path, recordings: dict[tuple[str, str], Record]) -> Iterator[Row]:
    for item in read_objects(source, file):
        if isinstance(item, Rejection):
            yield item
            continue
        origin, row = item
        try:
            yield from list(_read_row(source, file, origin, row, recordings))
        except RowError as error:
            yield error.at(origin, str(row.get("id", "")))
        except _NOT_LHOTSE as error:
            yield origin.reject(
                "", Reason.MALFORMED, f"is not as lhotse writes it ({error!r}); export it again"
            )


def _read_row(
    source: Source, file: Path, origin: Origin, row: Record, recordings: dict[tuple[str, str], Record]
) -> Iterator[Row]:
    split = source.split_of(file)
    if recordings:
        name = str(row["recording_id"])
        row = {"supervisions": [row], "recording": recordings.get((split, name), recordings.get(("", name)))}
    supervisions, recording = row.get("supervisions"), row.get("recording")
    offset = parse_seconds(row.get("start", 0))
    if not recording:
        raise RowError(
            "has no recording; mixed cuts and those with features alone are not read", Reason.MISSING_AUDIO
        )
    if not supervisions:
        raise RowError("has no supervisions; add its transcript", Reason.NO_TEXT)
    for supervision in supervisions:
        record = {
            **{key: supervision.get(key) for key in ("id", "text", "speaker", "duration")},
            "audio": _locate(source, file, recording, supervision.get("channel", 0)),
            "recording": recording["id"],
            "start": round(offset + parse_seconds(supervision["start"]), 6),
            "words": list(map(_word, (supervision.get("alignment") or {}).get("word", []))),
        }
        yield to_row(source, origin, record, split, partial(source.audio.at, named_in=file))


def _locate(source: Source, file: Path, recording: Record, channel: int | list[int]) -> AudioRef:
    if changes := [t["name"] for t in recording.get("transforms") or [] if t["name"] != "Resample"]:
        raise RowError(
            f"its recording is changed by {changes[0]}; the unchanged one is read", Reason.FILTERED
        )
    wanted = channel if isinstance(channel, list) else [channel]
    entry = next((entry for entry in recording["sources"] if wanted[0] in entry["channels"]), None)
    if entry is None or entry["type"] not in ("file", "command"):
        raise RowError(
            f"its channel {wanted[0]} is in no local file; download the audio", Reason.MISSING_AUDIO
        )
    path, kept = read_pipe(entry["source"]) if entry["type"] == "command" else (entry["source"], None)
    if len(wanted) == 1 and len(entry["channels"]) > 1:
        kept = entry["channels"].index(wanted[0]) + 1
    return source.audio.at(path, file)._replace(channel=kept)


def _word(item: Any) -> dict[str, Any]:
    symbol, start, duration = (
        (item["symbol"], item["start"], item["duration"]) if isinstance(item, dict) else item[:3]
    )
    return {"word": symbol, "start": start, "end": start + duration}
