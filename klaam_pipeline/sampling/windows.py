"""Divide a pass over a streamed corpus into windows, each with its share of long and short clips.

A block's cost is the part of a window that it takes in the cache, which has room for three and a half.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline.sampling.bucketing import Lengths, Rows, even_order
from klaam_pipeline.sampling.label_mixing import Labels

_MAX_DRIFT = 0.05  # of a window's mean clip length; beyond it, blocks are interleaved
_OPEN_COST = 2.0  # of the blocks that are read side by side
_NEW_COST = 0.4  # of the blocks that an interleaved window begins, on average
_MAX_WANTED_COST = 3.2


@dataclass(frozen=True, kw_only=True)
class Clips:
    """What batching needs to know of some clips."""

    rows: Rows
    lengths: Lengths
    max_speeds: Lengths
    labels: Labels | None
    blocks: Rows | None = None  # if they were measured during the run; `rows` are then places in these

    def select(self, members: Rows) -> "Clips":
        return Clips(
            rows=self.rows[members],
            lengths=self.lengths[members],
            max_speeds=self.max_speeds[members],
            labels=None if self.labels is None else self.labels[members],
            blocks=None if self.blocks is None else self.blocks[members],
        )


class Window(NamedTuple):
    """Clips that are bucketed together."""

    places: Rows  # of its blocks, among those of the corpus
    parts: NDArray[np.intp] | None = (
        None  # (blocks, 2): the range of each one's clips, unless it has them all
    )


@dataclass(frozen=True, kw_only=True)
class BlockedCorpus:
    """A corpus whose clips come in blocks. A prepared corpus is one block."""

    blocks: Rows  # their numbers
    costs: NDArray[np.float64]  # the part of a window that each takes
    mean_lengths: Lengths  # of each one's clips; any constant where they are not known
    load: Callable[[Rows], Clips]  # of some blocks
    clips: float  # in a pass; this and `seconds` may be estimates
    seconds: float
    block_clips: Rows | None = None  # how many each block has, if blocks may be interleaved

    def windows(self, seed: int, pass_number: int) -> list[Window]:
        """Return the windows of a pass."""
        rng = np.random.default_rng([seed, pass_number, 4])
        if self._interleaves:
            return self._interleaved_windows(rng)
        return [Window(places) for places in self._whole_blocks(rng)]

    def clips_of(self, window: Window, seed: int, pass_number: int) -> Clips:
        """Return a window's clips. A block's parts slice one shuffle, so a pass has each clip once."""
        if window.parts is None or self.block_clips is None:
            return self.load(np.sort(self.blocks[window.places]))
        chosen = []
        first = 0
        for place, part in zip(window.places.tolist(), window.parts.tolist(), strict=True):
            shuffled = np.random.default_rng([seed, pass_number, place, 5]).permutation(
                self.block_clips[place]
            )
            chosen.append(first + np.sort(shuffled[slice(*part)]))
            first += len(shuffled)
        return self.load(self.blocks[window.places]).select(np.concatenate(chosen))

    def wanted_blocks(self, window: Window, following: Window) -> Rows:
        """Return a window's blocks, and as many of the next one's as the cache has room for."""
        places = np.concatenate([window.places, following.places[~np.isin(following.places, window.places)]])
        count = np.count_nonzero(self.costs[places].cumsum() <= _MAX_WANTED_COST)
        return self.blocks[places[: max(count, len(window.places))]]

    @cached_property
    def _interleaves(self) -> bool:
        """Whether a window holds too few blocks to be even, as with large tars that are sorted by length."""
        clips = self.block_clips
        if clips is None or 2 * self.costs.max() > _OPEN_COST:
            return False
        windows = self._whole_blocks(np.random.default_rng(0))
        means = np.array([np.average(self.mean_lengths[places], weights=clips[places]) for places in windows])
        return bool(np.abs(means / np.average(self.mean_lengths, weights=clips) - 1).max() > _MAX_DRIFT)

    def _interleaved_windows(self, rng: np.random.Generator) -> list[Window]:
        """Read several lanes side by side. Each has the blocks of one range of lengths, one after another.

        Every lane lasts the whole pass, and gives its clips at a steady rate.
        """
        clips = self.block_clips
        assert clips is not None, "only then are blocks interleaved"
        by_length = np.lexsort([rng.random(len(clips)), self.mean_lengths])
        starts = np.empty(len(clips))  # as shares of the pass
        ends = np.empty(len(clips))
        for lane in self._lanes(by_length):
            lane = lane[even_order(len(lane), rng)]
            edges = np.cumsum([0, *clips[lane]]) / clips[lane].sum()
            starts[lane], ends[lane] = edges[:-1], edges[1:]
        moments = [0.0]
        for begin, end in pairwise(np.linspace(0, 1, math.ceil(self.costs.sum() / _NEW_COST) + 1).tolist()):
            if self.costs[(starts < end) & (ends > begin)].sum() > _MAX_WANTED_COST:
                moments += np.sort(ends[(ends > begin) & (ends < end)]).tolist()  # a block of each lane fits
            moments.append(end)
        read = (np.rint(((moment - starts) / (ends - starts)).clip(0, 1) * clips) for moment in moments)
        windows = []
        for before, after in pairwise(read):
            places = np.flatnonzero(after > before)
            if len(places):
                windows.append(Window(places, np.column_stack([before, after])[places].astype(np.intp)))
        return windows

    def _lanes(self, by_length: Rows) -> list[Rows]:
        """Divide the blocks so that each lane moves a window's mean length about equally far."""
        assert self.block_clips is not None, "only then are blocks interleaved"
        count = min(int(_OPEN_COST / self.costs.max()), len(by_length))
        steps = np.gradient(self.mean_lengths[by_length]) + 1e-9
        weights = np.sqrt(self.block_clips[by_length] * steps)
        # No lane is so long that it would open and close many blocks within one window.
        shares = 0.7 * weights / weights.sum() + 0.3 * self.costs[by_length] / self.costs.sum()
        lane_numbers = ((shares.cumsum() - shares / 2) * count).astype(np.intp)
        return np.split(by_length, np.flatnonzero(np.diff(lane_numbers)) + 1)

    def _whole_blocks(self, rng: np.random.Generator) -> list[Rows]:
        """Return the places of the blocks of each window."""
        window_count = math.ceil(self.costs.sum() - 1e-9)
        ranks = np.lexsort([rng.random(len(self.blocks)), self.mean_lengths]).argsort()
        # The noise gives a block other neighbours in each pass.
        by_length = (ranks + rng.random(len(ranks)) * min(window_count, len(ranks) / 100)).argsort()
        order = by_length[even_order(len(by_length), rng)]
        edges: list[int] = []
        filled = total = 0.0
        even_cost = self.costs.sum() / max(window_count, 1)
        for position, cost in enumerate(self.costs[order].tolist()):
            if position and (filled + cost > 1 + 1e-9 or total + cost / 2 > (len(edges) + 1) * even_cost):
                edges.append(position)
                filled = 0.0
            filled += cost
            total += cost
        return np.split(order, edges)
