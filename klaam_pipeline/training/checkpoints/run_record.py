"""What makes a run the same run, and what a checkpoint needs to go on with it."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import write_json
from klaam_pipeline.run_layout import RECORD_NAME
from klaam_pipeline.training.loader.augmentation import Augmentation
from klaam_pipeline.training.metrics import RunningSums

FORMAT_VERSION = 1

# Keys that do not change any step, or that count only through the clips and sounds that they select.
_FREE = re.compile(
    r"train|eval|dataset_.*|.*_split_name|data_root|.*_dir|batch_seconds|gradient_accumulation_steps|do_eval"
    r"|resume_from_checkpoint|preprocessing_num_workers|(dataloader|ddp|hub|log|logging|save|eval|trackio)_.*"
    r"|per_device_eval_batch_size|push_to_hub|report_to|run_name|project|disable_tqdm|use_cpu|local_rank"
    r"|(activation|gradient)_checkpointing.*|torch_empty_cache_steps|average_checkpoints"
)
# Keys that the order of the data or the stored optimiser depends on. Any other may change when asked.
_FIXED = re.compile(
    r"(data_)?seed|mix_by|temperature|group_by_length|per_device_train_batch_size|speed_perturbation"
    r"|model_name_or_path|target_lang|num_hidden_layers|freeze_feature_encoder|freeze_layers"
    r"|.*adapter.*|output_hidden_size"
    r"|optim.*|adam_.*|weight_decay|lr_scheduler_.*|normalization|protocol|metric_for_best_model|greater_is_better"
)
_STEP_BATCHES = "ranks x gradient_accumulation_steps"


@dataclass(frozen=True)
class RunSettings:
    """Only what differs from the defaults, so that a later release's new keys are no change."""

    fixed: dict[str, Any]
    adjustable: dict[str, Any]

    def fixed_changes(self, earlier: "RunSettings") -> list[str]:
        return _changes(earlier.fixed, self.fixed)

    def adjustable_changes(self, earlier: "RunSettings") -> list[str]:
        return _changes(earlier.adjustable, self.adjustable)


@dataclass(frozen=True)
class RunRecord:
    """Stored with the run and with each checkpoint."""

    identity: RunSettings
    batch_seconds: float
    step: int = 0
    tally: RunningSums = field(default_factory=RunningSums)
    evaluation_due: bool = False  # SIGTERM came before this step's evaluation was done

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD_NAME, {"format_version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def read(cls, folder: Path) -> "RunRecord":
        file = folder / RECORD_NAME
        try:
            stored = json.loads(file.read_bytes())
            if (version := stored.pop("format_version")) <= FORMAT_VERSION:
                return cls(
                    **stored
                    | {"identity": RunSettings(**stored["identity"]), "tally": RunningSums(**stored["tally"])}
                )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{file}: is damaged; remove {folder}, or give another output_dir") from error
        raise InputError(f"{file}: has format version {version}; upgrade klaam-pipeline to go on with it")


def collect_settings(
    recipe: Recipe,
    corpora: Mapping[str, Sequence[ClipSet]],
    vocabulary: Mapping[str, int],
    augmentation: Augmentation,
    step_batches: int,
    sharded: bool,
) -> RunSettings:
    given, usual = _flat(recipe), _flat(Recipe())
    settings = {key: v for key, v in given.items() if v != usual.get(key) and not _FREE.fullmatch(key)}
    fixed = {key: settings.pop(key) for key in list(settings) if _FIXED.fullmatch(key)}
    if fixed.get("lr_scheduler_type") in ("reduce_lr_on_plateau", "greedy"):  # these keep the stored rate
        fixed["learning_rate"] = settings.pop("learning_rate", None)
    fixed |= {"vocabulary": list(vocabulary), _STEP_BATCHES: step_batches, "FSDP": sharded}
    for role, own in corpora.items():
        fixed[f"the list of {role} corpora"] = [corpus.name for corpus in own]
        for corpus in own:
            fixed[f"the probability of {role} corpus {corpus.name}"] = corpus.probability
            fixed[f"{role} corpus {corpus.name}"] = _fingerprints(corpus)
    for key, sounds in (("noise_dir", augmentation.noises), ("reverb_dir", augmentation.rooms)):
        if sounds:
            settings[key] = {"files": sounds.fingerprint}
    return RunSettings(*json.loads(json.dumps([fixed, settings])))  # as it will be read back


def _flat(recipe: Recipe) -> dict[str, Any]:
    settings = asdict(recipe)
    return settings.pop("training_arguments") | settings


def _fingerprints(corpus: ClipSet) -> dict[str, str]:
    """From content, so that a corpus may move. A FLAC's size follows its sound, and needs no read."""
    audio = corpus.clips.data.column("audio")
    sizes = [pc.binary_length(chunk.field("bytes")).to_numpy() for chunk in audio.chunks]
    parts = {
        "clips": json.dumps(corpus.clips["id"][:]).encode(),
        "transcripts": json.dumps(corpus.texts).encode(),
        "audio": np.concatenate([corpus.seconds, *sizes]).astype("<f8").tobytes(),
    }
    return {name: hashlib.sha256(part).hexdigest()[:16] for name, part in parts.items()}


def _changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    changed = [key for key in before | now if before.get(key) != now.get(key)]
    # The list of corpora already names one that came or went.
    named = [key for key in changed if " corpus " not in key or (key in before and key in now)]
    return [_describe(key, before.get(key), now.get(key)) for key in named]


def _describe(key: str, before: Any, now: Any) -> str:
    if key == "vocabulary":
        gained, lost = (
            "".join(t for t in one if t not in other) for one, other in ((now, before), (before, now))
        )
        return f"the vocabulary gains {gained or 'nothing'} and loses {lost or 'nothing'}"
    if isinstance(before, dict) and isinstance(now, dict):
        parts = [part for part in before | now if before.get(part) != now.get(part)]
        return f"{key} has other {' and '.join(parts)}"
    was, becomes = (
        "the default" if v is None else "set" if isinstance(v, dict) else v for v in (before, now)
    )
    return f"{key} was {was} and is {becomes}"
