"""Greedy transcripts of the evaluation corpora, and their scores."""

from collections.abc import Sequence
from dataclasses import dataclass

from klaam_pipeline import terminal
from klaam_pipeline.scoring.error_rates import Utterance
from klaam_pipeline.scoring.metric import ErrorRates
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.summary import RATE_NAMES

SAMPLES_SHOWN = 3  # for each corpus
BLANKS_ADVICE = (
    "A random head emits only blanks for a few hundred steps; if it lasts, lower learning_rate, lengthen "
    "warmup_steps, set freeze_encoder_steps, or start from a checkpoint with a CTC head."
)


@dataclass(frozen=True)
class ValidationResult:
    step: int
    utterances: list[Utterance]  # not normalised
    rules: ScoringRules
    metrics: dict[str, float]  # wer, cer and empty, pooled and as <corpus>_wer and so on

    @classmethod
    def score(
        cls, step: int, utterances: list[Utterance], rules: ScoringRules, figures: dict[str, float]
    ) -> "ValidationResult":
        pooled, corpora = _rates(utterances, rules), _by_corpus(utterances)
        metrics = figures | pooled
        for corpus, own in corpora.items():
            rates = _rates(own, rules) if len(corpora) > 1 else pooled
            metrics |= {f"{corpus}_{name}": rate for name, rate in rates.items()}
        return cls(step, utterances, rules, metrics)

    def __str__(self) -> str:
        lines = []
        for corpus, own in _by_corpus(self.utterances).items():
            keys = {f"{corpus}_{key}": name for key, name in RATE_NAMES.items()}
            rates = ", ".join(
                f"{name} {self.metrics[key]:.1%}" for key, name in keys.items() if key in self.metrics
            )
            clips = f"{len(own):,} clips, {self.metrics[f'{corpus}_empty']:.0%} empty"
            lines.append(
                f"{corpus} at step {self.step}: {rates} on {clips}; normalisation: {self.rules.name}"
            )
            for sample in samples(own):
                lines += [f"  reference: {self.rules(sample.references[0])}", f"  model:     {sample.text}"]
        if self.step and self.metrics["empty"] > 0.5:
            lines.append(f"The model emits mostly blanks. {BLANKS_ADVICE}")
        return terminal.printable("\n".join(lines))


def samples(utterances: Sequence[Utterance], count: int = SAMPLES_SHOWN) -> Sequence[Utterance]:
    """Evenly spaced, and the same clips at every evaluation."""
    return utterances[:: max(len(utterances) // count, 1)][:count]


def _by_corpus(utterances: list[Utterance]) -> dict[str, list[Utterance]]:
    names = dict.fromkeys(utterance.corpus for utterance in utterances)
    return {name: [utterance for utterance in utterances if utterance.corpus == name] for name in names}


def _rates(utterances: list[Utterance], rules: ScoringRules) -> dict[str, float]:
    texts = [utterance.text for utterance in utterances]
    rates = ErrorRates().compute(
        predictions=texts,
        references=[list(utterance.references) for utterance in utterances],
        rules=rules,
        corpora=[utterance.corpus for utterance in utterances],
    )
    return {**rates, "empty": texts.count("") / len(texts)}
