import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline.frames import count_windows, place_windows
from klaam_pipeline.sampling.schedule import Batching, Schedule


def one_class_each(sizes, shares, batching, **options):
    """Corpora of one class each, whose lengths do not overlap."""
    rng = np.random.default_rng(0)
    corpora = [rng.uniform(1 + 3 * number, 3 + 3 * number, size) for number, size in enumerate(sizes)]
    labels = np.repeat(np.arange(len(sizes)), sizes)
    return Schedule(corpora, shares, batching, labels=labels, **options)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    ("sizes", "shares"),
    [((900, 40), (0.5, 0.5)), ((700, 300), None), ((30, 30, 2000), (0.8, 0.1, 0.1)), ((11, 12), None)],
)
def test_every_batch_mixes_labels_and_the_shares_hold(sizes, shares, seed):
    schedule = one_class_each(sizes, shares, Batching(60, seed=seed, speeds=(0.9, 1.1)), epochs=2)
    batches = list(schedule)
    assert all(len(set(schedule.corpus_of_row[batch.rows])) > 1 for batch in batches)
    assert all(
        (schedule.lengths[batch.rows] / batch.speeds).max() * len(batch.rows) <= 60 for batch in batches
    )
    drawn = np.bincount(schedule.corpus_of_row[np.concatenate([batch.rows for batch in batches])])
    assert drawn / drawn.sum() == pytest.approx(shares or np.divide(sizes, sum(sizes)), abs=0.01)


@given(
    st.lists(st.integers(1, 60), min_size=1, max_size=3), st.integers(9, 90), st.none() | st.integers(1, 9)
)
def test_a_pooled_epoch_has_each_clip_once(sizes, batch_seconds, max_clips):
    schedule = one_class_each(sizes, None, Batching(batch_seconds, max_clips=max_clips))
    batches = [batch.rows.tolist() for batch in schedule]
    assert sorted(row for rows in batches for row in rows) == list(range(sum(sizes)))
    assert max(map(len, batches)) <= (max_clips or sum(sizes))


def test_a_corpus_with_no_share_is_never_drawn():
    schedule = one_class_each((20, 20, 20), (0.5, 0, 0.5), Batching(40), max_steps=30)
    assert set(schedule.corpus_of_row[np.concatenate([batch.rows for batch in schedule])]) == {0, 2}


@given(st.lists(st.integers(1, 50), min_size=1, max_size=5), st.integers(1, 20))
def test_windows_cover_each_clip_and_stay_inside_it(samples, window):
    clips, starts, weights = place_windows(np.array(samples), window)
    assert np.bincount(clips).tolist() == count_windows(np.array(samples), window).tolist()
    assert np.bincount(clips, weights) == pytest.approx(1)
    for clip, length in enumerate(samples):
        covered = {start + step for start in starts[clips == clip] for step in range(min(window, length))}
        assert covered == set(range(length))
