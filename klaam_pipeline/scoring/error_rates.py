"""Error rates of a set of utterances, overall and by group."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

import numpy as np

from klaam_pipeline.errors import InputError
from klaam_pipeline.scoring import bootstrap, edits
from klaam_pipeline.scoring.edits import EditCounts
from klaam_pipeline.scoring.groups import group_columns
from klaam_pipeline.scoring.metrics_schema import (
    FORMAT_VERSION,
    ErrorCounts,
    GroupMetrics,
    Metrics,
    RateComparison,
)
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.summary import RATE_NAMES
from klaam_pipeline.text.normalization import fold

_MIN_UTTERANCES_FOR_INTERVAL = 2
_LENGTH_EDGES = (0, 2, 5, 10, 20)  # seconds
_LENGTH_GROUPS = ("0 to 2 s", "2 to 5 s", "5 to 10 s", "10 to 20 s", "20 s and more")

Results = dict[str, Any]  # the keys of Metrics, unchecked


@dataclass(frozen=True, slots=True)
class Utterance:
    """A hypothesis, `text`, with its references and what it can be grouped by."""

    id: str
    text: str
    references: tuple[str, ...]  # of the annotators who have it, in their order
    corpus: str = ""
    speaker: str = ""
    seconds: float | None = None
    groups: dict[str, str] = field(default_factory=dict, hash=False)  # its value of each group_by column
    recording: str = ""
    is_heard: bool = True  # or else its audio is missing or damaged, and its text is empty


@dataclass(frozen=True, slots=True, kw_only=True)
class Scored:
    """A normalised utterance and its edit counts."""

    utterance: Utterance
    words: tuple[EditCounts, ...]  # against each reference
    characters: EditCounts  # against the first reference
    folded: tuple[EditCounts, EditCounts] | None  # words and characters again, where the rules also fold
    multi_reference: EditCounts | None  # where its corpus has several annotators, and all of them have it


class Scores:
    """The edit counts of every utterance of a test set, from which all rates are summed.

    Attributes:
        utterances: Every utterance, normalised.
        rows: Those that are scored. MGB-3's protocol leaves out the ones that some annotator lacks.
        incomplete: The ids of the utterances that some annotator lacks.
    """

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
        self._has_several_corpora = len(annotators) > 1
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
        """Return `metrics` as a dictionary that takes any further key."""
        results: Results = {
            "format_version": FORMAT_VERSION,
            "normalization": self.rules.name,
            **_summarize(self.rows, annotators=self._can_pool_annotators),
            "by_corpus": self._by_group(lambda utterance: utterance.corpus, annotators=True),
            "by_speaker": self._by_group(self._speaker_group),
            "by_length": self._by_group(length_group, sort_key=_LENGTH_GROUPS.index),
            "not_in_every_reference": self.incomplete,
        }
        for column in group_columns(utterance.groups for utterance in self.utterances):
            results.setdefault("group_by", []).append(column)
            results[f"by_{column}"] = self._by_group(
                partial(_value_of, column), annotators=self._can_pool_annotators
            )
        return results

    def group_rates(self, columns: Sequence[str]) -> dict[str, Results]:
        """Return the rates of each group that has words, by `<column>/<value>`, without intervals."""
        standing = {"speaker": self._speaker_group, "length": length_group}
        rates: dict[str, Results] = {}
        for column in columns:
            groups = self._by_group(standing.get(column, partial(_value_of, column)), intervals=False)
            rates |= {
                f"{column}/{name}": dict(group) for name, group in groups.items() if group["wer"] is not None
            }
        return rates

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
        return {rate: _compare(_count_table(counts, rows[rate])) for rate, counts in paired_counts.items()}

    def _speaker_group(self, utterance: Utterance) -> str:
        if self._has_several_corpora and utterance.speaker:
            return f"{utterance.corpus}/{utterance.speaker}"
        return utterance.speaker

    def _by_group(
        self,
        group_of: Callable[[Utterance], str],
        *,
        annotators: bool = False,
        intervals: bool = True,
        sort_key: Callable[[str], Any] = str,
    ) -> dict[str, GroupMetrics]:
        """Return the rates of each group. An utterance whose group is "" belongs to none."""
        groups = defaultdict(list)
        for row in self.rows:
            groups[group_of(row.utterance)].append(row)
        groups.pop("", None)
        names = sorted(groups, key=sort_key)
        return {name: _summarize(groups[name], annotators=annotators, intervals=intervals) for name in names}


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


def _compare(two_systems: bootstrap.CountTable) -> RateComparison:
    first_rate, second_rate = bootstrap.rates(two_systems.sum(axis=0)).tolist()
    return {
        "other": second_rate,
        "difference": second_rate - first_rate,
        "interval": bootstrap.interval(np.diff(bootstrap.resample(two_systems))),
        "p_value": bootstrap.p_value(two_systems),
    }


def _value_of(column: str, utterance: Utterance) -> str:
    return utterance.groups.get(column, "")


def length_group(utterance: Utterance) -> str:
    if utterance.seconds is None:
        return ""
    return _LENGTH_GROUPS[bisect_right(_LENGTH_EDGES, max(utterance.seconds, 0)) - 1]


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
