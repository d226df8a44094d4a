"""Planned batches to padded tensors."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from datasets import concatenate_datasets
from numpy.typing import NDArray
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset
from transformers import PreTrainedModel, ProcessorMixin, TrainingArguments

from klaam_pipeline import audio
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.modeling.freezing import masks_time
from klaam_pipeline.modeling.vocabulary import encode
from klaam_pipeline.planning.data import ClipSet
from klaam_pipeline.planning.selection import frames_needed
from klaam_pipeline.sampling.bucketing import Lengths, Rows
from klaam_pipeline.sampling.schedule import PlannedBatch, Schedule
from klaam_pipeline.training.augmentation import Augmentation, draw_time_mask
from klaam_pipeline.training.signals import leave_sigterm_to_parent

IGNORED_LABEL = -100

Batch = dict[str, Any]  # features, lengths, frames, labels; time_mask and contents where they apply


@dataclass(frozen=True)
class Contents:
    """What a batch holds. It stays on the host, so reading it does not wait for the device."""

    number: int
    rows: Rows
    seconds: Lengths  # as played
    labels: NDArray[np.int64]
    unalignable: NDArray[np.bool_]


class Collator:
    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin) -> None:
        self.featurizer = Featurizer(model.config, processor.feature_extractor)
        self._vocabulary = processor.tokenizer.get_vocab()

    def __call__(self, examples: Sequence[tuple[audio.Samples, str]]) -> Batch:
        clips, texts = zip(*examples, strict=True)
        features, lengths = self.featurizer(clips)
        # The extra column keeps the labels whole numbers where a text is empty.
        labels = [torch.tensor([*encode(text, self._vocabulary), IGNORED_LABEL]) for text in texts]
        return {
            "features": features,
            "lengths": lengths,
            "frames": torch.tensor(self.featurizer.count_frames(list(map(len, clips)))).clamp(min=1),
            "labels": pad_sequence(labels, batch_first=True, padding_value=IGNORED_LABEL),
        }


class Batches(Dataset[Batch]):
    """Makes the batch for a place in the plan, from the corpora laid end to end.

    A clip's random draws come from the seed, its batch's number and its place in that batch, and so are the
    same whichever rank or worker makes it.
    """

    def __init__(
        self,
        corpora: Sequence[ClipSet],
        model: PreTrainedModel,
        processor: ProcessorMixin,
        augmentation: Augmentation | None = None,
        seed: int = 0,
    ) -> None:
        self.names = [corpus.name for corpus in corpora]
        self.collate = Collator(model, processor)
        self._clips = concatenate_datasets(
            [corpus.clips.select_columns(["id", "audio"]) for corpus in corpora]
        )
        # One array, unlike a list of strings, is not copied page by page into every loader worker.
        self._texts = np.array([text for corpus in corpora for text in corpus.texts], np.dtypes.StringDType())
        self._augmentation, self._seed = augmentation, seed
        self._masks_time = masks_time(model)

    def __len__(self) -> int:
        return len(self._texts)

    def ids(self, rows: Rows) -> list[str]:
        return list(self._clips.select_columns("id")[rows.tolist()]["id"])

    def __getitem__(self, planned: PlannedBatch) -> Batch:
        stored = self._clips[planned.rows.tolist()]["audio"]
        clips, texts = [audio.from_flac(clip["bytes"]) for clip in stored], self._texts[planned.rows].tolist()
        # A rank with nothing to do still takes part in the step, with a clip that counts for nothing.
        stand_in = [] if clips else [(np.zeros(audio.SAMPLE_RATE // 4, np.float32), "")]
        rngs = [np.random.default_rng([self._seed, planned.number, place, 2]) for place in range(len(clips))]
        if self._augmentation:
            clips = list(map(self._augmentation, clips, planned.speeds, rngs))
        batch = self.collate([*zip(clips, texts, strict=True), *stand_in])
        samples = np.array([len(clip) for clip in clips], np.int64)
        if self._augmentation:
            self._augment_features(batch, samples, rngs, self._augmentation)
        frames = batch["frames"].tolist()[: len(clips)]
        unalignable = [count < frames_needed(text) for text, count in zip(texts, frames, strict=True)]
        batch["contents"] = Contents(
            planned.number,
            planned.rows,
            samples / audio.SAMPLE_RATE,
            np.array([len(text) for text in texts], np.int64),
            np.array(unalignable, bool),
        )
        return batch

    def _augment_features(
        self, batch: Batch, samples: Rows, rngs: list[np.random.Generator], augmentation: Augmentation
    ) -> None:
        featurizer = self.collate.featurizer
        if augmentation.recipe.gain_db:
            # After the extractor, whose normalisation would undo it.
            for place, rng in enumerate(rngs):
                batch["features"][place] *= augmentation.draw_gain(rng)
        if self._masks_time:
            config = featurizer.config
            mask = batch["time_mask"] = featurizer.blank_time_mask(batch["features"])
            for place, frames in enumerate(featurizer.count_encoder_frames(samples).tolist()):
                drawn = draw_time_mask(frames, config.mask_time_prob, config.mask_time_length, rngs[place])
                mask[place, :frames] = torch.from_numpy(drawn)


@dataclass(frozen=True)
class RankShare:
    """One rank's batches, from a step on."""

    schedule: Schedule
    rank: int
    world_size: int
    first_step: int = 0

    def __len__(self) -> int:
        return len(self.schedule) // self.world_size  # Trainer wants that of the whole run

    def __iter__(self) -> Iterator[PlannedBatch]:
        first = self.first_step * self.schedule.batching.step_batches + self.rank
        return islice(self.schedule, first, None, self.world_size)


def make_loader(batches: Batches, plan: Iterable[PlannedBatch], args: TrainingArguments) -> DataLoader[Batch]:
    for_workers = {
        "prefetch_factor": args.dataloader_prefetch_factor,
        "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
        "worker_init_fn": leave_sigterm_to_parent,
    }
    return DataLoader(
        batches,
        sampler=plan,
        batch_size=None,
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory,
        **(for_workers if args.dataloader_num_workers else {}),
    )
