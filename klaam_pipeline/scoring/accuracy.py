"""The metrics of predicted labels, overall and by group."""

import heapq
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline.scoring import bootstrap
from klaam_pipeline.scoring.metrics_schema import FORMAT_VERSION
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.summary import describe_accuracy
from klaam_pipeline.scoring.utterances import LengthGroups, Results, Row, TaskScores, Utterance, by_groups

MAX_CLASSES = 5_000

# As ADI-17 has them.
LABEL_LENGTHS = LengthGroups((5, math.nextafter(20, math.inf)), ("under 5 s", "5 to 20 s", "over 20 s"))
_CLASSES_SHOWN = 20
_Z = 1.959964  # of a 95% interval

Weights = NDArray[np.float64]  # how many times each clip counts


class LabelScores(TaskScores):
    """The predictions for a test set, from which all rates are computed.

    Precision, recall and F1 are means over the classes that are some clip's reference or prediction.
    """

    main_rates = ("accuracy",)
    lengths = LABEL_LENGTHS
    max_played_seconds = 30  # keeps the report small
    template = "labels.html"
    loss_title = "Cross-entropy per clip"
    curves_title = "Dev accuracy"
    curves: ClassVar = {"accuracy": "accuracy", "f1": "F1"}

    def __init__(self, predictions: Sequence[Utterance], rules: ScoringRules | None = None) -> None:
        self.utterances = predictions
        predicted = {row.label for row in predictions if row.label is not None}
        self.labels = sorted({row.reference for row in predictions} | predicted)
        numbers = {label: number for number, label in enumerate([*self.labels, None])}
        self._references = np.array([numbers[row.reference] for row in predictions])
        self._predicted = np.array([numbers[row.label] for row in predictions])
        self._detection_costs = _detection_costs(predictions)

    def rates(self, weights: Weights | None = None) -> dict[str, float]:
        """Return the overall rates. Cavg needs probabilities, and references of two classes or more."""
        weights = np.ones(len(self.utterances)) if weights is None else weights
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
        clips = len(self.utterances)
        results: Results = {"format_version": FORMAT_VERSION, "task": "classification", **self.rates()}
        if clips > 1:
            units = bootstrap.Units.of(self.utterances)
            results["resampled"] = units.name
            draws = bootstrap.resampled_weights(len(units))
            resampled = [self.rates(weights[units.numbers]) for weights in draws]
            for name in resampled[0]:
                results[f"{name}_interval"] = bootstrap.interval(
                    np.array([rates[name] for rates in resampled])
                )
        results |= _accuracy(self.utterances)
        results["largest_class_share"] = float(np.bincount(self._references).max() / clips)
        results["labels"] = self.labels
        results["confusion"] = self._confusion()
        results["per_label"] = self._per_label()
        return results | by_groups(
            self.utterances, self.lengths, lambda _, rows: _accuracy([self.utterances[row] for row in rows])
        )

    def counts(self) -> list[tuple[Utterance, list[tuple[float, float]]]]:
        return [(row, [(row.label == row.reference, 1)]) for row in self.utterances]

    def worst(self, count: int) -> list[tuple[Utterance, Row]]:
        """Return the mistakes that have the highest probability."""
        mistakes = [row for row in self.utterances if row.label not in (None, row.reference)]
        with_confidence = [(row, {"confidence": max((row.probabilities or {}).values())}) for row in mistakes]
        return heapq.nlargest(count, with_confidence, key=lambda mistake: mistake[1]["confidence"])

    @staticmethod
    def as_row(utterance: Utterance) -> Row:
        keys = (
            "id",
            "label",
            "reference",
            "probabilities",
            "corpus",
            "speaker",
            "recording",
            "seconds",
            "groups",
        )
        return {key: getattr(utterance, key) for key in keys}

    @staticmethod
    def texts_of(row: Row) -> tuple[str, tuple[str, ...]]:
        return row["label"] or "", (row["reference"],)

    @staticmethod
    def describe(metrics: Mapping[str, Any]) -> str:
        return describe_accuracy(metrics)

    @staticmethod
    def page_values(metrics: Mapping[str, Any], rows: Iterable[Row]) -> dict[str, Any]:
        return {"confusion": _confusion_matrix(metrics["labels"], metrics["confusion"])}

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
        hits, references, predicted = self._counts(np.ones(len(self.utterances)))
        rates = _class_rates(hits, references, predicted)
        return {
            label: {"utterances": int(references[number])}
            | {name: float(values[number]) for name, values in rates.items()}
            for number, label in enumerate(self.labels)
        }


def wilson_interval(hits: int, trials: int) -> list[float]:
    """Return the 95% interval of a proportion. Unlike a bootstrap's, it has a width where all are hits."""
    centre = (hits + _Z**2 / 2) / (trials + _Z**2)
    margin = _Z * math.sqrt(hits * (trials - hits) / trials + _Z**2 / 4) / (trials + _Z**2)
    return [max(centre - margin, 0.0), min(centre + margin, 1.0)]


def accuracy_of(predictions: Sequence[Utterance]) -> float:
    return sum(row.label == row.reference for row in predictions) / len(predictions)


def _accuracy(predictions: Sequence[Utterance]) -> Results:
    is_hit = [row.label == row.reference for row in predictions]
    low, high = wilson_interval(sum(is_hit), len(predictions))
    units = bootstrap.Units.of(predictions)
    if len(units) < len(predictions):  # Wilson takes the clips for independent
        counts = units.add_up(np.array([[(hit, 1)] for hit in is_hit], np.float64))
        unit_low, unit_high = bootstrap.interval(bootstrap.resample(counts))
        low, high = min(low, unit_low), max(high, unit_high)
    accuracy = accuracy_of(predictions)
    return {"utterances": len(predictions), "accuracy": accuracy, "accuracy_interval": [low, high]}


def _class_rates(hits: Weights, references: Weights, predicted: Weights) -> dict[str, Weights]:
    return {
        "precision": hits / np.maximum(predicted, 1),
        "recall": hits / np.maximum(references, 1),
        "f1": 2 * hits / np.maximum(references + predicted, 1),
    }


def _detection_costs(predictions: Sequence[Utterance]) -> Weights | None:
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


def _confusion_matrix(labels: list[str], counts: list[list[int]]) -> Results:
    """Return the rows of the classes with the most errors. A cell has its count and its share of the row."""
    matrix = np.array(counts)
    errors = matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * matrix.diagonal()
    shown = sorted(np.argsort(-errors, kind="stable")[:_CLASSES_SHOWN].tolist())
    shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    rows = [
        (labels[row], [(counts[row][column], float(shares[row, column]), row == column) for column in shown])
        for row in shown
    ]
    return {"labels": [labels[number] for number in shown], "rows": rows}


def to_probabilities(logits: NDArray[np.float64], labels: Sequence[str]) -> dict[str, float]:
    exponentials = np.exp(logits - logits.max())
    return dict(zip(labels, (exponentials / exponentials.sum()).tolist(), strict=True))
