"""Error rates of a set of utterances, overall and by group."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, cast

import numpy as np

from klaam_pipeline.errors import InputError
from klaam_pipeline.scoring import bootstrap, edits
from klaam_pipeline.scoring.edits import EditCounts
from klaam_pipeline.scoring.metrics_schema import (
    FORMAT_VERSION,
    ErrorCounts,
    GroupMetrics,
    Metrics,
    RateComparison,
)
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.summary import RATE_NAMES, describe_error_rates
from klaam_pipeline.scoring.utterances import (
    STANDING_GROUPS,
    LengthGroups,
    Results,
    Row,
    TaskScores,
    Utterance,
    by_groups,
    named_groups,
)
from klaam_pipeline.text.normalization import fold

_MIN_UTTERANCES_FOR_INTERVAL = 2

_CONFUSIONS_SHOWN = 12


@dataclass(frozen=True, slots=True, kw_only=True)
class Scored:
    """A normalised utterance and its edit counts."""

    utterance: Utterance
    words: tuple[EditCounts, ...]  # against each reference
    characters: EditCounts  # against the first reference
    folded: tuple[EditCounts, EditCounts] | None  # words and characters again, where the rules also fold
    multi_reference: EditCounts | None  # where its corpus has several annotators, and all of them have it


class Scores(TaskScores):
    """The edit counts of every utterance of a test set, from which all rates are summed.

    Attributes:
        utterances: Every utterance, normalised.
        rows: Those that are scored. MGB-3's protocol leaves out the ones that some annotator lacks.
        incomplete: The ids of the utterances that some annotator lacks.
    """

    main_rates = ("wer", "cer")
    lengths = LengthGroups(
        (2, 5, 10, 20), ("0 to 2 s", "2 to 5 s", "5 to 10 s", "10 to 20 s", "20 s and more")
    )
    max_played_seconds = math.inf
    template = "transcripts.html"
    loss_title = "Loss per token"
    curves_title = "Dev error rates, greedy"
    curves: ClassVar = {key: RATE_NAMES[key] for key in ("wer", "folded_wer", "cer", "mr_wer")}

    def __init__(self, utterances: Sequence[Utterance], rules: ScoringRules) -> None:
        self.rules = rules
        self.utterances = [_normalized(utterance, rules) for utterance in utterances]
        self.rows: list[Scored] = []
        self.incomplete: list[str] = []
        annotators = _annotators_by_corpus(utterances)
        for utterance in self.utterances:
            is_complete = len(utterance.references) == annotators[utterance.corpus]
            if not is_complete:
                self.incomplete.append(utterance.id)
            if is_complete or rules.protocol != "mgb3":
                self.rows.append(_score(utterance, rules, is_complete))
        if not any(row.words[0].length for row in self.rows):
            raise InputError("the references hold no words, so there is no error rate; check the transcripts")
        # AV-WER and MR-WER can be pooled only over corpora with equally many annotators.
        self._can_pool_annotators = len(set(annotators.values())) == 1

    def rates(self) -> dict[str, float]:
        """Return the overall rates alone, which is quicker than `metrics`."""
        overall: Results = dict(_summarize(self.rows, annotators=self._can_pool_annotators, intervals=False))
        return {key: overall[key] for key in RATE_NAMES if key in overall}

    def metrics(self) -> Metrics:
        """Return the rates with their counts and intervals, overall and by group."""
        # Overall, `wer` and `cer` are never None, as a group's may be: __init__ found words.
        return cast(Metrics, self.results())

    def results(self) -> Results:
        def summarize_group(column: str, rows: list[int]) -> GroupMetrics:
            annotators = column == "corpus" or (self._can_pool_annotators and column not in STANDING_GROUPS)
            return _summarize([self.rows[row] for row in rows], annotators=annotators)

        return {
            "format_version": FORMAT_VERSION,
            "normalization": self.rules.name,
            **_summarize(self.rows, annotators=self._can_pool_annotators),
            **by_groups([row.utterance for row in self.rows], self.lengths, summarize_group),
            "not_in_every_reference": self.incomplete,
        }

    def group_rates(self, columns: Sequence[str]) -> dict[str, Results]:
        """Return the rates of each group that has words, by `<column>/<value>`, without intervals."""
        utterances = [row.utterance for row in self.rows]
        corpora = {utterance.corpus for utterance in utterances}
        rates: dict[str, Results] = {}
        for name, rows in named_groups(utterances, columns, self.lengths).items():
            if name not in corpora:
                rates[name] = dict(
                    _summarize([self.rows[row] for row in rows], annotators=False, intervals=False)
                )
        return {name: group for name, group in rates.items() if group["wer"] is not None}

    def compare(self, other: "Scores") -> dict[str, RateComparison]:
        """Return how another system's rates differ from these. Both must have scored the same utterances."""
        paired_counts = defaultdict(list)
        rows = defaultdict(list)
        for first, second in zip(self.rows, other.rows, strict=True):
            pairs = {"wer": (first.words[0], second.words[0]), "cer": (first.characters, second.characters)}
            if first.multi_reference and second.multi_reference:
                pairs["mr_wer"] = (first.multi_reference, second.multi_reference)
            for rate, pair in pairs.items():
                paired_counts[rate].append(pair)
                rows[rate].append(first)
        tables = {rate: _count_table(counts, rows[rate]) for rate, counts in paired_counts.items()}
        return {rate: bootstrap.compare_pair(table) for rate, table in tables.items()}

    def counts(self) -> list[tuple[Utterance, list[tuple[float, float]]]]:
        return [
            (row.utterance, [(part.errors, part.length) for part in (row.words[0], row.characters)])
            for row in self.rows
        ]

    def worst(self, count: int) -> list[tuple[Utterance, Row]]:
        wrong = (row for row in self.rows if row.utterance.is_heard and row.words[0].errors)
        return [(row.utterance, {}) for row in heapq.nlargest(count, wrong, key=_smoothed_wer)]

    @staticmethod
    def as_row(utterance: Utterance) -> Row:
        keys = ("id", "text", "references", "corpus", "speaker", "seconds", "groups", "recording")
        return {key: getattr(utterance, key) for key in keys if key != "groups" or utterance.groups}

    @staticmethod
    def texts_of(row: Row) -> tuple[str, tuple[str, ...]]:
        return row["text"], tuple(row["references"])

    @staticmethod
    def describe(metrics: Mapping[str, Any]) -> str:
        return describe_error_rates(metrics)

    @staticmethod
    def page_values(metrics: Mapping[str, Any], rows: Iterable[Row]) -> dict[str, Any]:
        words, letters = edits.count_confusions((row["references"][0], row["text"]) for row in rows)
        return {
            "confusions": {
                "Words": words.most_common(_CONFUSIONS_SHOWN),
                "Letters": letters.most_common(_CONFUSIONS_SHOWN),
            }
        }


def _normalized(utterance: Utterance, rules: ScoringRules) -> Utterance:
    references = tuple(map(rules, utterance.references))
    return replace(utterance, text=rules(utterance.text), references=references)


def _annotators_by_corpus(utterances: Sequence[Utterance]) -> dict[str, int]:
    """Return the largest number of references that an utterance has in each corpus."""
    annotators: dict[str, int] = defaultdict(int)
    for utterance in utterances:
        annotators[utterance.corpus] = max(annotators[utterance.corpus], len(utterance.references))
    return annotators


def _score(utterance: Utterance, rules: ScoringRules, is_complete: bool) -> Scored:
    """Count an utterance's edits. MR-WER uses MGB-3's alignment under any rules."""
    if rules.protocol == "mgb3":
        alignments = _mgb3_alignments(utterance)
    else:
        alignments = [edits.align_words(reference, utterance.text) for reference in utterance.references]
    multi_reference = None
    if is_complete and len(utterance.references) > 1:
        mgb3_alignments = alignments if rules.protocol == "mgb3" else _mgb3_alignments(utterance)
        multi_reference = edits.count_multi_reference(mgb3_alignments)
    return Scored(
        utterance=utterance,
        words=tuple(map(edits.count_words, alignments)),
        characters=edits.count_characters(utterance.references[0], utterance.text),
        folded=_count_folded(utterance) if rules.also_folds else None,
        multi_reference=multi_reference,
    )


def _count_folded(utterance: Utterance) -> tuple[EditCounts, EditCounts]:
    reference, hypothesis = fold(utterance.references[0]), fold(utterance.text)
    words = edits.count_words(edits.align_words(reference, hypothesis))
    return words, edits.count_characters(reference, hypothesis)


def _mgb3_alignments(utterance: Utterance) -> list[list[edits.Pair]]:
    most_words = max(len(text.split()) for text in (utterance.text, *utterance.references))
    if most_words > edits.MAX_MGB3_WORDS:
        raise InputError(
            f"{utterance.id}: has {most_words:,} words, over the limit of {edits.MAX_MGB3_WORDS:,} for "
            "MGB-3's alignment; score it in segments"
        )
    return [edits.align_words_mgb3(reference, utterance.text) for reference in utterance.references]


def _summarize(rows: Sequence[Scored], *, annotators: bool, intervals: bool = True) -> GroupMetrics:
    """Sum the rows into rates. `annotators` adds AV-WER and MR-WER, where the rows have them."""
    words = _total([row.words[0] for row in rows])
    characters = _total([row.characters for row in rows])
    summary: GroupMetrics = {
        "wer": _rate(words),
        "cer": _rate(characters),
        "utterances": len(rows),
        "words": _as_error_counts(words),
        "characters": _as_error_counts(characters),
    }
    intervals = intervals and len(rows) >= _MIN_UTTERANCES_FOR_INTERVAL
    if intervals and words.length:
        resampled = bootstrap.resample(_count_table([(row.words[0], row.characters) for row in rows], rows))
        summary["resampled"] = _units_of(rows).name
        summary["wer_interval"] = bootstrap.interval(resampled[:, 0])
        summary["cer_interval"] = bootstrap.interval(resampled[:, 1])
    _add_folded_rates(summary, rows, intervals)
    if annotators:
        _add_annotator_rates(summary, rows, intervals)
    return summary


def _add_folded_rates(summary: GroupMetrics, rows: Sequence[Scored], intervals: bool) -> None:
    """Add the rates that forgive the letters which writers interchange."""
    counts = [row.folded for row in rows if row.folded]
    if not counts:
        return
    words, characters = map(_total, zip(*counts, strict=True))
    summary["folded_wer"] = _rate(words)
    summary["folded_cer"] = _rate(characters)
    summary["folded_words"] = _as_error_counts(words)
    summary["folded_characters"] = _as_error_counts(characters)
    if intervals and words.length:
        resampled = bootstrap.resample(_count_table(counts, rows))
        summary["folded_wer_interval"] = bootstrap.interval(resampled[:, 0])
        summary["folded_cer_interval"] = bootstrap.interval(resampled[:, 1])


def _add_annotator_rates(summary: GroupMetrics, rows: Sequence[Scored], intervals: bool) -> None:
    """Add AV-WER and MR-WER, over the rows that every annotator has."""
    # Column 0 has the multi-reference counts, and each further column one annotator's.
    counts = [(row.multi_reference, *row.words) for row in rows if row.multi_reference]
    if not counts:
        return
    multi_reference, *by_annotator = map(_total, zip(*counts, strict=True))
    summary["mr_wer"] = _rate(multi_reference)
    summary["av_wer"] = float(np.mean([_rate(words) or 0 for words in by_annotator]))
    summary["mr_utterances"] = len(counts)
    summary["mr_words"] = _as_error_counts(multi_reference)
    summary["by_reference"] = [
        {"wer": _rate(words), "words": _as_error_counts(words)} for words in by_annotator
    ]
    if intervals:
        resampled = bootstrap.resample(_count_table(counts, [row for row in rows if row.multi_reference]))
        summary["mr_wer_interval"] = bootstrap.interval(resampled[:, 0])
        summary["av_wer_interval"] = bootstrap.interval(resampled[:, 1:].mean(axis=1))


def _count_table(counts: Sequence[Sequence[EditCounts]], rows: Sequence[Scored]) -> bootstrap.CountTable:
    """Return some `counts` of each of the rows, summed for each unit that is resampled."""
    table = np.array([[(part.errors, part.length) for part in row] for row in counts], np.float64)
    return _units_of(rows).add_up(table)


def _units_of(rows: Sequence[Scored]) -> bootstrap.Units:
    return bootstrap.Units.of([row.utterance for row in rows])


def _total(counts: Sequence[EditCounts]) -> EditCounts:
    return EditCounts(*map(sum, zip(*counts, strict=True)))


def _rate(counts: EditCounts) -> float | None:
    return counts.errors / counts.length if counts.length else None


def _as_error_counts(counts: EditCounts) -> ErrorCounts:
    return {
        "errors": counts.errors,
        "reference": counts.length,
        "hits": counts.hits,
        "substitutions": counts.substitutions,
        "deletions": counts.deletions,
        "insertions": counts.insertions,
    }


def _smoothed_wer(row: Scored) -> float:
    """Return the WER as if the clip had two more words. By plain WER, the worst would all have one word."""
    counts = row.words[0]
    return counts.errors / (counts.length + 2)
