"""The values that the report of a training run or of an evaluation shows."""

import json
from collections import Counter
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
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
from klaam_pipeline.scoring import edits, summary
from klaam_pipeline.scoring.groups import groupings
from klaam_pipeline.scoring.metrics_schema import FORMAT_VERSION
from klaam_pipeline.segment import OVERLAP_REASON
from klaam_pipeline.storage.records import (
    read_json,
    read_json_lines,
    read_record,
)

_CONFUSIONS_SHOWN = 12
_CLASSES_SHOWN = 20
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
        "step": state["global_step"],
        "latest": training_logs[-1] if training_logs else {},
        "overlap_reason": OVERLAP_REASON,
        "left_out": Counter(clip["reason"] for clip in read_json_lines(folder / LEFT_OUT_NAME)),
        "charts": _training_charts(history, plan),
    }


def describe_evaluation(folder: Path) -> dict[str, Any]:
    """Return the variables of run.html about an evaluation."""
    metrics = read_record(folder / METRICS_NAME, FORMAT_VERSION, _MAKE_AGAIN)
    worst_clips = read_json_lines(folder / WORST_CLIPS_NAME)
    variables = {
        "metrics": metrics,
        "groupings": groupings(metrics),
        "notes": list(summary.notes(metrics)),
        "worst_clips": worst_clips,
    }
    if metrics.get("task") == "classification":
        return variables | {"confusion": _confusion_matrix(metrics["labels"], metrics["confusion"])}
    word_confusions = _word_confusions(read_json_lines(folder / HYPOTHESES_NAME))
    for clip in worst_clips:
        clip["alignment"] = _align(clip)
    confusions = {
        "Words": word_confusions.most_common(_CONFUSIONS_SHOWN),
        "Letters": _letter_confusions(word_confusions).most_common(_CONFUSIONS_SHOWN),
    }
    return variables | {"confusions": confusions}


def _confusion_matrix(labels: list[str], counts: list[list[int]]) -> Record:
    """Return the rows of the classes with the most errors. A cell has its count and its share of the row."""
    matrix = np.array(counts)
    errors = matrix.sum(axis=0) + matrix.sum(axis=1) - 2 * matrix.diagonal()
    shown = sorted(np.argsort(-errors, kind="stable")[:_CLASSES_SHOWN].tolist())
    shares = matrix / np.maximum(matrix.sum(axis=1, keepdims=True), 1)
    rows = [
        (labels[row], [(counts[row][column], float(shares[row, column]), row == column) for column in shown])
        for row in shown
    ]
    return {"labels": [labels[number] for number in shown], "rows": rows}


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


def _training_charts(history: list[Record], plan: Record) -> list[Chart]:
    """Return the curves of a log history. Where there are several corpora, each gets a curve too."""

    def curve(key: str) -> Points:
        return [(entry["step"], entry[key]) for entry in history if key in entry]

    losses = {"train": curve("loss"), "dev": curve("eval_loss")}
    if 1 < len(plan["corpora"]) <= _MAX_CURVES + 1:
        losses |= {f"train: {corpus['name']}": curve(f"loss_{corpus['name']}") for corpus in plan["corpora"]}
    classifies = plan.get("task") == "classification"
    rate_names = (
        {"accuracy": "accuracy", "f1": "F1"}
        if classifies
        else {key: summary.RATE_NAMES[key] for key in ("wer", "folded_wer", "cer", "mr_wer")}
    )
    rates = {name: curve(f"eval_{key}") for key, name in rate_names.items()}
    main_rate, main_name = next(iter(rate_names.items()))
    eval_corpora = summary.evaluated_names(chain.from_iterable(history), "accuracy" if classifies else "cer")
    if len(eval_corpora) > 1:
        room = min(_MAX_CURVES, _COLOURS - sum(map(bool, rates.values())))
        rates |= {f"{main_name}: {name}": curve(f"eval_{name}_{main_rate}") for name in eval_corpora[:room]}
    charts = [
        line_chart("Cross-entropy per clip" if classifies else "CTC loss per target character", losses),
        line_chart("Dev accuracy" if classifies else "Dev error rates, greedy", rates, percent=True),
        line_chart("Audio seconds per second", {"throughput": curve("audio_seconds_per_second")}),
        line_chart("Padding", {"padding": curve("padding")}, percent=True),
    ]
    return [chart for chart in charts if chart]


def _word_confusions(utterances: list[Record]) -> Counter[edits.Pair]:
    confusions: Counter[edits.Pair] = Counter()
    for utterance in utterances:
        confusions.update(_errors_in(_align(utterance)))
    return confusions


def _letter_confusions(word_confusions: Counter[edits.Pair]) -> Counter[edits.Pair]:
    """Count the letter edits inside substituted words."""
    confusions: Counter[edits.Pair] = Counter()
    for (reference_word, hypothesis_word), count in word_confusions.items():
        if reference_word and hypothesis_word:
            letter_pairs = edits.align_words(" ".join(reference_word), " ".join(hypothesis_word))
            for pair in _errors_in(letter_pairs):
                confusions[pair] += count
    return confusions


def _align(utterance: Record) -> list[edits.Pair]:
    return edits.align_words(utterance["references"][0], utterance["text"])


def _errors_in(alignment: list[edits.Pair]) -> list[edits.Pair]:
    return [(reference, hypothesis) for reference, hypothesis in alignment if reference != hypothesis]
