"""Error rates as an evaluate.Metric that needs no download."""

import datasets
import evaluate

from klaam_pipeline.scoring.error_rates import Scores, Utterance
from klaam_pipeline.scoring.protocols import ScoringRules


class ErrorRates(evaluate.Metric):
    """WER and CER summed over a corpus, and with several references for each prediction AV-WER and MR-WER."""

    def __init__(self) -> None:
        # On disk, ranks and concurrent runs would compete for one cache file.
        super().__init__(keep_in_memory=True)

    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        features = datasets.Features({"predictions": text, "references": datasets.List(text)})
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=features)

    def _compute(
        self, predictions: list[str], references: list[list[str]], rules: ScoringRules, corpora: list[str]
    ) -> dict[str, float]:
        rows = enumerate(zip(predictions, references, corpora, strict=True))
        utterances = [Utterance(f"row {row}", text, tuple(own), corpus) for row, (text, own, corpus) in rows]
        return Scores(utterances, rules).rates()
