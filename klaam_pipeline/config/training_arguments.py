"""The fields of transformers.TrainingArguments, as recipe keys.

Importing that class loads torch, which takes seconds and which `plan` does without. So the common fields are
declared here, with their ranges, and the class is imported only to look up any other key.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from importlib import import_module
from types import GenericAlias, NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pydantic import Field, JsonValue

from klaam_pipeline.config.settings import (
    BATCHING,
    EVALUATION,
    HARDWARE,
    HUB,
    OPTIMIZER,
    OUTPUT,
    BelowOne,
    Count,
    NonNegative,
    PositiveCount,
    Probability,
    SettingError,
    SmallCount,
    is_default,
    setting,
    validate,
)

# Defaults that differ from those of TrainingArguments, or that `plan` needs without importing it.
TRAINING_DEFAULTS: dict[str, Any] = {
    "do_train": True,
    "do_eval": True,
    "learning_rate": 3e-4,
    "warmup_steps": 0.1,  # a fraction of the run
    "num_train_epochs": 3.0,
    "max_steps": -1,
    "gradient_accumulation_steps": 1,
    "seed": 42,
    "logging_steps": 50,
    "logging_nan_inf_filter": False,  # the filter logs a healthy loss while the weights are NaN
    "save_total_limit": 2,
    "hub_private_repo": True,
}

# Keys that would break a run: the only value that each may have, and what to do instead.
_UNSUPPORTED = {
    "auto_find_batch_size": (False, "set batch_seconds to auto"),
    "dataloader_drop_last": (False, "remove it: no clip is dropped to even out batches"),
    "dataloader_in_order": (True, "remove it: batches follow the plan"),
    "average_tokens_across_devices": (True, "remove it: the loss is a mean over all ranks' tokens"),
    "do_predict": (False, "list the test split under eval"),
    "ignore_data_skip": (False, "remove it: a run resumes at the right batch without replaying data"),
    "save_only_model": (False, "remove it: such a checkpoint would resume with a new optimiser"),
    "enable_jit_checkpoint": (False, "remove it: SIGTERM always saves a checkpoint"),
    "neftune_noise_alpha": (None, "remove it: a speech model has no token embeddings to add noise to"),
}

_PUSHED_ONCE = "push_to_hub uploads the final model once"
_BUCKETED = "batches are sized by batch_seconds and ordered by group_by_length"
_EVALUATION_PRECISION = "evaluation does not read it; dtype sets the precision of training"
_EVALUATION_LOOP = "evaluation decodes each batch at once, and always reports all its metrics"
_COLUMNS = "batches are built from the audio and text columns"
# Keys that are accepted with a warning, and the reason that it gives.
NO_EFFECT = {
    "hub_strategy": _PUSHED_ONCE,
    "hub_always_push": _PUSHED_ONCE,
    "train_sampling_strategy": _BUCKETED,
    "length_column_name": _BUCKETED,
    "bf16_full_eval": _EVALUATION_PRECISION,
    "fp16_full_eval": _EVALUATION_PRECISION,
    "prediction_loss_only": _EVALUATION_LOOP,
    "eval_accumulation_steps": _EVALUATION_LOOP,
    "eval_do_concat_batches": _EVALUATION_LOOP,
    "eval_use_gather_object": _EVALUATION_LOOP,
    "batch_eval_metrics": _EVALUATION_LOOP,
    "include_for_metrics": _EVALUATION_LOOP,
    "remove_unused_columns": _COLUMNS,
    "label_names": _COLUMNS,
    "dataloader_persistent_workers": "the loader's workers already last for the whole run",
    "include_num_input_tokens_seen": "throughput is logged in seconds of audio",
    "skip_memory_metrics": "Trainer's memory metrics are not reported",
    "use_cache": "a CTC model has no key-value cache",
    "use_liger_kernel": "Liger has no kernels for these speech models",
    "liger_kernel_config": "Liger has no kernels for these speech models",
}

# How a run resumes with another value of these. Trainer has more fields than are declared below.
# fmt: off
ARGUMENTS_IGNORED_ON_RESUME = frozenset({
    "output_dir", "resume_from_checkpoint",
    "gradient_accumulation_steps",  # it counts through the batches in a step, which are compared instead
    # The machine, and how its memory and cores are used.
    "use_cpu", "local_rank", "mixed_precision", "torch_empty_cache_steps",
    "activation_checkpointing", "activation_checkpointing_kwargs",
    "gradient_checkpointing", "gradient_checkpointing_kwargs",
    "dataloader_drop_last", "dataloader_in_order", "dataloader_multiprocessing_context",
    "dataloader_num_workers", "dataloader_persistent_workers", "dataloader_pin_memory",
    "dataloader_prefetch_factor",
    "ddp_backend", "ddp_broadcast_buffers", "ddp_bucket_cap_mb", "ddp_find_unused_parameters",
    "ddp_static_graph", "ddp_timeout",
    # Logging.
    "logging_first_step", "logging_nan_inf_filter", "logging_steps", "logging_strategy",
    "log_level", "log_level_replica", "log_on_each_node", "disable_tqdm", "debug",
    "include_num_input_tokens_seen", "skip_memory_metrics", "report_to", "run_name", "project",
    "trackio_bucket_id", "trackio_space_id", "trackio_static_space_id",
    # Evaluating.
    "do_eval", "eval_accumulation_steps", "eval_delay", "eval_do_concat_batches", "eval_on_start",
    "eval_steps", "eval_strategy", "eval_use_gather_object", "per_device_eval_batch_size",
    # Saving and pushing.
    "save_on_each_node", "save_only_model", "save_steps", "save_strategy", "save_total_limit",
    "restore_callback_states_from_checkpoint",
    "push_to_hub", "hub_always_push", "hub_model_id", "hub_private_repo", "hub_revision", "hub_strategy",
    # Only the parts of Trainer that we replace read these.
    "batch_eval_metrics", "include_for_metrics", "label_names", "length_column_name",
    "prediction_loss_only", "remove_unused_columns", "train_sampling_strategy", "use_cache",
})
ARGUMENTS_REFUSED_ON_RESUME = frozenset({
    # The order of the data.
    "seed", "data_seed", "per_device_train_batch_size",
    # The stored optimiser and scheduler.
    "optim", "optim_args", "optim_target_modules", "adam_beta1", "adam_beta2", "adam_epsilon", "weight_decay",
    "lr_scheduler_type", "lr_scheduler_kwargs",
    # What the stored scores mean.
    "metric_for_best_model", "greater_is_better",
})
# fmt: on

# Names from klaam's scripts, from earlier releases of transformers, and from our other commands.
_ALIASES = {
    "evaluation_strategy": "eval_strategy",
    "freeze_feature_extractor": "freeze_feature_encoder",
    "max_val_samples": "max_eval_samples",
    "warmup_ratio": "warmup_steps",
    "model": "model_name_or_path",
    "config": "dataset_config_name",
}
_CHECKPOINTING_RENAMED_IN = (5, 23)

_Seed = Annotated[int, Field(ge=0, le=2**32 - 1)]
# A far larger rate overflows float32 inside the optimiser.
_LearningRate = Annotated[
    float, Field(ge=0, lt=2**32, description="give a number that is small and not negative, such as 3e-4")
]
_MaxSteps = Annotated[
    int,
    Field(
        ge=1,
        le=10_000_000,
        description="give a whole number from 1 to 10,000,000, or -1 to train for num_train_epochs",
    ),
]
_Epochs = Annotated[float, Field(gt=0, le=100_000)]
_Accumulation = Annotated[int, Field(ge=1, le=16_384)]
_LoaderWorkers = Annotated[int, Field(ge=0, le=1024)]
_Interval = Literal["no", "steps", "epoch"]
_SaveInterval = Literal["no", "steps", "epoch", "best"]
_LogLevel = Literal["passive", "detail", "debug", "info", "warning", "error", "critical"]
_STEPS_OR_FRACTION = "a value below 1 is a fraction of the run"


@dataclass(kw_only=True, init=False, repr=False, eq=False)
class DeclaredArguments:
    """The fields of TrainingArguments whose types and ranges are known without importing it.

    The class is only a table, and is never instantiated. The fields that `setting` declares are listed in
    --help, with the default that applies in this project; None shows no default.
    """

    output_dir: str | None = setting(
        None, "the folder for the model, checkpoints and report; the same command resumes a run in it", OUTPUT
    )
    save_strategy: _SaveInterval = setting("steps", "when to save a checkpoint", OUTPUT)
    save_steps: NonNegative = setting(500, f"the steps between checkpoints; {_STEPS_OR_FRACTION}", OUTPUT)
    save_total_limit: Count | None = setting(
        2, "keep the newest N checkpoints and the best; 0 keeps all", OUTPUT
    )
    resume_from_checkpoint: str | None = setting(None, "a checkpoint folder to resume from, or last", OUTPUT)
    load_best_model_at_end: bool = setting(
        False, "end with the best model; on if the run chooses when to evaluate", OUTPUT
    )
    metric_for_best_model: str | None = setting(
        None, "the metric that picks the best model, such as wer, cer, accuracy or loss", OUTPUT
    )

    max_steps: _MaxSteps | Literal[-1] = setting(
        -1, "the number of optimiser steps, over all stages", OPTIMIZER
    )
    num_train_epochs: _Epochs = setting(3.0, "the number of epochs, in place of max_steps", OPTIMIZER)
    learning_rate: _LearningRate = setting(3e-4, "the peak learning rate", OPTIMIZER)
    warmup_steps: NonNegative = setting(
        0.1, f"the steps of learning rate warmup; {_STEPS_OR_FRACTION}", OPTIMIZER
    )
    lr_scheduler_type: str = setting(
        "linear",
        "the learning rate schedule: linear, cosine, constant, or another that transformers has",
        OPTIMIZER,
    )
    optim: str = setting(
        None,
        "the optimiser, by its name in transformers, such as adafactor or sgd; by default AdamW",
        OPTIMIZER,
    )
    weight_decay: NonNegative = setting(0.0, "the weight decay", OPTIMIZER)
    adam_beta1: BelowOne = setting(0.9, "Adam's decay rate for the mean of the gradients", OPTIMIZER)
    adam_beta2: BelowOne = setting(0.999, "Adam's decay rate for the mean of their squares", OPTIMIZER)
    adam_epsilon: NonNegative = setting(1e-8, "the term that Adam adds to its denominator", OPTIMIZER)
    max_grad_norm: NonNegative = setting(1.0, "clip gradients to this norm; 0 turns clipping off", OPTIMIZER)
    seed: _Seed = setting(42, "the random seed", OPTIMIZER)

    gradient_accumulation_steps: _Accumulation = setting(
        1, "the number of batches on each device in one optimiser step", BATCHING
    )
    per_device_train_batch_size: PositiveCount = setting(
        None, "the most clips in a training batch; by default only batch_seconds limits it", BATCHING
    )
    per_device_eval_batch_size: PositiveCount = setting(
        None, "the most clips in an evaluation batch; by default only batch_seconds limits it", BATCHING
    )

    eval_strategy: _Interval = setting("no", "when to evaluate during training", EVALUATION)
    eval_steps: NonNegative | None = setting(
        None, f"the steps between evaluations, with eval_strategy steps; {_STEPS_OR_FRACTION}", EVALUATION
    )
    eval_on_start: bool = setting(False, "evaluate before the first step", EVALUATION)
    do_eval: bool = setting(True, "evaluate the final model", EVALUATION)
    logging_steps: NonNegative = setting(50, f"the steps between logs; {_STEPS_OR_FRACTION}", EVALUATION)
    report_to: str | list[str] | None = setting(
        "none", "the experiment trackers to log to, such as tensorboard or wandb", EVALUATION
    )
    run_name: str | None = setting(None, "the run's name in those trackers", EVALUATION)

    gradient_checkpointing: bool | None = setting(
        None, "save memory by recomputing activations in the backward pass", HARDWARE
    )
    dataloader_num_workers: _LoaderWorkers = setting(
        None, "the number of processes that load batches; by default up to 8 with a GPU, 0 on a CPU", HARDWARE
    )
    torch_compile: bool = setting(False, "compile each transformer layer", HARDWARE)
    use_cpu: bool = setting(False, "train on the CPU even if there is a GPU", HARDWARE)

    push_to_hub: bool = setting(False, "upload the final model", HUB)
    hub_model_id: str | None = setting(
        None, "the repository, as owner/name; by default output_dir's name", HUB
    )
    hub_private_repo: bool | None = setting(True, "make the repository private", HUB)

    do_train: bool
    data_seed: _Seed | None
    full_determinism: bool
    greater_is_better: bool | None
    lr_scheduler_kwargs: dict[str, JsonValue] | str | None
    optim_args: str | None
    eval_delay: NonNegative
    logging_strategy: _Interval
    logging_first_step: bool
    logging_nan_inf_filter: bool
    log_level: _LogLevel
    log_level_replica: _LogLevel
    disable_tqdm: bool | None
    project: str
    hub_token: str | None

    bf16: bool
    fp16: bool
    tf32: bool | None
    activation_checkpointing: bool | None
    activation_checkpointing_kwargs: dict[str, JsonValue] | str | None
    gradient_checkpointing_kwargs: dict[str, JsonValue] | str | None
    torch_compile_backend: str | None
    torch_compile_mode: str | None
    torch_empty_cache_steps: PositiveCount | None
    dataloader_pin_memory: bool
    dataloader_prefetch_factor: SmallCount | None
    ddp_find_unused_parameters: bool | None
    ddp_bucket_cap_mb: Count | None
    ddp_timeout: PositiveCount
    local_rank: Count | Literal[-1]

    # Unsupported or without effect, but common in other training scripts.
    auto_find_batch_size: bool
    dataloader_drop_last: bool
    dataloader_persistent_workers: bool
    do_predict: bool
    save_only_model: bool
    hub_revision: str | None
    hub_strategy: str
    label_smoothing_factor: Probability
    train_sampling_strategy: str
    length_column_name: str
    remove_unused_columns: bool
    bf16_full_eval: bool
    fp16_full_eval: bool
    eval_accumulation_steps: PositiveCount | None


DECLARED_TYPES: dict[str, Any] = {field.name: field.type for field in fields(DeclaredArguments)}


def argument_type(key: str) -> Any | None:
    """Return the annotation of a field of TrainingArguments, or None if it has no such field."""
    if key in DECLARED_TYPES:
        return DECLARED_TYPES[key]
    return installed_types().get(key)


@cache
def installed_types() -> dict[str, Any]:
    """Return the annotation of each field of the installed TrainingArguments. This imports torch."""
    arguments = import_module("transformers.training_args").TrainingArguments
    hints = get_type_hints(arguments)
    return {field.name: _json_annotation(hints[field.name]) for field in fields(arguments) if field.init}


def validate_training_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the arguments with each value in its field's type, or raise SettingError."""
    if not isinstance(arguments, Mapping):
        raise SettingError("training_arguments is not a mapping; give a dict of TrainingArguments keywords")
    return {key: _validate_argument(key, value) for key, value in arguments.items()}


def other_names() -> dict[str, str]:
    """Return each alias of a recipe key, with the key that it stands for."""
    supported, alias = _checkpointing_names()
    return _ALIASES | {alias: supported, f"{alias}_kwargs": f"{supported}_kwargs"}


@cache
def _checkpointing_names() -> tuple[str, str]:
    """Return the installed release's name for activation checkpointing, and then the other name."""
    from importlib.metadata import version

    major, minor = version("transformers").split(".")[:2]
    if (int(major), int(minor)) >= _CHECKPOINTING_RENAMED_IN:
        return "activation_checkpointing", "gradient_checkpointing"
    return "gradient_checkpointing", "activation_checkpointing"


def _validate_argument(key: str, value: Any) -> Any:
    if key in TRAINING_DEFAULTS and is_default(value, TRAINING_DEFAULTS[key]):
        return value
    annotation = argument_type(key)
    if annotation is None:
        raise SettingError(f"{key} is not a field of TrainingArguments; remove it", key)
    value = validate(key, value, annotation)
    if key in _UNSUPPORTED:
        supported_value, advice = _UNSUPPORTED[key]
        if value != supported_value:
            raise SettingError(f"{key} cannot be {str(value).lower()} here; {advice}", key)
    return value


def _json_annotation(annotation: Any) -> Any:
    """Return the annotation without the enums and other classes that a recipe file cannot hold."""
    kept: list[Any] = []
    for member in get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]:
        kind = get_origin(member) or member
        if kind is list:
            item = next(iter(get_args(member)), str)
            kept.append(GenericAlias(list, item if item in (int, float) else str))
        elif kind is dict:
            kept.append(dict[str, JsonValue])
        elif kind in (bool, int, float, str, NoneType):
            kept.append(kind)
    return Union[tuple(kept) or (str,)]  # noqa: UP007
