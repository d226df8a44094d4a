"""lhotse manifests: cuts, or recordings with supervisions, as JSON lines or a JSON list, and Shar."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from klaam_pipeline.corpora.audio_index import audio_in
from klaam_pipeline.corpora.parsing.columns import Record, in_native_script, other_cells, to_row
from klaam_pipeline.corpora.parsing.json_lines import is_list, read_objects
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds
from klaam_pipeline.corpora.parsing.wav_scp import Pipe, read_pipe
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import AudioRef, Origin, Reason, Rejection, Row, RowError, Segment

# The key that tells each kind of manifest, in the order in which they are looked for.
_KIND_BY_KEY = {'"supervisions"': "cuts", '"sources"': "recordings", '"recording_id"': "supervisions"}
# What indexing raises where a row does not have lhotse's structure.
_STRUCTURE_ERRORS = (KeyError, TypeError, AttributeError, IndexError)
_ANY_SPLIT = ""

_Manifests = dict[str, list[Path]]  # by kind
_Recordings = dict[tuple[str, str], Record]  # by split and id


def find(source: Source) -> list[Path]:
    manifests = _manifests(source)
    if not manifests["cuts"] and not _has_recordings_and_supervisions(manifests):
        return []
    return [file for files in manifests.values() for file in files]


def read(source: Source) -> Iterator[Row]:
    manifests = _manifests(source)
    recordings: _Recordings = {}
    files = manifests["cuts"]
    # Cuts are made from the other two, and often trimmed or perturbed, so the other two are preferred.
    if _has_recordings_and_supervisions(manifests):
        files = manifests["supervisions"]
        for file in manifests["recordings"]:
            yield from _add_recordings(source, file, recordings)
    for file in files:
        yield from in_native_script(source, file, list(_read_file(source, file, recordings)))


def _has_recordings_and_supervisions(manifests: _Manifests) -> bool:
    return bool(manifests["recordings"] and manifests["supervisions"])


def _manifests(source: Source) -> _Manifests:
    manifests: _Manifests = {kind: [] for kind in _KIND_BY_KEY.values()}
    for file in source.with_suffix(".jsonl", ".jsonl.gz", ".json", ".json.gz"):
        first_lines = source.peek_lines(file)
        first_row = (
            " ".join(first_lines) if is_list(first_lines) else next(filter(str.strip, first_lines), "")
        )
        for key, kind in _KIND_BY_KEY.items():
            if key in first_row:
                manifests[kind].append(file)
                break
    return manifests


def _add_recordings(source: Source, file: Path, recordings: _Recordings) -> list[Rejection]:
    """Add the rows of a manifest to `recordings`, and return the rejections of its bad lines."""
    split = source.split_of(file)
    rejections = []
    for item in read_objects(source, file):
        if isinstance(item, Rejection):
            rejections.append(item)
            continue
        _, recording = item
        id = str(recording.get("id"))
        recordings[split, id] = recording
        recordings[_ANY_SPLIT, id] = recording
    return rejections


def _read_file(source: Source, file: Path, recordings: _Recordings) -> Iterator[Row]:
    """Read a manifest of supervisions if there are `recordings`, and otherwise one of cuts."""
    split = source.split_of(file)
    shar_audio = _shar_audio(file)
    for item in read_objects(source, file):
        if isinstance(item, Rejection):
            yield item
            continue
        origin, row = item
        try:
            cut = _supervision_as_cut(row, split, recordings) if recordings else row
            yield from _read_cut(source, file, origin, split, cut, shar_audio.get(cut.get("id")))
        except RowError as error:
            yield error.at(origin, str(row.get("id", "")))
        except _STRUCTURE_ERRORS as error:
            message = f"is not as lhotse writes it ({error!r}); export it again"
            yield origin.reject("", Reason.MALFORMED, message)


def _shar_audio(cuts_file: Path) -> dict[str | None, AudioRef]:
    """Return the audio by cut id. Shar keeps that of cuts.000007.jsonl.gz in recording.000007.tar."""
    shard = re.match(r"cuts(\.\d+)?\.jsonl", cuts_file.name)
    tar = cuts_file.with_name(f"recording{shard[1] or ''}.tar") if shard else None
    if tar is None or not tar.is_file():
        return {}
    return {ref.member.name.rpartition(".")[0]: ref for ref in audio_in(tar) if ref.member}


def _supervision_as_cut(supervision: Record, split: str, recordings: _Recordings) -> Record:
    id = str(supervision["recording_id"])
    recording = recordings.get((split, id), recordings.get((_ANY_SPLIT, id)))
    return {"supervisions": [supervision], "recording": recording}


def _read_cut(
    source: Source, file: Path, origin: Origin, split: str, cut: Record, stored: AudioRef | None
) -> list[Row]:
    """Return a row for each supervision of a cut. `stored` is the cut's audio in Shar."""
    supervisions = cut.get("supervisions")
    recording = cut.get("recording")
    offset = parse_seconds(cut.get("start", 0))
    if not recording:
        message = "has no recording; mixed cuts and those with features alone are not read"
        raise RowError(message, Reason.MISSING_AUDIO)
    if not supervisions:
        raise RowError("has no supervisions; add its transcript", Reason.NO_TEXT)
    rows = []
    for supervision in supervisions:
        alignment = supervision.get("alignment") or {}
        record = {
            **{key: supervision.get(key) for key in ("id", "text", "speaker", "duration")},
            "audio": _locate(source, file, recording, supervision.get("channel", 0), stored),
            "recording": recording["id"],
            "start": round(offset + parse_seconds(supervision["start"]), 6),
            "words": [_timed_word(item) for item in alignment.get("word", [])],
        }
        row = to_row(source, origin, record, split, partial(source.audio.at, named_in=file))
        if isinstance(row, Segment):
            described = {key: supervision[key] for key in ("language", "gender") if key in supervision}
            cells = {**(cut.get("custom") or {}), **(supervision.get("custom") or {}), **described}
            row = replace(row, metadata=other_cells(cells, ()))
        rows.append(row)
    return rows


def _locate(
    source: Source, file: Path, recording: Record, channel: int | list[int], stored: AudioRef | None
) -> AudioRef:
    """Return the audio of a supervision's channel or channels, which lhotse counts from 0."""
    for transform in recording.get("transforms") or []:
        if transform["name"] != "Resample":
            message = f"its recording is changed by {transform['name']}; the unchanged one is read"
            raise RowError(message, Reason.FILTERED)
    channels = channel if isinstance(channel, list) else [channel]
    entry: Any = next((entry for entry in recording["sources"] if channels[0] in entry["channels"]), None)
    kind = entry["type"] if entry else None
    if kind in ("file", "command"):
        pipe = read_pipe(entry["source"]) if kind == "command" else Pipe(entry["source"])
        audio = source.audio.at(pipe.path, file)._replace(channel=pipe.channel, track=pipe.track)
    elif kind == "shar" and (stored or not source.needs_audio):
        audio = stored or source.audio.named(recording["id"], file)
    else:
        message = f"its channel {channels[0]} is in no local file; download the audio"
        raise RowError(message, Reason.MISSING_AUDIO)
    if len(channels) == 1 and len(entry["channels"]) > 1:
        audio = audio._replace(channel=entry["channels"].index(channels[0]) + 1)
    return audio


def _timed_word(item: Any) -> Record:
    """Return an item of an alignment, which is an object or a list, as a cell of `words` has it."""
    if isinstance(item, dict):
        item = [item["symbol"], item["start"], item["duration"]]
    symbol, start, duration = item[:3]
    return {"word": symbol, "start": start, "end": start + duration}
