"""What a recipe holds."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from klaam_pipeline.config.options import CorpusOptions, setting

DEFAULT_BATCH_SECONDS = 200.0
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


def _config_key(help: str, default: Any = None) -> Any:
    """A key that overrides the checkpoint's configuration where it is set."""
    return setting(default, help, in_config=True)


def default_name(path: str) -> str:
    """Return the name of a corpus whose recipe entry gives none."""
    return Path(path).resolve().stem if path in (".", "..") else Path(path).stem


@dataclass(frozen=True)
class CorpusEntry(CorpusOptions):
    """One item of a recipe's `train` or `eval` list."""

    path: str
    name: str = ""
    split: str | None = None
    probability: float | None = None


@dataclass(frozen=True)
class Recipe:
    train: tuple[CorpusEntry, ...] = ()
    eval: tuple[CorpusEntry, ...] = ()
    training_arguments: dict[str, Any] = field(default_factory=TRAINING_DEFAULTS.copy)

    dataset_name: str | None = setting(
        None, "one corpus's path or Hub id, in place of the train and eval lists"
    )
    dataset_config_name: str | None = setting(None, "the config of dataset_name")
    train_split_name: str | None = setting(None, "the split to train on, or several, as train+dev")
    eval_split_name: str | None = setting(None, "the split to score; dev, or test if dev is trained on")
    max_train_samples: int | None = setting(None, "keep only the first clips of each training corpus")
    max_eval_samples: int | None = setting(None, "keep only the first clips of each evaluation corpus")
    data_root: str = setting(".", "where relative corpus paths start")
    cache_dir: str | None = setting(None, "where corpus files are prepared; by default below HF_HOME")
    preprocessing_num_workers: int | None = setting(None, "processes that cut audio; by default one a core")
    min_seconds: float | None = setting(None, "shortest training clip; 0.3 for corpus files")
    max_seconds: float | None = setting(None, "longest training clip; 20 for corpus files")
    min_align_score: float | None = setting(None, "leave out clips that prepare --align_model scored lower")
    normalization: str = setting("default", "text profile: default, diacritized or folded")
    protocol: str | None = setting(None, "score by a challenge's rules, mgb2 or mgb3, and not by the profile")
    chars_to_ignore: list[str] | None = setting(None, "characters to delete from transcripts")

    mix_by: str = setting("clips", "what a probability is a share of: clips or seconds")
    temperature: float | None = setting(None, "derive the shares from corpus sizes, as size^(1/temperature)")
    batch_seconds: float | Literal["auto"] = setting(
        DEFAULT_BATCH_SECONDS, "clips x longest clip, for each device; auto finds what fits"
    )
    group_by_length: bool = setting(True, "batch clips of similar length together")

    speed_perturbation: list[float] | None = setting(None, "speeds to draw from, such as 0.9 1.0 1.1")
    gain_db: float = setting(0.0, "turn each clip up or down by at most this much")
    noise_dir: str | None = setting(None, "a folder of noise recordings to mix in")
    noise_prob: float = setting(0.5, "chance that a clip gets noise")
    noise_min_snr_db: float = setting(5.0, "lowest ratio of speech to noise")
    noise_max_snr_db: float = setting(20.0, "highest ratio of speech to noise")
    reverb_dir: str | None = setting(None, "a folder of room impulse responses")
    reverb_prob: float = setting(0.3, "chance that a clip gets reverberation")
    telephone_prob: float = setting(0.0, "chance that a clip sounds like a call: band-pass, 8 kHz and mu-law")

    model_name_or_path: str = setting("facebook/wav2vec2-xls-r-300m", "the checkpoint to start from")
    init_head: str = setting("checkpoint", "where the CTC head starts from: checkpoint or random")
    checkpoint_script: str = setting("auto", "how the checkpoint's vocabulary is spelt: buckwalter or native")
    target_lang: str | None = setting(None, "MMS: the adapter to start from; ara where there is one")
    adapters_only: bool | None = setting(None, "MMS: train only adapters and head; on if there are adapters")
    freeze_feature_encoder: bool = setting(True, "leave the convolutional feature encoder as it is")
    freeze_layers: int = setting(0, "leave this many of the lowest layers, and all below them, as they are")
    cache_frozen_layers: bool = setting(
        False, "compute the output of freeze_layers once, and keep it on disk"
    )
    freeze_encoder_steps: int = setting(0, "train only the head for this many steps")
    early_stopping_patience: int | None = setting(
        None, "stop after this many evaluations without a better WER, and keep the best model"
    )
    average_checkpoints: int | None = setting(
        None, "end with the mean of this many best evaluations, or last checkpoints, unless it scores worse"
    )
    dtype: str | None = setting(
        None,
        "float32, bfloat16, float16 or auto; by default half precision on a GPU, and with auto on a CPU too",
    )
    fast_path: bool | None = setting(None, "a quicker way to the same gradients; on where it applies")
    overwrite_output_dir: bool = setting(False, "replace an earlier run in output_dir")

    ctc_zero_infinity: bool = _config_key("ignore a clip whose loss is infinite", True)
    num_hidden_layers: int | None = _config_key("keep only this many of the lowest transformer layers")
    layerdrop: float | None = _config_key("chance of skipping a transformer layer")
    attention_dropout: float | None = _config_key("dropout on attention weights")
    activation_dropout: float | None = _config_key("dropout inside feed-forward blocks")
    hidden_dropout: float | None = _config_key("dropout after attention and feed-forward blocks")
    feat_proj_dropout: float | None = _config_key("dropout after the feature encoder")
    final_dropout: float | None = _config_key("dropout before the CTC head")
    mask_time_prob: float | None = _config_key("share of frames that SpecAugment masks")
    mask_time_length: int | None = _config_key("frames in one SpecAugment mask")
    mask_feature_prob: float | None = _config_key("share of channels that SpecAugment masks")
    mask_feature_length: int | None = _config_key("channels in one SpecAugment mask")
    adapter_attn_dim: int | None = _config_key("MMS: add new adapters of this width, such as 16")
    add_adapter: bool | None = _config_key("w2v-BERT: add its convolutional adapter above the top layer")
    output_hidden_size: int | None = _config_key("width of that adapter")
    num_adapter_layers: int | None = _config_key("layers of that adapter")
    adapter_kernel_size: int | None = _config_key("frames that each layer of that adapter convolves")
    adapter_stride: int | None = _config_key("each layer of that adapter divides the frame rate by this")

    def dataset_entry(self) -> CorpusEntry | None:
        """Return the corpus that `dataset_name` names, with the options for reading it."""
        if not self.dataset_name:
            return None
        return CorpusEntry(
            self.dataset_name, default_name(self.dataset_name), config=self.dataset_config_name
        )

    @property
    def cached_layers(self) -> int:
        return self.freeze_layers if self.cache_frozen_layers else 0
