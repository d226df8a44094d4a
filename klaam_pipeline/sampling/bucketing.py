"""Batches of similar-length clips that fill a budget of padded seconds."""

import heapq
import math
from collections.abc import Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline.errors import InputError

Rows = NDArray[np.intp]
Lengths = NDArray[np.float64]

# Jitter is the width of the noise added to log lengths before sorting. More of it varies the batches more
# between epochs, and adds about half as much padding. Infinite jitter is a plain shuffle.
MIN_JITTER = 0.02
MAX_JITTER = 0.2
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


def as_lengths(seconds: Iterable[float]) -> Lengths:
    """Return clip lengths as an array, and refuse any that is not a positive, finite number."""
    # A datasets column is read row by row when iterated, and at once when sliced.
    values = seconds[:] if hasattr(seconds, "__getitem__") else list(seconds)
    lengths = np.asarray(values, dtype=np.float64)
    if lengths.ndim != 1 or not len(lengths):
        raise InputError("seconds holds no clip lengths; give one number for each clip")
    invalid_rows = np.flatnonzero(~(np.isfinite(lengths) & (lengths > 0)))
    if len(invalid_rows):
        row = invalid_rows[0]
        raise InputError(f"seconds[{row}] is {lengths[row]}; every clip needs a length above 0")
    return lengths


def require_room(batch_seconds: float, longest: float) -> None:
    """Refuse a batch budget that the longest clip does not fit in."""
    if not longest <= batch_seconds < math.inf:
        raise InputError(
            f"batch_seconds is {batch_seconds:g}, but the longest clip lasts {longest:g} s; "
            "raise batch_seconds or lower max_seconds"
        )


def even_order(count: int, rng: np.random.Generator) -> Rows:
    """Return an order in which to visit sorted items, along the golden-ratio sequence.

    Every stretch of it has its share of small and large ones, which a shuffle gives only on average.
    """
    positions = (rng.random() + _GOLDEN_RATIO * np.arange(count)) % 1
    return positions.argsort().argsort()


@dataclass(frozen=True, kw_only=True)
class _Packing:
    """An epoch's clips packed into batches: batch i is `order[edges[i] : edges[i + 1]]`."""

    order: Rows
    edges: list[int]
    rng: np.random.Generator  # goes on to choose the order of the batches

    @property
    def batch_count(self) -> int:
        return len(self.edges) - 1


class BucketBatchSampler:
    """A batch sampler that groups clips of similar length, up to a budget of padded audio.

    Iterating over it yields lists of row numbers, so it serves as a DataLoader's `batch_sampler`. An epoch
    has each clip exactly once. Every epoch has the same number of batches, with different members; choose
    the epoch with `set_epoch`. The batches depend only on the arguments and the epoch.

    It does not shard itself. It yields the same batches on every rank, and batch i is for rank
    i % `world_size`, which is how `accelerator.prepare` deals them out.

    Args:
        seconds: The length of each clip, such as a prepared dataset's `seconds` column.
        batch_seconds: The budget of one batch. Its number of clips times its longest clip never exceeds it.
        seed: The random seed, which must be the same on every rank.
        world_size: The number of ranks. A few batches are halved to make the count a multiple of it.
        group_by_length: Whether to batch similar lengths together. False fills the budget in random order.
        max_clips: The most clips in a batch, or None for no limit.

    Raises:
        InputError: If there are no clips, a length is not above 0, a clip is longer than `batch_seconds`,
            there are too few clips for `world_size`, or `seed`, `world_size` or `max_clips` is too low.

    Example:
        >>> sampler = BucketBatchSampler([2.0, 9.0, 2.5, 10.0], batch_seconds=20)
        >>> sampler.set_epoch(1)
        >>> sorted(sorted(batch) for batch in sampler)
        [[0, 2], [1, 3]]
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
        if world_size < 1:
            raise InputError(f"world_size is {world_size}; give 1 or more")
        if max_clips is not None and max_clips < 1:
            raise InputError(f"max_clips is {max_clips}; give 1 or more")
        if seed < 0:
            raise InputError(f"seed is {seed}; give 0 or more")
        self._batch_seconds = batch_seconds
        self._seed = seed
        self._group_by_length = group_by_length
        self._max_clips = max_clips or len(self._lengths)
        self._epoch = 0

        # With few batches, each spans a wide range of lengths and needs more jitter to change members.
        range_per_batch = math.log(longest / self._lengths.min()) * batch_seconds / self._lengths.sum()
        self._jitter = min(max(range_per_batch, MIN_JITTER), MAX_JITTER) if group_by_length else math.inf
        self._first_packing: _Packing | None = None  # kept from counting, so that epoch 0 is packed once
        # Trainer reads len() once, so the first epoch fixes the count for all.
        self._batch_count = self._count_batches(world_size)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch whose batches the next iteration yields. The first is 0."""
        self._epoch = epoch

    def __len__(self) -> int:
        return self._batch_count

    def __iter__(self) -> Iterator[list[int]]:
        return (rows.tolist() for rows in self.batches(self._epoch))

    def batches(self, epoch: int) -> Iterator[Rows]:
        """Yield the batches of any epoch, as arrays of row numbers."""
        packing = self._pack_epoch(epoch)
        edges = _halve_batches(packing, self._lengths, self._batch_count)
        for batch in even_order(self._batch_count, packing.rng):  # they stand in order of length
            yield packing.order[edges[batch] : edges[batch + 1]]

    def _pack_epoch(self, epoch: int) -> _Packing:
        """Pack an epoch into at most `len(self)` batches, with less jitter each time that it needs more."""
        if epoch == 0 and self._first_packing:
            return replace(self._first_packing, rng=deepcopy(self._first_packing.rng))
        self._first_packing = None
        rng = np.random.default_rng([self._seed, epoch])
        for jitter in self._jitters_to_try():
            packing = self._pack(rng, jitter)
            if packing.batch_count <= self._batch_count:
                break
        return packing

    def _count_batches(self, world_size: int) -> int:
        """Return the number of batches that epoch 0 needs, rounded up to a multiple of `world_size`."""
        clip_count = len(self._lengths)
        for jitter in (self._jitter, 0.0):
            packing = self._pack(np.random.default_rng([self._seed, 0]), jitter)
            needed = packing.batch_count
            if jitter == math.inf:
                # The count of random batches varies by about its square root.
                needed = min(needed + math.isqrt(needed) // 2, clip_count)
            batch_count = math.ceil(needed / world_size) * world_size
            if batch_count <= clip_count:
                self._first_packing = packing if jitter else None
                return batch_count
        raise InputError(
            f"{clip_count} clips in {needed} batches cannot be divided among {world_size} ranks; "
            "raise batch_seconds or use fewer ranks"
        )

    def _jitters_to_try(self) -> list[float]:
        """Return falling jitters that end in 0, since an exact sort always fits the count."""
        if not self._group_by_length:
            return [math.inf] * 8 + [4.0, 2.0, 1.0, 0.5, 0.0]
        return [self._jitter * 0.75**attempt for attempt in range(8)] + [0.0]

    def _pack(self, rng: np.random.Generator, jitter: float) -> _Packing:
        """Sort the clips from long to short, give or take `jitter`, and fill each batch greedily."""
        sort_keys = rng.random(len(self._lengths))
        if jitter < math.inf:
            sort_keys *= max(jitter, 1e-12)  # the floor breaks ties between equal lengths at random
            sort_keys -= np.log(self._lengths)
        order = sort_keys.argsort()
        lengths = self._lengths.take(order, out=sort_keys, mode="clip")  # any other mode makes a copy
        edges = fill_batches(lengths, self._batch_seconds, self._max_clips)
        return _Packing(order=order, edges=edges, rng=rng)


def fill_batches(lengths: Lengths, batch_seconds: float, max_clips: int) -> list[int]:
    """Return the edges of batches that take the clips in this order, each as many as fit."""
    edges = [0]
    start = 0
    while start < len(lengths):
        most_clips = min(int(batch_seconds / lengths[start]) + 1, max_clips)
        candidates = lengths[start : start + most_clips]
        padded_seconds = np.maximum.accumulate(candidates) * np.arange(1, len(candidates) + 1)
        start += int(padded_seconds.searchsorted(batch_seconds, side="right"))
        edges.append(start)
    return edges


def _halve_batches(packing: _Packing, lengths: Lengths, batch_count: int) -> list[int]:
    """Return the edges of exactly `batch_count` batches, by halving those with the most padding."""
    if packing.batch_count == batch_count:
        return packing.edges

    def heap_entry(start: int, end: int) -> tuple[bool, float, int, int, int]:
        """The least entry is halved first. A single clip cannot be halved, so it sorts last."""
        members = lengths[packing.order[start:end]]
        padding = members.max() * len(members) - members.sum()
        return len(members) == 1, -padding, -len(members), start, end

    heap = [heap_entry(start, end) for start, end in pairwise(packing.edges)]
    heapq.heapify(heap)
    while len(heap) < batch_count:
        *_, start, end = heap[0]
        middle = (start + end) // 2
        heapq.heapreplace(heap, heap_entry(start, middle))
        heapq.heappush(heap, heap_entry(middle, end))
    return [0, *sorted(end for *_, end in heap)]
