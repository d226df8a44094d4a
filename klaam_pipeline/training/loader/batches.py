"""Turning the batches of a schedule into padded tensors, and loading them on each rank."""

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
from klaam_pipeline.clips.prepared_folder import decode_clip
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

# A rank with no clips still takes part in the step, with this much silence that counts for nothing.
_PLACEHOLDER_SAMPLES = audio.SAMPLE_RATE
_AUGMENTATION_STREAM = 2  # keeps these random draws apart from others that use the same seed

# The tensors are features, labels and any time_mask. lengths, frames and label_counts are lists, which stay
# on the host. With first_layer above 0, the features are cached frames.
Batch = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Contents:
    """The clips that a batch holds. It stays on the host, so reading it does not wait for the device."""

    number: int  # of the batch in the schedule
    rows: Rows
    seconds: Lengths  # after speed perturbation
    labels: NDArray[np.int64]  # how many each clip has
    unalignable: NDArray[np.bool_]  # whether a clip has too few frames for its labels


class Collator:
    """Collation of decoded clips and normalised texts, for the forward pass of `install_forward`.

    `CTCCollator` is its counterpart for dataset rows and a plain transformers model.
    """

    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin) -> None:
        self.featurizer = Featurizer(model.config, processor.feature_extractor)
        self.vocabulary = read_token_to_id(processor.tokenizer, blank_id(model.config), script="native")

    def __call__(self, examples: Sequence[tuple[audio.Samples, str]]) -> Batch:
        """Collate pairs of a clip and its text."""
        clips, texts = zip(*examples, strict=True)
        features, lengths = self.featurizer(clips)
        targets = self._targets([len(clip) for clip in clips], texts)
        return {"features": features, "lengths": lengths, "first_layer": 0, **targets}

    def of_cached(
        self, cached: list[Tensor], samples: Sequence[int], texts: Sequence[str], layers: int
    ) -> Batch:
        """Collate the cached output of the lowest `layers`. `samples` holds the length of each clip."""
        features = pad_sequence(cached, batch_first=True)
        lengths = [len(frames) for frames in cached]
        targets = self._targets(samples, texts)
        return {"features": features, "lengths": lengths, "first_layer": layers, **targets}

    def zero_frames(self, samples: int) -> Tensor:
        """Return zeros in the shape of a clip's cached frames."""
        frames = self.featurizer.count_encoder_frames(max(samples, self.featurizer.min_samples))
        return torch.zeros(int(frames), self.featurizer.config.hidden_size, dtype=STORED_DTYPE)

    def _targets(self, samples: Sequence[int], texts: Sequence[str]) -> Batch:
        """Return what the CTC loss needs besides the logits."""
        token_ids = [encode(text, self.vocabulary) for text in texts]
        width = max(map(len, token_ids)) + 1  # so that a batch of empty texts has a column too
        return {
            "frames": np.maximum(self.featurizer.count_frames(samples), 1).tolist(),
            "labels": pad_labels(token_ids, width),
            "label_counts": [len(text) for text in texts],
        }


class Batches(Dataset[Batch]):
    """A dataset that is indexed by a planned batch, whose rows count through the corpora laid end to end.

    A clip's random draws come from the seed, its batch's number and its index in that batch, and so are the
    same whichever rank or worker loads it.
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
        self._augmentation = augmentation
        self._seed = seed
        self._cache = cache
        self._masks_time = masks_time(model.config)

    def __len__(self) -> int:
        return len(self._texts)

    def ids(self, rows: Rows) -> list[str]:
        """Return the clip id of each row."""
        return list(self._clips.select_columns("id")[rows.tolist()]["id"])

    def __getitem__(self, planned: PlannedBatch) -> Batch:
        texts = self._texts[planned.rows].tolist()
        rngs = [
            np.random.default_rng([self._seed, planned.number, index, _AUGMENTATION_STREAM])
            for index in range(len(texts))
        ]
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
            number=planned.number,
            rows=planned.rows,
            seconds=samples / audio.SAMPLE_RATE,
            labels=np.array([len(text) for text in texts], np.int64),
            unalignable=np.array(unalignable, bool),
        )
        return batch

    def _from_audio(
        self, planned: PlannedBatch, texts: list[str], rngs: list[np.random.Generator]
    ) -> tuple[Batch, NDArray[np.int64]]:
        """Return the batch, and each clip's number of samples after speed perturbation."""
        stored = self._clips[planned.rows.tolist()]
        clips = list(map(decode_clip, stored["id"], (cell["bytes"] for cell in stored["audio"])))
        if self._augmentation:
            clips = list(map(self._augmentation, clips, planned.speeds, rngs))
        samples = np.array([len(clip) for clip in clips], np.int64)
        if not clips:
            placeholder = np.zeros(_PLACEHOLDER_SAMPLES, np.float32)
            return self.collate([(placeholder, "")]), samples
        return self.collate(list(zip(clips, texts, strict=True))), samples

    def _from_cache(
        self, planned: PlannedBatch, texts: list[str], cache: CachedFrames
    ) -> tuple[Batch, NDArray[np.int64]]:
        """Return the batch of cached frames, and each clip's number of samples."""
        samples = np.rint(self._seconds[planned.rows] * audio.SAMPLE_RATE).astype(np.int64)
        if not texts:
            placeholder = self.collate.zero_frames(_PLACEHOLDER_SAMPLES)
            return self.collate.of_cached([placeholder], [_PLACEHOLDER_SAMPLES], [""], cache.layers), samples
        cached = [cache.read(row) for row in planned.rows.tolist()]
        return self.collate.of_cached(cached, samples.tolist(), texts, cache.layers), samples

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
