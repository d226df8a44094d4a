"""Greedy transcripts of the evaluation corpora, their scores, and the table that shows them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from klaam_pipeline import terminal
from klaam_pipeline.scoring.error_rates import Scores
from klaam_pipeline.scoring.metric import ErrorRates
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.summary import MAX_GROUPS, RATE_NAMES
from klaam_pipeline.scoring.utterances import Utterance, named_groups

SAMPLES_SHOWN = 3  # for each corpus
BLANKS_ADVICE = (
    "A random head emits only blanks for a few hundred steps; if it lasts, lower learning_rate, lengthen "
    "warmup_steps, set freeze_encoder_steps, or start from a checkpoint with a CTC head."
)


@dataclass(frozen=True, kw_only=True)
class ValidationResult:
    """One evaluation during or after training. Printing it gives the table that training shows.

    Attributes:
        step: The step whose weights were scored.
        utterances: Each clip's references and greedy transcript, before normalisation.
        rules: The normalisation that was applied for scoring.
        metrics: `loss`, `wer`, `cer` and `empty` (the share of empty transcripts) of all corpora together,
            with `folded_wer` and `folded_cer` unless a protocol is set. Each corpus has its rates as
            `<corpus>_wer` and so on, and each group as `<column>/<value>_wer`.
        groups: The name of each group of `group_by`, such as `dialect/Najdi`, and its number of clips.
        notes: Which clips were selected, and which had no audio.
    """

    step: int
    utterances: list[Utterance]
    rules: ScoringRules
    metrics: dict[str, float]
    groups: dict[str, int] = field(default_factory=dict)
    notes: Sequence[str] = ()

    @classmethod
    def score(
        cls,
        step: int,
        utterances: list[Utterance],
        rules: ScoringRules,
        other_metrics: dict[str, float],
        group_by: Sequence[str] = (),
    ) -> "ValidationResult":
        """Compute the error rates of `utterances`, and add them to `other_metrics`."""
        pooled_rates = _compute_rates(utterances, rules)
        metrics = other_metrics | pooled_rates
        corpora = _group_by_corpus(utterances)
        for corpus, corpus_utterances in corpora.items():
            rates = _compute_rates(corpus_utterances, rules) if len(corpora) > 1 else pooled_rates
            metrics |= {f"{corpus}_{name}": rate for name, rate in rates.items()}
        groups = {}
        for name, group in Scores(utterances, rules).group_rates(group_by).items() if group_by else ():
            groups[name] = group["utterances"]
            metrics |= {f"{name}_{rate}": group[rate] for rate in RATE_NAMES if rate in group}
        metrics |= pooled_rates  # again, since a corpus that is named "folded" has the same keys
        return cls(step=step, utterances=utterances, rules=rules, metrics=metrics, groups=groups)

    def __str__(self) -> str:
        corpora = _group_by_corpus(self.utterances)
        lines = [f"Evaluation at step {self.step} (normalisation: {self.rules.name})", self._table(corpora)]
        lines += self.notes
        for corpus, utterances in corpora.items():
            lines += ["", f"Samples from {corpus}:"]
            for utterance in samples(utterances):
                lines.append(f"  reference:  {self.rules(utterance.references[0])}")
                lines.append(f"  hypothesis: {utterance.text}")
        if self.step and self.metrics["empty"] > 0.5:
            lines += ["", f"The model emits mostly blanks. {BLANKS_ADVICE}"]
        return terminal.printable("\n".join(lines))

    def _table(self, corpora: dict[str, list[Utterance]]) -> str:
        # AV-WER and MR-WER exist only for a corpus with several references.
        rates = [rate for rate in RATE_NAMES if any(f"{corpus}_{rate}" in self.metrics for corpus in corpora)]

        def make_row(label: str, prefix: str, clip_count: int) -> list[str]:
            values = [self.metrics.get(f"{prefix}{rate}") for rate in rates]
            cells = ["-" if value is None else f"{value:.1%}" for value in values]
            empty = self.metrics.get(f"{prefix}empty")
            return [label, *cells, f"{clip_count:,}", "-" if empty is None else f"{empty:.0%}"]

        rows = [make_row(corpus, f"{corpus}_", len(utterances)) for corpus, utterances in corpora.items()]
        if len(corpora) > 1:
            rows.append(make_row("all", "", len(self.utterances)))
        rows += [make_row(name, f"{name}_", count) for name, count in self.groups.items()][: 2 * MAX_GROUPS]
        return terminal.table(["corpus", *(RATE_NAMES[rate] for rate in rates), "clips", "empty"], rows)


def samples(utterances: Sequence[Utterance], count: int = SAMPLES_SHOWN) -> Sequence[Utterance]:
    """Return `count` evenly spaced utterances, which are the same clips at every evaluation."""
    stride = max(len(utterances) // count, 1)
    return utterances[::stride][:count]


def _group_by_corpus(utterances: list[Utterance]) -> dict[str, list[Utterance]]:
    groups = named_groups(utterances, (), Scores.lengths)
    return {corpus: [utterances[row] for row in rows] for corpus, rows in groups.items()}


def _compute_rates(utterances: list[Utterance], rules: ScoringRules) -> dict[str, float]:
    hypotheses = [utterance.text for utterance in utterances]
    rates = ErrorRates().compute(
        predictions=hypotheses,
        references=[list(utterance.references) for utterance in utterances],
        rules=rules,
        corpora=[utterance.corpus for utterance in utterances],
        folded=True,
    )
    heard = [utterance.text for utterance in utterances if utterance.is_heard]
    return {**rates, "empty": heard.count("") / len(heard)}
