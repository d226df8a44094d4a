"""Greedy transcripts of the evaluation corpora, and their scores."""

from collections.abc import Sequence
from dataclasses import dataclass

from klaam_pipeline import terminal
from klaam_pipeline.scoring.metric import ErrorRates

SAMPLES_SHOWN = 3  # for each corpus
BLANKS_ADVICE = (
    "A random head emits only blanks for a few hundred steps; if it lasts, lower learning_rate, lengthen "
    "warmup_steps, set freeze_encoder_steps, or start from a checkpoint with a CTC head."
)


@dataclass(frozen=True)
class Transcript:
    corpus: str
    id: str
    reference: str  # normalised
    text: str


@dataclass(frozen=True)
class Evaluation:
    step: int
    transcripts: list[Transcript]
    metrics: dict[str, float]  # wer, cer and empty, pooled and as <corpus>_wer and so on

    @classmethod
    def score(cls, step: int, transcripts: list[Transcript], figures: dict[str, float]) -> "Evaluation":
        metrics = figures | _rates(transcripts)
        for corpus, own in _by_corpus(transcripts).items():
            metrics |= {f"{corpus}_{name}": rate for name, rate in _rates(own).items()}
        return cls(step, transcripts, metrics)

    def __str__(self) -> str:
        lines = []
        for corpus, own in _by_corpus(self.transcripts).items():
            wer, cer, empty = (self.metrics[f"{corpus}_{name}"] for name in ("wer", "cer", "empty"))
            rates = f"WER {wer:.1%}, CER {cer:.1%}"
            lines.append(f"{corpus} at step {self.step}: {rates} on {len(own):,} clips, {empty:.0%} empty")
            for transcript in samples(own):
                lines += [f"  reference: {transcript.reference}", f"  model:     {transcript.text}"]
        if self.step and self.metrics["empty"] > 0.5:
            lines.append(f"The model emits mostly blanks. {BLANKS_ADVICE}")
        return terminal.printable("\n".join(lines))


def samples(transcripts: Sequence[Transcript], count: int = SAMPLES_SHOWN) -> Sequence[Transcript]:
    """Evenly spaced, and the same clips at every evaluation."""
    return transcripts[:: max(len(transcripts) // count, 1)][:count]


def _by_corpus(transcripts: list[Transcript]) -> dict[str, list[Transcript]]:
    names = dict.fromkeys(transcript.corpus for transcript in transcripts)
    return {name: [transcript for transcript in transcripts if transcript.corpus == name] for name in names}


def _rates(transcripts: list[Transcript]) -> dict[str, float]:
    texts = [transcript.text for transcript in transcripts]
    rates = ErrorRates().compute(
        predictions=texts, references=[transcript.reference for transcript in transcripts]
    )
    return {**rates, "empty": texts.count("") / len(texts)}
