from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.bucketing import describe_batches
from benchmarks.common.corpora import draw_lengths
from benchmarks.streaming.evenness import in_blocks
from klaam_pipeline.sampling.schedule import Batching
from klaam_pipeline.sampling.streamed import StreamedSchedule
from klaam_pipeline.sampling.windows import BlockedCorpus, Clips


def blocked(lengths, block_clips, window_blocks, first_row=0, loaded=None):
    blocks = np.array_split(np.arange(len(lengths)), max(len(lengths) // block_clips, 1))

    def load(window):
        if loaded is not None:
            loaded.append(window)
        rows = np.concatenate([blocks[block] for block in window])
        return Clips(
            rows=first_row + rows, lengths=lengths[rows], max_speeds=np.full(len(rows), 2), labels=rows % 3
        )

    return BlockedCorpus(
        blocks=np.arange(len(blocks)),
        costs=np.full(len(blocks), 1 / window_blocks),
        mean_lengths=np.array([lengths[rows].mean() for rows in blocks]),
        load=load,
        clips=len(lengths),
        seconds=lengths.sum(),
    )


def contents(batches):
    return [(batch.number, batch.rows.tolist(), batch.speeds.tolist()) for batch in batches]


@settings(max_examples=40)
@given(
    sizes=st.lists(st.integers(1, 120), min_size=1, max_size=3),
    block_clips=st.integers(1, 30),
    window_blocks=st.integers(1, 6),
    classifies=st.booleans(),
    mix_by=st.sampled_from(["clips", "seconds"]),
    stop=st.integers(0, 59),
)
def test_a_bookmark_leads_to_the_same_batches(sizes, block_clips, window_blocks, classifies, mix_by, stop):
    corpora = [
        blocked(draw_lengths(size), block_clips, window_blocks, 1000 * n) for n, size in enumerate(sizes)
    ]
    batching = Batching(40, speeds=(0.9, 1.1), step_batches=2)
    schedule = StreamedSchedule(
        corpora, None, batching, mixes_classes=classifies, mix_by=mix_by, max_steps=30
    )
    whole = list(schedule)
    bookmark = whole[stop].bookmark
    assert bookmark.number <= stop
    assert contents(schedule.batches(bookmark.number, bookmark)) == contents(whole[bookmark.number :])


@settings(max_examples=40)
@given(size=st.integers(1, 300), block_clips=st.integers(1, 30), window_blocks=st.integers(1, 6))
def test_an_epoch_has_each_clip_once_and_only_wanted_blocks(size, block_clips, window_blocks):
    lengths = draw_lengths(size)
    corpus = blocked(lengths, block_clips, window_blocks)
    batches = list(StreamedSchedule([corpus], None, Batching(40, step_batches=3), epochs=1))
    assert sorted(np.concatenate([batch.rows for batch in batches])) == list(range(size))
    assert len(batches) % 3 == 0
    for batch in batches:
        assert len(batch.wanted[0]) <= 2 * window_blocks
        assert lengths[batch.rows].max(initial=0) * len(batch.rows) <= 40


def test_resuming_loads_no_earlier_window():
    loaded = []
    schedule = StreamedSchedule(
        [blocked(draw_lengths(2000), 10, 10, loaded=loaded)], None, Batching(40), max_steps=900
    )
    bookmark = list(schedule)[-1].bookmark
    loaded.clear()
    next(schedule.batches(bookmark.number, bookmark))
    assert len(loaded) <= 2


def test_shards_sorted_by_length_give_even_batches_and_shares():
    lengths = np.sort(draw_lengths(100_000))
    corpora = [blocked(lengths, 100, 128), blocked(draw_lengths(500), 100, 128, len(lengths))]
    batches = list(StreamedSchedule(corpora, [0.8, 0.2], Batching(200), epochs=1))
    for part in np.array_split(np.arange(len(batches)), 20):
        rows = np.concatenate([batches[number].rows for number in part])
        assert np.mean(rows >= len(lengths)) == pytest.approx(0.2, abs=0.02)
        assert lengths[rows[rows < len(lengths)]].mean() == pytest.approx(lengths.mean(), rel=0.15)
    own = [lengths[batch.rows] for batch in batches if batch.rows[0] < len(lengths)]
    assert sum(map(sum, own)) / sum(max(batch) * len(batch) for batch in own) > 0.97


def test_every_pass_has_other_windows_and_none_is_overfull():
    corpus = replace(blocked(draw_lengths(3000), 10, 1), costs=np.random.default_rng(0).uniform(0, 0.2, 300))
    first, second = ([window.places for window in corpus.windows(0, number)] for number in (0, 1))
    assert not {frozenset(window) for window in first} & {frozenset(window) for window in second}
    assert all(corpus.costs[window].sum() <= 1 for window in first)


def large_shards(lengths, shards, window_shards):
    """Return shards that each hold equally many seconds, as tars of one size do."""
    edges = np.unique(lengths.cumsum() // (lengths.sum() * 1.0001 / shards), return_index=True)[1]
    seconds = np.add.reduceat(lengths, edges)
    corpus = in_blocks(lengths, edges)
    return replace(corpus, costs=seconds / seconds.max() / window_shards)


def test_large_tars_that_are_sorted_by_length_drift_by_under_a_tenth():
    lengths = np.sort(draw_lengths(100_000))
    corpus = large_shards(lengths, 137, 5)
    for own, is_even in ((corpus, True), (replace(corpus, block_clips=None), False)):
        batches = [lengths[batch.rows] for batch in StreamedSchedule([own], None, Batching(200), epochs=1)]
        assert (describe_batches(batches)["drift"] < 0.1) == is_even


@settings(max_examples=25)
@given(
    size=st.integers(50, 900),
    shards=st.integers(2, 40),
    window_shards=st.integers(1, 6),
    stop=st.integers(0, 59),
)
def test_interleaved_shards_give_each_clip_once_fit_the_cache_and_resume(size, shards, window_shards, stop):
    corpus = large_shards(np.sort(draw_lengths(size)), shards, window_shards)
    batches = list(StreamedSchedule([corpus], None, Batching(40), epochs=1))
    assert sorted(np.concatenate([batch.rows for batch in batches])) == list(range(size))
    assert max(corpus.costs[batch.wanted[0]].sum() for batch in batches) <= 3.2
    schedule = StreamedSchedule([corpus], None, Batching(40), max_steps=60)
    whole = list(schedule)
    bookmark = whole[stop].bookmark
    assert contents(schedule.batches(bookmark.number, bookmark)) == contents(whole[bookmark.number :])
