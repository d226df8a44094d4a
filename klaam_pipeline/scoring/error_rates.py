"""Error rates of a set of utterances, overall and by group."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from klaam_pipeline.errors import InputError
from klaam_pipeline.scoring import bootstrap, edits
from klaam_pipeline.scoring.edits import EditCounts
from klaam_pipeline.scoring.protocols import ScoringRules

FORMAT_VERSION = 1
_FEWEST_FOR_AN_INTERVAL = 2  # utterances
_LENGTH_EDGES = (0, 2, 5, 10, 20)  # seconds

Results = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Utterance:
    id: str
    text: str
    references: tuple[str, ...]  # of the annotators who have it, in their order
    corpus: str = ""
    speaker: str = ""
    seconds: float | None = None


@dataclass(frozen=True, slots=True)
class Scored:
    utterance: Utterance  # normalised
    words: tuple[EditCounts, ...]  # against each reference
    characters: EditCounts  # against the first
    against_all: EditCounts | None  # where its corpus has several annotators, and all of them have it


class Scores:
    """Each utterance's counts, computed once."""

    def __init__(self, utterances: Sequence[Utterance], rules: ScoringRules) -> None:
        self.rules = rules
        annotators: dict[str, int] = defaultdict(int)
        for utterance in utterances:
            annotators[utterance.corpus] = max(annotators[utterance.corpus], len(utterance.references))
        self.incomplete = [u.id for u in utterances if len(u.references) < annotators[u.corpus]]
        self.utterances = [
            replace(u, text=rules(u.text), references=tuple(map(rules, u.references))) for u in utterances
        ]
        self.rows = [
            _score(utterance, rules, annotators[utterance.corpus])
            for utterance in self.utterances
            if rules.protocol != "mgb3" or len(utterance.references) == annotators[utterance.corpus]
        ]
        if not any(row.words[0].length for row in self.rows):
            raise InputError("the references hold no words, so there is no error rate; check the transcripts")
        self._one_set_of_annotators = len(set(annotators.values())) == 1

    def rates(self) -> dict[str, float]:
        summary = _summarize(self.rows, self._one_set_of_annotators, intervals=False)
        return {key: summary[key] for key in ("wer", "cer", "av_wer", "mr_wer") if key in summary}

    def results(self) -> Results:
        return {
            "format_version": FORMAT_VERSION,
            "normalization": self.rules.name,
            **_summarize(self.rows, self._one_set_of_annotators),
            "by_corpus": self._by(lambda utterance: utterance.corpus, several=True),
            "by_speaker": self._by(self._speaker_of),
            "by_length": self._by(_length_of, order=lambda name: int(name.split()[0])),
            "not_in_every_reference": self.incomplete,
        }

    def compare(self, other: "Scores") -> Results:
        """The other system's rates, less these. Both must have scored the same utterances."""
        pairs = list(zip(self.rows, other.rows, strict=True))
        counts = {
            "wer": [(own.words[0], theirs.words[0]) for own, theirs in pairs],
            "cer": [(own.characters, theirs.characters) for own, theirs in pairs],
            "mr_wer": [(a.against_all, b.against_all) for a, b in pairs if a.against_all and b.against_all],
        }
        comparison = {}
        for name, table in ((name, _table(own)) for name, own in counts.items() if own):
            first, second = bootstrap.rates(table.sum(axis=0)).tolist()
            comparison[name] = {
                "other": second,
                "difference": second - first,
                "interval": bootstrap.interval(np.diff(bootstrap.resample(table))),
                "p_value": bootstrap.p_value(table),
            }
        return comparison

    def _speaker_of(self, utterance: Utterance) -> str:
        several = self.rows[0].utterance.corpus != self.rows[-1].utterance.corpus
        return (
            f"{utterance.corpus}/{utterance.speaker}" if several and utterance.speaker else utterance.speaker
        )

    def _by(
        self, group_of: Callable[[Utterance], str], several: bool = False, order: Callable[[str], Any] = str
    ) -> dict[str, Results]:
        groups = defaultdict(list)
        for row in self.rows:
            groups[group_of(row.utterance)].append(row)
        groups.pop("", None)
        return {name: _summarize(groups[name], several) for name in sorted(groups, key=order)}


def _score(utterance: Utterance, rules: ScoringRules, annotators: int) -> Scored:
    text, references = utterance.text, utterance.references
    several = len(references) == annotators > 1
    official = []
    if several or rules.protocol == "mgb3":
        if (longest := max(len(own.split()) for own in (text, *references))) > edits.MAX_OFFICIAL_WORDS:
            raise InputError(
                f"{utterance.id}: has {longest:,} words, over the limit of {edits.MAX_OFFICIAL_WORDS:,} for "
                "MGB-3's alignment; score it in segments"
            )
        official = [edits.align_officially(reference, text) for reference in references]
    alignments = (
        official if rules.protocol == "mgb3" else [edits.align_words(own, text) for own in references]
    )
    return Scored(
        utterance,
        tuple(map(edits.count_words, alignments)),
        edits.count_characters(references[0], text),
        edits.count_against_all(official) if several else None,
    )


def _summarize(rows: Sequence[Scored], several: bool, intervals: bool = True) -> Results:
    words, characters = _total([row.words[0] for row in rows]), _total([row.characters for row in rows])
    summary: Results = {
        "wer": _rate(words),
        "cer": _rate(characters),
        "utterances": len(rows),
        "words": _spelt_out(words),
        "characters": _spelt_out(characters),
    }
    intervals &= len(rows) >= _FEWEST_FOR_AN_INTERVAL
    if intervals and words.length:
        resampled = bootstrap.resample(_table([(row.words[0], row.characters) for row in rows]))
        summary["wer_interval"], summary["cer_interval"] = map(bootstrap.interval, resampled.T)
    complete = [(row.against_all, *row.words) for row in rows if row.against_all] if several else []
    if complete:
        against_all, *each = map(_total, zip(*complete, strict=True))
        summary |= {
            "mr_wer": _rate(against_all),
            "av_wer": float(np.mean([_rate(counts) or 0 for counts in each])),
            "mr_utterances": len(complete),
            "mr_words": _spelt_out(against_all),
            "by_reference": [{"wer": _rate(counts), "words": _spelt_out(counts)} for counts in each],
        }
        if intervals:
            resampled = bootstrap.resample(_table(complete))
            summary["mr_wer_interval"] = bootstrap.interval(resampled[:, 0])
            summary["av_wer_interval"] = bootstrap.interval(resampled[:, 1:].mean(axis=1))
    return summary


def _length_of(utterance: Utterance) -> str:
    if utterance.seconds is None:
        return ""
    edges = _LENGTH_EDGES[bisect_right(_LENGTH_EDGES, max(utterance.seconds, 0)) - 1 :]
    return f"{edges[0]} to {edges[1]} s" if len(edges) > 1 else f"{edges[0]} s and more"


def _table(rows: Sequence[Sequence[EditCounts]]) -> bootstrap.Table:
    return np.array([[(counts.errors, counts.length) for counts in row] for row in rows], np.float64)


def _total(counts: Sequence[EditCounts]) -> EditCounts:
    return EditCounts(*map(sum, zip(*counts, strict=True)))


def _rate(counts: EditCounts) -> float | None:
    return counts.errors / counts.length if counts.length else None


def _spelt_out(counts: EditCounts) -> dict[str, int]:
    return {"errors": counts.errors, "reference": counts.length, **counts._asdict()}
