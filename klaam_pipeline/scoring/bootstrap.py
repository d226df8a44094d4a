"""How far a rate can be trusted. Each table is (utterances, rates, 2): errors, then reference lengths."""

import math

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 1_000
SHUFFLES = 10_000
_DRAWS_AT_ONCE = 100_000
_SEED = 0  # the same files always give the same result

Table = NDArray[np.float64]


def rates(sums: Table) -> Table:
    return sums[..., 0] / np.maximum(sums[..., 1], 1)


def resample(table: Table) -> Table:
    """(RESAMPLES, rates), from utterances drawn with replacement."""
    rng, count = np.random.default_rng(_SEED), len(table)
    rounds = np.array_split(
        np.arange(RESAMPLES), min(math.ceil(RESAMPLES * count / _DRAWS_AT_ONCE), RESAMPLES)
    )
    return rates(
        np.concatenate([table[rng.integers(count, size=(len(own), count))].sum(axis=1) for own in rounds])
    )


def interval(resampled: Table) -> list[float]:
    """The middle 95%."""
    return np.percentile(resampled, [2.5, 97.5]).tolist()


def p_value(pair: Table) -> float:
    """The chance of two rates this far apart, if for each utterance the two systems were interchangeable."""
    rng, sums = np.random.default_rng(_SEED), pair.sum(axis=0)
    swaps = (pair[:, ::-1] - pair)[(pair[:, 0] != pair[:, 1]).any(axis=1)].reshape(-1, 4)
    shuffled = (
        np.reshape([(rng.random(len(swaps)) < 0.5) @ swaps for _ in range(SHUFFLES)], (-1, 2, 2)) + sums
    )
    as_far = np.abs(np.diff(rates(shuffled))) >= np.abs(np.diff(rates(sums))) - 1e-12
    return (int(as_far.sum()) + 1) / (SHUFFLES + 1)
