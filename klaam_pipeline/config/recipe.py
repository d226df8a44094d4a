"""The settings of a training run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from klaam_pipeline.config.data_settings import BatchSettings
from klaam_pipeline.config.model_settings import ModelSettings
from klaam_pipeline.config.options import OVERWRITE_HELP, DType
from klaam_pipeline.config.settings import (
    AUGMENTATION,
    DROPOUT,
    EVALUATION,
    FREEZING,
    HARDWARE,
    LANGUAGE_MODEL,
    MODEL,
    OPTIMIZER,
    OUTPUT,
    WINDOWS,
    BelowOne,
    Count,
    OnResume,
    PathKind,
    PositiveCount,
    Probability,
    SettingError,
    Settings,
    setting,
    setting_fields,
)
from klaam_pipeline.config.tasks import CTC_KEYS, WINDOW_KEYS
from klaam_pipeline.config.training_arguments import TRAINING_DEFAULTS, validate_training_arguments
from klaam_pipeline.errors import InputError

_Gain = Annotated[float, Field(ge=0, le=40)]
_SignalToNoise = Annotated[float, Field(ge=-40, le=100)]
_SilenceShare = Annotated[float, Field(ge=0, le=0.5)]
_HIGHER_IS_BETTER = ("accuracy", "precision", "recall", "f1")

_WAVEFORM_AUGMENTATION = ("speed_perturbation", "gain_db", "noise_dir", "reverb_dir", "telephone_prob")


@dataclass(frozen=True, kw_only=True)
class AugmentationSettings(Settings):
    """What is done to a training clip's waveform."""

    gain_db: _Gain = setting(0.0, "change each clip's volume by up to this many decibels", AUGMENTATION)
    noise_dir: str | None = setting(
        None,
        "a folder of background noise recordings to mix in",
        AUGMENTATION,
        on_resume=OnResume.IGNORED,
        path=PathKind.BELOW_DATA_ROOT,
    )
    noise_prob: Probability = setting(0.5, "the probability of adding noise to a clip", AUGMENTATION)
    noise_min_snr_db: _SignalToNoise = setting(5.0, "the lowest signal-to-noise ratio", AUGMENTATION)
    noise_max_snr_db: _SignalToNoise = setting(20.0, "the highest signal-to-noise ratio", AUGMENTATION)
    reverb_dir: str | None = setting(
        None,
        "a folder of room impulse responses",
        AUGMENTATION,
        on_resume=OnResume.IGNORED,
        path=PathKind.BELOW_DATA_ROOT,
    )
    reverb_prob: Probability = setting(0.3, "the probability of adding reverberation to a clip", AUGMENTATION)
    telephone_prob: Probability = setting(
        0.0, "the probability of simulating a telephone channel: band-pass, 8 kHz and mu-law", AUGMENTATION
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.noise_min_snr_db > self.noise_max_snr_db:
            raise SettingError(
                f"noise_min_snr_db is {self.noise_min_snr_db:g}, and noise_max_snr_db only "
                f"{self.noise_max_snr_db:g}; lower the first or raise the second",
                "noise_min_snr_db",
            )


@dataclass(frozen=True, kw_only=True)
class WindowSettings(Settings):
    """What Whisper's windows of 30 s hold."""

    timestamp_share: Probability = setting(0.5, "the share of windows whose text has timestamps", WINDOWS)
    prompt_share: Probability = setting(
        0.2, "the share of windows with the previous text as their prompt, where there is one", WINDOWS
    )
    single_clip_share: Probability = setting(
        0.2,
        "the share of windows that hold one clip; 1 turns packing off",
        WINDOWS,
        on_resume=OnResume.REFUSED,
    )
    silence_share: _SilenceShare = setting(
        0.02, "the share of windows with no speech and no text", WINDOWS, on_resume=OnResume.REFUSED
    )


@dataclass(frozen=True, kw_only=True)
class Recipe(AugmentationSettings, WindowSettings, ModelSettings, BatchSettings):
    """All the settings of a training run. A component takes only the section that it needs.

    The fields that `setting` declares are recipe keys and flags. The keys of `training_arguments` and
    `dataset_options` are written beside them, at the top level of a recipe.
    """

    # The keywords for transformers.TrainingArguments, as JSON values.
    training_arguments: dict[str, Any] = field(default_factory=TRAINING_DEFAULTS.copy)
    defaults: dict[str, Any] = field(default_factory=dict, compare=False)  # what `with_defaults` has given

    vocabulary_file: str | None = setting(
        None,
        "a vocab.json or a text with more characters for the model, or a list of more labels",
        MODEL,
        on_resume=OnResume.IGNORED,
        path=PathKind.LOCAL,
    )
    cache_frozen_layers: bool = setting(
        False, "cache the frozen layers' output on disk; on for w2v-BERT where it pays", FREEZING
    )
    freeze_encoder_steps: Count = setting(0, "train only the head for the first N steps", FREEZING)
    adapter_steps: Count = setting(
        0,
        "train only the adapter and the head for the first N steps, and then the pretrained layers too",
        FREEZING,
        on_resume=OnResume.REFUSED,
    )
    encoder_learning_rate: BelowOne | None = setting(
        None,
        "the peak learning rate of the pretrained layers, where it differs from learning_rate",
        OPTIMIZER,
    )
    adapter_mask_prob: BelowOne = setting(
        0.0, "the fraction of the encoder's channels that is hidden from the adapter in training", DROPOUT
    )
    build_lm: bool = setting(
        True,
        "build a language model from the training text, and keep it if it helps on dev",
        LANGUAGE_MODEL,
        on_resume=OnResume.IGNORED,
    )
    lm_text: list[str] | None = setting(
        None,
        "text files or corpora with more text for the language model",
        LANGUAGE_MODEL,
        on_resume=OnResume.IGNORED,
        path=PathKind.LOCAL_IF_FOUND,
    )
    early_stopping_patience: PositiveCount | None = setting(
        None, "stop after N evaluations without a better score, and keep the best model", EVALUATION
    )
    average_checkpoints: PositiveCount | None = setting(
        None,
        "end with the average of the weights at the N best evaluations, or the last N checkpoints, unless "
        "it scores worse",
        OUTPUT,
        on_resume=OnResume.IGNORED,
    )
    dtype: DType | None = setting(
        None,
        "the precision; by default mixed precision on a GPU and float32 on a CPU; auto, which is w2v-BERT's "
        "default, also uses bfloat16 on a CPU that supports it",
        HARDWARE,
    )
    fast_path: bool | None = setting(
        None, "use the optimised forward pass, which gives the same gradients; on where it applies", HARDWARE
    )
    overwrite: bool = setting(
        False, f"{OVERWRITE_HELP}; checkpoints are kept", OUTPUT, on_resume=OnResume.IGNORED
    )
    overwrite_output_dir: bool = setting(
        False,
        "replace an earlier run in output_dir instead of resuming it",
        OUTPUT,
        on_resume=OnResume.IGNORED,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "training_arguments", validate_training_arguments(self.training_arguments))
        if self.cache_frozen_layers:
            self._require_cacheable()
        for key, advice in self.task_keys.refused.items():
            if getattr(self, key):
                raise SettingError(f"{key} {advice}", key)

    def with_defaults(self, values: Mapping[str, Any]) -> "Recipe":
        """Return the recipe with these values for the keys that the user did not give."""
        values = {key: value for key, value in values.items() if key not in self.given}
        own_keys = {key: value for key, value in values.items() if key in RECIPE_TYPES}
        arguments = {key: value for key, value in values.items() if key not in RECIPE_TYPES}
        return replace(
            self,
            training_arguments=self.training_arguments | arguments,
            defaults=self.defaults | values,
            **own_keys,
        )

    def require_keys_for(self, *, is_whisper: bool) -> None:
        """Refuse the keys that the recipe's kind of recogniser has no use for."""
        name = self.model_name_or_path
        for key in CTC_KEYS:
            if is_whisper and key in self.given and getattr(self, key):
                raise InputError(f"{name}: is a Whisper model, and {key} is for a CTC model; remove that key")
        for key in WINDOW_KEYS:
            value = getattr(self, key)
            if value == getattr(WindowSettings, key):
                continue
            if not is_whisper:
                raise InputError(f"{name}: is no Whisper model, and {key} is for Whisper; remove that key")
            if value and self.streams_any and key in ("prompt_share", "single_clip_share"):
                raise InputError(f"{key} needs prepared corpora, and this run streams; remove that key")

    @property
    def run_folder(self) -> Path | None:
        output_dir = self.training_arguments.get("output_dir")
        return Path(output_dir).expanduser() if output_dir else None

    @property
    def data_seed(self) -> int:
        """The seed of the order of the clips."""
        seed = self.training_arguments.get("data_seed")
        return self.training_arguments["seed"] if seed is None else seed

    @property
    def ranking_metric(self) -> str:
        """The metric that picks the best model."""
        written = self.training_arguments.get("metric_for_best_model")
        return (written or self.task_keys.ranking_metric).removeprefix("eval_")

    @property
    def higher_is_better(self) -> bool:
        written = self.training_arguments.get("greater_is_better")
        return self.ranking_metric.endswith(_HIGHER_IS_BETTER) if written is None else written

    @property
    def waveform_key(self) -> str | None:
        """The first key that augments the waveform, if any does."""
        values = {key: getattr(self, key) for key in _WAVEFORM_AUGMENTATION}
        return next((key for key, value in values.items() if value and value != [1.0]), None)

    def _require_cacheable(self) -> None:
        if not (self.freeze_layers or self.adapter_steps):
            raise SettingError(
                "cache_frozen_layers is set, but no layer is frozen; set freeze_layers too",
                "cache_frozen_layers",
            )
        if self.streams_any:
            raise SettingError(
                "cache_frozen_layers stores more for each clip than its audio takes, which streaming is to "
                "avoid; remove one of them",
                "cache_frozen_layers",
            )
        if key := self.waveform_key:
            raise SettingError(
                f"{key} changes the waveform, which cache_frozen_layers encodes only once; remove one "
                "of them, and augment cached frames with mask_time_prob",
                key,
            )


# The annotation of each key that is a field of Recipe.
RECIPE_TYPES: dict[str, Any] = {key.name: key.type for key in setting_fields(Recipe)}
