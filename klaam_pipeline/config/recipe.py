"""The settings of a training run."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from klaam_pipeline.config.constraints import (
    BelowOne,
    Count,
    NonNegative,
    OneOf,
    Positive,
    PositiveCount,
    Probability,
    Range,
    SmallCount,
    Width,
)
from klaam_pipeline.config.help_groups import (
    ADAPTERS,
    AUGMENTATION,
    BATCHING,
    CLASSIFICATION,
    DATA,
    DROPOUT,
    EVALUATION,
    FILTERS,
    FREEZING,
    HARDWARE,
    LANGUAGE_MODEL,
    MODEL,
    OPTIMIZER,
    OUTPUT,
)
from klaam_pipeline.config.options import DEFAULT_LABEL_COLUMN, CorpusOptions, DType, Script, setting
from klaam_pipeline.config.selection import BalanceBy, Where, read_balance, read_where
from klaam_pipeline.config.training_arguments import TRAINING_DEFAULTS, validate_training_arguments
from klaam_pipeline.config.validation import SettingError, validate_fields

DEFAULT_BATCH_SECONDS = 200.0
DEFAULT_CROP_SECONDS = 10.0
DEFAULT_MODEL = "facebook/w2v-bert-2.0"
TASKS = ("recognition", "classification")
WHERE_HELP = "use only the clips that match, as in dialect=Najdi,Hijazi or 'seconds>=2'; it can be repeated"
OVERWRITE_HELP = "replace files that klaam-pipeline did not write, or that were edited since"
GROUP_BY_HELP = "the columns to break every score down by, such as dialect gender"
CORPUS_LISTS = ("train", "eval")
NORMALIZATIONS = ("default", "diacritized", "folded", "spoken")
PROTOCOLS = ("mgb2", "mgb3", "leaderboard")
MIX_UNITS = ("clips", "seconds")

_Speed = Annotated[float, Range(at_least=0.5, at_most=2)]
_Crop = Annotated[float, Range(at_least=0.5, at_most=120)]
_Gain = Annotated[float, Range(at_least=0, at_most=40)]
_SignalToNoise = Annotated[float, Range(at_least=-40, at_most=100)]
_Temperature = Annotated[float, Range(above=0, advice="give 1 for shares by size, or more to even them out")]
_HIGHER_IS_BETTER = ("accuracy", "precision", "recall", "f1")
_WAVEFORM_AUGMENTATION = ("speed_perturbation", "gain_db", "noise_dir", "reverb_dir", "telephone_prob")


def default_name(path: str) -> str:
    """Return the name of a corpus whose recipe entry gives none."""
    return Path(path).resolve().stem if path in (".", "..") else Path(path).stem


@dataclass(frozen=True)
class CorpusEntry(CorpusOptions):
    """One item of a recipe's `train` or `eval` list: a corpus, and the options for reading it."""

    path: str
    name: str = ""
    split: str | None = None
    probability: Probability | None = None
    where: Where | None = field(default=None, hash=False)
    balance_by: BalanceBy | None = field(default=None, hash=False)
    streaming: bool | None = None  # by default as the recipe's

    def __post_init__(self) -> None:
        super().__post_init__()
        read_where(self.where)
        read_balance(self.balance_by)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The settings of a training run. A bad value raises InputError.

    The fields that `setting` declares are recipe keys and flags. The keys of `training_arguments` and
    `dataset_options` are written beside them, at the top level of a recipe. Several corpora under
    `dataset_name` are loaded as the `train` list, with the `probabilities` on its entries.
    """

    train: tuple[CorpusEntry, ...] = ()
    eval: tuple[CorpusEntry, ...] = ()
    # The keywords for transformers.TrainingArguments, as JSON values.
    training_arguments: dict[str, Any] = field(default_factory=TRAINING_DEFAULTS.copy)
    # How dataset_name is read. Its config is dataset_config_name.
    dataset_options: CorpusOptions = field(default_factory=CorpusOptions)
    # The keys that the user wrote, and the values that `with_defaults` gave to others.
    given: frozenset[str] = field(default=frozenset(), compare=False)
    defaults: dict[str, Any] = field(default_factory=dict, compare=False)

    dataset_name: str | None = setting(
        None,
        "the path or Hub id of a corpus, or of several to mix; it replaces a recipe's train and eval lists",
        DATA,
    )
    probabilities: list[Probability] | None = setting(
        None,
        "each training corpus's share of the mix, such as 0.7 0.3; by default by its size and speakers",
        DATA,
    )
    dataset_config_name: str | None = setting(
        None, "the subset of dataset_name: a Hub config, a language folder, or MASC's clean or noisy", DATA
    )
    train_split_name: str | None = setting(None, "the split to train on; join several as train+dev", DATA)
    eval_split_name: str | None = setting(
        None, "the split to evaluate on; by default dev, or test if dev is trained on", DATA
    )
    auto_dev: bool = setting(
        True,
        "without an eval list, score each corpus's dev split, or hold out a tenth of it as one; with "
        "--no_eval, or eval: [], nothing is held out or scored",
        DATA,
    )
    max_train_samples: PositiveCount | None = setting(
        None, "use only the first N clips of each training corpus", DATA
    )
    max_eval_samples: PositiveCount | None = setting(
        None, "use only N evenly spread clips of each evaluation corpus", DATA
    )
    max_hours: Positive | None = setting(
        None, "use only a fixed random sample of N hours of each training corpus, and fetch no more", DATA
    )
    streaming: bool = setting(
        False, "read the training corpora's Parquet or tar shards in place, with no prepared copy", DATA
    )
    stream_cache_gb: Positive = setting(10.0, "the most disk that streamed audio may take, in GB", DATA)
    vocabulary_file: str | None = setting(
        None, "a vocab.json or a text with more characters for the model, or a list of more labels", MODEL
    )
    where: Where | None = setting(None, WHERE_HELP, DATA)
    group_by: list[str] | None = setting(None, GROUP_BY_HELP, EVALUATION)
    task: Annotated[str, OneOf(TASKS)] = setting(
        "recognition", "whether the model writes a transcript, or gives a clip one label", CLASSIFICATION
    )
    label_column: str | None = setting(None, "the column to predict; by default dialect", CLASSIFICATION)
    crop_seconds: _Crop | None = setting(
        None,
        "train on a random part of a longer clip, and score it in windows of this length; by default 10",
        CLASSIFICATION,
    )
    data_root: str = setting(".", "the folder that relative corpus paths start from", DATA)
    cache_dir: str | None = setting(None, "the folder for prepared clips; by default under HF_HOME", DATA)
    preprocessing_num_workers: SmallCount | None = setting(
        None, "the number of processes that cut audio; by default one for each CPU core", DATA
    )
    min_seconds: NonNegative | None = setting(
        None, "the minimum duration of a training clip; by default 0.3 for a corpus not yet prepared", FILTERS
    )
    max_seconds: Positive | None = setting(
        None, "the maximum duration of a training clip; by default 20 for a corpus not yet prepared", FILTERS
    )
    min_align_score: Probability | None = setting(
        None, "drop clips with a lower alignment score, as given by prepare --align_model", FILTERS
    )
    normalization: Annotated[str, OneOf(NORMALIZATIONS)] = setting(
        "spoken",
        "the text normalisation; spoken drops marks and spells numbers out, diacritized keeps diacritics, "
        "folded merges letter variants",
        FILTERS,
    )
    protocol: Annotated[str, OneOf(PROTOCOLS)] | None = setting(
        None, "score by a challenge's official rules instead of by normalization", EVALUATION
    )
    chars_to_ignore: list[str] | None = setting(None, "characters to delete from transcripts", FILTERS)
    replacements: dict[str, str] | None = setting(
        None, 'text to replace in transcripts before normalising, as in {"ڤ": "ف"}', FILTERS
    )
    drop_unclear: bool = setting(True, "leave out clips with a mark for unclear speech", FILTERS)
    drop_digits: bool = setting(False, "leave out clips whose transcript has digits", FILTERS)
    drop_latin: bool = setting(False, "leave out clips whose transcript has Latin letters", FILTERS)
    min_char_count: Count = setting(
        0, "leave out clips with a character that the training text has fewer than N times", FILTERS
    )

    mix_by: Annotated[str, OneOf(MIX_UNITS)] = setting(
        "clips", "whether a corpus's probability is its share of the clips or of the audio", BATCHING
    )
    temperature: _Temperature | None = setting(
        None, "temperature sampling: weight each corpus by size^(1/temperature)", BATCHING
    )
    weight_by_speakers: bool = setting(
        False,
        "without probabilities, give a corpus with more speakers a larger share than its size",
        BATCHING,
    )
    balance_by: BalanceBy | None = setting(
        None, "a column, such as dialect, whose values get equal shares of training", BATCHING
    )
    batch_seconds: Positive | Literal["auto"] = setting(
        DEFAULT_BATCH_SECONDS,
        "the batch size on each device, in seconds of padded audio; auto finds what fits in memory",
        BATCHING,
    )
    group_by_length: bool = setting(
        True, "batch clips of similar length together, to reduce padding", BATCHING
    )

    join_share: Probability = setting(
        0.0,
        "the share of training clips that are joined to a neighbour, to teach sentence ends",
        AUGMENTATION,
    )
    speed_perturbation: list[_Speed] | None = setting(
        None, "the speed factors to sample from, such as 0.9 1.0 1.1", AUGMENTATION
    )
    gain_db: _Gain = setting(0.0, "change each clip's volume by up to this many decibels", AUGMENTATION)
    noise_dir: str | None = setting(None, "a folder of background noise recordings to mix in", AUGMENTATION)
    noise_prob: Probability = setting(0.5, "the probability of adding noise to a clip", AUGMENTATION)
    noise_min_snr_db: _SignalToNoise = setting(5.0, "the lowest signal-to-noise ratio", AUGMENTATION)
    noise_max_snr_db: _SignalToNoise = setting(20.0, "the highest signal-to-noise ratio", AUGMENTATION)
    reverb_dir: str | None = setting(None, "a folder of room impulse responses", AUGMENTATION)
    reverb_prob: Probability = setting(0.3, "the probability of adding reverberation to a clip", AUGMENTATION)
    telephone_prob: Probability = setting(
        0.0, "the probability of simulating a telephone channel: band-pass, 8 kHz and mu-law", AUGMENTATION
    )

    model_name_or_path: str = setting(
        DEFAULT_MODEL,
        "the pretrained checkpoint to fine-tune: a folder or a Hub id; XLS-R for a classifier",
        MODEL,
    )
    init_head: Annotated[str, OneOf(("checkpoint", "random"))] = setting(
        "checkpoint", "initialise the CTC head from the checkpoint's head, or at random", MODEL
    )
    checkpoint_script: Script = setting(
        "auto", "whether the checkpoint's vocabulary is Buckwalter transliteration", MODEL
    )
    target_lang: str | None = setting(
        None, "MMS: the language adapter to start from; by default ara, if the model has it", ADAPTERS
    )
    adapters_only: bool | None = setting(
        None, "MMS: train only the adapters and the CTC head; on if the model has adapters", ADAPTERS
    )
    freeze_feature_encoder: bool = setting(True, "freeze the convolutional feature encoder", FREEZING)
    freeze_layers: Count = setting(0, "freeze the lowest N transformer layers, and all below them", FREEZING)
    cache_frozen_layers: bool = setting(
        False, "cache the frozen layers' output on disk; on for w2v-BERT where it pays", FREEZING
    )
    freeze_encoder_steps: Count = setting(0, "train only the head for the first N steps", FREEZING)
    adapter_steps: Count = setting(
        0,
        "train only the adapter and the head for the first N steps, and then the pretrained layers too",
        FREEZING,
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
        True, "build a language model from the training text, and keep it if it helps on dev", LANGUAGE_MODEL
    )
    lm_text: list[str] | None = setting(
        None, "text files or corpora with more text for the language model", LANGUAGE_MODEL
    )
    early_stopping_patience: PositiveCount | None = setting(
        None, "stop after N evaluations without a better score, and keep the best model", EVALUATION
    )
    average_checkpoints: PositiveCount | None = setting(
        None,
        "end with the average of the weights at the N best evaluations, or the last N checkpoints, unless "
        "it scores worse",
        OUTPUT,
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
    overwrite: bool = setting(False, f"{OVERWRITE_HELP}; checkpoints are kept", OUTPUT)
    overwrite_output_dir: bool = setting(
        False, "replace an earlier run in output_dir instead of resuming it", OUTPUT
    )

    # These override the checkpoint's configuration wherever they are not None.
    ctc_zero_infinity: bool = setting(
        True, "ignore a clip whose CTC loss is infinite", OPTIMIZER, in_config=True
    )
    num_hidden_layers: PositiveCount | None = setting(
        None, "keep only the lowest N transformer layers", MODEL, in_config=True
    )
    layerdrop: Probability | None = setting(
        None, "the probability of skipping a transformer layer", DROPOUT, in_config=True
    )
    attention_dropout: Probability | None = setting(
        None, "dropout on attention weights", DROPOUT, in_config=True
    )
    activation_dropout: Probability | None = setting(
        None, "dropout inside feed-forward blocks", DROPOUT, in_config=True
    )
    hidden_dropout: Probability | None = setting(
        None, "dropout after attention and feed-forward blocks", DROPOUT, in_config=True
    )
    feat_proj_dropout: Probability | None = setting(
        None, "dropout after the feature encoder", DROPOUT, in_config=True
    )
    final_dropout: Probability | None = setting(None, "dropout before the CTC head", DROPOUT, in_config=True)
    mask_time_prob: Probability | None = setting(
        None, "the fraction of frames that SpecAugment masks", DROPOUT, in_config=True
    )
    mask_time_length: PositiveCount | None = setting(
        None, "the number of frames in one time mask", DROPOUT, in_config=True
    )
    mask_feature_prob: Probability | None = setting(
        None, "the fraction of channels that SpecAugment masks", DROPOUT, in_config=True
    )
    mask_feature_length: PositiveCount | None = setting(
        None, "the number of channels in one feature mask", DROPOUT, in_config=True
    )
    adapter_attn_dim: Width | None = setting(
        None, "MMS: add new adapters of this width, such as 16", ADAPTERS, in_config=True
    )
    add_adapter: bool | None = setting(
        None, "w2v-BERT: add a convolutional adapter above the top layer", ADAPTERS, in_config=True
    )
    output_hidden_size: Width | None = setting(
        None, "the width of the convolutional adapter", ADAPTERS, in_config=True
    )
    num_adapter_layers: SmallCount | None = setting(
        None, "the number of layers in the convolutional adapter", ADAPTERS, in_config=True
    )
    adapter_kernel_size: SmallCount | None = setting(
        None, "the kernel size of each convolutional adapter layer", ADAPTERS, in_config=True
    )
    adapter_stride: SmallCount | None = setting(
        None, "the stride of each convolutional adapter layer", ADAPTERS, in_config=True
    )

    def __post_init__(self) -> None:
        validate_fields(
            self, skip=(*CORPUS_LISTS, "training_arguments", "dataset_options", "given", "defaults")
        )
        object.__setattr__(self, "training_arguments", validate_training_arguments(self.training_arguments))
        for key in CORPUS_LISTS:
            object.__setattr__(self, key, _validate_corpus_list(key, getattr(self, key)))
        if self.probabilities is not None:
            self._move_probabilities(self.probabilities)
        if type(self.dataset_options) is not CorpusOptions or self.dataset_options.config:
            raise SettingError(
                "dataset_options is not a CorpusOptions without a config; give one, and dataset_config_name"
            )
        if self.noise_min_snr_db > self.noise_max_snr_db:
            raise SettingError(
                f"noise_min_snr_db is {self.noise_min_snr_db:g}, and noise_max_snr_db only "
                f"{self.noise_max_snr_db:g}; lower the first or raise the second",
                "noise_min_snr_db",
            )
        for old, new in (self.replacements or {}).items():
            if not old or not isinstance(new, str):
                message = (
                    f'replacements maps {old!r} to {new!r}; give two strings, and "" to delete the first'
                )
                raise SettingError(message, "replacements")
        if self.cache_frozen_layers:
            self._require_cacheable()
        self._require_consistent_selection()
        self._require_keys_of_task()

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

    @property
    def classifies(self) -> bool:
        return self.task == "classification"

    @property
    def declines_eval(self) -> bool:
        """Whether the user wrote `eval: []`."""
        return "eval" in self.given and not self.eval

    @property
    def finds_dev(self) -> bool:
        """Whether the run chooses its dev clips: each corpus's dev split, or a part that it holds out."""
        return self.auto_dev and not (self.eval or self.declines_eval or self.eval_split_name)

    @property
    def window_seconds(self) -> float | None:
        """The most of a clip that the model hears at once. A recogniser hears all of it."""
        return self.crop_seconds or DEFAULT_CROP_SECONDS if self.classifies else None

    @property
    def ranking_metric(self) -> str:
        """The metric that picks the best model."""
        default = "accuracy" if self.classifies else "wer"
        return (self.training_arguments.get("metric_for_best_model") or default).removeprefix("eval_")

    @property
    def higher_is_better(self) -> bool:
        written = self.training_arguments.get("greater_is_better")
        return self.ranking_metric.endswith(_HIGHER_IS_BETTER) if written is None else written

    def label_column_of(self, entry: CorpusEntry) -> str | None:
        """Return the column that a classifier predicts, which a corpus may name for itself."""
        default = self.label_column or DEFAULT_LABEL_COLUMN if self.classifies else None
        return entry.label_column or default

    def streams(self, entry: CorpusEntry) -> bool:
        """Tell whether a training corpus is to be streamed."""
        return self.streaming if entry.streaming is None else entry.streaming

    def dataset_entry(self) -> CorpusEntry | None:
        """Return the corpus that `dataset_name` names, with the options for reading it."""
        if not self.dataset_name:
            return None
        options: dict[str, Any] = asdict(self.dataset_options) | {"config": self.dataset_config_name}
        return CorpusEntry(path=self.dataset_name, name=default_name(self.dataset_name), **options)

    @property
    def streams_any(self) -> bool:
        return any(map(self.streams, self.train or filter(None, [self.dataset_entry()])))

    @property
    def waveform_key(self) -> str | None:
        """The first key that augments the waveform, if any does."""
        values = {key: getattr(self, key) for key in _WAVEFORM_AUGMENTATION}
        return next((key for key, value in values.items() if value and value != [1.0]), None)

    def _move_probabilities(self, probabilities: list[float]) -> None:
        """Give each training corpus its probability, which is then kept there alone."""
        count = len(self.train) or 1
        if len(probabilities) != count:
            raise SettingError(
                f"probabilities has {len(probabilities)} value(s) for {count} training "
                f"{'corpus' if count == 1 else 'corpora'}; give one for each, in their order",
                "probabilities",
            )
        pairs = zip(self.train, probabilities, strict=False)
        object.__setattr__(self, "train", tuple(replace(entry, probability=value) for entry, value in pairs))
        object.__setattr__(self, "probabilities", None)

    def _require_consistent_selection(self) -> None:
        read_where(self.where)
        if read_balance(self.balance_by) and any(entry.balance_by for entry in self.train):
            raise SettingError("balance_by is also set on a corpus; keep one of the two", "balance_by")

    def _require_keys_of_task(self) -> None:
        if self.adapter_steps and self.classifies:
            raise SettingError("adapter_steps is for a recogniser; use freeze_encoder_steps", "adapter_steps")
        for key in ("label_column", "crop_seconds"):
            if getattr(self, key) and not self.classifies:
                raise SettingError(f"{key} is for a classifier; set task to classification too", key)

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
RECIPE_TYPES: dict[str, Any] = {key.name: key.type for key in fields(Recipe) if key.metadata}


def _validate_corpus_list(key: str, entries: Any) -> tuple[CorpusEntry, ...]:
    if isinstance(entries, list | tuple) and all(isinstance(entry, CorpusEntry) for entry in entries):
        return tuple(entries)
    raise SettingError(f"{key} is not a list of corpora; give CorpusEntry objects, or use make_recipe", key)
