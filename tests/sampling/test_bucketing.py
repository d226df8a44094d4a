import doctest
import math
from itertools import chain, pairwise

import numpy as np
import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from benchmarks.bucketing import measure, read_lengths
from klaam_pipeline import BucketBatchSampler, InputError
from klaam_pipeline.sampling import bucketing

LENGTHS = np.random.default_rng(0).lognormal(1.3, 0.7, 3000).clip(0.5, 30)


def batches_of(sampler, epoch):
    sampler.set_epoch(epoch)
    return list(sampler)


def test_sampler_docstring_example():
    failed, attempted = doctest.testmod(bucketing)
    assert attempted > 0
    assert failed == 0


@given(
    seconds=st.lists(st.floats(0.01, 30) | st.sampled_from([0.1, 10, 30]), min_size=1, max_size=120),
    budget=st.floats(30, 300),
    world_size=st.integers(1, 8),
    grouped=st.booleans(),
    max_clips=st.none() | st.integers(1, 9),
    epoch=st.integers(0, 50),
)
def test_sampler_yields_each_clip_once_within_the_budget(
    seconds, budget, world_size, grouped, max_clips, epoch
):
    try:
        sampler = BucketBatchSampler(
            seconds, budget, world_size=world_size, group_by_length=grouped, max_clips=max_clips
        )
    except InputError:
        fewest = len(BucketBatchSampler(seconds, budget, max_clips=max_clips))
        assert math.ceil(fewest / world_size) * world_size > len(seconds)
        reject()
    batches = batches_of(sampler, epoch)
    assert sorted(chain.from_iterable(batches)) == list(range(len(seconds)))
    assert len(batches) == len(sampler)
    assert len(batches) % world_size == 0
    for batch in batches:
        assert max(seconds[row] for row in batch) * len(batch) <= budget
    assert max(map(len, batches)) <= (max_clips or len(seconds))


def test_sampler_depends_on_lengths_seed_and_epoch_alone():
    sampler = BucketBatchSampler(LENGTHS, 60, seed=1)
    first = batches_of(sampler, 3)
    assert first == list(sampler)
    assert first == batches_of(BucketBatchSampler(iter(LENGTHS.tolist()), 60, seed=1), 3)
    assert first != batches_of(BucketBatchSampler(LENGTHS, 60, seed=2), 3)


@pytest.mark.parametrize("seconds", [LENGTHS, LENGTHS[:300], [5.0] * 300])
def test_sampler_gives_batches_new_members_in_every_epoch(seconds):
    sampler = BucketBatchSampler(seconds, 100)
    epochs = [set(map(frozenset, batches_of(sampler, epoch))) for epoch in range(10)]
    for earlier, later in pairwise(epochs):
        assert len(earlier & later) < len(sampler) / 4


def test_sampler_without_group_by_length_mixes_lengths():
    sampler = BucketBatchSampler(LENGTHS, 200, group_by_length=False)
    for epoch in range(10):
        padded_seconds = sum(LENGTHS[rows].max() * len(rows) for rows in batches_of(sampler, epoch))
        assert padded_seconds > 2 * LENGTHS.sum()


@pytest.mark.parametrize(
    ("seconds", "settings", "message"),
    [
        ([], {}, "no clip lengths"),
        ([1, float("nan")], {}, r"seconds\[1\] is nan"),
        ([1, 0], {}, r"seconds\[1\] is 0"),
        ([1, 25], {}, "longest clip lasts 25 s"),
        ([1, 2], {"world_size": 3}, "among 3 ranks"),
        ([1, 2], {"world_size": 0}, "world_size is 0"),
        ([1, 2], {"max_clips": 0}, "max_clips is 0"),
        ([1, 2], {"seed": -1}, "seed is -1"),
    ],
)
def test_sampler_refuses_bad_input(seconds, settings, message):
    with pytest.raises(InputError, match=message):
        BucketBatchSampler(seconds, 20, **settings)


@pytest.mark.parametrize("seed", range(3))
def test_sampler_meets_its_padding_targets_on_real_lengths(real_data, seed):
    figures = measure(read_lengths(real_data / "durations"), seed, epoch=seed)
    assert figures["padding"] <= 0.015
    assert figures["fill"] >= 0.95
    assert figures["peak"] <= 1
    assert figures["drift"] <= 0.15
    assert figures["waiting"] <= 0.03
