"""Error rates as an evaluate.Metric that needs no download."""

from collections.abc import Iterable, Sequence
from typing import Any

import datasets
import evaluate

from klaam_pipeline.errors import InputError
from klaam_pipeline.scoring.error_rates import Scores
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.score_texts import as_hypotheses, as_references
from klaam_pipeline.scoring.summary import FOLDED_RATE_NAMES
from klaam_pipeline.scoring.utterances import Utterance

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
        folded: bool = False,
    ) -> dict[str, float]:
        """Return the error rates of these utterances and of those added before, then forget them all.

        Args:
            predictions: The hypothesis of each utterance.
            references: The reference of each utterance: a string, or a list with one for each annotator.
            normalization: The text profile for both sides, such as "default" or "spoken", or "none".
            protocol: "mgb2" or "mgb3", to score by that challenge's rules in place of `normalization`.
            corpora: The corpus of each utterance, for pooling corpora that have different annotators.
            rules: A model's scoring rules, in place of `normalization` and `protocol`.
            folded: Under a text profile, also return `folded_wer` and `folded_cer`, which forgive the
                letters that writers interchange, such as ة and ه.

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
        rates = super().compute(rules=rules, corpora=corpora)
        return {name: rate for name, rate in rates.items() if folded or name not in FOLDED_RATE_NAMES}

    def add_batch(
        self, *, predictions: Iterable[str] | None = None, references: Iterable[Reference] | None = None
    ) -> None:
        """Keep utterances for the next `compute`, which describes the arguments."""
        by_annotator = as_references(references)
        hypotheses = as_hypotheses("predictions", predictions, len(by_annotator))
        super().add_batch(predictions=hypotheses, references=by_annotator)

    def add(
        self,
        *,
        prediction: str | None = None,
        reference: Reference | None = None,
        predictions: str | None = None,
        references: Reference | None = None,
    ) -> None:
        """Keep one utterance for the next `compute`. As in `evaluate`, the plural names work too."""
        hypothesis: Any = predictions if prediction is None else prediction
        annotations: Any = references if reference is None else reference
        self.add_batch(predictions=[hypothesis], references=[annotations])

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
