"""Turning the batches of a schedule into padded tensors, and loading them on each rank."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from datasets import concatenate_datasets
from numpy.typing import NDArray
from torch.utils.data import DataLoader, Dataset
from transformers import TrainingArguments

from klaam_pipeline import audio
from klaam_pipeline.clips.prepared_folder import decode_clip
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.modeling.masking import masks_time
from klaam_pipeline.sampling.bucketing import Lengths, Rows
from klaam_pipeline.sampling.schedule import PlannedBatch, Schedule
from klaam_pipeline.sampling.windows import count_windows
from klaam_pipeline.training.loader.augmentation import Augmentation, draw_time_mask
from klaam_pipeline.training.loader.collator import Batch, Collator
from klaam_pipeline.training.loader.layer_cache import CachedFrames
from klaam_pipeline.training.runtime.signals import leave_sigterm_to_parent

# A rank with no clips still takes part in the step, with this much silence that counts for nothing.
_PLACEHOLDER_SAMPLES = audio.SAMPLE_RATE
_AUGMENTATION_STREAM = 2  # keeps these random draws apart from others that use the same seed


@dataclass(frozen=True, kw_only=True)
class Contents:
    """The clips that a batch holds. It stays on the host, so reading it does not wait for the device."""

    number: int  # of the batch in the schedule
    rows: Rows
    seconds: Lengths  # after speed perturbation
    labels: NDArray[np.int64]  # how many each clip has
    unalignable: NDArray[np.bool_]  # whether a clip has too few frames for its labels


class Batches(Dataset[Batch]):
    """A dataset that is indexed by a planned batch, whose rows count through the corpora laid end to end.

    A clip's random draws come from the seed, its batch's number and its index in that batch, and so are the
    same whichever rank or worker loads it.
    """

    def __init__(
        self,
        corpora: Sequence[ClipSet],
        collate: Collator,
        augmentation: Augmentation | None = None,
        seed: int = 0,
        cache: CachedFrames | None = None,
    ) -> None:
        self.names = [corpus.name for corpus in corpora]
        self.collate = collate
        self._clips = concatenate_datasets(
            [corpus.clips.select_columns(["id", "audio"]) for corpus in corpora]
        )
        # One array, unlike a list of strings, is not copied page by page into every loader worker.
        self._targets = np.array(
            [target for corpus in corpora for target in corpus.targets], np.dtypes.StringDType()
        )
        self._samples = np.concatenate([corpus.samples for corpus in corpora])
        self._crop = corpora[0].crop_samples or int(self._samples.max())
        self._offsets = np.concatenate([corpus.first_samples for corpus in corpora])
        if cache:  # it has a row for each window
            self._windows = count_windows(self._samples, self._crop)
            self._first_windows = self._windows.cumsum() - self._windows
        self._augmentation = augmentation
        self._seed = seed
        self._cache = cache
        self._masks_time = masks_time(collate.featurizer.config)

    def __len__(self) -> int:
        return len(self._targets)

    def ids(self, rows: Rows) -> list[str]:
        """Return the clip id of each row."""
        return list(self._clips.select_columns("id")[rows.tolist()]["id"])

    def __getitem__(self, planned: PlannedBatch) -> Batch:
        targets = self._targets[planned.rows].tolist()
        rngs = [
            np.random.default_rng([self._seed, planned.number, index, _AUGMENTATION_STREAM])
            for index in range(len(targets))
        ]
        if self._cache:
            batch, samples = self._from_cache(planned, targets, rngs, self._cache)
        else:
            with _one_thread():
                batch, samples = self._from_audio(planned, targets, rngs)
        if self._augmentation:
            self._augment_features(batch, samples, rngs, self._augmentation)
        batch["contents"] = Contents(
            number=planned.number,
            rows=planned.rows,
            seconds=samples / audio.SAMPLE_RATE,
            labels=np.array(batch["label_counts"][: len(targets)], np.int64),
            unalignable=np.array(batch["unalignable"][: len(targets)], bool),
        )
        return batch

    def _from_audio(
        self, planned: PlannedBatch, targets: list[str], rngs: list[np.random.Generator]
    ) -> tuple[Batch, NDArray[np.int64]]:
        """Return the batch, and each clip's number of samples after speed perturbation."""
        stored = self._clips[planned.rows.tolist()]
        starts = map(self._draw_start, planned.rows, rngs)
        clips = [
            decode_clip(id, cell["bytes"], start, self._crop)
            for id, cell, start in zip(stored["id"], stored["audio"], starts, strict=True)
        ]
        if self._augmentation:
            clips = list(map(self._augmentation, clips, planned.speeds, rngs))
        samples = np.array([len(clip) for clip in clips], np.int64)
        if not clips:
            placeholder = np.zeros(_PLACEHOLDER_SAMPLES, np.float32)
            return self.collate([(placeholder, "")]), samples
        return self.collate(list(zip(clips, targets, strict=True))), samples

    def _from_cache(
        self, planned: PlannedBatch, targets: list[str], rngs: list[np.random.Generator], cache: CachedFrames
    ) -> tuple[Batch, NDArray[np.int64]]:
        """Return the batch of cached frames, and each clip's number of samples."""
        samples = np.minimum(self._samples[planned.rows], self._crop)
        if not targets:
            placeholder = self.collate.zero_frames(_PLACEHOLDER_SAMPLES)
            return self.collate.of_cached([placeholder], [_PLACEHOLDER_SAMPLES], [""], cache.layers), samples
        cached = list(map(cache.read, map(self._draw_window, planned.rows, rngs)))
        return self.collate.of_cached(cached, samples.tolist(), targets, cache.layers), samples

    def _draw_start(self, row: int, rng: np.random.Generator) -> int:
        """Return the first sample to read: a random one if the clip is longer than a crop."""
        spare = self._samples[row] - self._crop
        return int(rng.integers(spare + 1) if spare > 0 else self._offsets[row])

    def _draw_window(self, row: int, rng: np.random.Generator) -> int:
        """Return the cache's row for a clip: that of a random window if it has several."""
        windows = self._windows[row]
        return int(self._first_windows[row] + (rng.integers(windows) if windows > 1 else 0))

    def _augment_features(
        self,
        batch: Batch,
        samples: NDArray[np.int64],
        rngs: list[np.random.Generator],
        augmentation: Augmentation,
    ) -> None:
        """Apply the gain to `batch` in place, and add its SpecAugment time mask."""
        featurizer = self.collate.featurizer
        if augmentation.recipe.gain_db:
            # After the extractor, whose normalisation would undo it.
            for index, rng in enumerate(rngs):
                batch["features"][index] *= augmentation.draw_gain(rng)
        if self._masks_time:
            config = featurizer.config
            time_mask = featurizer.blank_time_mask(batch["features"])
            for index, frames in enumerate(featurizer.count_encoder_frames(samples).tolist()):
                drawn = draw_time_mask(frames, config.mask_time_prob, config.mask_time_length, rngs[index])
                time_mask[index, :frames] = torch.from_numpy(drawn)
            batch["time_mask"] = time_mask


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
    """The batches of a schedule that one rank trains on, from `first_step` on."""

    schedule: Schedule
    rank: int
    world_size: int
    first_step: int = 0

    def __len__(self) -> int:
        return len(self.schedule) // self.world_size  # Trainer wants that of the whole run

    def __iter__(self) -> Iterator[PlannedBatch]:
        first_batch = self.first_step * self.schedule.batching.step_batches + self.rank
        return islice(self.schedule, first_batch, None, self.world_size)


def make_loader(batches: Batches, plan: Iterable[PlannedBatch], args: TrainingArguments) -> DataLoader[Batch]:
    """Return a loader that yields one batch for each item of `plan`."""
    worker_options = {}
    if args.dataloader_num_workers:  # DataLoader refuses these without workers
        worker_options = {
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
        **worker_options,
    )
