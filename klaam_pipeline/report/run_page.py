"""The values that the report of a training run or of an evaluation shows."""

import json
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from klaam_pipeline.config.parse import read_yaml
from klaam_pipeline.report.charts import Chart, Points, line_chart
from klaam_pipeline.run_layout import (
    CHECKPOINT_PREFIX,
    HYPOTHESES_NAME,
    LEFT_OUT_NAME,
    METRICS_NAME,
    PLAN_NAME,
    RECIPE_NAME,
    TRAINER_STATE_NAME,
    WORST_CLIPS_NAME,
    is_run,
)
from klaam_pipeline.scoring import summary
from klaam_pipeline.scoring.metrics_schema import FORMAT_VERSION
from klaam_pipeline.scoring.tasks import scores_of
from klaam_pipeline.scoring.utterances import groupings
from klaam_pipeline.segment import OVERLAP_REASON
from klaam_pipeline.storage.records import (
    read_json,
    read_json_lines,
    read_record,
)

_MAX_CURVES = 5  # of corpora or groups in one chart
_COLOURS = 8
_MAKE_AGAIN = "run the command that made it again"

Record = dict[str, Any]  # an object of a JSON file


def describe_training(folder: Path) -> dict[str, Any]:
    """Return the variables of run.html about training. An unfinished run is shown to its last checkpoint."""
    plan = read_json(folder / PLAN_NAME, _MAKE_AGAIN)
    state = latest_trainer_state(folder)
    history = state["log_history"]
    training_logs = [entry for entry in history if "loss" in entry]
    return {
        "plan": plan,
        "run_settings": read_run_settings(folder),
        "step": state["global_step"],
        "latest": training_logs[-1] if training_logs else {},
        "overlap_reason": OVERLAP_REASON,
        "left_out": Counter(clip["reason"] for clip in read_json_lines(folder / LEFT_OUT_NAME)),
        "change": _describe_change(folder, history),
        "charts": _training_charts(history, plan),
    }


def describe_evaluation(folder: Path) -> dict[str, Any]:
    """Return the variables of run.html about an evaluation."""
    metrics = read_record(folder / METRICS_NAME, FORMAT_VERSION, _MAKE_AGAIN)
    scores = scores_of(metrics)
    return {
        "metrics": metrics,
        "groupings": groupings(metrics),
        "notes": list(summary.notes(metrics)),
        "worst_clips": read_json_lines(folder / WORST_CLIPS_NAME),
        "results_template": scores.template,
        **scores.page_values(metrics, read_json_lines(folder / HYPOTHESES_NAME)),
    }


def read_run_settings(folder: Path) -> Record | None:
    """Return what a run's recipe.yaml says, as JSON values, or None if the folder is no run."""
    if not (is_run(folder) and (folder / RECIPE_NAME).is_file()):
        return None
    read_yaml(folder / RECIPE_NAME)  # it refuses a file that is malformed, too deep or too large
    return json.loads(json.dumps(yaml.safe_load((folder / RECIPE_NAME).read_bytes()), default=str))


def latest_trainer_state(folder: Path) -> Record:
    """Return the state with the most steps, of the final model or of a checkpoint."""
    files = [*folder.glob(TRAINER_STATE_NAME), *folder.glob(f"{CHECKPOINT_PREFIX}*/{TRAINER_STATE_NAME}")]
    states = [read_json(file, _MAKE_AGAIN) for file in files]
    if not states:
        return {"log_history": [], "global_step": 0}
    return max(states, key=lambda state: state["global_step"])


def _describe_change(folder: Path, history: list[Record]) -> str | None:
    """Return what a finished run did to the WER of its untouched model."""
    untouched = summary.untouched_scores(history)
    if not (untouched and (folder / METRICS_NAME).is_file()):
        return None
    metrics = read_json(folder / METRICS_NAME, _MAKE_AGAIN)
    return summary.describe_change(untouched | {"eval_wer": metrics["wer"]})


def _training_charts(history: list[Record], plan: Record) -> list[Chart]:
    """Return the curves of a log history. Where there are several corpora, each gets a curve too."""

    def curve(key: str) -> Points:
        return [(entry["step"], entry[key]) for entry in history if key in entry]

    losses = {"train": curve("loss"), "dev": curve("eval_loss")}
    if 1 < len(plan["corpora"]) <= _MAX_CURVES + 1:
        losses |= {f"train: {corpus['name']}": curve(f"loss_{corpus['name']}") for corpus in plan["corpora"]}
    scores = scores_of(plan)
    rates = {name: curve(f"eval_{key}") for key, name in scores.curves.items()}
    main_rate, main_name = next(iter(scores.curves.items()))
    eval_corpora = summary.evaluated_names(chain.from_iterable(history), scores.main_rates[-1])
    if len(eval_corpora) > 1:
        room = min(_MAX_CURVES, _COLOURS - sum(map(bool, rates.values())))
        rates |= {f"{main_name}: {name}": curve(f"eval_{name}_{main_rate}") for name in eval_corpora[:room]}
    charts = [
        line_chart(scores.loss_title, losses),
        line_chart(scores.curves_title, rates, percent=True),
        line_chart("Audio seconds per second", {"throughput": curve("audio_seconds_per_second")}),
        line_chart("Padding", {"padding": curve("padding")}, percent=True),
    ]
    return [chart for chart in charts if chart]
