"""The sections of a recipe that say which clips are used, with what targets, and in what batches."""

from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from klaam_pipeline.config.options import (
    CORRECTIONS_HELP,
    GROUP_BY_HELP,
    WHERE_HELP,
    CorpusOptions,
    Normalization,
    Protocol,
    TaskName,
)
from klaam_pipeline.config.selection import BalanceBy, Where, read_balance, read_where
from klaam_pipeline.config.settings import (
    AUGMENTATION,
    BATCHING,
    CLASSIFICATION,
    DATA,
    EVALUATION,
    FILTERS,
    Count,
    NonNegative,
    OnResume,
    PathKind,
    Positive,
    PositiveCount,
    Probability,
    SettingError,
    Settings,
    SmallCount,
    setting,
)
from klaam_pipeline.config.tasks import TASK_KEYS, TaskKeys

DEFAULT_BATCH_SECONDS = 200.0
CORPUS_LISTS = ("train", "eval")

_Speed = Annotated[float, Field(ge=0.5, le=2)]
_Crop = Annotated[float, Field(ge=0.5, le=120)]
_Temperature = Annotated[
    float, Field(gt=0, description="give 1 for shares by size, or more to even them out")
]


def default_name(path: str) -> str:
    """Return the name of a corpus whose recipe entry gives none."""
    return Path(path).resolve().stem if path in (".", "..") else Path(path).stem


@dataclass(frozen=True)
class CorpusEntry(CorpusOptions):
    """One item of a recipe's `train` or `eval` list: a corpus, and the options for reading it."""

    path: str = setting(MISSING, "the corpus's path or Hub id", path=PathKind.BELOW_DATA_ROOT)
    name: str = setting("", "its name in logs and results")
    split: str | None = setting(None, "the split to use")
    probability: Probability | None = setting(None, "its share of the mix")
    where: Where | None = setting(None, WHERE_HELP, hashable=False)
    balance_by: BalanceBy | None = setting(None, "a column whose values get equal shares", hashable=False)
    streaming: bool | None = setting(None, "whether to stream it; by default as the recipe says")

    def __post_init__(self) -> None:
        super().__post_init__()
        read_where(self.where)
        read_balance(self.balance_by)


@dataclass(frozen=True, kw_only=True)
class TextSettings(Settings):
    """How transcripts are normalised, and which of them are trained on."""

    normalization: Normalization = setting(
        "spoken",
        "the text normalisation; spoken drops marks and spells numbers out; written, Whisper's default, "
        "keeps punctuation and digits; diacritized keeps diacritics; folded merges letter variants",
        FILTERS,
        on_resume=OnResume.REFUSED,
    )
    protocol: Protocol | None = setting(
        None,
        "score by a challenge's official rules instead of by normalization",
        EVALUATION,
        on_resume=OnResume.REFUSED,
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

    def __post_init__(self) -> None:
        for old, new in self.replacements.items() if isinstance(self.replacements, Mapping) else ():
            if not old or not isinstance(new, str):
                message = (
                    f'replacements maps {old!r} to {new!r}; give two strings, and "" to delete the first'
                )
                raise SettingError(message, "replacements")
        super().__post_init__()


@dataclass(frozen=True, kw_only=True)
class DataSettings(TextSettings):
    """The corpora to train and to evaluate on, and which of their clips are used.

    Several corpora under `dataset_name` are loaded as the `train` list, with the `probabilities` on its
    entries.
    """

    train: tuple[CorpusEntry, ...] = ()
    eval: tuple[CorpusEntry, ...] = ()
    # How dataset_name is read. Its config is dataset_config_name.
    dataset_options: CorpusOptions = field(default_factory=CorpusOptions)
    given: frozenset[str] = field(default=frozenset(), compare=False)  # the keys that the user wrote

    dataset_name: str | None = setting(
        None,
        "the path or Hub id of a corpus, or of several to mix; it replaces a recipe's train and eval lists",
        DATA,
        on_resume=OnResume.IGNORED,
        path=PathKind.BELOW_DATA_ROOT,
    )
    probabilities: list[Probability] | None = setting(
        None,
        "each training corpus's share of the mix, such as 0.7 0.3; by default by its size and speakers",
        DATA,
        on_resume=OnResume.IGNORED,
    )
    dataset_config_name: str | None = setting(
        None,
        "the subset of dataset_name: a Hub config, a language folder, or MASC's clean or noisy",
        DATA,
        on_resume=OnResume.IGNORED,
    )
    train_split_name: str | None = setting(
        None, "the split to train on; join several as train+dev", DATA, on_resume=OnResume.IGNORED
    )
    eval_split_name: str | None = setting(
        None,
        "the split to evaluate on; by default dev, or test if dev is trained on",
        DATA,
        on_resume=OnResume.IGNORED,
    )
    auto_dev: bool = setting(
        True,
        "without an eval list, score each corpus's dev split, or hold out a tenth of it as one; with "
        "--no_eval, or eval: [], nothing is held out or scored",
        DATA,
        on_resume=OnResume.IGNORED,
    )
    max_train_samples: PositiveCount | None = setting(
        None, "use only the first N clips of each training corpus", DATA
    )
    max_eval_samples: PositiveCount | None = setting(
        None, "use only N evenly spread clips of each evaluation corpus", DATA
    )
    max_hours: Positive | None = setting(
        None,
        "use a fixed random sample of each training corpus: whole recordings, until they reach N hours",
        DATA,
        on_resume=OnResume.IGNORED,
    )
    corrections: str | None = setting(
        None, CORRECTIONS_HELP, DATA, on_resume=OnResume.IGNORED, path=PathKind.LOCAL
    )
    streaming: bool = setting(
        False,
        "read the training corpora's Parquet or tar shards in place, with no prepared copy",
        DATA,
        on_resume=OnResume.IGNORED,
    )
    stream_cache_gb: Positive = setting(
        10.0, "the most disk that streamed audio may take, in GB", DATA, on_resume=OnResume.REFUSED
    )
    where: Where | None = setting(None, WHERE_HELP, DATA, on_resume=OnResume.IGNORED)
    group_by: list[str] | None = setting(None, GROUP_BY_HELP, EVALUATION, on_resume=OnResume.IGNORED)
    balance_by: BalanceBy | None = setting(
        None,
        "a column, such as dialect, whose values get equal shares of training",
        BATCHING,
        on_resume=OnResume.IGNORED,
    )
    task: TaskName = setting(
        "recognition",
        "whether the model writes a transcript, or gives a clip one label",
        CLASSIFICATION,
        on_resume=OnResume.REFUSED,
    )
    label_column: str | None = setting(
        None, "the column to predict; by default dialect", CLASSIFICATION, on_resume=OnResume.REFUSED
    )
    crop_seconds: _Crop | None = setting(
        None,
        "train on a random part of a longer clip, and score it in windows of this length; by default 10",
        CLASSIFICATION,
        on_resume=OnResume.REFUSED,
    )
    data_root: str = setting(
        ".",
        "the folder that relative corpus paths start from",
        DATA,
        on_resume=OnResume.IGNORED,
        path=PathKind.LOCAL,
    )
    cache_dir: str | None = setting(
        None,
        "the folder for prepared clips; by default under HF_HOME",
        DATA,
        on_resume=OnResume.IGNORED,
        path=PathKind.LOCAL,
    )
    preprocessing_num_workers: SmallCount | None = setting(
        None,
        "the number of processes that cut audio; by default one for each CPU core",
        DATA,
        on_resume=OnResume.IGNORED,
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

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in CORPUS_LISTS:
            object.__setattr__(self, key, _validate_corpus_list(key, getattr(self, key)))
        if self.probabilities is not None:
            self._move_probabilities(self.probabilities)
        if type(self.dataset_options) is not CorpusOptions or self.dataset_options.config:
            raise SettingError(
                "dataset_options is not a CorpusOptions without a config; give one, and dataset_config_name"
            )
        read_where(self.where)
        if read_balance(self.balance_by) and any(entry.balance_by for entry in self.train):
            raise SettingError("balance_by is also set on a corpus; keep one of the two", "balance_by")

    @property
    def task_keys(self) -> TaskKeys:
        return TASK_KEYS[self.task]

    @property
    def run_folder(self) -> Path | None:
        """The folder of the run that these settings are of, if they are a run's."""
        return None

    @property
    def window_seconds(self) -> float | None:
        """The most of a clip that the model hears at once. A recogniser hears all of it."""
        return self.crop_seconds or self.task_keys.crop_seconds

    def label_column_of(self, entry: CorpusEntry) -> str | None:
        """Return the column that a classifier predicts, which a corpus may name for itself."""
        return entry.label_column or self.label_column or self.task_keys.label_column

    @property
    def declines_eval(self) -> bool:
        """Whether the user wrote `eval: []`."""
        return "eval" in self.given and not self.eval

    @property
    def finds_dev(self) -> bool:
        """Whether the run chooses its dev clips: each corpus's dev split, or a part that it holds out."""
        return self.auto_dev and not (self.eval or self.declines_eval or self.eval_split_name)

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


@dataclass(frozen=True, kw_only=True)
class BatchSettings(DataSettings):
    """How the clips are mixed and batched."""

    mix_by: Literal["clips", "seconds"] = setting(
        "clips",
        "whether a corpus's probability is its share of the clips or of the audio",
        BATCHING,
        on_resume=OnResume.REFUSED,
    )
    temperature: _Temperature | None = setting(
        None,
        "temperature sampling: weight each corpus by size^(1/temperature)",
        BATCHING,
        on_resume=OnResume.REFUSED,
    )
    weight_by_speakers: bool = setting(
        False,
        "without probabilities, give a corpus with more speakers a larger share than its size",
        BATCHING,
        on_resume=OnResume.REFUSED,
    )
    batch_seconds: Positive | Literal["auto"] = setting(
        DEFAULT_BATCH_SECONDS,
        "the batch size on each device, in seconds of padded audio; auto finds what fits in memory",
        BATCHING,
        on_resume=OnResume.IGNORED,
    )
    group_by_length: bool = setting(
        True,
        "batch clips of similar length together, to reduce padding",
        BATCHING,
        on_resume=OnResume.REFUSED,
    )
    interleave_shards: bool = setting(
        True,
        "in streaming, read large shards side by side if they differ in the length of their clips",
        BATCHING,
        on_resume=OnResume.REFUSED,
    )
    join_share: Probability = setting(
        0.0,
        "the share of training clips that are joined to a neighbour, to teach sentence ends",
        AUGMENTATION,
        on_resume=OnResume.REFUSED,
    )
    speed_perturbation: list[_Speed] | None = setting(
        None,
        "the speed factors to sample from, such as 0.9 1.0 1.1",
        AUGMENTATION,
        on_resume=OnResume.REFUSED,
    )


def _validate_corpus_list(key: str, entries: Any) -> tuple[CorpusEntry, ...]:
    if isinstance(entries, list | tuple) and all(isinstance(entry, CorpusEntry) for entry in entries):
        return tuple(entries)
    raise SettingError(f"{key} is not a list of corpora; give CorpusEntry objects, or use make_recipe", key)
