"""Every batch of a run that streams: blocks are shuffled, and clips are bucketed within a window of them.

Like `Schedule`, it mixes corpora by due time, and depends neither on ranks nor on workers.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, islice, takewhile
from typing import NamedTuple

import numpy as np

from klaam_pipeline.sampling import mixing
from klaam_pipeline.sampling.bucketing import BucketBatchSampler, Lengths, Rows
from klaam_pipeline.sampling.label_mixing import Labels, mixed_batches
from klaam_pipeline.sampling.schedule import (
    NO_BLOCK,
    POOL_BATCHES,
    Batching,
    Bookmark,
    Cursor,
    PlannedBatch,
    require_few_batches,
)
from klaam_pipeline.sampling.windows import BlockedCorpus, Clips

_BATCHES_FOR_EPOCH_LENGTH = 20_000  # a longer epoch's length is scaled up from so many


class _Drawn(NamedTuple):
    """Clips that have been drawn, as the columns of a PlannedBatch."""

    rows: Rows
    speeds: Lengths
    corpora: Rows
    blocks: Rows


class _Item(NamedTuple):
    due_time: float
    corpus: int
    cursor: Cursor
    wanted: Rows
    clips: Clips
    members: Rows | slice  # of `clips`
    speeds: Lengths  # of all `clips`

    def drawn(self) -> _Drawn:
        rows = self.clips.rows[self.members]
        blocks = (
            np.full_like(rows, NO_BLOCK) if self.clips.blocks is None else self.clips.blocks[self.members]
        )
        return _Drawn(rows, self.speeds[self.members], np.full_like(rows, self.corpus), blocks)


class StreamedSchedule:
    """The batches of a whole run for all ranks. It has the attributes of `Schedule`, and its arguments.

    Args:
        corpora: The corpora. Where their lengths are known only once they are fetched, give `stand_ins` too.
        stand_ins: Samples of the corpora, which can be planned without fetching anything.
    """

    def __init__(
        self,
        corpora: Sequence[BlockedCorpus],
        shares: Sequence[float] | None,
        batching: Batching,
        *,
        stand_ins: Sequence[BlockedCorpus] | None = None,
        mixes_classes: bool = False,
        mix_by: str = "clips",
        epochs: float = 1.0,
        max_steps: int | None = None,
    ) -> None:
        self.batching = batching
        self.mix_by = mix_by
        self._corpora = corpora
        self._stand_ins = stand_ins or corpora
        self._mixes_classes = mixes_classes
        sizes = [corpus.seconds if mix_by == "seconds" else corpus.clips for corpus in corpora]
        self.shares = shares or [size / sum(sizes) for size in sizes]
        self._span = mixing.epoch_span(sizes, self.shares)
        self._shortest_pass = min(
            size / share for size, share in zip(sizes, self.shares, strict=True) if share
        )

        start = list(islice(self._due_times(self._span), _BATCHES_FOR_EPOCH_LENGTH)) or [self._span]
        is_whole = len(start) < _BATCHES_FOR_EPOCH_LENGTH
        epoch_batches = len(start) * (1 if is_whole else self._span / start[-1])
        self.steps_per_epoch = epoch_batches / batching.step_batches
        require_few_batches(max_steps * batching.step_batches if max_steps else epochs * epoch_batches)
        if max_steps:
            self._batch_count = max_steps * batching.step_batches
        else:
            self._batch_count = max(sum(1 for _ in self._due_times(epochs * self._span)), 1)
        self.steps = math.ceil(self._batch_count / batching.step_batches)

    def __len__(self) -> int:
        return self.steps * self.batching.step_batches

    def __iter__(self) -> Iterator[PlannedBatch]:
        return self.batches()

    def batches(self, first: int = 0, bookmark: Bookmark | None = None) -> Iterator[PlannedBatch]:
        """Yield the batches from the one numbered `first` on, without planning any before the bookmark."""
        start = bookmark.number if bookmark else 0
        return islice(self._padded(self._plan(self._corpora, bookmark), start), first - start, None)

    def preview(self) -> Iterator[PlannedBatch]:
        """Yield the run's batches as the stand-ins give them."""
        return self._padded(self._plan(self._stand_ins, None), 0)

    def _padded(self, batches: Iterator[PlannedBatch], first: int) -> Iterator[PlannedBatch]:
        for last in islice(batches, self._batch_count - first):
            yield last
        for number in range(self._batch_count, len(self)):
            none = np.empty(0, np.intp)
            yield replace(last, number=number, rows=none, speeds=np.empty(0), corpora=none, blocks=none)

    def _due_times(self, end_time: float) -> Iterator[float]:
        due_times = (batch.due_time for batch in self._plan(self._stand_ins, None))
        return takewhile(lambda due_time: due_time < end_time, due_times)

    def _plan(self, corpora: Sequence[BlockedCorpus], bookmark: Bookmark | None) -> Iterator[PlannedBatch]:
        bookmark = bookmark or Bookmark(0, (Cursor(),) * len(corpora))
        streams = {
            number: self._items(number, corpus, cursor)
            for number, (corpus, cursor) in enumerate(zip(corpora, bookmark.cursors, strict=True))
            if self.shares[number]
        }
        merge = _Merge(streams, len(corpora))
        number = bookmark.number
        while True:
            bookmark = Bookmark(number, merge.cursors())
            for due_time, drawn in (
                self._next_pool(merge, number) if self._mixes_classes else merge.take_batch()
            ):
                yield PlannedBatch(
                    number,
                    drawn.rows,
                    drawn.speeds,
                    corpora=drawn.corpora,
                    blocks=drawn.blocks,
                    due_time=due_time,
                    bookmark=bookmark,
                    wanted=merge.wanted(),
                )
                number += 1

    def _items(self, number: int, corpus: BlockedCorpus, start: Cursor) -> Iterator[_Item]:
        seed = mixing.corpus_seed(self.batching.seed, number)
        amount, skipped = start.amount, start.item
        following = corpus.windows(seed, start.pass_number)
        for pass_number in count(start.pass_number):
            windows, following = following, corpus.windows(seed, pass_number + 1)
            for window in range(start.window if pass_number == start.pass_number else 0, len(windows)):
                wanted = corpus.wanted_blocks(windows[window], [*windows, following[0]][window + 1])
                clips = corpus.clips_of(windows[window], seed, pass_number)
                rng = np.random.default_rng([seed, pass_number, window, 1])
                speeds = self.batching.draw_speeds(clips.lengths, clips.max_speeds, rng)
                amounts = mixing.amounts_of(clips.lengths, self.mix_by)
                window_start = amount
                for item, members in enumerate(self._group(clips.lengths / speeds, rng)):
                    item_amount = float(amounts[members].sum())
                    if item >= skipped:
                        due_time = (amount + item_amount / 2) / self.shares[number]
                        cursor = Cursor(pass_number, window, window_start, item)
                        yield _Item(due_time, number, cursor, wanted, clips, members, speeds)
                    amount += item_amount
                skipped = 0

    def _group(self, lengths: Lengths, rng: np.random.Generator) -> Iterator[Rows | slice]:
        """Return a window's batches, or for a classifier its single clips, in random order."""
        if self._mixes_classes or not len(lengths):
            return (slice(clip, clip + 1) for clip in rng.permutation(len(lengths)).tolist())
        sampler = BucketBatchSampler(
            lengths,
            self.batching.batch_seconds,
            seed=int(rng.integers(2**32)),
            group_by_length=self.batching.group_by_length,
            max_clips=self.batching.max_clips,
        )
        return sampler.batches(0)

    def _next_pool(self, merge: "_Merge", number: int) -> Iterator[tuple[float, _Drawn]]:
        """Yield a classifier's next batches, which mix the corpora and the classes."""
        batching = self.batching
        items = [merge.take()]
        seconds = 0.0
        while True:
            seconds += items[-1].clips.lengths[items[-1].members].item()
            batches = max(seconds / batching.batch_seconds, len(items) / (batching.max_clips or math.inf))
            # Within one pass over each corpus, or else sorting would put a clip beside itself.
            would_repeat = merge.next_due_time - items[0].due_time >= self._shortest_pass
            if batches >= POOL_BATCHES[not would_repeat]:
                break
            items.append(merge.take())
        drawn = _Drawn(*map(np.concatenate, zip(*(item.drawn() for item in items), strict=True)))
        lengths, labels = map(np.concatenate, zip(*map(_lengths_and_labels, items), strict=True))
        rng = np.random.default_rng([batching.seed, number, 3])
        planned = list(
            mixed_batches(
                lengths / drawn.speeds,
                labels,
                batching.batch_seconds,
                rng,
                max_clips=batching.max_clips,
                group_by_length=batching.group_by_length,
            )
        )
        for index, members in enumerate(planned):
            middle_item = items[(2 * index + 1) * len(items) // (2 * len(planned))]
            yield middle_item.due_time, _Drawn._make(column[members] for column in drawn)


def _lengths_and_labels(item: _Item) -> tuple[Lengths, Labels]:
    assert item.clips.labels is not None, "only a classifier's clips are pooled"
    return item.clips.lengths[item.members], item.clips.labels[item.members]


class _Merge:
    """The items of several streams, by due time. Unlike `heapq.merge`, it shows where each stands."""

    def __init__(self, streams: dict[int, Iterator[_Item]], corpus_count: int) -> None:
        self._streams = streams
        self._heads = {corpus: next(stream) for corpus, stream in streams.items()}
        self._queue = sorted((head.due_time, corpus) for corpus, head in self._heads.items())
        self._corpora = range(corpus_count)

    @property
    def next_due_time(self) -> float:
        return self._queue[0][0]

    def take(self) -> _Item:
        corpus = self._queue[0][1]
        item = self._heads[corpus]
        self._heads[corpus] = next(self._streams[corpus])
        heapq.heapreplace(self._queue, (self._heads[corpus].due_time, corpus))
        return item

    def take_batch(self) -> Iterator[tuple[float, _Drawn]]:
        item = self.take()
        yield item.due_time, item.drawn()

    def cursors(self) -> tuple[Cursor, ...]:
        return tuple(
            self._heads[corpus].cursor if corpus in self._heads else Cursor() for corpus in self._corpora
        )

    def wanted(self) -> tuple[Rows, ...]:
        none = np.empty(0, np.intp)
        return tuple(
            self._heads[corpus].wanted if corpus in self._heads else none for corpus in self._corpora
        )
