from collections import Counter

import numpy as np
import pytest
from datasets import Dataset

from klaam_pipeline import BucketBatchSampler, InputError, interleave


def corpus(name, size, seconds):
    ids = [f"{name}{number}" for number in range(size)]
    return Dataset.from_dict({"id": ids, "corpus": [name] * size, "seconds": [seconds] * size})


LARGE = corpus("large", 9000, 2.0)
SMALL = corpus("small", 700, 18.0)


def test_shares_hold_along_the_rows_and_after_bucketing():
    mix = interleave([LARGE, SMALL], probabilities=[0.7, 0.3])
    is_small = np.array(mix["corpus"][:]) == "small"
    assert [part.mean() for part in np.array_split(is_small, 40)] == pytest.approx([0.3] * 40, abs=0.005)
    batches = list(BucketBatchSampler(mix["seconds"], batch_seconds=200, seed=0, world_size=8))
    for quarter in np.array_split(np.arange(len(batches)), 4):
        rows = np.concatenate([batches[number] for number in quarter])
        assert is_small[rows].mean() == pytest.approx(0.3, abs=0.02)


def test_each_corpus_is_walked_on_across_epochs():
    ids = [id for epoch in range(3) for id in interleave([LARGE, SMALL], [0.7, 0.3], epoch=epoch)["id"][:]]
    for name, size in (("large", 9000), ("small", 700)):
        corpus_ids = [id for id in ids if id.startswith(name)]
        passes = [tuple(corpus_ids[first : first + size]) for first in range(0, len(corpus_ids), size)]
        assert all(len(set(one_pass)) == len(one_pass) for one_pass in passes)
        assert len(set(passes)) == len(passes) >= 3


def test_shares_of_seconds():
    counts = Counter(interleave([LARGE, SMALL], [0.5, 0.5], mix_by="seconds")["corpus"][:])
    assert counts == {"large": 9000, "small": 1000}


@pytest.mark.parametrize(("temperature", "small"), [(None, 700), (1, 700), (2, 2510), (1e9, 9000)])
def test_pooling_and_temperature(temperature, small):
    mix = interleave([LARGE, SMALL], temperature=temperature)
    assert Counter(mix["corpus"][:]) == {"large": 9000, "small": small}
    assert len(set(mix["id"][:])) == 9700


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"probabilities": [0.7, 0.7]}, "add up to 1"),
        ({"probabilities": [1.5, -0.5]}, "0 or more"),
        ({"probabilities": [float("nan"), 1]}, "add up to 1"),
        ({"probabilities": [1]}, "1 probabilities for 2"),
        ({"probabilities": [1e-9, 1]}, "over the limit"),
        ({"probabilities": [0.5, 0.5], "temperature": 2}, "keep one"),
        ({"temperature": 0}, "temperature is 0"),
        ({"mix_by": "hours"}, "clips, seconds"),
    ],
)
def test_interleave_refuses_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        interleave([LARGE, SMALL], **settings)
