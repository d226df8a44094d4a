import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from klaam_pipeline.sampling.schedule import Batching, Schedule

RNG = np.random.default_rng(0)
CORPORA = [RNG.uniform(1, 6, 9000), RNG.uniform(4, 20, 1000), RNG.uniform(1, 20, 150)]


def rows_of(schedule):
    return [batch.rows for batch in schedule]


@pytest.mark.parametrize("mix_by", ["clips", "seconds"])
@pytest.mark.parametrize("max_steps", [None, 150])
def test_shares_hold_in_every_quarter(mix_by, max_steps):
    shares = [0.5, 0.3, 0.2]
    schedule = Schedule(CORPORA, shares, Batching(60, step_batches=4), mix_by=mix_by, max_steps=max_steps)
    batches = rows_of(schedule)
    for quarter in np.array_split(np.arange(len(batches)), 4):
        rows = np.concatenate([batches[number] for number in quarter])
        drawn = np.bincount(
            schedule.corpus_of_row[rows], schedule.lengths[rows] if mix_by == "seconds" else None
        )
        assert drawn / drawn.sum() == pytest.approx(shares, abs=0.02)


@settings(max_examples=40)
@given(
    st.lists(st.integers(1, 60), min_size=2, max_size=3),
    st.integers(1, 4),
    st.integers(1, 3),
    st.integers(0, 99),
)
def test_no_clip_repeats_before_its_corpus_has_been_seen_whole(sizes, world_size, accumulation, seed):
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet([5] * len(sizes)).tolist()
    corpora = [rng.uniform(1, 10, size) for size in sizes]
    schedule = Schedule(corpora, shares, Batching(20, seed, world_size * accumulation), epochs=2)
    batches = rows_of(schedule)
    assert len(batches) == len(schedule) == schedule.steps * world_size * accumulation
    rows = np.concatenate(batches)
    for corpus, size in enumerate(sizes):
        own = rows[schedule.corpus_of_row[rows] == corpus]
        assert len(own) >= 2 * size
        for first in range(0, len(own), size):
            assert len(set(own[first : first + size])) == len(own[first : first + size])


@pytest.mark.parametrize("step_batches", [1, 3, 64])
def test_pooled_corpora_share_batches_and_each_clip_is_seen_once_an_epoch(step_batches):
    schedule = Schedule(CORPORA, None, Batching(60, step_batches=step_batches), epochs=2)
    assert set(np.bincount(np.concatenate(rows_of(schedule)))) == {2}
    assert schedule.steps == math.ceil(2 * schedule.steps_per_epoch)
    assert any(len(set(schedule.corpus_of_row[rows])) > 1 for rows in rows_of(schedule))


@pytest.mark.parametrize("shares", [None, [0.5, 0.3, 0.2]])
def test_more_ranks_add_nothing_but_empty_batches_at_the_end(shares):
    one, many = (
        [rows.tolist() for rows in rows_of(Schedule(CORPORA, shares, Batching(60, step_batches=count)))]
        for count in (1, 37)
    )
    assert many == one + [[]] * (-len(one) % 37)


def test_a_longer_run_begins_like_a_shorter_one():
    short, long = (Schedule(CORPORA, [0.5, 0.5, 0], Batching(60), max_steps=steps) for steps in (50, 900))
    assert [rows.tolist() for rows in rows_of(short)] == [rows.tolist() for rows in rows_of(long)][:50]
    assert max(rows.max() for rows in rows_of(long)) < 10_000


@settings(max_examples=30)
@given(st.integers(0, 99), st.floats(20, 80))
def test_the_budget_holds_for_the_lengths_as_played(seed, budget):
    lengths = np.random.default_rng(seed).uniform(1, 20, 200)
    fastest = np.where(np.arange(200) % 2, 1.0, 1.25)
    batching = Batching(budget, seed, speeds=(0.8, 1.0, 1.25))
    batches = list(Schedule([lengths], None, batching, fastest=fastest, epochs=2))
    assert all((lengths[b.rows] / b.speeds).max() * len(b.rows) <= budget for b in batches)
    rows, speeds = np.concatenate([b.rows for b in batches]), np.concatenate([b.speeds for b in batches])
    assert (speeds <= fastest[rows]).all()
    assert set(speeds) == {0.8, 1.0, 1.25}
    first, second = speeds[rows.argsort(kind="stable")].reshape(200, 2).T
    assert (first != second).mean() > 0.3
