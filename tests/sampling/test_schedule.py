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


def row_lists_of(schedule):
    return [batch.rows.tolist() for batch in schedule]


@pytest.mark.parametrize("mix_by", ["clips", "seconds"])
@pytest.mark.parametrize("max_steps", [None, 150])
def test_schedule_shares_hold_in_every_quarter(mix_by, max_steps):
    shares = [0.5, 0.3, 0.2]
    schedule = Schedule(CORPORA, shares, Batching(60, step_batches=4), mix_by=mix_by, max_steps=max_steps)
    batches = rows_of(schedule)
    for quarter in np.array_split(np.arange(len(batches)), 4):
        rows = np.concatenate([batches[number] for number in quarter])
        weights = schedule.lengths[rows] if mix_by == "seconds" else None
        drawn = np.bincount(schedule.corpus_of_row[rows], weights)
        assert drawn / drawn.sum() == pytest.approx(shares, abs=0.02)


@settings(max_examples=40)
@given(
    sizes=st.lists(st.integers(1, 60), min_size=2, max_size=3),
    world_size=st.integers(1, 4),
    accumulation=st.integers(1, 3),
    seed=st.integers(0, 99),
)
def test_schedule_repeats_no_clip_before_its_corpus_is_exhausted(sizes, world_size, accumulation, seed):
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet([5] * len(sizes)).tolist()
    corpora = [rng.uniform(1, 10, size) for size in sizes]
    batching = Batching(20, seed=seed, step_batches=world_size * accumulation)
    schedule = Schedule(corpora, shares, batching, epochs=2)
    batches = rows_of(schedule)
    assert len(batches) == len(schedule)
    assert len(batches) == schedule.steps * world_size * accumulation
    rows = np.concatenate(batches)
    for corpus, size in enumerate(sizes):
        corpus_rows = rows[schedule.corpus_of_row[rows] == corpus]
        assert len(corpus_rows) >= 2 * size
        for start in range(0, len(corpus_rows), size):
            one_pass = corpus_rows[start : start + size]
            assert len(set(one_pass)) == len(one_pass)


@pytest.mark.parametrize("step_batches", [1, 3, 64])
def test_schedule_of_pooled_corpora_mixes_batches_and_has_each_clip_once_an_epoch(step_batches):
    schedule = Schedule(CORPORA, None, Batching(60, step_batches=step_batches), epochs=2)
    assert set(np.bincount(np.concatenate(rows_of(schedule)))) == {2}
    assert schedule.steps == math.ceil(2 * schedule.steps_per_epoch)
    assert any(len(set(schedule.corpus_of_row[rows])) > 1 for rows in rows_of(schedule))


@pytest.mark.parametrize("shares", [None, [0.5, 0.3, 0.2]])
def test_schedule_for_more_ranks_adds_only_empty_batches_at_the_end(shares):
    one_rank = row_lists_of(Schedule(CORPORA, shares, Batching(60, step_batches=1)))
    many_ranks = row_lists_of(Schedule(CORPORA, shares, Batching(60, step_batches=37)))
    empty_batches = [[]] * (-len(one_rank) % 37)
    assert many_ranks == one_rank + empty_batches


def test_schedule_of_a_longer_run_begins_like_a_shorter_one():
    short = row_lists_of(Schedule(CORPORA, [0.5, 0.5, 0], Batching(60), max_steps=50))
    long = row_lists_of(Schedule(CORPORA, [0.5, 0.5, 0], Batching(60), max_steps=900))
    assert short == long[:50]
    assert max(map(max, long)) < 10_000  # the corpus with no share is never drawn


@settings(max_examples=30)
@given(seed=st.integers(0, 99), budget=st.floats(20, 80))
def test_schedule_keeps_the_budget_under_speed_perturbation(seed, budget):
    lengths = np.random.default_rng(seed).uniform(1, 20, 200)
    fastest = np.where(np.arange(200) % 2, 1.0, 1.25)
    batching = Batching(budget, seed=seed, speeds=(0.8, 1.0, 1.25))
    batches = list(Schedule([lengths], None, batching, fastest=fastest, epochs=2))
    for batch in batches:
        assert (lengths[batch.rows] / batch.speeds).max() * len(batch.rows) <= budget
    rows = np.concatenate([batch.rows for batch in batches])
    speeds = np.concatenate([batch.speeds for batch in batches])
    assert (speeds <= fastest[rows]).all()
    assert set(speeds) == {0.8, 1.0, 1.25}
    first_speeds, second_speeds = speeds[rows.argsort(kind="stable")].reshape(200, 2).T
    assert (first_speeds != second_speeds).mean() > 0.3
