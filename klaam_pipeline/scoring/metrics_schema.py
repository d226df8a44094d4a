"""The keys of metrics.json, which `evaluate` and `score` also return as a dictionary.

Rates are fractions, so 0.25 is 25%. An interval is the `[low, high]` of a 95% bootstrap confidence interval,
and is left out where there are fewer than two utterances.
"""

from typing import Any, NotRequired, TypedDict

FORMAT_VERSION = 1


class ErrorCounts(TypedDict):
    """The words or characters behind an error rate, summed over utterances.

    Attributes:
        errors: Substitutions, deletions and insertions together.
        reference: The length of the references. The rate is `errors / reference`.
        hits: Those that the hypotheses have right.
        substitutions: Those that the hypotheses replace with another.
        deletions: Those that the hypotheses lack.
        insertions: Those that the hypotheses add.
    """

    errors: int
    reference: int
    hits: int
    substitutions: int
    deletions: int
    insertions: int


class AnnotatorMetrics(TypedDict):
    """The word error rate against one annotator, on the utterances that every annotator has.

    Attributes:
        wer: The word error rate, or None if the annotator's references hold no words.
        words: The counts behind it.
        file: The annotator's reference file, where each has a file.
    """

    wer: float | None
    words: ErrorCounts
    file: NotRequired[str]


class _CommonMetrics(TypedDict):
    """The keys that have the same type in `Metrics`, which describes them, and in `GroupMetrics`."""

    utterances: int
    words: ErrorCounts
    characters: ErrorCounts
    resampled: NotRequired[str]
    wer_interval: NotRequired[list[float]]
    cer_interval: NotRequired[list[float]]
    folded_wer: NotRequired[float | None]
    folded_cer: NotRequired[float | None]
    folded_words: NotRequired[ErrorCounts]
    folded_characters: NotRequired[ErrorCounts]
    folded_wer_interval: NotRequired[list[float]]
    folded_cer_interval: NotRequired[list[float]]
    mr_wer: NotRequired[float | None]
    av_wer: NotRequired[float]
    mr_utterances: NotRequired[int]
    mr_words: NotRequired[ErrorCounts]
    by_reference: NotRequired[list[AnnotatorMetrics]]
    mr_wer_interval: NotRequired[list[float]]
    av_wer_interval: NotRequired[list[float]]


class GroupMetrics(_CommonMetrics):
    """The error rates of one corpus, speaker or range of lengths.

    The keys mean what they do in `Metrics`. A rate is None if the group's references hold no words. Among
    the groups, only corpora and those of `group_by` have the keys for several annotators.
    """

    wer: float | None
    cer: float | None


class Rates(TypedDict):
    """Error rates without their counts. `av_wer` and `mr_wer` need several annotators."""

    wer: float
    cer: float
    folded_wer: NotRequired[float]
    folded_cer: NotRequired[float]
    av_wer: NotRequired[float]
    mr_wer: NotRequired[float | None]


class LanguageModelSettings(TypedDict):
    """The language model that beam search used.

    Attributes:
        file: The ARPA file.
        lm_weight: The weight of its log probabilities beside the acoustic score.
        word_bonus: What each word adds to a hypothesis's score.
        unknown_penalty: What a word that the language model lacks takes from it.
        tuned_on_these_clips: Whether the weights were tuned on the scored clips, which flatters the rates.
    """

    file: str
    lm_weight: float
    word_bonus: float
    unknown_penalty: float
    tuned_on_these_clips: bool


class RateComparison(TypedDict):
    """One error rate of a second system, on the same utterances as the first.

    Attributes:
        other: The second system's rate.
        difference: The second system's rate minus the first's. Below 0, the second is better.
        interval: The paired bootstrap interval of the difference.
        p_value: The two-sided p-value of a paired permutation test.
    """

    other: float
    difference: float
    interval: list[float]
    p_value: float


class Comparison(TypedDict):
    """A second system beside the first.

    `file` holds the second system's hypotheses, if a file did. The last three keys are as in `Metrics`.
    """

    file: NotRequired[str]
    wer: RateComparison
    cer: RateComparison
    mr_wer: NotRequired[RateComparison]
    missing_in_hypothesis: NotRequired[list[str]]
    missing_in_reference: NotRequired[list[str]]
    words_outside_segments: NotRequired[int]


class Metrics(_CommonMetrics):
    """The result of scoring a test set: a plain dictionary that holds what metrics.json does.

    Attributes:
        format_version: The version of this layout.
        normalization: The text profile or the challenge's protocol that was applied before counting.
        wer: The word error rate, against the first annotator.
        cer: The character error rate, against the first annotator. Spaces count as characters.
        wer_interval: The confidence interval of `wer`. The other rates have keys like it.
        resampled: What the intervals draw: "speakers" or "recordings" where there are ten or more, and
            otherwise "clips". They then hold only for the speakers at hand.
        utterances: How many utterances were scored.
        words: The counts behind `wer`.
        characters: The counts behind `cer`.
        by_corpus: The rates of each corpus, where the references name one.
        by_speaker: The rates of each known speaker, named `corpus/speaker` if there are several corpora.
        by_length: The rates of each range of clip lengths, such as "2 to 5 s".
        group_by: The further columns that were asked for. Each has a key such as `by_dialect`, shaped like
            `by_speaker`. The clips that have no value form the group "(none)".
        not_in_every_reference: Ids that some annotator lacks.

    Under a text profile, but not under a protocol or "none":
        folded_wer: `wer` after أ إ آ become ا, ة becomes ه and ى becomes ي, and diacritics are removed.
        folded_cer: `cer` of the same folded text.
        folded_words: The counts behind `folded_wer`.
        folded_characters: The counts behind `folded_cer`.

    With several annotators, over the utterances that all of them have:
        av_wer: The mean of the annotators' word error rates.
        mr_wer: The multi-reference word error rate, in which a word is right if any annotator wrote it.
        mr_utterances: How many utterances these two rates cover.
        mr_words: The counts behind `mr_wer`.
        by_reference: The word error rate against each annotator.

    From `evaluate`, which runs a model. `train` writes `lm` and `rejected_rows` too:
        model: The model's folder or Hub id.
        dtype: The precision that the model ran in.
        lm: The language model and its weights, or None for greedy decoding.
        hotwords: How many names and phrases were favoured, if any were.
        greedy: With a language model, the rates without it.
        rejected_rows: Ids of the corpus's rows that became no clip.
        missing_audio_rows: Those whose audio is missing or damaged. Their words count as deleted.
        too_long_rows: Those that were too long to be a clip. They are not scored.
        selection: For each corpus of which only a part was scored, how that part was chosen.
        corrected_rows, dropped_rows: Ids of the clips whose text `corrections` replaced, or that it dropped.
        trained_clips_left_out: How many clips were not scored, since the model was trained on them.
        trained_clips_scored: With `include_trained`, how many such clips were scored.
        model_settings: The recipe of the model's run, as it was when the model was scored.

    From `score`, which reads hypotheses:
        missing_in_hypothesis: Ids with no hypothesis. They were scored as empty.
        missing_in_reference: Ids with no reference. They were not scored.
        words_outside_segments: For CTM, how many words lay in no segment and went to the nearest one.
        read_as_buckwalter: The files that were converted from Buckwalter to Arabic script.
        comparison: A second system's rates, where one was compared.
    """

    format_version: int
    normalization: str
    wer: float
    cer: float
    by_corpus: dict[str, GroupMetrics]
    by_speaker: dict[str, GroupMetrics]
    by_length: dict[str, GroupMetrics]
    group_by: NotRequired[list[str]]
    not_in_every_reference: list[str]

    model: NotRequired[str]
    dtype: NotRequired[str]
    lm: NotRequired[LanguageModelSettings | None]
    hotwords: NotRequired[int]
    greedy: NotRequired[Rates]
    rejected_rows: NotRequired[list[str]]
    too_long_rows: NotRequired[list[str]]
    missing_audio_rows: NotRequired[list[str]]
    selection: NotRequired[dict[str, list[str]]]
    corrected_rows: NotRequired[list[str]]
    dropped_rows: NotRequired[list[str]]
    trained_clips_left_out: NotRequired[int]
    trained_clips_scored: NotRequired[int]
    model_settings: NotRequired[dict[str, Any]]

    missing_in_hypothesis: NotRequired[list[str]]
    missing_in_reference: NotRequired[list[str]]
    words_outside_segments: NotRequired[int]
    read_as_buckwalter: NotRequired[list[str]]
    comparison: NotRequired[Comparison]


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
    corrected_rows: NotRequired[list[str]]
    dropped_rows: NotRequired[list[str]]
    trained_clips_left_out: NotRequired[int]
    trained_clips_scored: NotRequired[int]
    model_settings: NotRequired[dict[str, Any]]
    missing_in_hypothesis: NotRequired[list[str]]
    missing_in_reference: NotRequired[list[str]]
