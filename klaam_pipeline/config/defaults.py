"""The table of defaults: a run's settings, from its model, its hours of speech and its device.

A default fills only a key that the user left out. docs/guides/training.md shows the table.
"""

import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from klaam_pipeline.config.data_settings import DEFAULT_BATCH_SECONDS
from klaam_pipeline.config.recipe import Recipe

_NVIDIA_DEVICES = ("/dev/nvidiactl", "/dev/dxg")  # on Linux, and under WSL
_CPU_INFO = Path("/proc/cpuinfo")
_KEPT_W2V_BERT_LAYERS = 15  # letters are harder to read from the layers above
_TUNED_LAYERS_ON_CPU = 2
_ADAPTER_WIDTH = 192
_JOIN_SHARE = 0.35
_MIN_HOURS_TO_JOIN = 5 / 60
_SMALL_CORPUS_HOURS = 5  # beyond it, the audio in a step grows with the square root of the hours
_MAX_STEP_SECONDS = 1200
_MAX_CACHE_SHARE = 0.2  # of the free disk
_ALWAYS_CACHED_HOURS = 1
_EVALUATIONS = 10
_EVALUATIONS_WHILE_TUNING = 3
_EVAL_STEPS = (100, 2000)  # the least and the most
_AVERAGED = 3
WHISPER_SECONDS = 30
_WHISPER_DEV_CLIPS_ON_CPU = 60  # in all; each costs a whole window
_WHISPER_SAVE_STEPS_ON_CPU = 50
_WHISPER_LORA_RANK = 32
_MIN_LORA_RATE = 1e-4  # LoRA hardly moves below it, so a user's lower rate is meant for whole layers
_LORA_RATE_FACTOR = 5  # over the rate of the layers that LoRA stands for

# These are the same for every recogniser. A run records them too, so that it resumes with them.
_CONSTANT_KEYS = ("normalization", "drop_unclear", "auto_dev", "build_lm", "interleave_shards")
_BEST_MODEL_KEYS = frozenset({"early_stopping_patience", "load_best_model_at_end", "metric_for_best_model"})
_INTERVAL_KEYS = frozenset({"eval_strategy", "eval_steps", "save_strategy", "save_steps"})

# The keys for which --help can state no one default.
VARYING_KEYS = frozenset({
    "adam_beta2", "adapter_mask_prob", "adapter_steps", "batch_seconds", "eval_strategy", "freeze_layers",
    "gradient_accumulation_steps", "join_share", "learning_rate", "lora_rank", "max_steps",
    "num_train_epochs", "save_steps", "weight_by_speakers", "weight_decay",
})  # fmt: skip

Head = Literal["none", "other script", "arabic"]  # what a checkpoint's CTC head writes


@dataclass(frozen=True, kw_only=True)
class Machine:
    """The devices that a run trains on. Apple's GPU counts as a CPU, since it is about as fast."""

    has_gpu: bool
    world_size: int = 1
    is_sharded: bool = False  # under FSDP

    @classmethod
    def guess(cls, *, use_cpu: bool, world_size: int) -> "Machine":
        """Return this machine as `plan` sees it. Training asks torch."""
        has_driver = any(Path(device).exists() for device in _NVIDIA_DEVICES)
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        return cls(has_gpu=has_driver and not (is_hidden or use_cpu), world_size=world_size)

    @property
    def cpu_cores(self) -> int:
        import joblib  # it imports numpy, which --help does without

        return joblib.cpu_count(only_physical_cores=True)

    @property
    def cpu_has_bfloat16(self) -> bool:
        return _CPU_INFO.exists() and "avx512_bf16" in _CPU_INFO.read_text()

    def __str__(self) -> str:
        return f"{self.world_size} GPU(s)" if self.has_gpu else f"{self.cpu_cores} CPU core(s)"


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """What the defaults need to know of a checkpoint."""

    is_w2v_bert: bool = False
    layers: int = 24
    width: int = 1024
    attention_heads: int = 16
    head: Head = "none"
    has_adapter: bool = False  # w2v-BERT's, above the top layer
    adapter_kernel_size: int = 3
    adapter_stride: int = 2
    has_mms_adapters: bool = False
    decoder_layers: int = 0
    decoder_positions: int = 448

    @property
    def is_whisper(self) -> bool:
        return self.decoder_layers > 0


@dataclass(frozen=True)
class _Length:
    """The length of a stage: so many passes over the speech, but within a floor and a ceiling of steps."""

    passes: float
    min_steps: int
    max_steps: int = 100_000

    def steps(self, hours: float, step_seconds: float) -> int:
        steps = self.passes * hours * 3600 / step_seconds
        return round(min(max(steps, self.min_steps), self.max_steps))


@dataclass(frozen=True, kw_only=True)
class _Row:
    """How one kind of checkpoint is trained."""

    learning_rate: float
    encoder_learning_rate: float | None = None
    lora_learning_rate: float | None = None  # of the whole model; without it, the layers' rate is multiplied
    step_seconds: float = 30  # of audio, over all ranks, for a small corpus
    adapter_stage: _Length | None = None
    on_cpu: _Length  # the stage that trains the pretrained layers
    on_gpu: _Length
    keys: dict[str, Any] = field(default_factory=dict)


_W2V_BERT_KEYS = {
    "dtype": "auto",
    "adam_beta2": 0.98,
    "weight_decay": 0.1,
    "layerdrop": 0.0,
    "mask_time_prob": 0.1,
    "mask_time_length": 5,
}
_W2V_BERT_WITH_NEW_ADAPTER = _Row(
    learning_rate=2e-3,
    encoder_learning_rate=1e-4,
    adapter_stage=_Length(12, 2000, 7000),
    on_cpu=_Length(2.5, 300),
    on_gpu=_Length(10, 1000),
    keys=_W2V_BERT_KEYS | {"adapter_mask_prob": 0.3},
)
_W2V_BERT = _Row(learning_rate=1e-4, on_cpu=_Length(2.5, 500), on_gpu=_Length(10, 1000), keys=_W2V_BERT_KEYS)
# A random head emits only blanks for hundreds of steps, and leaves that state only with large batches.
_WAV2VEC2_WITHOUT_HEAD = _Row(
    learning_rate=3e-4, step_seconds=160, on_cpu=_Length(5, 2000), on_gpu=_Length(20, 2000)
)
_WAV2VEC2 = _Row(learning_rate=1e-4, on_cpu=_Length(5, 1000), on_gpu=_Length(20, 2000))
_MMS = _Row(learning_rate=1e-3, on_cpu=_Length(5, 500), on_gpu=_Length(10, 1000))
# Its top four layers have specialised in English spelling, and are inaccurate in half precision.
_BASE_960H = replace(
    _WAV2VEC2,
    learning_rate=2e-4,
    step_seconds=12,
    on_cpu=_Length(5, 500),
    keys={"num_hidden_layers": 8, "adam_beta2": 0.98, "layerdrop": 0.0},
)
# A step's seconds are those of its windows, of which about three quarters are speech.
_WHISPER = _Row(
    learning_rate=1e-5,
    lora_learning_rate=3e-4,
    step_seconds=240,
    on_cpu=_Length(1, 100),
    on_gpu=_Length(6, 300),
    keys={"normalization": "written", "build_lm": False, "dtype": "auto", "adam_beta2": 0.98},
)
_WHISPER_ON_CPU = replace(_WHISPER, step_seconds=60)
_BASE_960H_FACTS = ModelFacts(layers=12, width=768, attention_heads=12, head="other script")

# These are not downloaded to be described.
KNOWN_MODELS = {
    "facebook/w2v-bert-2.0": ModelFacts(is_w2v_bert=True),
    "facebook/wav2vec2-xls-r-300m": ModelFacts(),
    "facebook/wav2vec2-base-960h": _BASE_960H_FACTS,
}


def with_task_defaults(recipe: Recipe) -> Recipe:
    """Return the recipe with the defaults that depend on nothing but its task."""
    values = {key: getattr(recipe, key) for key in _CONSTANT_KEYS}
    return recipe.with_defaults({"model_name_or_path": recipe.task_keys.model, **values})


def with_model_defaults(recipe: Recipe, model: ModelFacts, machine: Machine) -> Recipe:
    """Return a recogniser's recipe with its shape, its trained layers, its optimiser and its mix."""
    recipe.require_keys_for(is_whisper=model.is_whisper)
    row = _row_for(recipe, model, machine)
    if model.is_whisper:
        recipe = recipe.with_defaults(_whisper_keys(recipe, machine))
    values = row.keys | _learning_rates(recipe, row)
    if "num_train_epochs" not in recipe.given:  # the epochs that a user counts hear each clip once
        values["weight_by_speakers"] = True
    if row.adapter_stage:
        values |= _new_adapter_keys(recipe, model)
    recipe = recipe.with_defaults(values)
    if model.is_w2v_bert and not machine.has_gpu:
        frozen = max(count_layers(recipe, model) - _TUNED_LAYERS_ON_CPU, 0)
        recipe = recipe.with_defaults({"freeze_layers": frozen})
    return recipe


def with_length_defaults(
    recipe: Recipe, model: ModelFacts, machine: Machine, *, hours: float, longest_clip: float
) -> Recipe:
    """Return a recogniser's recipe with the size and the number of its steps."""
    row = _row_for(recipe, model, machine)
    if "batch_seconds" not in recipe.given:
        batch_seconds = max(_table_step_seconds(row, hours) / _step_batches(recipe, machine), longest_clip)
        if "per_device_train_batch_size" in recipe.given:  # the user counts a batch in clips
            batch_seconds = max(batch_seconds, DEFAULT_BATCH_SECONDS)
        if model.is_whisper:
            windows = recipe.training_arguments.get("per_device_train_batch_size")
            batch_seconds = (windows or math.ceil(batch_seconds / WHISPER_SECONDS)) * WHISPER_SECONDS
        rounded_up = math.ceil(100 * batch_seconds) / 100
        recipe = recipe.with_defaults({"batch_seconds": rounded_up, "gradient_accumulation_steps": 1})
    values: dict[str, Any] = {}
    if "num_train_epochs" not in recipe.given:
        values["max_steps"] = sum(_stage_steps(recipe, model, machine, hours))
    if not model.is_whisper and (row.adapter_stage or hours >= _MIN_HOURS_TO_JOIN):
        values["join_share"] = _JOIN_SHARE
    return recipe.with_defaults(values)


def with_stage_defaults(
    recipe: Recipe, model: ModelFacts, machine: Machine, *, hours: float, steps: int, has_dev: bool
) -> Recipe:
    """Return a recogniser's recipe with its `steps` divided into stages and evaluations."""
    adapter_steps, tuning_steps = _stage_steps(recipe, model, machine, hours)
    if adapter_steps and tuning_steps:
        share_of_steps = steps * adapter_steps // (adapter_steps + tuning_steps)
        recipe = recipe.with_defaults({"adapter_steps": share_of_steps})
    is_scored = has_dev and recipe.training_arguments["do_eval"]
    if model.is_whisper and is_scored and recipe.training_arguments["do_train"]:
        recipe = recipe.with_defaults({"eval_on_start": True})  # it transcribes already, and may get worse
    if model.is_whisper and not machine.has_gpu:  # an evaluation takes as long as dozens of steps
        if not recipe.given & (_INTERVAL_KEYS | _BEST_MODEL_KEYS):
            recipe = recipe.with_defaults({"save_steps": _WHISPER_SAVE_STEPS_ON_CPU})
    elif is_scored and not recipe.given & _BEST_MODEL_KEYS:
        recipe = recipe.with_defaults(_evaluation_keys(recipe, machine, steps))
    return recipe


def with_cache_default(
    recipe: Recipe, model: ModelFacts, machine: Machine, *, hours: float, passes: float, disk_share: float
) -> Recipe:
    """Return the recipe with the layer cache on, if the run can use it and it would pay.

    Args:
        passes: How many times the run goes through its speech.
        disk_share: The part of the free disk that the cache would take.
    """
    has_frozen_layers = bool(recipe.freeze_layers or recipe.adapter_steps)
    is_possible = has_frozen_layers and not (machine.is_sharded or recipe.streams_any or recipe.waveform_key)
    pays = passes >= 1 or hours <= _ALWAYS_CACHED_HOURS
    is_cached = model.is_w2v_bert and is_possible and pays and disk_share <= _MAX_CACHE_SHARE
    return recipe.with_defaults({"cache_frozen_layers": is_cached})


def with_recorded_defaults(recipe: Recipe, recorded: dict[str, Any]) -> Recipe:
    """Return the recipe with the defaults that its run began with, in place of the table's."""
    values = dict(recorded)
    if "num_train_epochs" in recipe.given:
        values.pop("max_steps", None)
    # The record keeps them all, since a later command may again leave out a key that this one gives.
    return replace(recipe.with_defaults(values), defaults=recorded)


def count_layers(recipe: Recipe, model: ModelFacts) -> int:
    """Return the number of transformer layers that the run keeps."""
    return recipe.num_hidden_layers or model.layers


def _whisper_keys(recipe: Recipe, machine: Machine) -> dict[str, Any]:
    has_low_rate = (
        "learning_rate" in recipe.given and recipe.training_arguments["learning_rate"] < _MIN_LORA_RATE
    )
    keys = {"lora_rank": 0 if has_low_rate else _WHISPER_LORA_RANK}
    if not machine.has_gpu:
        corpora = len(recipe.eval or recipe.train) or 1
        keys["max_eval_samples"] = math.ceil(_WHISPER_DEV_CLIPS_ON_CPU / corpora)
    return keys


def _learning_rates(recipe: Recipe, row: _Row) -> dict[str, float]:
    """Return the peak rate, and that of the pretrained layers if it differs and the user gave no rate."""
    if recipe.lora_rank and row.lora_learning_rate:
        return {"learning_rate": row.lora_learning_rate}
    encoder_rate = row.encoder_learning_rate
    if recipe.lora_rank:
        encoder_rate = _LORA_RATE_FACTOR * (encoder_rate or row.learning_rate)
    if encoder_rate and "learning_rate" not in recipe.given:
        return {"learning_rate": row.learning_rate, "encoder_learning_rate": encoder_rate}
    return {"learning_rate": row.learning_rate}


def _row_for(recipe: Recipe, model: ModelFacts, machine: Machine) -> _Row:
    if model.is_whisper:
        return _WHISPER if machine.has_gpu else _WHISPER_ON_CPU
    head = "none" if recipe.init_head == "random" else model.head
    if model.is_w2v_bert:
        wants_adapter = head != "arabic" if recipe.add_adapter is None else recipe.add_adapter
        return _W2V_BERT_WITH_NEW_ADAPTER if wants_adapter and not model.has_adapter else _W2V_BERT
    if (model.has_mms_adapters or recipe.adapter_attn_dim) and recipe.trains_only_adapters:
        return _MMS
    if head == "none":
        return _WAV2VEC2_WITHOUT_HEAD
    return _BASE_960H if model == _BASE_960H_FACTS else _WAV2VEC2


def _new_adapter_keys(recipe: Recipe, model: ModelFacts) -> dict[str, Any]:
    # transformers counts an adapter's frames rightly only if half its kernel is half its stride.
    keys: dict[str, Any] = {"add_adapter": True, "adapter_kernel_size": 3, "adapter_stride": 2}
    if recipe.normalization == "diacritized":  # fast speech then has more characters than 25 a second
        keys |= {"adapter_kernel_size": 1, "adapter_stride": 1}
    if model.width > _ADAPTER_WIDTH and _ADAPTER_WIDTH % model.attention_heads == 0:
        keys["output_hidden_size"] = _ADAPTER_WIDTH
    if model.head != "arabic" and recipe.freeze_layers <= _KEPT_W2V_BERT_LAYERS < model.layers:
        keys["num_hidden_layers"] = _KEPT_W2V_BERT_LAYERS
    return keys


def _step_batches(recipe: Recipe, machine: Machine) -> int:
    return machine.world_size * recipe.training_arguments["gradient_accumulation_steps"]


def _table_step_seconds(row: _Row, hours: float) -> float:
    """Return the audio in one step, over all ranks, to the nearest 10 s."""
    if hours <= _SMALL_CORPUS_HOURS:
        return row.step_seconds
    grown = round(_Row.step_seconds * math.sqrt(hours / _SMALL_CORPUS_HOURS), -1)
    return min(max(grown, row.step_seconds), _MAX_STEP_SECONDS)


def _stage_steps(recipe: Recipe, model: ModelFacts, machine: Machine, hours: float) -> tuple[int, int]:
    """Return the default steps for the adapter alone, and those that train pretrained layers."""
    row = _row_for(recipe, model, machine)
    step_seconds = _table_step_seconds(row, hours)
    counts_clips = "per_device_train_batch_size" in recipe.given and "batch_seconds" not in recipe.given
    if recipe.batch_seconds != "auto" and (model.is_whisper or not counts_clips):
        # A default step is larger than the table's where many ranks each need room for the longest clip.
        step_seconds = recipe.batch_seconds * _step_batches(recipe, machine)
    tuning_steps = (row.on_gpu if machine.has_gpu else row.on_cpu).steps(hours, step_seconds)
    if not row.adapter_stage:
        return 0, tuning_steps
    trains_layers = recipe.freeze_layers < count_layers(recipe, model)
    return row.adapter_stage.steps(hours, step_seconds), tuning_steps if trains_layers else 0


def _evaluation_keys(recipe: Recipe, machine: Machine, steps: int) -> dict[str, Any]:
    """Return the keys that score dev as training goes, and end the run with its best weights."""
    if "eval_strategy" in recipe.given:
        return {}
    least, most = _EVAL_STEPS
    interval = min(steps // _EVALUATIONS, (steps - recipe.adapter_steps) // _EVALUATIONS_WHILE_TUNING)
    interval = min(max(round(interval, -1), least), most)
    if steps < 2 * interval and "eval_steps" not in recipe.given:
        return {}
    keys: dict[str, Any] = {"eval_strategy": "steps", "eval_steps": interval}
    if not machine.is_sharded:
        keys["average_checkpoints"] = _AVERAGED
    if not recipe.given & _INTERVAL_KEYS:
        # By WER, empty transcripts would beat those that have most of their letters right.
        keys |= {"save_steps": interval, "load_best_model_at_end": True, "metric_for_best_model": "cer"}
    return keys
