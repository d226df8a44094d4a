"""The row that every task is scored on, how rows are grouped, and what a task's scores offer."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, ClassVar

from klaam_pipeline.errors import InputError
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.segment import Metadata, group_name

STANDING_GROUPS = ("corpus", "speaker", "length")  # every result has these

Results = dict[str, Any]  # the keys of Metrics or of ClassificationMetrics, unchecked
Row = dict[str, Any]  # a line of hypotheses.jsonl


@dataclass(frozen=True, slots=True)
class Utterance:
    """A hypothesis, `text`, with its references and what it can be grouped by.

    For a classifier, the hypothesis is a label, and is empty where the system gave none.
    """

    id: str
    text: str
    references: tuple[str, ...]  # of the annotators who have it, in their order
    corpus: str = ""
    speaker: str = ""
    seconds: float | None = None
    groups: dict[str, str] = field(default_factory=dict, hash=False)  # its value of each group_by column
    recording: str = ""
    is_heard: bool = True  # or else its audio is missing or damaged, and its text is empty
    probabilities: dict[str, float] | None = field(default=None, hash=False)  # of each class

    @property
    def reference(self) -> str:
        return self.references[0]

    @property
    def label(self) -> str | None:
        return self.text or None


@dataclass(frozen=True)
class LengthGroups:
    """The groups of `by_length`. Each name is for the seconds below its edge, and the last for the rest."""

    edges: tuple[float, ...]
    names: tuple[str, ...]

    def name_of(self, seconds: float | None) -> str:
        return "" if seconds is None else self.names[bisect_right(self.edges, seconds)]


class TaskScores(ABC):
    """The scores of a test set, with the task's part of the result files, the report and the model card."""

    main_rates: ClassVar[tuple[str, ...]]  # those that a comparison and a card show
    lengths: ClassVar[LengthGroups]
    max_played_seconds: ClassVar[float]  # of a worst clip, in the report
    # For the report.
    template: ClassVar[str]
    loss_title: ClassVar[str]
    curves_title: ClassVar[str]
    curves: ClassVar[dict[str, str]]  # the name of each dev rate that is drawn

    utterances: Sequence[Utterance]

    @abstractmethod
    def __init__(self, utterances: Sequence[Utterance], rules: ScoringRules) -> None: ...

    @abstractmethod
    def results(self) -> Results:
        """Return what metrics.json holds."""

    @abstractmethod
    def counts(self) -> list[tuple[Utterance, list[tuple[float, float]]]]:
        """Return each scored utterance, with its numerator and its denominator of each of `main_rates`."""

    @abstractmethod
    def worst(self, count: int) -> list[tuple[Utterance, Row]]:
        """Return the utterances to listen to, each with what its row gains in worst_clips.jsonl."""

    @staticmethod
    @abstractmethod
    def as_row(utterance: Utterance) -> Row: ...

    @staticmethod
    @abstractmethod
    def texts_of(row: Row) -> tuple[str, tuple[str, ...]]:
        """Return the hypothesis and the references of what `as_row` gave."""

    @staticmethod
    @abstractmethod
    def describe(metrics: Mapping[str, Any]) -> str:
        """Return the tables and notes that `evaluate` and `score` print."""

    @staticmethod
    @abstractmethod
    def page_values(metrics: Mapping[str, Any], rows: Iterable[Row]) -> dict[str, Any]:
        """Return what `template` shows beside the metrics."""


def group_rows(
    utterances: Sequence[Utterance], column: str, lengths: LengthGroups, missing: str = ""
) -> dict[str, list[int]]:
    """Return the rows of each group, in the order of its name or its length.

    An utterance that has no value belongs to the group `missing`, or if that is empty to none.
    """
    if column == "corpus":
        names = [utterance.corpus for utterance in utterances]
    elif column == "speaker":
        has_several_corpora = len({utterance.corpus for utterance in utterances}) > 1
        names = [
            f"{row.corpus}/{row.speaker}" if has_several_corpora and row.speaker else row.speaker
            for row in utterances
        ]
    elif column == "length":
        names = [lengths.name_of(utterance.seconds) for utterance in utterances]
    else:
        names = [utterance.groups.get(column, "") for utterance in utterances]
    rows = defaultdict(list)
    for row, name in enumerate(names):
        rows[name or missing].append(row)
    order = (*lengths.names, missing) if column == "length" else sorted(rows)
    return {name: rows[name] for name in order if name and name in rows}


def named_groups(
    utterances: Sequence[Utterance], group_by: Sequence[str], lengths: LengthGroups
) -> dict[str, list[int]]:
    """Return the rows of each corpus as they come, and then of each group, as `<column>/<value>`."""
    groups = dict(sorted(group_rows(utterances, "corpus", lengths).items(), key=lambda item: item[1][0]))
    for column in group_by:
        if column != "corpus":
            groups |= {
                f"{column}/{name}": rows for name, rows in group_rows(utterances, column, lengths).items()
            }
    return groups


def by_groups(
    utterances: Sequence[Utterance], lengths: LengthGroups, summarize: Callable[[str, list[int]], Any]
) -> Results:
    """Return every `by_` key of a result. `summarize` takes a column and the rows of one of its groups."""
    further = list(dict.fromkeys(chain.from_iterable(utterance.groups for utterance in utterances)))
    results: Results = {"group_by": further} if further else {}
    for column in (*STANDING_GROUPS, *further):
        groups = group_rows(utterances, column, lengths)
        results[f"by_{column}"] = {name: summarize(column, rows) for name, rows in groups.items()}
    return results


def further_columns(group_by: Sequence[str] | str | None) -> list[str]:
    """Return the columns of `group_by` that a result would not have anyway."""
    columns = [group_by] if isinstance(group_by, str) else group_by or []
    if "reference" in columns:
        raise InputError("group_by has reference, and by_reference holds the annotators' rates; rename it")
    return [column for column in dict.fromkeys(columns) if column not in STANDING_GROUPS]


def groupings(metrics: Mapping[str, object]) -> list[str]:
    """Return every column that a result has a `by_` key for, those that were asked for first."""
    asked_for = metrics.get("group_by")
    return [*(asked_for if isinstance(asked_for, list) else ()), *STANDING_GROUPS]


def groups_from_cells(
    rows: Sequence[Metadata], columns: Sequence[str], where: object
) -> list[dict[str, str]]:
    """Return each row's group in each column, and refuse a column that no row has."""
    known = list(dict.fromkeys(chain.from_iterable(rows))) if columns else []
    for column in columns:
        if column not in known:
            advice = f"use one of {', '.join(known)[:1000]}" if known else "give references that have it"
            raise InputError(f"{where}: has no column {column} for group_by; {advice}")
    return [{column: group_name(row.get(column)) for column in columns} for row in rows]
