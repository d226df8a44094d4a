"""Every batch of a training run, as a function of clip lengths and settings."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count, islice, repeat, takewhile

import numpy as np

from klaam_pipeline.sampling import mixing
from klaam_pipeline.sampling.bucketing import BucketBatchSampler, Lengths, Rows

_NOTHING = np.empty(0, np.intp), np.empty(0)


@dataclass(frozen=True)
class Batching:
    batch_seconds: float
    seed: int = 0
    step_batches: int = 1  # ranks x accumulation steps
    group_by_length: bool = True
    max_clips: int | None = None
    speeds: Sequence[float] = (1.0,)  # each time a clip is drawn, it is played at one of these


@dataclass(frozen=True)
class PlannedBatch:
    number: int  # its place in the run, which seeds every random draw for it
    rows: Rows
    speeds: Lengths

    @classmethod
    def as_recorded(cls, rows: Sequence[int]) -> "PlannedBatch":
        return cls(0, np.array(rows, np.intp), np.ones(len(rows)))


@dataclass(frozen=True)
class _Stream:
    """One corpus, or all of them pooled, pass after pass."""

    lengths: Lengths
    fastest: Lengths
    amounts: Lengths
    share: float
    offset: int  # of its first row
    seed: int
    batching: Batching

    def timed_batches(self, horizon: float) -> Iterator[tuple[float, Rows, Lengths]]:
        """No pass is cut that would begin at the horizon or later."""
        drawn, size = 0.0, float(self.amounts.sum())
        for number in takewhile(lambda number: not number or number * size / self.share < horizon, count()):
            sampler, speeds = self._pass(number) if number and self._perturbs else self.first_pass
            for rows in sampler.batches(number):
                amount = float(self.amounts[rows].sum())
                yield (drawn + amount / 2) / self.share, rows + self.offset, speeds[rows]
                drawn += amount

    @property
    def _perturbs(self) -> bool:
        return any(speed != 1 for speed in self.batching.speeds)

    @cached_property
    def first_pass(self) -> tuple[BucketBatchSampler, Lengths]:
        return self._pass(0)

    def _pass(self, number: int) -> tuple[BucketBatchSampler, Lengths]:
        """Speeds are drawn before bucketing, so that the budget holds for the lengths as played."""
        batching = self.batching
        played, speeds = self.lengths, np.broadcast_to(1.0, self.lengths.shape)
        if self._perturbs:
            speeds = np.random.default_rng([self.seed, number, 1]).choice(batching.speeds, len(self.lengths))
            speeds[(speeds > self.fastest) | (self.lengths / speeds > batching.batch_seconds)] = 1
            played = self.lengths / speeds
        sampler = BucketBatchSampler(
            played,
            batching.batch_seconds,
            seed=self.seed,
            group_by_length=batching.group_by_length,
            max_clips=batching.max_clips,
        )
        return sampler, speeds


class Schedule:
    """The batches of a whole run for all ranks, as row numbers into the corpora laid end to end.

    The batches do not depend on the number of ranks. Batch i is for rank i % world_size, and empty batches
    fill up the last step. `fastest` is the highest speed at which each clip can still be aligned.

    Corpora with shares are bucketed apart and their batches interleaved. Bucketing an interleaved epoch
    would put the repeats of a small corpus's clip, being of one length, into the same batch.
    """

    def __init__(
        self,
        corpora: Sequence[Lengths],
        shares: Sequence[float] | None,
        batching: Batching,
        *,
        fastest: Lengths | None = None,
        mix_by: str = "clips",
        epochs: float = 1.0,
        max_steps: int | None = None,
    ) -> None:
        self.lengths = np.concatenate(corpora)
        numbers = np.arange(len(corpora), dtype=np.min_scalar_type(len(corpora)))
        self.corpus_of_row = np.repeat(numbers, [len(lengths) for lengths in corpora])
        self.shares, self.batching, self.mix_by = shares, batching, mix_by
        self._fastest = np.broadcast_to(math.inf if fastest is None else fastest, self.lengths.shape)
        if shares is None:
            self._streams = [self._stream(self.lengths, 0, 1.0)]
        else:
            self._streams = [self._stream(corpora[n], n, share) for n, share in enumerate(shares) if share]

        sizes = [float(stream.amounts.sum()) for stream in self._streams]
        span = mixing.epoch_span(sizes, [stream.share for stream in self._streams])
        passes = [(span * s.share / size, s) for s, size in zip(self._streams, sizes, strict=True)]
        self.steps_per_epoch = sum(n * len(s.first_pass[0]) for n, s in passes) / batching.step_batches
        self._horizon = math.inf if max_steps else epochs * span
        if max_steps:
            self._count = max_steps * batching.step_batches
        else:
            mixing.require_plannable(sum(n * len(stream.amounts) for n, stream in passes))
            due = takewhile(lambda timed: timed[0] < self._horizon, self._timed_batches())
            self._count = max(sum(1 for _ in due), 1)
        self.steps = math.ceil(self._count / batching.step_batches)

    def __len__(self) -> int:
        return self.steps * self.batching.step_batches

    def __iter__(self) -> Iterator[PlannedBatch]:
        drawn = (timed[1:] for timed in islice(self._timed_batches(), self._count))
        filled = chain(drawn, repeat(_NOTHING, len(self) - self._count))
        return (PlannedBatch(number, rows, speeds) for number, (rows, speeds) in enumerate(filled))

    def _timed_batches(self) -> Iterator[tuple[float, Rows, Lengths]]:
        streams = (stream.timed_batches(self._horizon) for stream in self._streams)
        return heapq.merge(*streams, key=lambda timed: timed[0])

    def _stream(self, lengths: Lengths, corpus: int, share: float) -> _Stream:
        offset = int(np.count_nonzero(self.corpus_of_row < corpus))
        return _Stream(
            lengths,
            self._fastest[offset : offset + len(lengths)],
            mixing.amounts_of(lengths, self.mix_by),
            share,
            offset,
            mixing.corpus_seed(self.batching.seed, corpus),
            self.batching,
        )
