"""Turning the batches of a schedule into padded tensors, and loading them on each rank."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import Dataset

from klaam_pipeline import audio
from klaam_pipeline.config.data_settings import BatchSettings
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.joining import joins_clips, max_joined_seconds
from klaam_pipeline.data.left_out import LeftOut
from klaam_pipeline.data.plan import AnySchedule
from klaam_pipeline.data.readers import ClipReader, Example
from klaam_pipeline.data.window_layout import WindowLayout
from klaam_pipeline.frames import count_windows
from klaam_pipeline.modeling.features import masks_time
from klaam_pipeline.sampling.bucketing import Lengths, Rows
from klaam_pipeline.sampling.schedule import NO_BLOCK, Bookmark, PlannedBatch
from klaam_pipeline.training.loader.augmentation import Augmentation, draw_time_mask
from klaam_pipeline.training.loader.collator import Batch, Collator
from klaam_pipeline.training.loader.layer_cache import CachedFrames
from klaam_pipeline.training.loader.workers import Stores, fetching_ahead

# A rank with no clips still takes part in the step, with this much silence that counts for nothing.
_PLACEHOLDER_SAMPLES = audio.SAMPLE_RATE
_AUGMENTATION_STREAM = 2  # keeps these random draws apart from others that use the same seed


@dataclass(frozen=True, kw_only=True)
class Contents:
    """The clips that a batch holds. It stays on the host, so reading it does not wait for the device."""

    number: int  # of the batch in the schedule
    rows: Rows
    ids: list[str]  # of joined clips, the first one's
    clips: NDArray[np.int64]  # how many each row has, which is more than one where they are joined
    corpora: Rows  # the number of each clip's corpus
    seconds: Lengths  # of speech, after speed perturbation
    padded_seconds: float  # of all the rows
    tokens: NDArray[np.int64]  # how many terms each clip's loss has
    unalignable: NDArray[np.bool_]  # whether a clip has too few frames for its tokens
    rejected: Sequence[LeftOut] = ()  # streamed clips that were planned, and are not among `rows`
    bookmark: Bookmark | None = None  # of a run that streams


class Batches(Dataset[Batch]):
    """A dataset that is indexed by a planned batch, whose rows count through the corpora laid end to end.

    A clip's random draws come from the seed, its batch's number and its index in that batch, and so are the
    same whichever rank or worker loads it.

    Args:
        cached_layers: For a batch's number, the layers whose output it reads from `cache`. With 0 it reads
            audio.
        layout: Whisper's, if the clips of each batch have yet to be packed into windows.
    """

    def __init__(
        self,
        corpora: Sequence[ClipSet],
        collate: Collator,
        augmentation: Augmentation | None = None,
        seed: int = 0,
        cache: CachedFrames | None = None,
        settings: BatchSettings | None = None,
        cached_layers: Callable[[int], int] | None = None,
        layout: WindowLayout | None = None,
    ) -> None:
        self.names = [corpus.name for corpus in corpora]
        self.collate = collate
        self._readers = [corpus.reader() for corpus in corpora]
        self.stores = [reader.store for reader in self._readers]
        self._first_rows = np.cumsum([0, *(len(corpus.seconds) for corpus in corpora)])
        if cache:  # it has a row for each window
            self._targets = np.array(
                [text for corpus in corpora for text in corpus.targets], np.dtypes.StringDType()
            )
            self._samples = np.concatenate([corpus.samples for corpus in corpora])
            self._clip_counts = np.concatenate([corpus.clip_counts for corpus in corpora])
            self._crop = corpora[0].crop_samples or int(self._samples.max())
            self._windows = count_windows(self._samples, self._crop)
            self._first_windows = self._windows.cumsum() - self._windows
        self._augmentation = augmentation
        self._seed = seed
        self._cache = cache
        self._cached_layers = cached_layers
        # Where a run streams, its corpora's clips have not been joined already.
        self._join_settings = settings if settings and joins_clips(settings) and any(self.stores) else None
        self._layout = layout
        self._masks_time = masks_time(collate.featurizer.config)

    def __len__(self) -> int:
        return int(self._first_rows[-1])

    def ids(self, planned: PlannedBatch) -> list[str]:
        """Return the id of each clip."""
        ids: dict[int, str] = {}
        for reader, places, rows, blocks in self._by_corpus(planned):
            ids |= zip(places, reader.ids(rows, blocks), strict=True)
        return [ids[place] for place in range(len(planned.rows))]

    def __getitem__(self, planned: PlannedBatch) -> Batch:
        rngs = [
            np.random.default_rng([self._seed, planned.number, index, _AUGMENTATION_STREAM])
            for index in range(len(planned.rows))
        ]
        rejected: list[LeftOut] = []
        corpora = self._corpus_numbers(planned)
        kept = list(range(len(planned.rows)))
        layers = self._cached_layers(planned.number) if self._cached_layers else 0
        if self._cache and layers:
            batch, samples = self._from_cache(planned, rngs, self._cache, layers)
            clips = self._clip_counts[planned.rows]
            ids = self.ids(planned)
            pauses = np.zeros_like(samples)
        else:
            with _one_thread():
                examples, rejected = self._read(planned, rngs)
                if self._layout:
                    examples = _pack_into_windows(examples, corpora, self._layout, rngs)
                if self._augmentation:
                    for place, example in examples.items():
                        augmented = self._augmentation(example.samples, planned.speeds[place], rngs[place])
                        examples[place] = example._replace(samples=augmented)
                if self._join_settings:
                    examples = _join_in_pairs(examples, corpora, self._join_settings, rngs)
                kept = sorted(examples)
                ids = [examples[place].id for place in kept]
                rngs = [rngs[place] for place in kept]
                batch, samples = self._from_audio([examples[place] for place in kept])
                clips = np.array([examples[place].clips for place in kept], np.int64)
                pauses = np.array([examples[place].pause_samples for place in kept], np.int64)
        if self._augmentation:
            self._augment_features(batch, samples, rngs, self._augmentation)
        batch["contents"] = Contents(
            number=planned.number,
            rows=planned.rows[kept],
            ids=ids,
            clips=clips,
            corpora=corpora[kept],
            seconds=(samples - pauses) / audio.SAMPLE_RATE,
            padded_seconds=self.collate.featurizer.count_padded_samples(samples) / audio.SAMPLE_RATE,
            tokens=np.array(batch["token_counts"][: len(rngs)], np.int64),
            unalignable=np.array(batch["unalignable"][: len(rngs)], bool),
            rejected=rejected,
            bookmark=planned.bookmark,
        )
        return batch

    def _corpus_numbers(self, planned: PlannedBatch) -> Rows:
        if planned.corpora is None:
            return self._first_rows.searchsorted(planned.rows, "right") - 1
        return planned.corpora

    def _by_corpus(self, planned: PlannedBatch) -> Iterator[tuple[ClipReader, list[int], Rows, Rows]]:
        """Yield each corpus's reader, with the places of its clips in the batch, their rows and blocks."""
        numbers = self._corpus_numbers(planned)
        blocks = np.full_like(planned.rows, NO_BLOCK) if planned.blocks is None else planned.blocks
        rows = np.where(blocks == NO_BLOCK, planned.rows - self._first_rows[numbers], planned.rows)
        for number in np.unique(numbers):
            places = np.flatnonzero(numbers == number)
            yield self._readers[number], places.tolist(), rows[places], blocks[places]

    def _read(
        self, planned: PlannedBatch, rngs: list[np.random.Generator]
    ) -> tuple[dict[int, Example], list[LeftOut]]:
        """Return the clips that can be read, by their place in the batch, and the others."""
        examples = {}
        rejected = []
        for reader, places, rows, blocks in self._by_corpus(planned):
            results = reader.read(rows, blocks, [rngs[place] for place in places])
            for place, result in zip(places, results, strict=True):
                if isinstance(result, LeftOut):
                    rejected.append(result)
                else:
                    examples[place] = result
        return examples, rejected

    def _from_audio(self, examples: list[Example]) -> tuple[Batch, NDArray[np.int64]]:
        """Return the batch, and each clip's number of samples after speed perturbation."""
        samples = np.array([len(example.samples) for example in examples], np.int64)
        placeholder = (np.zeros(_PLACEHOLDER_SAMPLES, np.float32), "")
        return self.collate(
            [(example.samples, example.target) for example in examples] or [placeholder]
        ), samples

    def _from_cache(
        self, planned: PlannedBatch, rngs: list[np.random.Generator], cache: CachedFrames, layers: int
    ) -> tuple[Batch, NDArray[np.int64]]:
        """Return the batch of cached frames, and each clip's number of samples."""
        targets = self._targets[planned.rows].tolist()
        samples = np.minimum(self._samples[planned.rows], self._crop)
        if not targets:
            placeholder = self.collate.zero_frames(_PLACEHOLDER_SAMPLES)
            return self.collate.of_cached([placeholder], [_PLACEHOLDER_SAMPLES], [""], layers), samples
        cached = [cache.read(row, layers) for row in map(self._draw_window, planned.rows, rngs)]
        return self.collate.of_cached(cached, samples.tolist(), targets, layers), samples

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
        if augmentation.settings.gain_db:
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


def _pack_into_windows(
    examples: dict[int, Example], corpora: Rows, layout: WindowLayout, rngs: list[np.random.Generator]
) -> dict[int, Example]:
    """Pack each corpus's clips of a batch. The windows take the first of its clips' places."""
    windows: dict[int, Example] = {}
    for corpus in np.unique(corpora):
        if places := sorted(place for place in examples if corpora[place] == corpus):
            packed = layout.pack_batch([examples[place] for place in places], rngs[places[0]])
            windows |= zip(places, packed, strict=False)
    return windows


def _join_in_pairs(
    examples: dict[int, Example], corpora: Rows, settings: BatchSettings, rngs: list[np.random.Generator]
) -> dict[int, Example]:
    """Join a batch's clips two by two, in some of the batches. Each pair takes its first clip's place.

    Either all of a batch is joined or none, since a clip that was left alone would be half padding.
    """
    places = sorted(examples, key=lambda place: corpora[place])
    # Half the batches have an even number of clips, and half of their clips follow another.
    if not places or len(places) % 2 or rngs[0].random() >= 4 * settings.join_share:
        return examples
    pairs = {}
    for first, second in zip(places[::2], places[1::2], strict=True):
        samples = np.concatenate([examples[first].samples, examples[second].samples])
        if (
            corpora[first] != corpora[second]
            or len(samples) > max_joined_seconds(settings) * audio.SAMPLE_RATE
        ):
            return examples
        target = f"{examples[first].target} {examples[second].target}"
        pairs[first] = Example(examples[first].id, samples, target, clips=2)
    return pairs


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

    schedule: AnySchedule
    rank: int
    world_size: int
    first_step: int = 0
    bookmark: Bookmark | None = None  # of a run that streams, at or before `first_step`
    stores: Stores = ()  # of a run that streams

    def __len__(self) -> int:
        return len(self.schedule) // self.world_size  # Trainer wants that of the whole run

    def __iter__(self) -> Iterator[PlannedBatch]:
        first_batch = self.first_step * self.schedule.batching.step_batches + self.rank
        batches = islice(self.schedule.batches(first_batch, self.bookmark), 0, None, self.world_size)
        return fetching_ahead(batches, self.stores) if any(self.stores) else batches
