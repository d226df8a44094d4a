"""Read files of labels, or of a score for each class, and pair them with the right labels."""

import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from klaam_pipeline.config.options import DEFAULT_LABEL_COLUMN, CorpusOptions
from klaam_pipeline.corpora import text_files
from klaam_pipeline.corpora.named.adi5 import DIALECT_BY_NUMBER
from klaam_pipeline.corpora.parsing.clip_names import span_in_name
from klaam_pipeline.corpora.parsing.columns import Record, match_columns
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.text_files import find_column, id_key, without_direction_marks
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import read_numbered_lines
from klaam_pipeline.scoring import transcripts
from klaam_pipeline.scoring.accuracy import MAX_CLASSES, LabelScores
from klaam_pipeline.scoring.pairing import with_reference_ids
from klaam_pipeline.scoring.transcript_files import read_split
from klaam_pipeline.scoring.transcripts import Line
from klaam_pipeline.scoring.utterances import Results, Utterance, further_columns, groups_from_cells
from klaam_pipeline.segment import NO_GROUP, RowError, group_name, require_distinct_labels

_LABEL_COLUMNS = ("label", DEFAULT_LABEL_COLUMN, "class", "lang", "language")
_HYPOTHESIS_COLUMNS = ("pred_label", *text_files.HYPOTHESIS_COLUMNS, *_LABEL_COLUMNS)
_REFERENCE_COLUMNS = (*text_files.REFERENCE_COLUMNS, *_LABEL_COLUMNS)


def read_class_names(file: Path, encoding: str | None) -> list[str]:
    """Return the classes in the order of a file's scores. A line has a name, and perhaps its number."""
    lines = [line for _, line in read_numbered_lines(file, encoding=encoding)]
    numbered = [re.fullmatch(r"(.+?)[,;\s]+(\d{1,9})", line) for line in lines]
    if all(numbered):
        lines = [match[1] for match in sorted(filter(None, numbered), key=lambda match: int(match[2]))]
    if len(lines) < 2 or len(set(lines)) < len(lines):
        raise InputError(f"{file}: does not list different classes; write one name on each line")
    return lines


def read_labels(
    file: Path,
    *,
    is_hypothesis: bool,
    column: str | None = None,
    class_names: Sequence[str] = (),
    encoding: str | None = None,
    split: str | None = None,
) -> dict[str, Line]:
    """Return a file's clips by id. A bad line raises, since skipping it would change the score."""
    if not file.exists():
        raise InputError(f"{file}: file not found; check the path")
    if file.is_dir():
        return _read_corpus(file, column or DEFAULT_LABEL_COLUMN, encoding, split)
    source = text_files.open_text(file, CorpusOptions(encoding=encoding))
    has_names = text_files.is_json(source) or text_files.keyed_layout(source)
    if column and not has_names:
        raise InputError(f"{file}: has no header, so no column is called {column}; leave that out")
    clips: dict[tuple[str, str], Line] = {}
    first_lines: dict[tuple[str, str], int] = {}
    for number, row in _named_rows(source) if has_names else _bare_rows(source):
        try:
            if isinstance(row, Mapping):
                clip = _from_record(row, column, class_names, is_hypothesis)
            else:
                clip = _from_cells(row, class_names)
        except RowError as error:
            raise InputError(f"{file}:{number}: {error}") from None
        key = clip.corpus, clip.id
        if first_lines.setdefault(key, number) != number:
            raise InputError(f"{file}:{number}: {clip.id} is also on line {first_lines[key]}; remove one")
        clips[key] = clip
    if not clips:
        raise InputError(f"{file}: is empty; write an id and a label on each line")
    ids_recur = len({id for _, id in clips}) < len(clips)
    return {f"{corpus}/{id}" if ids_recur else id: clip for (corpus, id), clip in clips.items()}


def _named_rows(source: Source) -> Iterator[tuple[int, Record | list[str]]]:
    return ((origin.line, record) for origin, record in text_files.read_keyed_records(source))


def _bare_rows(source: Source) -> Iterator[tuple[int, Record | list[str]]]:
    """Yield the cells of each line, divided by whatever follows its id."""
    for number, line in enumerate(source.read_lines(source.path), start=1):
        line = without_direction_marks(line)
        separator = next((candidate for candidate in "\t,;" if candidate in line), None)
        cells = [cell.strip(' "') for cell in line.split(separator)]
        if any(cells):
            yield number, list(filter(None, cells))


def _from_cells(cells: list[str], class_names: Sequence[str]) -> Line:
    id, values = id_key(cells[0]), cells[1:]
    if not values:
        raise RowError("has no label; write an id, and then a label or a score for each class")
    if len(values) == 1 or not all(map(_is_number, values)):
        return Line(id=id, text=" ".join(values), seconds=_seconds_in_name(id))
    if len(values) != len(class_names):
        named = f"--labels names {len(class_names)} classes" if class_names else "nothing names their classes"
        raise RowError(f"has {len(values)} scores, and {named}; give --labels with a line for each")
    probabilities = _as_probabilities(dict(zip(class_names, values, strict=True)))
    return Line(id=id, text=_best(probabilities), probabilities=probabilities, seconds=_seconds_in_name(id))


def _from_record(record: Record, column: str | None, class_names: Sequence[str], is_hypothesis: bool) -> Line:
    columns = match_columns(tuple(record), CorpusOptions())
    line = transcripts.to_line({**record, "": ""}, {**columns, "text": ""}, is_hypothesis=is_hypothesis)
    if not line.id:
        raise RowError('has no id; write {"id": ..., "label": ...}')
    wanted = [column] if column else _HYPOTHESIS_COLUMNS if is_hypothesis else _REFERENCE_COLUMNS
    label_column = find_column(list(record), wanted)
    scores = record.get("probabilities") or record.get("scores")
    if scores is None and is_hypothesis and (class_names or not (column or label_column)):
        names = class_names or [name for name in record if name not in (*columns.values(), "seconds")]
        if len(names) > 1 and all(_is_number(record.get(name)) for name in names):
            scores = {name: record[name] for name in names}
    if isinstance(scores, list) and len(scores) == len(class_names):
        scores = dict(zip(class_names, scores, strict=True))
    probabilities = _as_probabilities(scores) if is_hypothesis and scores else None
    label = group_name(record[label_column]) if label_column else NO_GROUP
    if label == NO_GROUP and (column or probabilities is None):
        flag = "--hypothesis_column" if is_hypothesis else "--reference_column"
        raise RowError(f"has no label among {', '.join(record)[:300]}; fill it in, or name it with {flag}")
    return replace(
        line,
        id=id_key(line.id),
        text=_best(probabilities) if probabilities and label == NO_GROUP else label,
        probabilities=probabilities,
        seconds=line.seconds or _seconds_in_name(line.id),
    )


def _read_corpus(folder: Path, column: str, encoding: str | None, split: str | None) -> dict[str, Line]:
    source = text_files.open_text(folder, CorpusOptions(encoding=encoding, label_column=column))
    segments, _, _ = read_split(folder, source, split)
    clips = {}
    for segment in segments:
        label = group_name(segment.metadata.get(column))
        if label == NO_GROUP:
            raise InputError(
                f"{folder}: {segment.id} has no {column}; fill it in, or give --reference_column"
            )
        clips[id_key(segment.id)] = Line(
            id=id_key(segment.id),
            text=label,
            speaker=segment.speaker,
            recording=segment.recording,
            seconds=segment.end - segment.start if segment.end else _seconds_in_name(segment.id),
            metadata=segment.metadata,
        )
    return clips


def _as_probabilities(scores: Any) -> dict[str, float]:
    """Return scores that are probabilities as they are, and any others as the softmax of log scores."""
    if not isinstance(scores, Mapping) or not all(map(_is_number, scores.values())):
        raise RowError("its scores are not a number for each class; give those, and --labels for a list")
    values = [float(score) for score in scores.values()]
    highest = max(values)
    if any(map(math.isnan, values)) or not math.isfinite(highest):
        raise RowError("has a score that is not finite; score that clip again")
    if not (min(values) >= 0 and abs(sum(values) - 1) < 0.02):
        values = [math.exp(value - highest) for value in values]
    total = sum(values)
    return {str(label): value / total for label, value in zip(scores, values, strict=True)}


def _best(probabilities: Mapping[str, float]) -> str:
    return max(probabilities, key=probabilities.__getitem__)


def _is_number(value: Any) -> bool:
    try:
        float(value)
    except (TypeError, ValueError, OverflowError):
        return False
    return True


def _seconds_in_name(id: str) -> float | None:
    span = span_in_name(id)
    return round(span.end - span.start, 6) if span and span.end else None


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
    require_distinct_labels(filter(None, classes), where)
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
