"""WER and CER as an evaluate.Metric that needs no download."""

import datasets
import evaluate
import jiwer

from klaam_pipeline.errors import InputError

_CHUNK = 500  # utterances; jiwer keeps every alignment of a call


class ErrorRates(evaluate.Metric):
    """Errors summed over the corpus, as fractions of its words and of its characters, spaces included."""

    def __init__(self) -> None:
        # On disk, ranks and concurrent runs would compete for one cache file.
        super().__init__(keep_in_memory=True)

    def _info(self) -> evaluate.MetricInfo:
        text = datasets.Value("string")
        features = datasets.Features({"predictions": text, "references": text})
        return evaluate.MetricInfo(description=self.__doc__, citation="", features=features)

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        if not any(reference.strip() for reference in references):
            raise InputError("the references hold no words, so there is no error rate; check the transcripts")
        rates = {}
        for name, align in (("wer", jiwer.process_words), ("cer", jiwer.process_characters)):
            errors = length = 0
            for first in range(0, len(references), _CHUNK):
                counts = align(references[first : first + _CHUNK], predictions[first : first + _CHUNK])
                errors += counts.substitutions + counts.deletions + counts.insertions
                length += counts.substitutions + counts.deletions + counts.hits
            rates[name] = errors / length
        return rates
