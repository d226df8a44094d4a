"""Keep the text of rows whose audio is missing or damaged, since a score counts them as errors."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from klaam_pipeline.corpora.registry import read_corpus
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.prepare.metadata import type_metadata
from klaam_pipeline.segment import Metadata, Reason, Rejection, Segment

_AUDIO_FAULTS = (Reason.MISSING_AUDIO, Reason.CORRUPT_AUDIO, Reason.PAST_END, Reason.SILENT)
_OWN_COLUMNS = ("id", "split", "seconds", "references")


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
