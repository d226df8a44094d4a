"""Planned batches to padded tensors."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from datasets import concatenate_datasets
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset
from transformers import PreTrainedModel, ProcessorMixin, TrainingArguments

from klaam_pipeline import audio
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.frames import ctc_frames_needed
from klaam_pipeline.modeling.ctc.collator import pad_labels
from klaam_pipeline.modeling.ctc.vocabulary import encode, read_token_to_id
from klaam_pipeline.modeling.encoder_parts import blank_id
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.modeling.masking import masks_time
from klaam_pipeline.sampling.bucketing import Lengths, Rows
from klaam_pipeline.sampling.schedule import PlannedBatch, Schedule
from klaam_pipeline.training.loader.augmentation import Augmentation, draw_time_mask
from klaam_pipeline.training.loader.layer_cache import STORED_DTYPE, CachedFrames
from klaam_pipeline.training.runtime.signals import leave_sigterm_to_parent

_STAND_IN_SAMPLES = audio.SAMPLE_RATE

# The tensors are features, labels and any time_mask. lengths, frames and label_counts are lists, which stay
# on the host. With first_layer above 0, the features are cached frames.
Batch = dict[str, Any]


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
        self.vocabulary = read_token_to_id(processor.tokenizer, blank_id(model.config), script="native")

    def __call__(self, examples: Sequence[tuple[audio.Samples, str]]) -> Batch:
        clips, texts = zip(*examples, strict=True)
        features, lengths = self.featurizer(clips)
        targets = self._targets([len(clip) for clip in clips], texts)
        return {"features": features, "lengths": lengths, "first_layer": 0, **targets}

    def of_cached(
        self, cached: list[Tensor], samples: Sequence[int], texts: Sequence[str], layers: int
    ) -> Batch:
        """Collate the output of the lowest `layers`, for clips that had so many `samples`."""
        features, lengths = pad_sequence(cached, batch_first=True), [len(frames) for frames in cached]
        targets = self._targets(samples, texts)
        return {"features": features, "lengths": lengths, "first_layer": layers, **targets}

    def zero_frames(self, samples: int) -> Tensor:
        """Return what stands in for the cached frames of a clip."""
        frames = self.featurizer.count_encoder_frames(max(samples, self.featurizer.min_samples))
        return torch.zeros(int(frames), self.featurizer.config.hidden_size, dtype=STORED_DTYPE)

    def _targets(self, samples: Sequence[int], texts: Sequence[str]) -> Batch:
        token_ids = [encode(text, self.vocabulary) for text in texts]
        width = max(map(len, token_ids)) + 1  # so that a batch of empty texts has a column too
        return {
            "frames": np.maximum(self.featurizer.count_frames(samples), 1).tolist(),
            "labels": pad_labels(token_ids, width),
            "label_counts": [len(text) for text in texts],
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
        cache: CachedFrames | None = None,
    ) -> None:
        self.names = [corpus.name for corpus in corpora]
        self.collate = Collator(model, processor)
        self._clips = concatenate_datasets(
            [corpus.clips.select_columns(["id", "audio"]) for corpus in corpora]
        )
        # One array, unlike a list of strings, is not copied page by page into every loader worker.
        self._texts = np.array([text for corpus in corpora for text in corpus.texts], np.dtypes.StringDType())
        self._seconds = np.concatenate([corpus.seconds for corpus in corpora])
        self._augmentation, self._seed, self._cache = augmentation, seed, cache
        self._masks_time = masks_time(model.config)

    def __len__(self) -> int:
        return len(self._texts)

    def ids(self, rows: Rows) -> list[str]:
        return list(self._clips.select_columns("id")[rows.tolist()]["id"])

    def __getitem__(self, planned: PlannedBatch) -> Batch:
        texts = self._texts[planned.rows].tolist()
        rngs = [np.random.default_rng([self._seed, planned.number, place, 2]) for place in range(len(texts))]
        if self._cache:
            batch, samples = self._from_cache(planned, texts, self._cache)
        else:
            with _one_thread():
                batch, samples = self._from_audio(planned, texts, rngs)
        if self._augmentation:
            self._augment_features(batch, samples, rngs, self._augmentation)
        frames = batch["frames"][: len(texts)]
        unalignable = [count < ctc_frames_needed(text) for text, count in zip(texts, frames, strict=True)]
        batch["contents"] = Contents(
            planned.number,
            planned.rows,
            samples / audio.SAMPLE_RATE,
            np.array([len(text) for text in texts], np.int64),
            np.array(unalignable, bool),
        )
        return batch

    def _from_audio(
        self, planned: PlannedBatch, texts: list[str], rngs: list[np.random.Generator]
    ) -> tuple[Batch, Rows]:
        """Return the batch, and the samples of each clip as it is played."""
        clips = [audio.from_flac(clip["bytes"]) for clip in self._clips[planned.rows.tolist()]["audio"]]
        if self._augmentation:
            clips = list(map(self._augmentation, clips, planned.speeds, rngs))
        # A rank with nothing to do still takes part in the step, with a clip that counts for nothing.
        examples = list(zip(clips, texts, strict=True)) or [(np.zeros(_STAND_IN_SAMPLES, np.float32), "")]
        return self.collate(examples), np.array([len(clip) for clip in clips], np.int64)

    def _from_cache(self, planned: PlannedBatch, texts: list[str], cache: CachedFrames) -> tuple[Batch, Rows]:
        samples = np.rint(self._seconds[planned.rows] * audio.SAMPLE_RATE).astype(np.int64)
        if not texts:
            stand_in = [self.collate.zero_frames(_STAND_IN_SAMPLES)]
            return self.collate.of_cached(stand_in, [_STAND_IN_SAMPLES], [""], cache.layers), samples
        cached = [cache.read(row) for row in planned.rows.tolist()]
        return self.collate.of_cached(cached, samples.tolist(), texts, cache.layers), samples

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


@contextmanager
def _one_thread() -> Iterator[None]:
    """Compute as a loader worker does. torch's sums can give other bits on more threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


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
