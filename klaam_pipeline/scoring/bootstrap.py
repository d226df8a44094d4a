"""Confidence intervals and significance tests for error rates."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

RESAMPLES = 1_000
PERMUTATIONS = 10_000
_MAX_DRAWS_AT_ONCE = 100_000  # bounds the memory
_SEED = 0  # the same files always give the same result

# Shape (utterances, rates, 2). The last axis holds the errors, then the reference's length.
CountTable = NDArray[np.float64]


def rates(totals: NDArray[np.float64]) -> NDArray[np.float64]:
    """Divide errors by reference lengths, which the last axis holds."""
    return totals[..., 0] / np.maximum(totals[..., 1], 1)


def resample(counts: CountTable) -> NDArray[np.float64]:
    """Return the rates of test sets drawn from the utterances with replacement, as (RESAMPLES, rates)."""
    rng = np.random.default_rng(_SEED)
    utterances = len(counts)
    chunk_count = min(math.ceil(RESAMPLES * utterances / _MAX_DRAWS_AT_ONCE), RESAMPLES)
    totals = []
    for chunk in np.array_split(np.arange(RESAMPLES), chunk_count):
        rows = rng.integers(utterances, size=(len(chunk), utterances))
        totals.append(counts[rows].sum(axis=1))
    return rates(np.concatenate(totals))


def resampled_weights(utterances: int) -> Iterator[NDArray[np.float64]]:
    """Yield how many times each utterance is in each of the test sets that are drawn with replacement."""
    rng = np.random.default_rng(_SEED)
    for _ in range(RESAMPLES):
        yield np.bincount(rng.integers(utterances, size=utterances), minlength=utterances).astype(np.float64)


def interval(resampled: NDArray[np.float64]) -> list[float]:
    """Return the ends of the middle 95% of resampled rates."""
    return np.percentile(resampled, [2.5, 97.5]).tolist()


def p_value(two_systems: CountTable) -> float:
    """Return the two-sided p-value of a paired permutation test between two systems' rates.

    Each permutation swaps the systems' counts on a random half of the utterances.
    """
    rng = np.random.default_rng(_SEED)
    totals = two_systems.sum(axis=0)
    differs = (two_systems[:, 0] != two_systems[:, 1]).any(axis=1)
    # What swapping each utterance adds to the four totals.
    swap_effects = (two_systems[:, ::-1] - two_systems)[differs].reshape(-1, 4)
    changes = [(rng.random(len(swap_effects)) < 0.5) @ swap_effects for _ in range(PERMUTATIONS)]
    permuted_totals = np.reshape(changes, (-1, 2, 2)) + totals
    observed_difference = np.abs(np.diff(rates(totals)))
    permuted_differences = np.abs(np.diff(rates(permuted_totals)))
    as_extreme = int((permuted_differences >= observed_difference - 1e-12).sum())
    return (as_extreme + 1) / (PERMUTATIONS + 1)
