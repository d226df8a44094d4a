"""Confidence intervals and significance tests for error rates."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline.scoring.metrics_schema import RateComparison
from klaam_pipeline.scoring.utterances import Utterance

MIN_UNITS = 10
RESAMPLES = 1_000
PERMUTATIONS = 10_000
_MAX_DRAWS_AT_ONCE = 100_000  # bounds the memory
_SEED = 0  # the same files always give the same result

# Shape (utterances or units, rates, 2). The last axis holds the errors, then the reference's length.
CountTable = NDArray[np.float64]


@dataclass(frozen=True)
class Units:
    """What is drawn whole when a test set is resampled, since its utterances err together."""

    name: str  # "speakers", "recordings" or "clips"
    numbers: NDArray[np.intp]  # the unit of each utterance, from 0

    @classmethod
    def of(cls, utterances: Sequence[Utterance]) -> "Units":
        """Return the speakers or else the recordings, if there are enough, and otherwise the clips."""
        speakers = [row.speaker and (row.corpus, "speaker", row.speaker) for row in utterances]
        recordings = [row.recording and (row.corpus, "recording", row.recording) for row in utterances]
        voices = [speaker or recording for speaker, recording in zip(speakers, recordings, strict=True)]
        for name, keys in [("speakers", voices if any(speakers) else []), ("recordings", recordings)]:
            known = list(filter(None, keys))
            if MIN_UNITS <= len(set(known)) < len(known):
                numbers: dict[object, int] = {}
                return cls(
                    name,
                    np.array([numbers.setdefault(key or row, len(numbers)) for row, key in enumerate(keys)]),
                )
        has_own_speakers = all(speakers) and len(set(speakers)) >= MIN_UNITS
        return cls("speakers" if has_own_speakers else "clips", np.arange(len(utterances)))

    def __len__(self) -> int:
        return int(self.numbers.max()) + 1

    def add_up(self, counts: CountTable) -> CountTable:
        """Return a table that has a row for each unit, from one that has a row for each utterance."""
        totals = np.zeros((len(self), *counts.shape[1:]))
        np.add.at(totals, self.numbers, counts)
        return totals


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


def compare_pair(two_systems: CountTable, *, with_p_value: bool = True) -> RateComparison:
    """Return the second system's rate, and how far and how surely it is from the first's."""
    first_rate, second_rate = rates(two_systems.sum(axis=0)).tolist()
    comparison = {
        "other": second_rate,
        "difference": second_rate - first_rate,
        "interval": interval(np.diff(resample(two_systems))),
    }
    if with_p_value:
        comparison["p_value"] = p_value(two_systems)
    return cast(RateComparison, comparison)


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
