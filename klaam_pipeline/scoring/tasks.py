"""Each task's scores, and scoring from files or lists for any task."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from klaam_pipeline.config.options import CorpusOptions, Script
from klaam_pipeline.corpora.corrections import Corrections
from klaam_pipeline.corpora.splits import SPLITS, canonical_split
from klaam_pipeline.errors import InputError
from klaam_pipeline.scoring.accuracy import LabelScores
from klaam_pipeline.scoring.error_rates import Scores
from klaam_pipeline.scoring.label_files import score_label_files, score_label_lists
from klaam_pipeline.scoring.pairing import Pairing, pair
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.score_texts import expects_buckwalter, score_texts
from klaam_pipeline.scoring.transcript_files import read_transcripts
from klaam_pipeline.scoring.transcripts import Transcripts
from klaam_pipeline.scoring.utterances import Results, TaskScores, further_columns
from klaam_pipeline.segment import BEFORE_COLUMN, DROPPED_COLUMN
from klaam_pipeline.text.buckwalter import is_buckwalter_file

logger = logging.getLogger(__name__)

SCORES_BY_TASK: dict[str, type[TaskScores]] = {"recognition": Scores, "classification": LabelScores}


def scores_of(record: Mapping[str, Any]) -> type[TaskScores]:
    """Return the scores that stored metrics or a stored plan are of. A recogniser's may name no task."""
    return SCORES_BY_TASK[record.get("task", "recognition")]


def score_transcripts(
    hypotheses: Any, references: Any, other: Any, rules: ScoringRules, script: Script, reading: dict[str, Any]
) -> Results:
    """Score lists of transcripts, or files with the keywords in `reading`. `other` is a second system."""
    if not isinstance(hypotheses, Path):
        return score_texts(hypotheses, references, rules, script, other)
    annotators = [references] if isinstance(references, Path | str) else list(references)
    files = [file for file in annotators if isinstance(file, Path)]
    if not files or len(files) < len(annotators) or not (other is None or isinstance(other, Path)):
        raise InputError("hypotheses is a file, so references and compare must be pathlib.Path objects too")
    return score_files(hypotheses, files, rules, script, other, **reading)


def score_labels(hypotheses: Any, references: Any, labels: Path | None, reading: dict[str, Any]) -> Results:
    """Score lists of labels, or files with the keywords in `reading`."""
    if not isinstance(hypotheses, Path):
        return score_label_lists(hypotheses, references)
    files = references if isinstance(references, list | tuple) else [references]
    if len(files) != 1 or not isinstance(files[0], Path):
        raise InputError("a clip has one right label; give the references as one file, a pathlib.Path")
    return score_label_files(hypotheses, files[0], labels=labels, **reading)


def score_files(
    hypothesis: Path,
    references: Sequence[Path],
    rules: ScoringRules,
    script: Script = "auto",
    other: Path | None = None,
    *,
    encoding: str | None = None,
    hypothesis_column: str | None = None,
    reference_column: str | None = None,
    split: str | None = None,
    group_by: Sequence[str] | None = None,
    corrections: Path | None = None,
) -> Results:
    """Return the error rates of a hypothesis file.

    Args:
        hypothesis: A system's output.
        references: One file for each annotator.
        rules: How the texts are normalised and aligned.
        script: "buckwalter", "native", or "auto" to detect it in each file.
        other: A second system's output, to compare with `hypothesis`.
        encoding: The encoding of the files that are not UTF-8 and have no byte order mark.
        hypothesis_column, reference_column: The columns of text, where their names are not recognised.
        split: The split to read, where a reference is a corpus that has several.
        group_by: Columns of the references, or else of the hypotheses, to break the rates down by.
        corrections: An edited audit.csv, which applies to the first file of references.

    Raises:
        InputError: A file cannot be read, has a bad line, or shares too few ids with the references.
    """
    pairings, hypothesis_kind, converted_names = pair_files(
        [hypothesis, other] if other else [hypothesis],
        references,
        rules,
        script,
        encoding=encoding,
        hypothesis_column=hypothesis_column,
        reference_column=reference_column,
        split=split,
        group_by=further_columns(group_by),
        corrections=corrections,
    )
    scores = Scores(pairings[0].utterances, rules)
    results: Results = scores.results() | pairings[0].unpaired | {"read_as_buckwalter": converted_names}
    if not results["wer"] and hypothesis_kind in ("jsonl", "table") and not hypothesis_column:
        message = "%s: has no error at all; if its text is the reference, give --hypothesis_column"
        logger.warning(message, hypothesis)
    if len(references) > 1:
        for reference_results, file in zip(results.get("by_reference", ()), references, strict=False):
            reference_results["file"] = str(file)
    if other:
        comparison = scores.compare(Scores(pairings[1].utterances, rules))
        results["comparison"] = {"file": str(other), **comparison, **pairings[1].unpaired}
    return results


def pair_files(
    systems: Sequence[Path],
    references: Sequence[Path],
    rules: ScoringRules,
    script: Script = "auto",
    *,
    encoding: str | None = None,
    hypothesis_column: str | None = None,
    reference_column: str | None = None,
    split: str | None = None,
    group_by: Sequence[str] = (),
    corrections: Path | None = None,
) -> tuple[list[Pairing], str, list[str]]:
    """Return each system's pairing, the kind of the first's file, and the files that were Buckwalter."""
    system_options = CorpusOptions(encoding=encoding, script=script, text_column=hypothesis_column)
    reference_options = CorpusOptions(encoding=encoding, script=script, text_column=reference_column)
    files = [read_transcripts(file, system_options, is_hypothesis=True, split=split) for file in systems]
    files += [read_transcripts(file, reference_options, split=split) for file in references]
    files, converted_names = _convert_buckwalter(files, rules, script)
    reference_files = files[len(systems) :]
    for file in reference_files:
        if any(line.metadata.get("teacher") and "confidence" in line.metadata for line in file.lines):
            logger.warning("%s: is model-labelled, so a score against it is not accuracy", file.file)
    if corrections:
        reference_files[0] = _with_corrections(reference_files[0], Corrections(corrections), split)
    pairings = [pair(system, reference_files, rules, group_by) for system in files[: len(systems)]]
    changed = _changed_rows(reference_files[0])
    if corrections or any(changed.values()):
        pairings[0] = replace(pairings[0], unpaired=pairings[0].unpaired | changed)
    return pairings, files[0].kind, converted_names


def _with_corrections(references: Transcripts, corrections: Corrections, split: str | None) -> Transcripts:
    """Return the corrected references, marked as those of a corrected folder are."""
    of_split = corrections.within(split or "dev") if references.file.is_dir() else corrections
    lines = []
    for line in references.lines:
        correction = None if line.ignored else of_split.find(line.id, line.text)
        if correction and correction.text is None:
            line = replace(line, ignored=True, metadata={**line.metadata, DROPPED_COLUMN: True})
        elif correction and correction.text and correction.text != line.text:
            others = line.references[1:]
            line = replace(
                line,
                text=correction.text,
                references=(correction.text, *others) if others else (),
                choices=(),
                metadata={**line.metadata, BEFORE_COLUMN: line.text},
            )
        lines.append(line)
    corrections.report([canonical_split(split or "dev")] if lines != references.lines else SPLITS)
    return replace(references, lines=lines)


def _changed_rows(references: Transcripts) -> Results:
    """Return the entries of the metrics that list what corrections have changed."""
    kept = [line for line in references.lines if not line.ignored]
    return {
        "corrected_rows": [line.id for line in kept if line.metadata.get(BEFORE_COLUMN) is not None],
        "dropped_rows": [line.id for line in references.lines if line.metadata.get(DROPPED_COLUMN)],
    }


def _convert_buckwalter(
    files: list[Transcripts], rules: ScoringRules, script: Script
) -> tuple[list[Transcripts], list[str]]:
    """Return the files with Buckwalter converted to Arabic script, and the names of those converted."""
    is_arabic = expects_buckwalter((transcripts.texts for transcripts in files), rules)
    native_files = []
    converted_names = []
    for transcripts in files:
        if is_buckwalter_file(transcripts.file, transcripts.texts, script, expected=is_arabic):
            transcripts = transcripts.in_arabic_script()
            converted_names.append(str(transcripts.file))
        native_files.append(transcripts)
    return native_files, converted_names
