"""Rows that `prepare` wrote, which come back from the Hub or in a dataset that was filtered or mixed."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from klaam_pipeline.corpora.parsing.columns import Record
from klaam_pipeline.segment import CLIP_COLUMNS, DROPPED_COLUMN, Origin, Reason, Rejection, Row, Segment

_SEGMENT_FIELDS = tuple(field.name for field in fields(Segment))


@dataclass(frozen=True, slots=True, kw_only=True)
class PreparedSegment(Segment):
    """A segment whose audio is already a clip, with the columns that the clip keeps."""

    corpus: str
    source_end: float | None  # where the clip ended in its recording
    seconds: float | None  # as the row says; the audio may have been replaced since


def are_prepared(column_names: Collection[str], *, audio_is_embedded: bool) -> bool:
    """Tell prepared rows by their columns, of which a user may have removed a few."""
    if not {"corpus", "recording", "seconds"} <= set(column_names):
        return False
    # A manifest of long recordings may have those three columns too.
    return audio_is_embedded or "references" in column_names


def restore(segment: Segment, record: Record, text: str) -> PreparedSegment:
    """Return `segment` with the transcript `text`, and with what its prepared row says of it."""
    values = {name: getattr(segment, name) for name in _SEGMENT_FIELDS}
    values["references"] = _references(text, record.get("references"))
    values["source_start"] = _number(record.get("start")) or 0.0
    values["metadata"] = {name: value for name, value in record.items() if name not in CLIP_COLUMNS}
    return PreparedSegment(
        **values,
        corpus=str(record.get("corpus") or ""),
        source_end=_number(record.get("end")),
        seconds=_number(record.get("seconds")),
    )


def number_repeats(rows: Iterable[Row]) -> Iterator[Row]:
    """Name a clip's second row `<id>#2`, and so on. A mix repeats the clips of its smaller corpora."""
    counts: Counter[tuple[str, str]] = Counter()
    for row in rows:
        if isinstance(row, PreparedSegment):
            counts[row.split, row.id] += 1
            count = counts[row.split, row.id]
            if count > 1:
                row = replace(row, id=f"{row.id}#{count}")
        yield row


def _references(text: str, stored: object) -> tuple[str, ...]:
    """Keep the stored references only while `text` is still the first of them."""
    if stored == [] and not text:  # it was prepared for its label
        return ()
    if not isinstance(stored, list) or not stored or not all(isinstance(item, str) for item in stored):
        return (text,)
    return tuple(stored) if stored[0].strip() == text.strip() else (text,)


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, int | float) and math.isfinite(value) else None


def reject_unheard(origin: Origin, rows: Iterable[dict[str, Any]], split: str) -> Iterator[Rejection]:
    """Yield a rejection for each row that went along with the clips, so that a score can count it."""
    for row in rows:
        if row.get(DROPPED_COLUMN):
            rejection = origin.reject(row["id"], Reason.DROPPED, "was dropped by corrections", split)
        else:
            message = "had no usable audio when the corpus was prepared"
            rejection = origin.reject(row["id"], Reason.MISSING_AUDIO, message, split)
        yield replace(rejection, rows=(row | {"split": split},))
