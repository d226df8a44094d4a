"""What the page says of a training run and of an evaluation."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from klaam_pipeline.files import read_lines
from klaam_pipeline.report.charts import Points, line_chart
from klaam_pipeline.run_layout import (
    CHECKPOINT_PREFIX,
    HYPOTHESES_NAME,
    LEFT_OUT_NAME,
    METRICS_NAME,
    PLAN_NAME,
    TRAINER_STATE_NAME,
    WORST_CLIPS_NAME,
)
from klaam_pipeline.scoring import edits, summary

_CONFUSIONS = 12

Page = dict[str, Any]


def describe_training(folder: Path) -> Page:
    """A run that has not finished is shown up to its last checkpoint."""
    plan = json.loads((folder / PLAN_NAME).read_bytes())
    states = [
        json.loads(file.read_bytes()) for file in folder.glob(f"{CHECKPOINT_PREFIX}*/{TRAINER_STATE_NAME}")
    ]
    if (final := folder / TRAINER_STATE_NAME).exists():
        states.insert(0, json.loads(final.read_bytes()))
    state: Page = max(
        states, key=lambda state: state["global_step"], default={"log_history": [], "global_step": 0}
    )
    history, names = state["log_history"], [corpus["name"] for corpus in plan["corpora"]]

    def curve(key: str) -> Points:
        return [(entry["step"], entry[key]) for entry in history if key in entry]

    scored = [
        key[5:-4] for key in dict.fromkeys(k for entry in history for k in entry) if key.endswith("_cer")
    ]
    losses = {"train": curve("loss"), "dev": curve("eval_loss")}
    rates = {"WER": curve("eval_wer"), "CER": curve("eval_cer"), "MR-WER": curve("eval_mr_wer")}
    losses |= {f"train: {name}": curve(f"loss_{name}") for name in names if len(names) > 1}
    rates |= {f"WER: {name}": curve(f"eval_{name}_wer") for name in scored if name and len(scored) > 2}
    charts = [
        line_chart("Loss for each label", losses),
        line_chart("Dev error rates, greedy", rates, percent=True),
        line_chart("Audio seconds per second", {"throughput": curve("audio_seconds_per_second")}),
        line_chart("Padding", {"padding": curve("padding")}, percent=True),
    ]
    return {
        "plan": plan,
        "step": state["global_step"],
        "latest": next((entry for entry in reversed(history) if "loss" in entry), {}),
        "left_out": Counter(row["reason"] for row in _rows(folder / LEFT_OUT_NAME)),
        "charts": [chart for chart in charts if chart],
    }


def describe_evaluation(folder: Path) -> Page:
    results = json.loads((folder / METRICS_NAME).read_bytes())
    words: Counter[edits.Pair] = Counter()
    letters: Counter[edits.Pair] = Counter()
    for row in _rows(folder / HYPOTHESES_NAME):
        words.update(
            pair for pair in edits.align_words(row["references"][0], row["text"]) if pair[0] != pair[1]
        )
    for (said, heard), count in words.items():
        for pair in edits.align_words(" ".join(said), " ".join(heard)) if said and heard else ():
            letters[pair] += count * (pair[0] != pair[1])
    worst = _rows(folder / WORST_CLIPS_NAME)
    for clip in worst:
        clip["pairs"] = [
            (edits.kind_of(p), *p) for p in edits.align_words(clip["references"][0], clip["text"])
        ]
    return {
        "results": results,
        "notes": list(summary.notes(results)),
        "confusions": {
            "Words": words.most_common(_CONFUSIONS),
            "Letters": (+letters).most_common(_CONFUSIONS),
        },
        "worst": worst,
    }


def _rows(file: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in read_lines(file) if line]
