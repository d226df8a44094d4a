"""Batches of similar-length clips that fill a budget of padded seconds."""

import heapq
import math
from collections.abc import Iterable, Iterator
from copy import deepcopy
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline.errors import InputError

Rows = NDArray[np.intp]
Lengths = NDArray[np.float64]

# Width of the noise on log length. More of it mixes batches better and pads more, by about half of it.
MIN_JITTER = 0.02
MAX_JITTER = 0.2
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def as_lengths(seconds: Iterable[float]) -> Lengths:
    # A datasets column is read row by row when iterated, and at once when sliced.
    values = seconds[:] if hasattr(seconds, "__getitem__") else list(seconds)
    lengths = np.asarray(values, dtype=np.float64)
    if lengths.ndim != 1 or not len(lengths):
        raise InputError("seconds holds no clip lengths; give one number for each clip")
    if len(bad := np.flatnonzero(~(np.isfinite(lengths) & (lengths > 0)))):
        raise InputError(f"seconds[{bad[0]}] is {lengths[bad[0]]}; every clip needs a length above 0")
    return lengths


def require_room(batch_seconds: float, longest: float) -> None:
    if not longest <= batch_seconds < math.inf:
        raise InputError(
            f"batch_seconds is {batch_seconds:g}, but the longest clip lasts {longest:g} s; "
            "raise batch_seconds or lower max_seconds"
        )


class BucketBatchSampler:
    """Yields lists of row numbers, where clips x longest clip never exceeds `batch_seconds`.

    An epoch has each clip once. It is the same on all ranks: batch i is for rank i % `world_size`.
    Every epoch has the same number of batches, a multiple of `world_size`, and different members.
    """

    def __init__(
        self,
        seconds: Iterable[float],
        batch_seconds: float,
        *,
        seed: int = 0,
        world_size: int = 1,
        group_by_length: bool = True,
        max_clips: int | None = None,
    ) -> None:
        self._lengths = as_lengths(seconds)
        longest = self._lengths.max()
        require_room(batch_seconds, longest)
        if world_size < 1 or seed < 0 or (max_clips is not None and max_clips < 1):
            raise InputError("world_size and max_clips must be 1 or more, and seed 0 or more")
        self._budget = batch_seconds
        self._seed = seed
        self._grouped = group_by_length
        self._max_clips = max_clips or len(self._lengths)
        self._epoch = 0

        # Few batches each span a wide range of lengths, and need more jitter to trade members.
        range_per_batch = math.log(longest / self._lengths.min()) * batch_seconds / self._lengths.sum()
        self._jitter = min(max(range_per_batch, MIN_JITTER), MAX_JITTER) if group_by_length else math.inf
        self._first_cut: tuple[Rows, list[int], np.random.Generator] | None = None  # kept for epoch 0
        # Trainer reads len() once, so the first epoch fixes the count for all.
        self._count = self._count_batches(world_size)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[list[int]]:
        return (rows.tolist() for rows in self.batches(self._epoch))

    def batches(self, epoch: int) -> Iterator[Rows]:
        """The batches of any epoch, as arrays."""
        order, edges, rng = self._cut_epoch(epoch)
        edges = _split(edges, self._lengths, order, self._count)
        # Batches stand in order of length. Visiting them along the golden-ratio sequence gives every
        # stretch of the epoch its share of long and short clips, which a shuffle does only on average.
        places = (rng.random() + _GOLDEN_RATIO * np.arange(self._count)) % 1
        for batch in places.argsort().argsort():
            yield order[edges[batch] : edges[batch + 1]]

    def _cut_epoch(self, epoch: int) -> tuple[Rows, list[int], np.random.Generator]:
        if epoch == 0 and self._first_cut:
            order, edges, rng = self._first_cut
            return order, edges, deepcopy(rng)
        self._first_cut = None
        rng = np.random.default_rng([self._seed, epoch])
        for jitter in self._jitters():
            order, edges = self._cut(rng, jitter)
            if len(edges) - 1 <= self._count:
                break
        return order, edges, rng

    def _count_batches(self, world_size: int) -> int:
        for jitter in (self._jitter, 0.0):
            rng = np.random.default_rng([self._seed, 0])
            order, edges = self._cut(rng, jitter)
            needed = len(edges) - 1
            if not self._grouped and jitter:
                # The count of random batches varies by about its square root.
                needed = min(needed + math.isqrt(needed) // 2, len(self._lengths))
            if (count := math.ceil(needed / world_size) * world_size) <= len(self._lengths):
                self._first_cut = (order, edges, rng) if jitter else None
                return count
        raise InputError(
            f"{len(self._lengths)} clips in {needed} batches cannot be divided among {world_size} ranks; "
            "raise batch_seconds or use fewer ranks"
        )

    def _jitters(self) -> list[float]:
        """What to try until an epoch fits the count, as an exact sort always does."""
        if not self._grouped:
            return [*[math.inf] * 8, 4.0, 2.0, 1.0, 0.5, 0.0]
        return [*(self._jitter * 0.75**attempt for attempt in range(8)), 0.0]

    def _cut(self, rng: np.random.Generator, jitter: float) -> tuple[Rows, list[int]]:
        """The clips from long to short, give or take `jitter`, and the greedy cuts between batches."""
        keys = rng.random(len(self._lengths))
        if jitter < math.inf:
            keys *= max(jitter, 1e-12)  # the floor breaks ties between equal lengths at random
            keys -= np.log(self._lengths)
        order = keys.argsort()
        lengths = self._lengths.take(order, out=keys, mode="clip")  # any other mode makes a copy
        edges = [0]
        while (first := edges[-1]) < len(lengths):
            window = lengths[first : first + min(int(self._budget / lengths[first]) + 1, self._max_clips)]
            padded = np.maximum.accumulate(window) * np.arange(1, len(window) + 1)
            edges.append(first + int(padded.searchsorted(self._budget, side="right")))
        return order, edges


def _split(edges: list[int], lengths: Lengths, order: Rows, count: int) -> list[int]:
    """Halve batches until there are `count`, beginning with those that pad the most."""
    if len(edges) - 1 == count:
        return edges

    def entry(first: int, last: int) -> tuple[bool, float, int, int, int]:
        members = lengths[order[first:last]]
        return len(members) == 1, members.sum() - members.max() * len(members), -len(members), first, last

    heap = [entry(first, last) for first, last in pairwise(edges)]
    heapq.heapify(heap)
    while len(heap) < count:
        *_, first, last = heap[0]
        middle = (first + last) // 2
        heapq.heapreplace(heap, entry(first, middle))
        heapq.heappush(heap, entry(middle, last))
    return [0, *sorted(last for *_, last in heap)]
