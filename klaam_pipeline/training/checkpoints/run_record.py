"""klaam_run.json: a run's settings, and what a checkpoint needs beside Trainer's files to resume."""

import json
from collections.abc import Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter
from transformers import TrainingArguments

from klaam_pipeline.config.load import absolute_if_local
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.targets import target_kind
from klaam_pipeline.run_layout import RECORD_NAME
from klaam_pipeline.sampling.schedule import Bookmark
from klaam_pipeline.storage.atomic import write_json
from klaam_pipeline.storage.records import read_record, reporting_damage
from klaam_pipeline.text.normalization import RULES_VERSION
from klaam_pipeline.training.checkpoints.migration import migrate_version_1, migrate_version_2
from klaam_pipeline.training.loader.augmentation import Augmentation
from klaam_pipeline.training.metrics import RunningSums
from klaam_pipeline.training.runtime import distributed

# For these keys, TrainingArguments does not hold the recipe's value: we apply it ourselves, or it is replaced
# by what suits the machine. They are stored as the recipe has them, with these defaults.
_STORED_AS_WRITTEN: dict[str, Any] = {
    "per_device_train_batch_size": None,  # no limit on the clips in a batch
    "per_device_eval_batch_size": None,
    "bf16": None,  # chosen for the machine; the choice is stored as mixed_precision
    "fp16": None,
    "torch_compile": False,
    "torch_compile_backend": None,
    "torch_compile_mode": None,
    "push_to_hub": False,
    "save_total_limit": None,
    "accelerator_config": None,
    "fsdp": None,
    "fsdp_config": None,
}
_RESELECTED_IN = 2  # the version of the rules that came with `ClipSet.is_reselected`
# Fields of Recipe that are stored in another form, or not at all.
_NOT_SETTINGS = ("train", "eval", "training_arguments", "given", "defaults")
FORMAT_VERSION = 3


@dataclass(frozen=True, kw_only=True)
class CorpusRecord:
    """One corpus of a run. It is known by hashes of its content, so that its folder may move."""

    name: str
    probability: float | None
    clips: str
    transcripts: str
    audio: str
    corrected_in: int = 0  # the newest version of the text rules that may have changed its text, if any
    is_reselected: bool = False  # whether that version may have changed which of its clips are scored too
    shards: str | None = None  # a hash of a streamed corpus's files; the earlier releases stored none


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """All that decides whether a command asks for the same run as an earlier one."""

    values: dict[str, Any]  # every recipe key and training argument, defaults included
    defaults: dict[str, Any]  # what the run chose for keys that its user left out; it resumes with these
    rules_version: int  # of the rules that normalise text
    batches_per_step: int  # ranks x gradient_accumulation_steps
    sharded: bool  # under FSDP
    vocabulary: list[str]  # or a classifier's labels
    train_corpora: list[CorpusRecord]
    eval_corpora: list[CorpusRecord]
    noise_files: str | None  # a hash of the files in noise_dir
    reverb_files: str | None
    model_location: str | None = None  # model_name_or_path, made absolute if it is a folder
    commits: dict[str, str] = field(default_factory=dict)  # of the Hub corpora, by id@revision
    lora_base: str | None = None  # a hash of the frozen weights, which LoRA's checkpoints leave out


def collect_settings(
    recipe: Recipe,
    args: TrainingArguments,
    *,
    train: Sequence[ClipSet],
    evaluation: Sequence[ClipSet],
    vocabulary: Sequence[str],
    augmentation: Augmentation,
    commits: dict[str, str],
    lora_base: str | None,
) -> RunSettings:
    """Return the settings in effect. Call this before the schedule is applied to `args`."""
    return RunSettings(
        values=_as_stored(_arguments_in_effect(recipe, args) | _recipe_keys(recipe)),
        defaults=recipe.defaults,
        rules_version=RULES_VERSION,
        batches_per_step=args.world_size * args.gradient_accumulation_steps,
        sharded=distributed.is_sharded(args),
        vocabulary=list(vocabulary),
        train_corpora=_record_corpora(train, recipe, ["text"]),
        eval_corpora=_record_corpora(evaluation, recipe, ["text", "references"]),
        noise_files=augmentation.noises.fingerprint if augmentation.noises else None,
        reverb_files=augmentation.rooms.fingerprint if augmentation.rooms else None,
        model_location=absolute_if_local(recipe.model_name_or_path),
        commits=commits,
        lora_base=lora_base,
    )


def written_values(recipe: Recipe) -> dict[str, Any]:
    """Return each key's value in the recipe, or else its default, before transformers derives anything."""
    defaults = {}
    for key_field in fields(TrainingArguments):
        if key_field.default_factory is not MISSING:
            defaults[key_field.name] = key_field.default_factory()
        elif key_field.default is not MISSING:
            defaults[key_field.name] = key_field.default
    defaults |= _STORED_AS_WRITTEN | _ranking(recipe)
    return _as_stored(defaults | recipe.training_arguments | _recipe_keys(recipe))


def _arguments_in_effect(recipe: Recipe, args: TrainingArguments) -> dict[str, Any]:
    values = {key_field.name: getattr(args, key_field.name) for key_field in fields(args) if key_field.init}
    values["mixed_precision"] = args.mixed_precision
    for key, default in _STORED_AS_WRITTEN.items():
        values[key] = recipe.training_arguments.get(key, default)
    for key, default in _ranking(recipe).items():
        if values[key] is None:
            values[key] = default
    return values


def _ranking(recipe: Recipe) -> dict[str, Any]:
    """Return what a run ranks its evaluations by. TrainingArguments has None until a best model is wanted."""
    return {"metric_for_best_model": recipe.ranking_metric, "greater_is_better": recipe.higher_is_better}


def _recipe_keys(recipe: Recipe) -> dict[str, Any]:
    names = [key_field.name for key_field in fields(recipe) if key_field.name not in _NOT_SETTINGS]
    return {name: getattr(recipe, name) for name in names}


def _as_stored(values: dict[str, Any]) -> dict[str, Any]:
    """Return the values as they will be read back from JSON, without access tokens."""
    shareable = {key: value for key, value in values.items() if not key.endswith("_token")}
    return json.loads(json.dumps(shareable, default=str, sort_keys=True))


def _record_corpora(
    corpora: Sequence[ClipSet], recipe: Recipe, text_columns: list[str]
) -> list[CorpusRecord]:
    corrections: dict[int, int] = {}  # by table, since the parts of a balanced corpus share one
    records = []
    for corpus in corpora:
        key = id(corpus.all_columns)
        if key not in corrections:
            # The whole table, since a correction may be the reason that a clip is now left out.
            table = corpus.all_columns if corpus.known_columns is None else corpus.known_columns
            corrections[key] = target_kind(recipe).newest_correction(table, text_columns)
        record = CorpusRecord(
            name=corpus.name,
            probability=corpus.probability if corpus.share is None else corpus.share,
            corrected_in=max(corrections[key], _RESELECTED_IN if corpus.is_reselected else 0),
            is_reselected=corpus.is_reselected,
            **corpus.hashes(),
        )
        records.append(record)
    return records


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The content of klaam_run.json. The run's folder has one, and so has each checkpoint."""

    settings: RunSettings
    batch_seconds: float  # a number, also where the recipe says auto
    step: int = 0
    sums: RunningSums = field(default_factory=RunningSums)
    evaluation_due: bool = False  # SIGTERM came before this step's evaluation was done
    bookmark: Bookmark | None = None  # where a run that streams goes on planning
    last_stale_step: int = 0  # scores up to this step were made under text rules that have been corrected

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD_NAME, {"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def read(cls, folder: Path) -> "RunRecord":
        """Read the record in a run's folder or a checkpoint, whichever release wrote it."""
        file = folder / RECORD_NAME
        advice = f"remove {folder}, or give another output_dir"
        stored = read_record(file, FORMAT_VERSION, advice)
        with reporting_damage(file, advice):
            version = int(stored.pop("format_version"))
            if version == 1:
                stored = migrate_version_1(stored)
            if version <= 2:
                stored = migrate_version_2(stored)
            return TypeAdapter(cls).validate_python(stored)
