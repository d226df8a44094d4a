"""Error rates as an evaluate.Metric that needs no download."""

from collections.abc import Iterable, Mapping, Sequence

import datasets
import evaluate

from klaam_pipeline.errors import InputError
from klaam_pipeline.scoring.error_rates import Scores, Utterance
from klaam_pipeline.scoring.protocols import ScoringRules

Reference = str | Sequence[str]  # one transcript, or one for each annotator


class ErrorRates(evaluate.Metric):
    """Word and character error rates, as an `evaluate.Metric` that needs no network.

    Call it as you would `evaluate.load("wer")`: give `compute` everything at once, or collect utterances
    with `add_batch` and `add` first. Unlike that metric, it returns a dictionary of rates, takes several
    references for an utterance, and normalises both sides unless `normalization="none"`. See `compute`
    for the arguments and the result.

    Example:
        >>> metric = ErrorRates()
        >>> metric.compute(predictions=["نعم"], references=["نعم لا"])
        {'wer': 0.5, 'cer': 0.5}
    """

    def __init__(self) -> None:
        # On disk, ranks and concurrent runs would compete for one cache file.
        super().__init__(keep_in_memory=True)

    def compute(
        self,
        *,
        predictions: Iterable[str] | None = None,
        references: Iterable[Reference] | None = None,
        normalization: str = "default",
        protocol: str | None = None,
        corpora: Sequence[str] | None = None,
        rules: ScoringRules | None = None,
    ) -> dict[str, float]:
        """Return the error rates of these utterances and of those added before, then forget them all.

        Args:
            predictions: The hypothesis of each utterance.
            references: The reference of each utterance: a string, or a list with one for each annotator.
            normalization: The text profile for both sides: "default", "diacritized", "folded" or "none".
            protocol: "mgb2" or "mgb3", to score by that challenge's rules in place of `normalization`.
            corpora: The corpus of each utterance, for pooling corpora that have different annotators.
            rules: A model's scoring rules, in place of `normalization` and `protocol`.

        Returns:
            `wer` and `cer` against the first annotator, as fractions. Errors are summed over utterances
            before dividing. Several annotators add `av_wer`, the mean of their word error rates, and
            `mr_wer`, in which a word is right if any of them wrote it. Those two cover the utterances that
            every annotator has.

        Raises:
            InputError: If there are no utterances, the numbers of predictions and references differ, a text
                is not a string, the references hold no words, or the profile or protocol is unknown.

        Example:
            >>> metric = ErrorRates()
            >>> metric.add_batch(predictions=["نعم لا"], references=[["نعم بلى", "أجل لا"]])
            >>> rates = metric.compute(protocol="mgb3")
            >>> rates["av_wer"], rates["mr_wer"]
            (0.5, 0.0)
        """
        rules = rules or ScoringRules(protocol=protocol, normalization=normalization)
        if predictions is not None or references is not None:
            self.add_batch(predictions=predictions, references=references)
        if len(self) == 0:
            raise InputError(
                "there are no utterances to score; give predictions and references to compute or add_batch"
            )
        return super().compute(rules=rules, corpora=corpora)

    def add_batch(
        self, *, predictions: Iterable[str] | None = None, references: Iterable[Reference] | None = None
    ) -> None:
        """Keep utterances for the next `compute`, which describes the arguments."""
        self._add_checked(_as_list("predictions", predictions), _as_list("references", references))

    def add(
        self,
        *,
        prediction: str | None = None,
        reference: Reference | None = None,
        predictions: str | None = None,
        references: Reference | None = None,
    ) -> None:
        """Keep one utterance for the next `compute`. As in `evaluate`, the plural names work too."""
        self._add_checked(
            [predictions if prediction is None else prediction],
            [references if reference is None else reference],
        )

    def _add_checked(self, predictions: list[object], references: list[object]) -> None:
        """Check a whole batch before keeping any of it."""
        if len(predictions) != len(references):
            raise InputError(
                f"there are {len(predictions):,} predictions and {len(references):,} references; give one "
                "reference for each prediction, or one list of references if there are several annotators"
            )
        for row, prediction in enumerate(predictions):
            if not isinstance(prediction, str):
                raise InputError(f"predictions[{row}] is {prediction!r:.60}; give the text as a string")
        by_annotator = [_as_annotations(row, reference) for row, reference in enumerate(references)]
        super().add_batch(predictions=predictions, references=by_annotator)

    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        features = datasets.Features({"predictions": text, "references": datasets.List(text)})
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=features)

    def _compute(
        self,
        predictions: list[str],
        references: list[list[str]],
        rules: ScoringRules,
        corpora: Sequence[str] | None,
    ) -> dict[str, float]:
        if corpora is None:
            corpora = [""] * len(predictions)
        if len(corpora) != len(predictions):
            raise InputError(
                f"there are {len(predictions):,} predictions and {len(corpora):,} names in corpora; "
                "give one name for each prediction"
            )
        utterances = [
            Utterance(id=f"row {row}", text=hypothesis, references=tuple(references[row]), corpus=corpus)
            for row, (hypothesis, corpus) in enumerate(zip(predictions, corpora, strict=True))
        ]
        return Scores(utterances, rules).rates()


def _as_list(argument: str, values: object) -> list[object]:
    # Iterating over a string or a dictionary would score its characters or its keys.
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"{argument} is {values!r:.60}; give a list with one item for each utterance")
    return list(values)


def _as_annotations(row: int, reference: object) -> list[str]:
    """Return one utterance's reference as a list with a text for each annotator."""
    if isinstance(reference, str):
        return [reference]
    if isinstance(reference, Iterable) and not isinstance(reference, Mapping):
        texts = list(reference)
        if texts and all(isinstance(text, str) for text in texts):
            return texts
    raise InputError(
        f"references[{row}] is {reference!r:.60}; give a string, or a list with a string for each annotator"
    )
