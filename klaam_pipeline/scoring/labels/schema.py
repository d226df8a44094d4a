"""The keys of a classifier's metrics.json. Rates are fractions, and intervals are `[low, high]` at 95%."""

from typing import Any, NotRequired, TypedDict


class GroupAccuracy(TypedDict):
    """The accuracy of some clips, with its Wilson interval, widened where speakers vary more."""

    utterances: int
    accuracy: float
    accuracy_interval: list[float]


class LabelMetrics(TypedDict):
    """The rates of one class. `utterances` counts its references."""

    utterances: int
    precision: float
    recall: float
    f1: float


class ClassificationMetrics(GroupAccuracy):
    """The result of scoring a classifier: a plain dictionary that holds what metrics.json does.

    Attributes:
        task: Always "classification".
        precision, recall, f1: Means over the classes, each with a bootstrap `_interval`.
        cavg: The mean detection cost, as ADI-17 defines it. It needs a probability for each class.
        largest_class_share: The accuracy of always guessing the largest class.
        labels: The classes that are some clip's reference or prediction.
        confusion: The clips of each reference, in rows, that got each label, in columns.
        per_label: The rates of each class.
        by_corpus, by_speaker, by_length: The accuracy of each group.
        group_by: Further columns, each of which has a key such as `by_gender`.
        The other keys: As in `Metrics`.
    """

    format_version: int
    task: str
    precision: float
    recall: float
    f1: float
    cavg: NotRequired[float]
    precision_interval: NotRequired[list[float]]
    recall_interval: NotRequired[list[float]]
    f1_interval: NotRequired[list[float]]
    cavg_interval: NotRequired[list[float]]
    largest_class_share: float
    labels: list[str]
    confusion: list[list[int]]
    per_label: dict[str, LabelMetrics]
    by_corpus: dict[str, GroupAccuracy]
    by_speaker: dict[str, GroupAccuracy]
    by_length: dict[str, GroupAccuracy]
    group_by: NotRequired[list[str]]
    model: NotRequired[str]
    dtype: NotRequired[str]
    resampled: NotRequired[str]
    rejected_rows: NotRequired[list[str]]
    missing_audio_rows: NotRequired[list[str]]
    selection: NotRequired[dict[str, list[str]]]
    trained_clips_left_out: NotRequired[int]
    trained_clips_scored: NotRequired[int]
    model_settings: NotRequired[dict[str, Any]]
    missing_in_hypothesis: NotRequired[list[str]]
    missing_in_reference: NotRequired[list[str]]
