"""Rows whose audio is missing or damaged: scoring them as errors, and not losing their earlier clips."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from klaam_pipeline.audio.archives import ContainerError, map_arrow_file
from klaam_pipeline.corpora.registry import read_corpus
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare.metadata import type_metadata
from klaam_pipeline.segment import Metadata, Reason, Rejection, Segment

_AUDIO_FAULTS = (Reason.MISSING_AUDIO, Reason.CORRUPT_AUDIO, Reason.PAST_END, Reason.SILENT)
_OWN_COLUMNS = ("id", "split", "seconds", "references")
_LOST_AUDIO_REASONS = (Reason.MISSING_AUDIO, Reason.CORRUPT_AUDIO, Reason.PAST_END)
_MAX_NAMED = 3


def with_rows(rejections: Iterable[Rejection], segments: Iterable[Segment]) -> list[Rejection]:
    """Give each rejection of audio the segments that it cost: that of its id, or else of its line or file."""
    rejections = list(rejections)
    if not any(map(_lacks_rows, rejections)):
        return rejections
    by_place: dict[object, list[Segment]] = defaultdict(list)
    for segment in segments:
        file, line = segment.origin.file, segment.origin.line
        for place in {(file, segment.id), (file, line), (file, 0), segment.id}:
            by_place[place].append(segment)

    def completed(rejection: Rejection) -> Rejection:
        places = [(rejection.file, rejection.id), (rejection.file, rejection.line), rejection.id]
        lost = next((by_place[place] for place in places if place in by_place), [])
        return replace(rejection, rows=tuple(map(_as_row, lost)))

    return [completed(rejection) if _lacks_rows(rejection) else rejection for rejection in rejections]


def with_missing_rows(
    rejections: list[Rejection], found: Sequence[Segment], source: Source, format: str
) -> list[Rejection]:
    """Return `with_rows` for the rows whose audio a reader did not find. It reads the text once more."""
    if not any(map(_lacks_rows, rejections)):
        return rejections
    found_places = {(segment.origin, segment.start) for segment in found}
    segments = (row for row in read_corpus(source.without_audio(), format) if isinstance(row, Segment))
    lost = [segment for segment in segments if (segment.origin, segment.start) not in found_places]
    typed = type_metadata(lost, replace(source.options, keep_columns=None), str(source.path))
    return with_rows(rejections, typed.segments)


def rows_of(rejections: Iterable[Rejection], splits: Sequence[str]) -> list[dict[str, Any]]:
    """Return the rows of these splits that could not be heard, each once."""
    rows = {(row["split"], row["id"]): row for rejection in rejections for row in rejection.rows}
    return [row for (split, _), row in rows.items() if split in splits]


def with_cells(rows: Iterable[dict[str, Any]], cells: Iterable[Metadata]) -> list[dict[str, Any]]:
    """Return rows with the cells that a metadata_file has for them."""
    return [
        row | {name: cell for name, cell in added.items() if cell is not None and name not in _OWN_COLUMNS}
        for row, added in zip(rows, cells, strict=False)
    ]


def _lacks_rows(rejection: Rejection) -> bool:
    return rejection.reason in _AUDIO_FAULTS and not rejection.rows


def _as_row(segment: Segment) -> dict[str, Any]:
    return {
        **segment.metadata,
        "id": segment.id,
        "split": segment.split,
        "recording": segment.recording,
        "speaker": segment.speaker,
        "seconds": segment.end and segment.end - segment.start,
        "references": list(segment.references),
    }


def require_no_lost_audio(
    folder: Path, draft: Path, segments: Sequence[Segment], rejections: Collection[Rejection]
) -> None:
    """Refuse a `draft` that lacks clips of `folder` because their audio is gone from the corpus.

    Clips that other settings or edited transcripts leave out are not lost, since they can be cut again.
    """
    earlier_clips = list(_clips_in(folder))
    if not earlier_clips:
        return
    accounted_ids = {id for id, _ in _clips_in(draft)}
    accounted_ids |= {row.id for row in rejections if row.reason not in _LOST_AUDIO_REASONS}
    faulty_ids = {row.id for row in rejections if row.reason in _LOST_AUDIO_REASONS}
    present_recordings = {segment.recording for segment in segments}
    lost = [
        recording
        for id, recording in earlier_clips
        if id not in accounted_ids
        and (recording not in present_recordings or not faulty_ids.isdisjoint(_segment_ids(id)))
    ]
    if lost:
        raise InputError(
            f"{folder}: has {len(lost):,} clips whose audio is no longer in the corpus, or is damaged there "
            f"or not asked for ({_some_of(lost)}); put that audio back, give another output_dir, or replace "
            "the folder with --overwrite"
        )


def _clips_in(folder: Path) -> Iterator[tuple[str, str]]:
    """Yield the id and the recording of each clip, from the shards that can still be read."""
    for shard in sorted(folder.glob("*/data-*.arrow")):
        with suppress(ContainerError):
            table = map_arrow_file(shard, validate=True)
            yield from zip(table["id"].to_pylist(), table["recording"].to_pylist(), strict=True)


def _segment_ids(clip_id: str) -> list[str]:
    """Return the ids that a clip's segments may have had, before they were joined or split."""
    ends = clip_id.split("..")
    return [clip_id, *ends, *(id.rpartition("_part")[0] or id for id in ends)]


def _some_of(recordings: Iterable[str]) -> str:
    names = sorted(set(recordings))
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more
