"""The scores of several systems on the same clips, each beside the first."""

import heapq
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from klaam_pipeline.errors import InputError
from klaam_pipeline.report.run_page import latest_trainer_state, read_run_settings
from klaam_pipeline.run_layout import HYPOTHESES_NAME, METRICS_NAME, WORST_CLIPS_NAME
from klaam_pipeline.scoring import bootstrap, metrics_schema
from klaam_pipeline.scoring.error_rates import Scores
from klaam_pipeline.scoring.protocols import NO_NORMALIZATION, ScoringRules
from klaam_pipeline.scoring.summary import caveats
from klaam_pipeline.scoring.tasks import pair_files, scores_of
from klaam_pipeline.scoring.utterances import (
    STANDING_GROUPS,
    LengthGroups,
    Results,
    TaskScores,
    Utterance,
    further_columns,
    group_rows,
)
from klaam_pipeline.segment import NO_GROUP
from klaam_pipeline.storage.records import DAMAGE_ERRORS, read_json_lines, read_record

logger = logging.getLogger(__name__)

_NOT_SETTINGS = ("output_dir", "cache_dir")
FORMAT_VERSION = 1
ALL_CLIPS = "all"
_CLIPS_SHOWN = 12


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
    metrics = read_record(folder / METRICS_NAME, metrics_schema.FORMAT_VERSION, "evaluate again")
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


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What `compare` prints as JSON, and what only its page shows."""

    results: Results
    systems: list[System]
    differing_clips: list[list[Utterance]]  # each as every system has it


def compare(
    paths: Sequence[Path], reference: Path | None, rules: ScoringRules | None, group_by: Sequence[str]
) -> Comparison:
    """Score the systems on the clips that all of them have. `rules` default to those of their evaluations."""
    if len(paths) < 2:
        raise InputError("there is only one system; give two or more runs, evaluation folders or files")
    file_rules = rules or ScoringRules()
    systems = [
        read_system(path, name, reference, file_rules, further_columns(group_by))
        for path, name in zip(paths, short_names(paths), strict=True)
    ]
    if reference and all(system.normalization for system in systems):
        raise InputError(f"{reference}: is not needed, since folders have their references; leave it out")
    rules, rules_name = _choose_rules(systems, rules)
    shared, unshared = _shared_clips(systems)
    clips, counts = _count(systems, shared, rules)
    metrics = list(systems[0].scores.main_rates)
    groups = _group_rows(clips, group_by, systems[0].scores.lengths)
    results = {
        "format_version": FORMAT_VERSION,
        "systems": [system.name for system in systems],
        "normalization": rules_name,
        "metrics": metrics,
        "groups": {
            name: _summarize(counts[rows], [clips[row][0] for row in rows], metrics, tests=name == ALL_CLIPS)
            for name, rows in groups.items()
        },
        "not_in_every_system": unshared,
        "notes": {system.name: system.notes for system in systems if system.notes},
        "settings": _different_settings(systems),
    }
    spread = np.ptp(counts[:, :, 0, 0], axis=1)  # of the errors, or of the hits
    rows = heapq.nlargest(_CLIPS_SHOWN, np.flatnonzero(spread).tolist(), key=lambda row: spread[row])
    return Comparison(results=results, systems=systems, differing_clips=[clips[row] for row in rows])


def _choose_rules(systems: Sequence[System], rules: ScoringRules | None) -> tuple[ScoringRules, str]:
    """Return the rules to apply, and their name. A folder's text is normalised already."""
    if len({system.scores for system in systems}) > 1:
        raise InputError("only some of these are classifiers' folders; give systems of one task")
    stored = {system.normalization for system in systems if system.normalization}
    bare = sorted(name for name in stored if name.split()[0] not in ("written", NO_NORMALIZATION))
    if bare and rules and rules.name == "written":
        raise InputError(
            f"a system was scored under {bare[0]}, and its folder has no punctuation; evaluate each with "
            "--normalization written"
        )
    if rules:
        return rules, rules.name
    if len(stored) > 1:
        raise InputError(
            f"the systems were scored under different rules ({', '.join(sorted(stored))}); give "
            "the one that removes the most with --normalization, or evaluate them alike"
        )
    name = stored.pop() if stored else None
    if name is None or name in ScoringRules.names():
        rules = ScoringRules.named(name or "default")
        return rules, rules.name
    return ScoringRules(None, NO_NORMALIZATION), name


def _shared_clips(systems: Sequence[System]) -> tuple[list[list[Utterance]], list[str]]:
    """Return each system's clips in the first's order, and the ids that only some have."""
    ids_recur = any(len({row.id for row in system.utterances}) < len(system.utterances) for system in systems)
    by_id = [
        {f"{row.corpus}/{row.id}" if ids_recur else row.id: row for row in system.utterances}
        for system in systems
    ]
    shared = [id for id in by_id[0] if all(id in rows for rows in by_id)]
    smallest = min(range(len(systems)), key=lambda number: len(by_id[number]))
    if 2 * len(shared) < len(by_id[smallest]) or not shared:
        raise InputError(
            f"{systems[smallest].name}: shares only {len(shared):,} of its {len(by_id[smallest]):,} clips "
            "with the others; evaluate all on the same corpus"
        )
    unshared = sorted(set().union(*by_id).difference(shared))
    return [[rows[id] for id in shared] for rows in by_id], unshared


def _count(
    systems: Sequence[System], shared: list[list[Utterance]], rules: ScoringRules
) -> tuple[list[list[Utterance]], np.ndarray]:
    """Return each clip as every system has it, and its counts as (clips, systems, metrics, 2)."""
    counted = [system.scores(rows, rules).counts() for system, rows in zip(systems, shared, strict=True)]
    shared = [[utterance for utterance, _ in rows] for rows in counted]
    counts = [[clip_counts for _, clip_counts in rows] for rows in counted]
    for system, rows in zip(systems[1:], shared[1:], strict=True):
        for first, other in zip(shared[0], rows, strict=False):
            if first.id != other.id or first.references[0] != other.references[0]:
                raise InputError(
                    f"{system.name}: has another reference for {first.id} than {systems[0].name}; evaluate "
                    "both on the same corpus, with the same --normalization"
                )
    return [list(clip) for clip in zip(*shared, strict=True)], np.array(counts, float).swapaxes(0, 1)


def _group_rows(
    clips: Sequence[Sequence[Utterance]], group_by: Sequence[str], lengths: LengthGroups
) -> dict[str, list[int]]:
    """Return the rows of all clips, of each corpus if there are several, and of each group."""
    groups = {ALL_CLIPS: list(range(len(clips)))}
    utterances = list(map(_as_all_know_it, clips))
    known = dict.fromkeys([*STANDING_GROUPS, *(column for row in utterances for column in row.groups)])
    for column in dict.fromkeys(["corpus", *group_by]):
        if column not in known:
            raise InputError(
                f"group_by has {column}, and these clips have {', '.join(known)}; evaluate with it first"
            )
        rows_by_value = group_rows(utterances, column, lengths, missing=NO_GROUP)
        if len(rows_by_value) > 1 or column != "corpus":
            prefix = "" if column == "corpus" and ALL_CLIPS not in rows_by_value else f"{column}/"
            groups |= {f"{prefix}{value}": rows for value, rows in rows_by_value.items()}
    return groups


def _as_all_know_it(clip: Sequence[Utterance]) -> Utterance:
    """Return the first system's utterance, with the length and the columns that only others may know."""
    groups = {column: value for row in reversed(clip) for column, value in row.groups.items()}
    return replace(clip[0], groups=groups, seconds=next((row.seconds for row in clip if row.seconds), None))


def _summarize(
    counts: np.ndarray, clips: Sequence[Utterance], metrics: Sequence[str], *, tests: bool
) -> Results:
    """Return each system's rates, and the paired interval of its difference from the first's."""
    units = bootstrap.Units.of(clips)
    summary: Results = {"utterances": len(counts), "resampled": units.name}
    for index, metric in enumerate(metrics):
        table = units.add_up(counts[:, :, index])
        rates = bootstrap.rates(table.sum(axis=0)).tolist()
        summary[metric] = [{"rate": rate} for rate in rates]
        for system, result in enumerate(summary[metric][1:], start=1):
            result |= bootstrap.compare_pair(table[:, [0, system]], with_p_value=tests)
            del result["other"]  # it is the rate
            if len(table) == 1:
                del result["interval"]
    return summary


def _different_settings(systems: Sequence[System]) -> dict[str, list[Any]]:
    """Return each system's value of the settings in which the folders among them differ."""
    described = [system.settings for system in systems if system.settings]
    keys = dict.fromkeys(key for settings in described for key in settings)
    if (
        len({"model" in settings for settings in described}) > 1
    ):  # a run has no recipe in common with a Hub model
        keys = {
            key: None
            for key in keys
            if key.startswith("model") or all(key in settings for settings in described)
        }
    return {
        key: [system.settings.get(key) for system in systems]
        for key in keys
        if any(settings.get(key) != described[0].get(key) for settings in described)
    }
