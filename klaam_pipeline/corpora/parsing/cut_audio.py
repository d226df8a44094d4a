"""Tell whether rows' times say where to cut their audio, or where audio that is already cut came from."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from klaam_pipeline import audio
from klaam_pipeline.audio.archives import AudioCell
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import Member, Row, Segment
from klaam_pipeline.storage.fingerprints import checksum_bytes

logger = logging.getLogger(__name__)

MEASURED_ROWS = 8
_ROUNDING_SECONDS = 0.25
_MARGIN_SECONDS = 0.5  # that whoever cut a clip may have added or lost


class Measured(NamedTuple):
    """A row's times, and the length of its audio."""

    start: float
    end: float
    seconds: float
    checksum: int = 0  # of the audio

    @property
    def holds_span(self) -> bool:
        return self.seconds >= self.end - _ROUNDING_SECONDS

    @property
    def is_as_long_as_span(self) -> bool:
        return abs(self.seconds - (self.end - self.start)) <= _MARGIN_SECONDS + 0.1 * (self.end - self.start)


def are_whole_recordings(rows: Iterable[Measured]) -> bool:
    """Tell whether the audio that is stored in these rows is longer than their spans, and holds them."""
    votes = 0
    first_starts: dict[int, float] = {}
    for row in islice(rows, MEASURED_ROWS):
        is_repeated = first_starts.setdefault(row.checksum, row.start) != row.start
        if not row.holds_span:
            votes -= 1
        elif is_repeated or row.seconds > row.end - row.start + 2 * _MARGIN_SECONDS:
            votes += 1
    return votes > 0


def with_recordings_by_sound(rows: Iterable[Row], cell_of: Callable[[Member], AudioCell]) -> Iterator[Row]:
    """Name each repeated recording that has no name after its audio, so that its clips stay in one split."""
    for row in rows:
        if isinstance(row, Segment) and (member := row.audio.member) and member.name.endswith(".audio"):
            checksum = checksum_bytes(cell_of(member).as_file() or b"")
            row = replace(row, recording=f"sound_{checksum % 2**64:016x}")
        yield row


def as_whole_files_if_cut(source: Source, file: Path, rows: list[Row]) -> list[Row]:
    """Return a table's rows, each as a whole file if its files are clips that were cut at the rows' times."""
    timed = [row for row in rows if isinstance(row, Segment) and row.end is not None]
    files = {row.audio.file for row in timed if not row.audio.member}
    late = [row for row in timed if row.start > _MARGIN_SECONDS]  # an earlier start would fit either way
    if len(files) < len(timed) or not late:
        return rows
    sample = late[:: -(-len(late) // MEASURED_ROWS)]
    source.fetch(row.audio.file for row in sample)
    measured = list(map(_measure, sample))
    if 2 * sum(row.is_as_long_as_span and not row.holds_span for row in measured) <= len(measured):
        return rows
    logger.warning(
        "%s: its files are as long as its rows' spans, so each is read whole; --start_column cuts them", file
    )
    return [_as_whole_file(row) if isinstance(row, Segment) else row for row in rows]


def _measure(segment: Segment) -> Measured:
    end = segment.end or 0.0
    longer_than_span = 2 * (end - segment.start + _MARGIN_SECONDS)
    seconds = audio.count_seconds(segment.audio.file, segment.audio.track, enough=longer_than_span)
    return Measured(segment.start, end, seconds)


def _as_whole_file(segment: Segment) -> Segment:
    return replace(segment, start=0.0, end=None, words=(), source_start=segment.start)
