"""Choosing the clips that a run holds out of a corpus that has no dev split."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from klaam_pipeline.prepare.max_hours import sample_order

DEV_SHARE = 0.1
MAX_DEV_SECONDS = 3600
# Whole speakers or recordings will do if they come to between these multiples of the wanted amount.
_LEAST = 0.5
_MOST = 2.1
_PREFERRED_GROUPS = 4  # so that one voice is not all of dev, where there are smaller ones
_TICKS = 1000  # in a second; whole numbers add up alike in any order of rows

_Numbers = NDArray[np.int64]
Mask = NDArray[np.bool_]


class Method(StrEnum):
    """What dev and train do not share, in words for the log."""

    SPEAKER = "by speaker"
    RECORDING = "by recording"
    CLIP = "clip by clip, since no column says which share a recording or a speaker"
    TIME = "as a span of time"


@dataclass(frozen=True, kw_only=True)
class Candidates:
    """A corpus's clips, as the choice sees them."""

    table: pa.Table  # id, speaker, recording, start and seconds
    must_train: Mask  # these are never held out, and nor are their speakers and recordings as a whole
    strata: _Numbers  # the clips of each number give their own share, so that none loses all
    can_score: Callable[[int], bool]  # asked of a row only when it is about to be taken


@dataclass(frozen=True, kw_only=True)
class Choice:
    """The rows that are held out, in order."""

    rows: _Numbers
    method: Method


def choose_dev(clips: Candidates) -> Choice | None:
    """Return about a tenth of the clips that may be held out, and at most an hour, or None if none will do.

    The choice follows from the clips' names and lengths alone, and not from their order or a seed.
    """
    if clips.must_train.all():
        return None
    for method, groups in _groupings(clips.table):
        budget = _Budget(clips)
        budget.take_groups(_free_groups(clips, groups))
        if budget.is_met:
            is_by_clip = method == Method.RECORDING and len(clips.table["recording"].unique()) == len(groups)
            return Choice(rows=np.sort(budget.rows), method=Method.CLIP if is_by_clip else method)
    budget = _Budget(clips)
    budget.take_span(_in_reverse_time(clips))
    return Choice(rows=np.sort(budget.rows), method=Method.TIME) if budget.rows else None


class _Budget:
    """The rows that have been taken, and how much each stratum is still to give."""

    def __init__(self, clips: Candidates) -> None:
        self._clips = clips
        self._ticks = np.rint(_seconds(clips.table) * _TICKS).astype(np.int64)
        free = np.bincount(clips.strata, self._ticks * ~clips.must_train)
        self._wanted = free * min(DEV_SHARE, MAX_DEV_SECONDS * _TICKS / max(free.sum(), 1))
        self._taken = np.zeros(len(free))
        self.rows: list[int] = []

    @property
    def is_met(self) -> bool:
        return bool(self.rows) and self._taken.sum() >= _LEAST * self._wanted.sum()

    def take_groups(self, groups: list[_Numbers]) -> None:
        """Take the groups that fit, the small ones first, and a larger one for a stratum that has few."""
        sizes = [self._sizes(group) for group in groups]
        totals = [size.total() for size in sizes]
        small = self._wanted.sum() / _PREFERRED_GROUPS
        passed_over = []
        for number in sorted(range(len(groups)), key=lambda number: totals[number] > small):
            if self._fits(sizes[number], 1):
                self._take(groups[number])
            else:
                passed_over.append(number)
        for number in sorted(passed_over, key=totals.__getitem__):
            is_needed = any(self._taken[key] < _LEAST * self._wanted[key] for key in sizes[number])
            if is_needed and self._fits(sizes[number], _MOST):
                self._take(groups[number])

    def take_span(self, moments: Iterator[_Numbers]) -> None:
        """Take each stratum's clips in order, until it has enough."""
        is_full = self._wanted == 0
        for moment in moments:
            size = self._sizes(moment)
            if is_full[list(size)].any():
                continue
            is_first = not self._taken[list(size)].any()
            if self._fits(size, _MOST if is_first else 1):
                self._take(moment)
            elif not is_first:
                is_full[list(size)] = True
                if is_full.all():
                    return

    def _sizes(self, rows: _Numbers) -> Counter[int]:
        sizes: Counter[int] = Counter()
        for stratum, ticks in zip(self._clips.strata[rows].tolist(), self._ticks[rows].tolist(), strict=True):
            sizes[stratum] += ticks
        return sizes

    def _fits(self, sizes: Counter[int], multiple: float) -> bool:
        if any(self._taken[key] + ticks > multiple * self._wanted[key] + 1 for key, ticks in sizes.items()):
            return False
        return self._taken.sum() + sizes.total() <= MAX_DEV_SECONDS * _TICKS

    def _take(self, rows: _Numbers) -> None:
        scorable = list(filter(self._clips.can_score, rows.tolist()))
        self.rows += scorable
        np.add.at(self._taken, self._clips.strata[scorable], self._ticks[scorable])


def _groupings(table: pa.Table) -> Iterator[tuple[Method, _Numbers]]:
    """Yield each clip's group under each way of dividing the corpus, the strictest first."""
    recordings = _codes(table["recording"])
    speakers = _codes(table["speaker"])
    has_speaker = pc.not_equal(table["speaker"].fill_null(""), "").to_numpy()
    are_speakers_known = has_speaker.mean() > 1 / 2
    if has_speaker.any():
        linked = _link(recordings[has_speaker], speakers[has_speaker], int(recordings.max()) + 1)
        yield Method.SPEAKER if are_speakers_known else Method.RECORDING, linked[recordings]
    yield Method.RECORDING, recordings
    if has_speaker.all():  # of a few long recordings
        yield Method.SPEAKER, speakers


def _link(recordings: _Numbers, speakers: _Numbers, count: int) -> _Numbers:
    """Return a number for each recording. Those that a chain of speakers joins have the same."""
    groups = np.arange(count)
    while True:
        of_speakers = np.full(speakers.max() + 1, count)
        np.minimum.at(of_speakers, speakers, groups[recordings])
        merged = groups.copy()
        np.minimum.at(merged, groups[recordings], of_speakers[speakers])
        merged = merged[merged]
        if np.array_equal(merged, groups):
            return groups
        groups = merged


def _free_groups(clips: Candidates, groups: _Numbers) -> list[_Numbers]:
    """Return the rows of each group that may be held out whole, shuffled alike on every machine."""
    rows = np.flatnonzero(~np.isin(groups, groups[clips.must_train]))
    if not len(rows):
        return []
    rows = rows[np.argsort(groups[rows], kind="stable")]
    members = np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1)
    id_of = dict(zip(rows.tolist(), clips.table["id"].take(rows).to_pylist(), strict=True))
    # The prefix keeps the order apart from that of max_hours.
    return sorted(members, key=lambda group: sample_order("dev " + min(map(id_of.__getitem__, group))))


def _in_reverse_time(clips: Candidates) -> Iterator[_Numbers]:
    """Yield the clips from the end of each recording backwards. Those of the same moment come together."""
    rows = np.flatnonzero(~clips.must_train)
    table = clips.table.take(rows)
    order = pc.sort_indices(table, [(name, "ascending") for name in ("recording", "start", "id")]).to_numpy()
    recordings = _codes(table["recording"])[order]
    starts = table["start"].fill_null(0).to_numpy()[order]
    seconds = _seconds(table)[order]
    for members in reversed(np.split(np.arange(len(rows)), np.flatnonzero(np.diff(recordings)) + 1)):
        heard_until = np.maximum.accumulate(starts[members] + seconds[members])
        middles = starts[members] + seconds[members] / 2
        is_later = middles[1:] > heard_until[:-1]
        if not starts[members].any():  # clips that came ready cut have no times
            is_later[:] = True
        yield from reversed(np.split(rows[order[members]], np.flatnonzero(is_later) + 1))


def _codes(values: pa.ChunkedArray) -> _Numbers:
    return pc.index_in(values, values.unique()).to_numpy().astype(np.int64)


def _seconds(table: pa.Table) -> NDArray[np.float64]:
    return table["seconds"].fill_null(0).to_numpy()
