"""Score a classifier's output against the right labels, from files or from lists."""

from collections.abc import Collection, Sequence
from pathlib import Path

from klaam_pipeline.corpora.named.adi5 import DIALECT_BY_NUMBER
from klaam_pipeline.errors import InputError
from klaam_pipeline.scoring.labels.files import read_class_names, read_labels
from klaam_pipeline.scoring.labels.metrics import MAX_CLASSES, LabelScores
from klaam_pipeline.scoring.pairing import with_reference_ids
from klaam_pipeline.scoring.transcripts import Line
from klaam_pipeline.scoring.utterances import Results, Utterance, further_columns, groups_from_cells
from klaam_pipeline.segment import group_name


def score_label_lists(hypotheses: Sequence[object], references: Sequence[object]) -> Results:
    """Return the metrics of labels that are paired in order."""
    if isinstance(hypotheses, str) or isinstance(references, str | Path):
        raise InputError("give references and hypotheses both as lists of labels, or both as pathlib.Path")
    if len(hypotheses) != len(references) or not len(references):
        raise InputError(
            f"there are {len(hypotheses)} hypotheses and {len(references)} references; give equally many"
        )
    predictions = [
        Utterance(id=str(number), text=group_name(label), references=(group_name(reference),))
        for number, (label, reference) in enumerate(zip(hypotheses, references, strict=True))
    ]
    return _results(predictions, "the lists")


def score_label_files(
    hypothesis: Path,
    reference: Path,
    *,
    labels: Path | None = None,
    encoding: str | None = None,
    hypothesis_column: str | None = None,
    reference_column: str | None = None,
    split: str | None = None,
    group_by: Sequence[str] | None = None,
) -> Results:
    """Return the metrics of a file of labels or scores. A clip that it lacks counts as wrong."""
    class_names = read_class_names(labels, encoding) if labels else []
    references = read_labels(
        reference, is_hypothesis=False, column=reference_column, encoding=encoding, split=split
    )
    hypotheses = read_labels(
        hypothesis, is_hypothesis=True, column=hypothesis_column, class_names=class_names, encoding=encoding
    )
    hypotheses = with_reference_ids(hypotheses, references)
    missing = [id for id in references if id not in hypotheses]
    if 2 * len(missing) > len(references):
        raise InputError(
            f"{hypothesis}: shares only {len(references) - len(missing):,} of {len(references):,} ids with "
            f"{reference}; it has {next(iter(hypotheses))}, and that has {missing[0]}; give files of the "
            "same test set, with a label for each clip"
        )
    names = _shared_names(hypothesis, hypotheses.values(), reference, references.values())
    cells = [
        {**getattr(hypotheses.get(id), "metadata", {}), **clip.metadata} for id, clip in references.items()
    ]
    groups = groups_from_cells(cells, further_columns(group_by), reference)
    predictions = [
        _pair(hypotheses.get(id), clip, names, clip_groups)
        for (id, clip), clip_groups in zip(references.items(), groups, strict=True)
    ]
    unpaired = [id for id in hypotheses if id not in references]
    return _results(predictions, reference) | {
        "missing_in_hypothesis": missing,
        "missing_in_reference": unpaired,
    }


def _results(predictions: list[Utterance], where: object) -> Results:
    classes = {row.reference for row in predictions} | {row.label for row in predictions}
    if len(classes) > MAX_CLASSES:
        raise InputError(
            f"{where}: has {len(classes):,} classes, over the limit of {MAX_CLASSES:,}; check the labels"
        )
    return LabelScores(predictions).results()


def _shared_names(
    hypothesis: Path, hypotheses: Collection[Line], reference: Path, references: Collection[Line]
) -> dict[str, str]:
    """Return the dialects of ADI-5's numbers, if one side has those. Refuse unlike labels."""
    predicted = {label for clip in hypotheses for label in clip.probabilities or [clip.text]}
    right = {clip.text for clip in references}
    if not predicted.isdisjoint(right):
        return {}
    if (predicted | right) <= {*DIALECT_BY_NUMBER, *DIALECT_BY_NUMBER.values()}:
        is_numbered = [labels <= DIALECT_BY_NUMBER.keys() for labels in (predicted, right)]
        return DIALECT_BY_NUMBER if any(is_numbered) and not all(is_numbered) else {}
    raise InputError(
        f"{hypothesis}: has labels such as {min(predicted)[:40]}, and none of those of {reference}, such as "
        f"{min(right)[:40]}; name the classes alike in both"
    )


def _pair(
    hypothesis: Line | None, reference: Line, names: dict[str, str], groups: dict[str, str]
) -> Utterance:
    probabilities = hypothesis.probabilities if hypothesis else None
    return Utterance(
        id=reference.id,
        text=names.get(hypothesis.text, hypothesis.text) if hypothesis else "",
        references=(names.get(reference.text, reference.text),),
        probabilities=probabilities
        and {names.get(label, label): value for label, value in probabilities.items()},
        corpus=reference.corpus,
        speaker=reference.speaker,
        recording=reference.source,
        seconds=reference.seconds or (hypothesis.seconds if hypothesis else None),
        groups=groups,
    )
