"""The output of a model's frozen layers, computed once for each clip and kept on disk."""

import hashlib
import json
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel

from klaam_pipeline import audio, terminal
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.readers import StoredAudio
from klaam_pipeline.errors import InputError, OutOfMemoryError
from klaam_pipeline.inference.read_ahead import read_ahead
from klaam_pipeline.modeling.devices import (
    count_reader_threads,
    inference_batch_seconds,
    is_out_of_memory,
    upload,
)
from klaam_pipeline.modeling.encoder import lower_layers_output
from klaam_pipeline.modeling.families import parts_of
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.modeling.precision import computing_in, dtype_name, rounded_matrices
from klaam_pipeline.sampling.bucketing import BucketBatchSampler, Rows
from klaam_pipeline.storage import disk_space, locks
from klaam_pipeline.storage.cache import InUse, is_intact, is_sealed, seal
from klaam_pipeline.training.checkpoints.folders import write_tensors

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
STORED_DTYPE = torch.float16  # three more bits than bfloat16
_MEAN_SHARD_CLIPS = 64
_MAX_SHARD_CLIPS = 256
_BATCHES_AHEAD = 4  # of each shard that is being loaded
# What decides the frozen layers' output besides their weights.
_CONFIG_KEYS = (
    "model_type", "conv_stride", "do_stable_layer_norm", "feat_extract_activation", "hidden_act",
    "layer_norm_eps", "left_max_position_embeddings", "max_bucket_distance", "num_attention_heads",
    "position_embeddings_type", "rotary_embedding_base",
)  # fmt: skip
_EXTRACTOR_KEYS = ("do_normalize", "num_mel_bins", "stride")


@dataclass(frozen=True, kw_only=True)
class CachedFrames:
    """A reader for the cached frames of corpora that are laid end to end. Loader workers can copy it."""

    files: dict[int, list[Path]]  # by depth, which is the number of layers
    first_rows: Rows  # of each file
    in_use: list[InUse]  # of their folders

    def read(self, row: int, depth: int) -> Tensor:
        """Return one clip's (frames, hidden size)."""
        index = int(self.first_rows.searchsorted(row, "right")) - 1
        file = self.files[depth][index]
        try:
            with safe_open(file, "pt") as shard:
                return shard.get_tensor(str(row - self.first_rows[index]))
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{file}: was removed or damaged during the run; the same command computes it again "
                "and resumes"
            ) from error


@dataclass(frozen=True, kw_only=True)
class _LayerShard:
    """Consecutive clips of one corpus, which have a file at each depth."""

    files: dict[int, Path]
    corpus: ClipSet
    audio: StoredAudio
    rows: range

    @property
    def seconds(self) -> np.ndarray:
        return self.corpus.seconds[self.rows.start : self.rows.stop]

    @property
    def lock_file(self) -> Path:
        return self.files[max(self.files)].with_suffix(".lock")

    def is_whole(self) -> bool:
        return all(map(_is_whole, self.files.values()))


@dataclass(frozen=True, kw_only=True)
class _Input:
    """One batch of a shard, ready for the model."""

    indices: list[int]  # in the shard
    features: Tensor
    lengths: list[int]
    frames: list[int]


class LayerCache:
    """The output of a model's lowest layers at one or more `depths`, as a folder of shards for each.

    A folder is named after the frozen weights, and a shard after its clips' audio. So any run with the same
    weights and audio finds them, and no run finds stale frames.
    """

    def __init__(
        self,
        root: Path,
        model: PreTrainedModel,
        featurizer: Featurizer,
        depths: Sequence[int],
        dtype: torch.dtype,
    ) -> None:
        self._model = model
        self._featurizer = featurizer
        self._depths = sorted(depths)
        self._dtype = dtype
        self._folders = {depth: root / f"layers-{self._digest_model(depth)}" for depth in self._depths}
        self._in_use = [InUse(folder) for folder in self._folders.values()]
        self._layers = " and ".join(map(str, self._depths))  # for messages

    def fill(self, groups: Sequence[Sequence[ClipSet]]) -> list[CachedFrames]:
        """Compute what no earlier or concurrent run has, and return a reader for each group of corpora."""
        shard_groups = [self._plan_shards(corpora) for corpora in groups]
        distinct = {shard.lock_file: shard for shard in chain.from_iterable(shard_groups)}
        missing = [shard for shard in distinct.values() if not shard.is_whole()]
        if missing:
            self._require_space(missing)
            with rounded_matrices(parts_of(self._model).layers[: self._depths[-1]], self._dtype):
                self._compute_all(missing)
        else:
            folders = " and ".join(map(str, self._folders.values()))
            logger.info("The output of the lowest %s layers is cached in %s", self._layers, folders)
        return [self._reader(shards) for shards in shard_groups]

    def _plan_shards(self, corpora: Sequence[ClipSet]) -> list[_LayerShard]:
        return [shard for corpus in corpora for shard in self._split_corpus(corpus.in_windows())]

    def _reader(self, shards: list[_LayerShard]) -> CachedFrames:
        sizes = [len(shard.rows) for shard in shards]
        first_rows = np.cumsum([0, *sizes])[:-1]
        files = {depth: [shard.files[depth] for shard in shards] for depth in self._depths}
        return CachedFrames(in_use=self._in_use, files=files, first_rows=first_rows)

    def _digest_model(self, depth: int) -> str:
        """Return a hash of everything that decides the frozen layers' output, except the audio."""
        parts = parts_of(self._model)
        extractor = self._featurizer.extractor
        settings = {"format_version": FORMAT_VERSION, "computed_in": dtype_name(self._dtype)}
        settings |= {key: getattr(parts.config, key, None) for key in _CONFIG_KEYS}
        settings |= {key: getattr(extractor, key, None) for key in _EXTRACTOR_KEYS}
        digest = hashlib.sha256(json.dumps(settings).encode())
        for module in [*parts.below_layers(), *parts.layers[:depth]]:
            for tensor in module.state_dict().values():
                digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()[:16]

    def _split_corpus(self, corpus: ClipSet) -> Iterator[_LayerShard]:
        """Yield the corpus's shards.

        A clip's hash decides whether it ends a shard, so adding or dropping a clip changes few shards.
        """
        stored = StoredAudio(corpus)
        start = 0
        shard_hash = hashlib.sha256()
        for end, clip_digest in enumerate(_digest_clips(corpus), start=1):
            shard_hash.update(clip_digest)
            is_boundary = clip_digest[0] % _MEAN_SHARD_CLIPS == 0
            if is_boundary or end - start == _MAX_SHARD_CLIPS or end == len(corpus.seconds):
                name = f"{shard_hash.hexdigest()[:32]}.safetensors"
                files = {depth: folder / name for depth, folder in self._folders.items()}
                yield _LayerShard(files=files, corpus=corpus, audio=stored, rows=range(start, end))
                start = end
                shard_hash = hashlib.sha256()

    def _require_space(self, shards: list[_LayerShard]) -> None:
        """Refuse to start unless the disk has room for `shards`."""
        seconds = np.concatenate([shard.seconds for shard in shards])
        frames = self._featurizer.count_encoder_frames(np.rint(seconds * audio.SAMPLE_RATE))
        needed = (
            len(self._depths)
            * int(frames.sum())
            * self._featurizer.config.hidden_size
            * STORED_DTYPE.itemsize
        )
        duration = terminal.duration(seconds.sum())
        task = f"caching the output of the lowest {self._layers} layers for {duration} of audio"
        for folder in self._folders.values():
            folder.mkdir(parents=True, exist_ok=True)
        advice = "give another cache_dir, or --no_cache_frozen_layers"
        disk_space.require(self._folders[self._depths[-1]], needed, task, advice, is_slow=True)

    def _compute_all(self, shards: list[_LayerShard]) -> None:
        """Compute the shards that no other process has locked, and then wait for the locked ones."""
        with terminal.progress_bar() as progress:
            task = progress.add_task("Caching frozen layers", total=sum(len(shard.rows) for shard in shards))
            for shard in self._compute_unlocked(shards):
                progress.advance(task, len(shard.rows))
            for shard in shards:
                with locks.holding(shard.lock_file):
                    if not shard.is_whole():
                        self._write(shard, self._compute(shard, self._load(shard)))
            progress.update(task, completed=sum(len(shard.rows) for shard in shards))

    def _compute_unlocked(self, shards: list[_LayerShard]) -> Iterator[_LayerShard]:
        """Yield each shard as it is computed. Threads load the next shards, and write the one before."""
        claimed: deque[tuple[_LayerShard, locks.Lock]] = deque()  # the shards that are being loaded

        def claim_and_load() -> Iterator[Iterator[_Input]]:
            for shard in shards:
                if lock := locks.take(shard.lock_file):
                    cleanup.callback(lock.release)
                    if shard.is_whole():
                        lock.release()
                        continue
                    claimed.append((shard, lock))
                    yield self._load(shard)

        # A CPU has no core to spare, and its ranks share the work better if each claims one shard at a time.
        device = self._model.device
        threads = 1 if device.type == "cpu" else count_reader_threads(device)
        with ExitStack() as cleanup, ThreadPoolExecutor(1) as writer:
            writing: Future[None] | None = None
            for inputs in cleanup.enter_context(
                closing(read_ahead(claim_and_load(), threads, _BATCHES_AHEAD))
            ):
                shard, lock = claimed.popleft()
                outputs = self._compute(shard, inputs)
                if writing:
                    writing.result()
                writing = writer.submit(self._write, shard, outputs)
                writing.add_done_callback(lambda _, lock=lock: lock.release())  # type: ignore[misc]
                yield shard
            if writing:
                writing.result()

    def _load(self, shard: _LayerShard) -> Iterator[_Input]:
        """Decode a shard's clips, and yield their features in batches."""
        featurizer = self._featurizer
        corpus = shard.corpus
        first_samples = corpus.first_samples
        batch_seconds = inference_batch_seconds(self._model.device)
        for indices in BucketBatchSampler(np.minimum(shard.seconds, batch_seconds), batch_seconds):
            rows = [shard.rows[index] for index in indices]
            clips = [shard.audio.decode(row, int(first_samples[row]), corpus.crop_samples) for row in rows]
            features, lengths = featurizer(clips)
            samples = np.maximum([len(clip) for clip in clips], featurizer.min_samples)
            frames = featurizer.count_encoder_frames(samples).tolist()
            yield _Input(indices=indices, features=features, lengths=lengths, frames=frames)

    @torch.no_grad()
    def _compute(self, shard: _LayerShard, inputs: Iterable[_Input]) -> dict[int, dict[str, Tensor]]:
        """Return each clip's output by depth and by its name in the file. They stay on the device."""
        model = self._model.eval()
        outputs: dict[int, dict[str, Tensor]] = {depth: {} for depth in self._depths}
        for batch in inputs:
            try:
                with computing_in(self._dtype, model.device):
                    features = upload(batch.features, model.device)
                    by_depth = lower_layers_output(model, features, batch.lengths, batch.frames, self._depths)
                for depth, clips in zip(self._depths, by_depth, strict=True):
                    for index, clip in zip(batch.indices, clips, strict=True):
                        outputs[depth][str(index)] = clip.to(STORED_DTYPE, copy=True).contiguous()
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise OutOfMemoryError(
                    f"{model.device}: ran out of memory while caching the frozen layers; stop other programs "
                    "that use the device, or give --no_cache_frozen_layers"
                ) from error
        return outputs

    def _write(self, shard: _LayerShard, outputs: dict[int, dict[str, Tensor]]) -> None:
        """Copy a shard's outputs to the host, and write its files."""
        for depth, on_device in outputs.items():
            on_host = {name: clip.cpu() for name, clip in on_device.items()}
            for name, clip in on_host.items():
                if not clip.isfinite().all():
                    clip_id, _ = shard.audio.clips_of(shard.rows[int(name)])[0]
                    raise InputError(
                        f"{clip_id}: the output of layer {depth} is not finite in float16; check the clip, "
                        "or give --no_cache_frozen_layers"
                    )
            write_tensors(shard.files[depth], on_host)
            seal(shard.files[depth])


def _is_whole(file: Path) -> bool:
    """Tell whether a shard can be read. One that was stored without a checksum gets it, if it opens."""
    if not is_sealed(file):
        with suppress(OSError, SafetensorError), safe_open(file, "pt"):
            seal(file)
    return is_intact(file)


def _digest_clips(corpus: ClipSet) -> Iterator[bytes]:
    """Yield a hash of each row's audio. A long clip is hashed once for all its windows."""
    if corpus.joins:
        digests = list(_digest_clips(corpus.joins.corpus))
        for rows in np.split(corpus.joins.rows, corpus.joins.edges[1:-1]):
            yield hashlib.sha256(b"".join(digests[row] for row in rows)).digest()
        return
    tables = corpus.clips.select_columns("audio").with_format("arrow").iter(_MEAN_SHARD_CLIPS)
    cells = chain.from_iterable(table["audio"] for table in tables)
    for cell, first_sample in zip(cells, corpus.first_samples.tolist(), strict=True):
        if not first_sample:
            digest = hashlib.sha256(cell["bytes"].as_buffer()).digest()
        if corpus.offsets is None:
            yield digest
        else:
            yield hashlib.sha256(digest + f"{first_sample}+{corpus.crop_samples}".encode()).digest()
