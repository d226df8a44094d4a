"""The metrics of predicted labels, overall and by group."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline.scoring import bootstrap
from klaam_pipeline.scoring.groups import group_columns
from klaam_pipeline.scoring.metrics_schema import FORMAT_VERSION

RATE_NAMES = {
    "accuracy": "accuracy",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "cavg": "Cavg",
}
MAX_CLASSES = 5_000
_LENGTH_GROUPS = ("under 5 s", "5 to 20 s", "over 20 s")  # as ADI-17 has them
_Z = 1.959964  # of a 95% interval

Results = dict[str, Any]  # the keys of ClassificationMetrics, unchecked
Weights = NDArray[np.float64]  # how many times each clip counts


@dataclass(frozen=True, slots=True, kw_only=True)
class Prediction:
    """A clip's predicted label, with its right one and what it can be grouped by."""

    id: str
    label: str | None  # None where the system gave none
    reference: str
    probabilities: dict[str, float] | None = None
    corpus: str = ""
    speaker: str = ""
    recording: str = ""
    seconds: float | None = None
    groups: dict[str, str] = field(default_factory=dict)  # its value of each column of group_by


class LabelScores:
    """The predictions for a test set, from which all rates are computed.

    Precision, recall and F1 are means over the classes that are some clip's reference or prediction.
    """

    def __init__(self, predictions: Sequence[Prediction]) -> None:
        self.predictions = predictions
        predicted = {row.label for row in predictions if row.label is not None}
        self.labels = sorted({row.reference for row in predictions} | predicted)
        numbers = {label: number for number, label in enumerate([*self.labels, None])}
        self._references = np.array([numbers[row.reference] for row in predictions])
        self._predicted = np.array([numbers[row.label] for row in predictions])
        self._detection_costs = _detection_costs(predictions)

    def rates(self, weights: Weights | None = None) -> dict[str, float]:
        """Return the overall rates. Cavg needs probabilities, and references of two classes or more."""
        weights = np.ones(len(self.predictions)) if weights is None else weights
        hits, references, predicted = self._counts(weights)
        occurs = references + predicted > 0
        rates = {"accuracy": hits.sum() / weights.sum()}
        for name, values in _class_rates(hits, references, predicted).items():
            rates[name] = values[occurs].mean()
        if self._detection_costs is not None:
            costs = np.bincount(self._references, weights * self._detection_costs, len(self.labels))
            rates["cavg"] = (costs[references > 0] / references[references > 0]).mean()
        return {name: float(rate) for name, rate in rates.items()}

    def results(self) -> Results:
        """Return what metrics.json holds."""
        clips = len(self.predictions)
        results: Results = {"format_version": FORMAT_VERSION, "task": "classification", **self.rates()}
        if clips > 1:
            units = bootstrap.Units.of(self.predictions)
            results["resampled"] = units.name
            draws = bootstrap.resampled_weights(len(units))
            resampled = [self.rates(weights[units.numbers]) for weights in draws]
            for name in resampled[0]:
                results[f"{name}_interval"] = bootstrap.interval(
                    np.array([rates[name] for rates in resampled])
                )
        results |= _accuracy(self.predictions)
        results["largest_class_share"] = float(np.bincount(self._references).max() / clips)
        results["labels"] = self.labels
        results["confusion"] = self._confusion()
        results["per_label"] = self._per_label()
        results["by_corpus"] = self._by_group(lambda row: row.corpus)
        results["by_speaker"] = self._by_group(lambda row: row.speaker)
        results["by_length"] = self._by_group(_length_group, sort_key=_LENGTH_GROUPS.index)
        for column in group_columns(row.groups for row in self.predictions):
            results.setdefault("group_by", []).append(column)
            results[f"by_{column}"] = self._by_group(partial(_value_of, column))
        return results

    def _counts(self, weights: Weights) -> tuple[Weights, Weights, Weights]:
        """Return each class's hits, references and predictions."""
        classes = len(self.labels)
        hits = np.bincount(self._references, weights * (self._references == self._predicted), classes)
        references = np.bincount(self._references, weights, classes)
        predicted = np.bincount(self._predicted, weights, classes)[:classes]
        return hits.astype(float), references.astype(float), predicted.astype(float)

    def _confusion(self) -> list[list[int]]:
        """Return the clips of each reference, in rows, that got each label, in columns."""
        confusion = np.zeros((len(self.labels), len(self.labels) + 1), int)
        np.add.at(confusion, (self._references, self._predicted), 1)
        return confusion[:, :-1].tolist()

    def _per_label(self) -> Results:
        hits, references, predicted = self._counts(np.ones(len(self.predictions)))
        rates = _class_rates(hits, references, predicted)
        return {
            label: {"utterances": int(references[number])}
            | {name: float(values[number]) for name, values in rates.items()}
            for number, label in enumerate(self.labels)
        }

    def _by_group(
        self, group_of: Callable[[Prediction], str], sort_key: Callable[[str], Any] = str
    ) -> Results:
        groups = defaultdict(list)
        for row in self.predictions:
            groups[group_of(row)].append(row)
        groups.pop("", None)
        return {name: _accuracy(groups[name]) for name in sorted(groups, key=sort_key)}


def wilson_interval(hits: int, trials: int) -> list[float]:
    """Return the 95% interval of a proportion. Unlike a bootstrap's, it has a width where all are hits."""
    centre = (hits + _Z**2 / 2) / (trials + _Z**2)
    margin = _Z * math.sqrt(hits * (trials - hits) / trials + _Z**2 / 4) / (trials + _Z**2)
    return [max(centre - margin, 0.0), min(centre + margin, 1.0)]


def _accuracy(predictions: Sequence[Prediction]) -> Results:
    is_hit = [row.label == row.reference for row in predictions]
    low, high = wilson_interval(sum(is_hit), len(predictions))
    units = bootstrap.Units.of(predictions)
    if len(units) < len(predictions):  # Wilson takes the clips for independent
        counts = units.add_up(np.array([[(hit, 1)] for hit in is_hit], np.float64))
        unit_low, unit_high = bootstrap.interval(bootstrap.resample(counts))
        low, high = min(low, unit_low), max(high, unit_high)
    accuracy = sum(is_hit) / len(predictions)
    return {"utterances": len(predictions), "accuracy": accuracy, "accuracy_interval": [low, high]}


def _class_rates(hits: Weights, references: Weights, predicted: Weights) -> dict[str, Weights]:
    return {
        "precision": hits / np.maximum(predicted, 1),
        "recall": hits / np.maximum(references, 1),
        "f1": 2 * hits / np.maximum(references + predicted, 1),
    }


def _detection_costs(predictions: Sequence[Prediction]) -> Weights | None:
    """Return each clip's part in Cavg: a miss of its own class, and the share of the others that it sets off.

    A class is accepted where its probability is over the mean of the others'.
    """
    classes = {row.reference for row in predictions}
    answered = [row for row in predictions if row.label is not None]
    if len(classes) < 2 or not answered or not all(row.probabilities for row in answered):
        return None
    costs = []
    for row in predictions:
        probabilities = row.probabilities or {}
        threshold = sum(probabilities.values()) / max(len(probabilities), 1)
        accepted = classes.intersection(label for label, value in probabilities.items() if value > threshold)
        false_alarms = len(accepted - {row.reference}) / (len(classes) - 1)
        costs.append(false_alarms if row.reference in accepted else false_alarms + 1)
    return np.array(costs)


def _value_of(column: str, row: Prediction) -> str:
    return row.groups.get(column, "")


def _length_group(row: Prediction) -> str:
    if row.seconds is None:
        return ""
    short, medium, long = _LENGTH_GROUPS
    if row.seconds < 5:
        return short
    return medium if row.seconds <= 20 else long
