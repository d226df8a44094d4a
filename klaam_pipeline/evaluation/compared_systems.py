"""Reading what is compared: a run, an evaluation's folder, or a file of hypotheses."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from klaam_pipeline.errors import InputError
from klaam_pipeline.report.run_page import latest_trainer_state, read_run_settings
from klaam_pipeline.run_layout import HYPOTHESES_NAME, METRICS_NAME, WORST_CLIPS_NAME
from klaam_pipeline.scoring.error_rates import Scores
from klaam_pipeline.scoring.metrics_schema import FORMAT_VERSION
from klaam_pipeline.scoring.protocols import NO_NORMALIZATION, ScoringRules
from klaam_pipeline.scoring.score_files import pair_files
from klaam_pipeline.scoring.summary import caveats
from klaam_pipeline.scoring.tasks import scores_of
from klaam_pipeline.scoring.utterances import TaskScores, Utterance
from klaam_pipeline.storage.records import DAMAGE_ERRORS, read_json_lines, read_record

_NOT_SETTINGS = ("output_dir", "cache_dir")


@dataclass(frozen=True, kw_only=True)
class System:
    """One system's output. A classifier's labels stand as its text."""

    name: str
    utterances: list[Utterance]
    normalization: str | None = None  # what its text has been through; None for a plain file
    scores: type[TaskScores] = Scores
    settings: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # what may flatter its score
    history: list[dict[str, Any]] = field(default_factory=list)  # a run's logs
    audio: dict[str, str] = field(default_factory=dict)  # the FLAC of its worst clips by id, in base 64


def read_system(
    path: Path, name: str, reference: Path | None, rules: ScoringRules, group_by: Sequence[str]
) -> System:
    if path.is_dir():
        return _read_folder(path, name)
    (pairing,), _, _ = pair_files([path], [reference or path], rules, group_by=group_by)
    if reference is None and all(row.references == (row.text,) for row in pairing.utterances):
        raise InputError(f"{path}: has no references beside its hypotheses; give them with --reference")
    return System(name=name, utterances=pairing.utterances)


def short_names(paths: Sequence[Path]) -> list[str]:
    """Return the fewest last parts of each path that tell them all apart."""
    parts = [path.resolve().parts for path in paths]
    for count in range(1, max(map(len, parts)) + 1):
        names = ["/".join(path_parts[-count:]) for path_parts in parts]
        if len(set(names)) == len(names):
            return names
    return [f"{path.name} ({number})" for number, path in enumerate(paths, start=1)]


def _read_folder(folder: Path, name: str) -> System:
    if not (folder / METRICS_NAME).is_file():
        raise InputError(f"{folder}: holds no evaluation; give a finished run, or the output_dir of evaluate")
    metrics = read_record(folder / METRICS_NAME, FORMAT_VERSION, "evaluate again")
    try:
        scores = scores_of(metrics)
        return System(
            name=name,
            utterances=[_to_utterance(row, scores) for row in read_json_lines(folder / HYPOTHESES_NAME)],
            normalization=metrics.get("normalization", NO_NORMALIZATION),
            scores=scores,
            settings=_read_settings(folder, metrics),
            notes=list(caveats(metrics)),
            history=latest_trainer_state(folder)["log_history"],
            audio={row["id"]: row["flac_base64"] for row in read_json_lines(folder / WORST_CLIPS_NAME)},
        )
    except InputError:
        raise
    except DAMAGE_ERRORS as error:
        raise InputError(f"{folder}: holds a damaged file ({error!r}); evaluate again") from error


def _to_utterance(row: dict[str, Any], scores: type[TaskScores]) -> Utterance:
    text, references = scores.texts_of(row)
    return Utterance(
        id=row["id"],
        text=text,
        references=references,
        corpus=row["corpus"],
        speaker=row["speaker"],
        recording=row.get("recording", ""),
        seconds=row["seconds"],
        groups=row.get("groups", {}),
    )


def _read_settings(folder: Path, metrics: dict[str, Any]) -> dict[str, Any]:
    """Return the recipe of a run, or the one that an evaluation stored, and how it was decoded."""
    recipe = read_run_settings(folder) or metrics.get("model_settings") or {"model": metrics.get("model")}
    lm = metrics.get("lm") or {}
    decoding = {"lm": lm.get("file"), **{key: value for key, value in lm.items() if key != "file"}}
    decoding["evaluated in"] = metrics.get("dtype", "float32")
    return {key: value for key, value in recipe.items() if key not in _NOT_SETTINGS} | decoding
