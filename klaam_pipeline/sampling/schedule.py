"""Every batch of a training run, as a function of clip lengths and settings."""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import count, islice, takewhile
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from klaam_pipeline.errors import InputError
from klaam_pipeline.sampling import mixing
from klaam_pipeline.sampling.bucketing import BucketBatchSampler, Lengths, Rows, require_room
from klaam_pipeline.sampling.label_mixing import Labels, mixed_batches

MAX_BATCHES = 100_000_000  # of 200 s, these are over five million hours
POOL_BATCHES = (8, 50)  # the least and the most that a classifier's batches are sorted within

NO_BLOCK = -1  # in PlannedBatch.blocks


@dataclass(frozen=True)
class Batching:
    """The settings that decide which clips share a batch."""

    batch_seconds: float
    seed: int = 0
    step_batches: int = 1  # ranks x accumulation steps
    group_by_length: bool = True
    max_clips: int | None = None
    speeds: Sequence[float] = (1.0,)  # speed perturbation: each draw of a clip is played at one of these

    @property
    def perturbs_speed(self) -> bool:
        return any(speed != 1 for speed in self.speeds)

    def draw_speeds(self, lengths: Lengths, max_speeds: Lengths, rng: np.random.Generator) -> Lengths:
        """Return each clip's speed. It is drawn before bucketing, so that the budget holds as played."""
        if not self.perturbs_speed:
            return np.broadcast_to(1.0, lengths.shape)
        speeds = rng.choice(self.speeds, len(lengths))
        too_fast = speeds > max_speeds
        too_slow = lengths / speeds > self.batch_seconds
        speeds[too_fast | too_slow] = 1
        return speeds


class Cursor(NamedTuple):
    """A place in one corpus's endless stream."""

    pass_number: int = 0
    window: int = 0
    amount: float = 0.0  # drawn before that window
    item: int = 0  # in the window: a batch, or for a classifier a clip


@dataclass(frozen=True)
class Bookmark:
    """A batch's number, and where each corpus stands then. Planning can begin there."""

    number: int
    cursors: tuple[Cursor, ...]


@dataclass(frozen=True)
class PlannedBatch:
    """The clips of one batch, and the speed at which each is played."""

    number: int  # its place in the run, which seeds every random draw for it
    rows: Rows  # counted through the corpora, laid end to end
    speeds: Lengths
    # The rest is set where a run streams.
    _: KW_ONLY
    corpora: Rows | None = None  # the number of each clip's corpus
    # A clip that was measured during the run has no row. It has a block, and `rows` has its place in that.
    blocks: Rows | None = None
    due_time: float = 0.0
    bookmark: Bookmark | None = None  # at this batch or shortly before it
    wanted: tuple[Rows, ...] = ()  # for each corpus, the blocks of its present window and of its next

    @classmethod
    def as_recorded(cls, rows: Sequence[int]) -> "PlannedBatch":
        """Return a batch of these rows with no speed perturbation."""
        return cls(number=0, rows=np.array(rows, np.intp), speeds=np.ones(len(rows)))


class _DueBatch(NamedTuple):
    due_time: float  # see the mixing module
    rows: Rows
    speeds: Lengths


@dataclass(frozen=True, kw_only=True)
class _Stream:
    """The batches of one corpus, or of all corpora pooled, in one pass after another."""

    lengths: Lengths
    max_speeds: Lengths
    amounts: Lengths  # what each clip counts toward the share
    share: float
    first_row: int
    seed: int
    batching: Batching

    @cached_property
    def size(self) -> float:
        """The amount of one pass."""
        return float(self.amounts.sum())

    @cached_property
    def first_pass(self) -> tuple[BucketBatchSampler, Lengths]:
        return self._plan_pass(0)

    def count_batches(self, span: float) -> float:
        """Return the batches of an epoch that ends at the due time `span`."""
        sampler, _ = self.first_pass
        return span * self.share / self.size * len(sampler)

    def batches(self, end_time: float) -> Iterator[_DueBatch]:
        """Yield the batches of the first pass, and of every later one that begins before `end_time`."""
        amount_drawn = 0.0
        for pass_number in count():
            if pass_number > 0 and pass_number * self.size / self.share >= end_time:
                return
            # Without speed perturbation the lengths never change, so one sampler serves every pass.
            needs_new_speeds = pass_number > 0 and self.batching.perturbs_speed
            sampler, speeds = self._plan_pass(pass_number) if needs_new_speeds else self.first_pass
            for rows in sampler.batches(pass_number):
                amount = float(self.amounts[rows].sum())
                due_time = (amount_drawn + amount / 2) / self.share
                yield _DueBatch(due_time, rows + self.first_row, speeds[rows])
                amount_drawn += amount

    def _plan_pass(self, pass_number: int) -> tuple[BucketBatchSampler, Lengths]:
        """Return a pass's sampler and each clip's speed."""
        batching = self.batching
        rng = np.random.default_rng([self.seed, pass_number, 1])
        speeds = batching.draw_speeds(self.lengths, self.max_speeds, rng)
        sampler = BucketBatchSampler(
            self.lengths / speeds if batching.perturbs_speed else self.lengths,
            batching.batch_seconds,
            seed=self.seed,
            group_by_length=batching.group_by_length,
            max_clips=batching.max_clips,
        )
        return sampler, speeds


@dataclass(frozen=True, kw_only=True)
class _MixedStream:
    """A classifier's batches. The corpora are interleaved clip by clip, and batched a pool at a time."""

    streams: Sequence[_Stream]
    lengths: Lengths
    max_speeds: Lengths
    labels: Labels
    span: float  # the due time at which the first epoch ends
    batching: Batching

    def count_batches(self, span: float) -> float:
        return len(self._first_epoch)

    def batches(self, end_time: float) -> Iterator[_DueBatch]:
        for epoch in takewhile(lambda epoch: epoch == 0 or epoch * self.span < end_time, count()):
            planned = self._plan_epoch(epoch) if epoch else self._first_epoch
            for number, (rows, speeds) in enumerate(planned):
                yield _DueBatch((epoch + (number + 0.5) / len(planned)) * self.span, rows, speeds)

    @cached_property
    def _first_epoch(self) -> list[tuple[Rows, Lengths]]:
        require_room(self.batching.batch_seconds, self.lengths.max())
        return self._plan_epoch(0)

    def _plan_epoch(self, epoch: int) -> list[tuple[Rows, Lengths]]:
        batching = self.batching
        amounts = [stream.amounts for stream in self.streams]
        shares = [stream.share for stream in self.streams]
        # A corpus with a share of 0 has no stream, and so is not counted in mix_rows.
        all_rows = np.concatenate(
            [stream.first_row + np.arange(len(stream.lengths)) for stream in self.streams]
        )
        rows = all_rows[mixing.mix_rows(amounts, shares, batching.seed, epoch)]
        rng = np.random.default_rng([batching.seed, epoch, 3])
        planned = []
        for pool in np.array_split(rows, self._count_pools(rows)):
            speeds = batching.draw_speeds(self.lengths[pool], self.max_speeds[pool], rng)
            batches = mixed_batches(
                self.lengths[pool] / speeds,
                self.labels[pool],
                batching.batch_seconds,
                rng,
                max_clips=batching.max_clips,
                group_by_length=batching.group_by_length,
            )
            planned += [(pool[members], speeds[members]) for members in batches]
        return planned

    def _count_pools(self, rows: Rows) -> int:
        """Keep a pool within one pass over each corpus, or else sorting would put a clip beside itself."""
        by_seconds = self.lengths[rows].sum() / self.batching.batch_seconds
        batches = max(by_seconds, len(rows) / (self.batching.max_clips or len(rows)))
        most_passes = max(self.span * stream.share / stream.size for stream in self.streams)
        return max(int(batches / np.clip(batches / most_passes, *POOL_BATCHES)), 1)


class Schedule:
    """The batches of a whole run for all ranks, as row numbers into the concatenated corpora.

    The batches do not depend on the number of ranks. Batch i is for rank i % world_size, and empty batches
    fill up the last step.

    Corpora with shares are bucketed apart and their batches interleaved. Bucketing an interleaved epoch
    would put the repeats of a small corpus's clip, being of one length, into the same batch.

    Args:
        corpora: The clip lengths of each corpus.
        shares: Each corpus's share of what `mix_by` counts, or None to pool them.
        fastest: For each clip, the highest speed at which it still has enough frames for CTC.
        labels: For a classifier, each clip's class. Every batch then mixes the corpora and the classes.
        amounts: What each row counts toward its corpus's share, where rows are made of several clips.
        max_steps: The length of the run, in place of `epochs`.
    """

    def __init__(
        self,
        corpora: Sequence[Lengths],
        shares: Sequence[float] | None,
        batching: Batching,
        *,
        fastest: Lengths | None = None,
        labels: Labels | None = None,
        amounts: Lengths | None = None,
        mix_by: str = "clips",
        epochs: float = 1.0,
        max_steps: int | None = None,
    ) -> None:
        self.shares = shares
        self.batching = batching
        self.mix_by = mix_by
        self.lengths = np.concatenate(corpora)
        self._amounts = mixing.amounts_of(self.lengths, mix_by) if amounts is None else amounts
        corpus_numbers = np.arange(len(corpora), dtype=np.min_scalar_type(len(corpora)))
        self.corpus_of_row = np.repeat(corpus_numbers, [len(lengths) for lengths in corpora])
        self._max_speeds = np.broadcast_to(math.inf if fastest is None else fastest, self.lengths.shape)
        if shares is None:
            streams = [self._make_stream(self.lengths, corpus=0, share=1.0)]
        else:
            streams = [
                self._make_stream(corpora[corpus], corpus, share)
                for corpus, share in enumerate(shares)
                if share
            ]
        span = mixing.epoch_span([stream.size for stream in streams], [stream.share for stream in streams])
        self._streams: Sequence[_Stream | _MixedStream] = streams
        if labels is not None:
            mixed = _MixedStream(
                streams=streams,
                lengths=self.lengths,
                max_speeds=self._max_speeds,
                labels=labels,
                span=span,
                batching=batching,
            )
            self._streams = [mixed]

        epoch_batches = sum(stream.count_batches(span) for stream in self._streams)
        epoch_clips = sum(span * stream.share / stream.size * len(stream.lengths) for stream in streams)
        self.steps_per_epoch = epoch_batches / batching.step_batches

        require_few_batches(max_steps * batching.step_batches if max_steps else epochs * epoch_batches)
        if max_steps:
            self._end_time = math.inf
            self._batch_count = max_steps * batching.step_batches
        else:
            mixing.require_plannable(epoch_clips)
            self._end_time = epochs * span
            in_time = takewhile(lambda batch: batch.due_time < self._end_time, self._merged_batches())
            self._batch_count = max(sum(1 for _ in in_time), 1)
        self.steps = math.ceil(self._batch_count / batching.step_batches)

    def __len__(self) -> int:
        return self.steps * self.batching.step_batches

    def __iter__(self) -> Iterator[PlannedBatch]:
        for number, batch in enumerate(islice(self._merged_batches(), self._batch_count)):
            yield PlannedBatch(number, batch.rows, batch.speeds)
        for number in range(self._batch_count, len(self)):
            yield PlannedBatch(number, rows=np.empty(0, np.intp), speeds=np.empty(0))

    def batches(self, first: int = 0, bookmark: Bookmark | None = None) -> Iterator[PlannedBatch]:
        """Yield the batches from the one numbered `first` on. Only a streamed schedule has bookmarks."""
        return islice(self, first, None)

    def preview(self) -> Iterator[PlannedBatch]:
        """Yield the run's batches for its plan."""
        return iter(self)

    def _merged_batches(self) -> Iterator[_DueBatch]:
        batches_by_stream = [stream.batches(self._end_time) for stream in self._streams]
        return heapq.merge(*batches_by_stream, key=attrgetter("due_time"))

    def _make_stream(self, lengths: Lengths, corpus: int, share: float) -> _Stream:
        first_row = int(np.count_nonzero(self.corpus_of_row < corpus))
        return _Stream(
            lengths=lengths,
            max_speeds=self._max_speeds[first_row : first_row + len(lengths)],
            amounts=self._amounts[first_row : first_row + len(lengths)],
            share=share,
            first_row=first_row,
            seed=mixing.corpus_seed(self.batching.seed, corpus),
            batching=self.batching,
        )


def require_few_batches(batches: float) -> None:
    if batches > MAX_BATCHES:
        raise InputError(
            f"the run would have {batches:,.0f} batches on all devices, over the limit of {MAX_BATCHES:,}; "
            "lower max_steps or num_train_epochs"
        )
