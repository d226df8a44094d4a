"""The names of the files in a run's folder, and in the other folders that commands write."""

import os
from pathlib import Path

# These mark the folders of other commands.
MANIFEST_NAME = "klaam_dataset.json"  # of prepare
PSEUDO_LABELS_NAME = "klaam_labels.json"  # of label
COMPARISON_NAME = "comparison.json"  # of compare
AUDIT_NAME = "audit.csv"  # of audit
EXPORT_NAME = "klaam_export.json"  # of export

# Written when a run starts.
RECIPE_NAME = "recipe.yaml"
PLAN_NAME = "plan.json"
RECORD_NAME = "klaam_run.json"
REJECTED_NAME = "rejected.jsonl"  # in a run, of streamed corpora
TRAINED_CLIPS_NAME = "klaam_trained_clips.arrow"
LEFT_OUT_NAME = "left_out.jsonl"

# Written during training.
CHECKPOINT_PREFIX = "checkpoint-"
TRAINER_STATE_NAME = "trainer_state.json"
SKIPPED_STEPS_NAME = "skipped_steps.jsonl"

# Written with the final model.
MODEL_CONFIG_NAME = "config.json"
METRICS_NAME = "metrics.json"
HYPOTHESES_NAME = "hypotheses.jsonl"
WORST_CLIPS_NAME = "worst_clips.jsonl"
LEADERBOARD_NAME = "leaderboard.jsonl"  # only from `evaluate --protocol leaderboard`
REPORT_NAME = "report.html"
RESULTS_NAME = "all_results.json"  # written last, so it marks a finished run
LM_NAME = "klaam_lm.arpa"  # the model's own language model; not lm.arpa, which users give to theirs
OWN_LM_KEY = "has_language_model"  # under `klaam_pipeline` in config.json, if that file belongs to the model
LM_WEIGHTS_NAME = "lm_weights.json"  # from training, or from `tune`
NESTED_PROCESSOR_NAME = "processor_config.json"  # only models of the first release have it

EVALUATION_NAMES = (METRICS_NAME, HYPOTHESES_NAME, WORST_CLIPS_NAME, REPORT_NAME)
# These describe one final model, and are stale once training resumes.
FINAL_RESULT_NAMES = (RESULTS_NAME, *EVALUATION_NAMES, LM_NAME, LM_WEIGHTS_NAME)
# All that transformers loads as part of a model of ours. A model has only some of them.
MODEL_FILES = (
    MODEL_CONFIG_NAME,
    "generation_config.json",
    "model.safetensors",
    "model.safetensors.index.json",
    "model-*-of-*.safetensors",
    "adapter.*.safetensors",
    "preprocessor_config.json",
    NESTED_PROCESSOR_NAME,
    "tokenizer_config.json",
    "tokenizer.json",
    "vocab.json",
    "added_tokens.json",
    "special_tokens_map.json",
)
# What a run writes or removes at the top of its folder, besides the logs that it appends to.
RUN_FILES = (
    *MODEL_FILES,
    *FINAL_RESULT_NAMES,
    RECIPE_NAME,
    PLAN_NAME,
    LEFT_OUT_NAME,
    TRAINED_CLIPS_NAME,
    TRAINER_STATE_NAME,
    "training_args.bin",
)

ONNX_NAME = "model.onnx"
ONNX_WEIGHTS_NAME = "model.weights"
TOKENS_NAME = "tokens.txt"
# What `export` writes, in this order.
EXPORT_FILES = (
    ONNX_NAME,
    ONNX_WEIGHTS_NAME,
    TOKENS_NAME,
    LM_NAME,
    LM_WEIGHTS_NAME,
    TRAINED_CLIPS_NAME,
    EXPORT_NAME,
)


def is_export(model: str | Path) -> bool:
    """Return whether a model's name is a folder that `export` wrote."""
    return os.path.isfile(Path(model, EXPORT_NAME).expanduser())  # noqa: PTH113, Path raises for a long name


def is_run(folder: Path) -> bool:
    """Return whether `folder` holds a training run, finished or not."""
    return (folder / PLAN_NAME).is_file()


def is_finished_run(folder: Path) -> bool:
    """Return whether `folder` holds a run that ended with a model."""
    return all((folder / name).is_file() for name in (RESULTS_NAME, RECIPE_NAME, MODEL_CONFIG_NAME))
