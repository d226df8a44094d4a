"""The output of a model's frozen layers, computed once for each clip and kept on disk."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import PreTrainedModel

from klaam_pipeline import audio, disk_space, terminal
from klaam_pipeline.clips.leases import Lease
from klaam_pipeline.clips.prepared_folder import decode_clip
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.errors import InputError, OutOfMemoryError
from klaam_pipeline.modeling.devices import inference_batch_seconds, is_out_of_memory, upload
from klaam_pipeline.modeling.encoder import lower_layers_output
from klaam_pipeline.modeling.encoder_parts import parts_of
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.modeling.precision import computing_in, dtype_name, rounded_matrices
from klaam_pipeline.sampling.bucketing import BucketBatchSampler, Rows
from klaam_pipeline.training.tensor_files import write_tensors

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
STORED_DTYPE = torch.float16  # three more bits than bfloat16
_MEAN_SHARD_CLIPS = 64
_MAX_SHARD_CLIPS = 256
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

    layers: int
    files: list[Path]
    first_rows: Rows  # of each file
    lease: Lease  # of their folder

    def read(self, row: int) -> Tensor:
        """Return one clip's (frames, hidden size)."""
        index = int(self.first_rows.searchsorted(row, "right")) - 1
        try:
            with safe_open(self.files[index], "pt") as shard:
                return shard.get_tensor(str(row - self.first_rows[index]))
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{self.files[index]}: was removed or damaged during the run; the same command computes it "
                "again and resumes"
            ) from error


@dataclass(frozen=True, kw_only=True)
class _Shard:
    """One file of the cache, which holds consecutive clips of one corpus."""

    file: Path
    corpus: ClipSet
    rows: range

    @property
    def seconds(self) -> np.ndarray:
        return self.corpus.seconds[self.rows.start : self.rows.stop]


class LayerCache:
    """A folder of shards for one model's lowest `layers`.

    The folder is named after the frozen weights, and a shard after its clips' audio. So any run with the same
    weights and audio finds them, and no run finds stale frames.
    """

    def __init__(
        self, root: Path, model: PreTrainedModel, featurizer: Featurizer, layers: int, dtype: torch.dtype
    ) -> None:
        self._model = model
        self._featurizer = featurizer
        self._layers = layers
        self._dtype = dtype
        self.folder = root / f"layers-{self._digest_model()}"
        self._lease = Lease(self.folder)

    def fill(self, groups: Sequence[Sequence[ClipSet]]) -> list[CachedFrames]:
        """Compute what no earlier or concurrent run has, and return a reader for each group of corpora."""
        shard_groups = [self._plan_shards(corpora) for corpora in groups]
        shard_by_file = {shard.file: shard for shard in chain.from_iterable(shard_groups)}
        missing = [shard for shard in shard_by_file.values() if not _is_whole(shard.file)]
        if missing:
            self._require_space(missing)
            with rounded_matrices(parts_of(self._model).layers[: self._layers], self._dtype):
                self._compute_all(missing)
        else:
            logger.info("The output of the lowest %d layers is cached in %s", self._layers, self.folder)
        return [self._reader(shards) for shards in shard_groups]

    def _plan_shards(self, corpora: Sequence[ClipSet]) -> list[_Shard]:
        return [shard for corpus in corpora for shard in self._split_corpus(corpus.in_windows())]

    def _reader(self, shards: list[_Shard]) -> CachedFrames:
        sizes = [len(shard.rows) for shard in shards]
        first_rows = np.cumsum([0, *sizes])[:-1]
        files = [shard.file for shard in shards]
        return CachedFrames(lease=self._lease, layers=self._layers, files=files, first_rows=first_rows)

    def _digest_model(self) -> str:
        """Return a hash of everything that decides the frozen layers' output, except the audio."""
        parts = parts_of(self._model)
        extractor = self._featurizer.extractor
        settings = {"format_version": FORMAT_VERSION, "computed_in": dtype_name(self._dtype)}
        settings |= {key: getattr(parts.config, key, None) for key in _CONFIG_KEYS}
        settings |= {key: getattr(extractor, key, None) for key in _EXTRACTOR_KEYS}
        digest = hashlib.sha256(json.dumps(settings).encode())
        for module in [*parts.below_layers(), *parts.layers[: self._layers]]:
            for tensor in module.state_dict().values():
                digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()[:16]

    def _split_corpus(self, corpus: ClipSet) -> Iterator[_Shard]:
        """Yield the corpus's shards.

        A clip's hash decides whether it ends a shard, so adding or dropping a clip changes few shards.
        """
        start = 0
        shard_hash = hashlib.sha256()
        for end, clip_digest in enumerate(_digest_clips(corpus), start=1):
            shard_hash.update(clip_digest)
            is_boundary = clip_digest[0] % _MEAN_SHARD_CLIPS == 0
            if is_boundary or end - start == _MAX_SHARD_CLIPS or end == len(corpus.seconds):
                file = self.folder / f"{shard_hash.hexdigest()[:32]}.safetensors"
                yield _Shard(file=file, corpus=corpus, rows=range(start, end))
                start = end
                shard_hash = hashlib.sha256()

    def _require_space(self, shards: list[_Shard]) -> None:
        """Refuse to start unless the disk has room for `shards`."""
        seconds = np.concatenate([shard.seconds for shard in shards])
        frames = self._featurizer.count_encoder_frames(np.rint(seconds * audio.SAMPLE_RATE))
        needed = int(frames.sum()) * self._featurizer.config.hidden_size * STORED_DTYPE.itemsize
        duration = terminal.duration(seconds.sum())
        task = f"caching the output of the lowest {self._layers} layers for {duration} of audio"
        self.folder.mkdir(parents=True, exist_ok=True)
        advice = "give another cache_dir, or drop cache_frozen_layers"
        disk_space.require(self.folder, needed, task, advice, is_slow=True)

    def _compute_all(self, shards: list[_Shard]) -> None:
        """Compute the shards that no other process has locked, and then wait for the locked ones."""
        with terminal.progress_bar() as progress:
            task = progress.add_task("Caching frozen layers", total=sum(len(shard.rows) for shard in shards))
            pending = {shard.file: shard for shard in shards}
            for wait in (False, True):
                for shard in list(pending.values()):
                    with suppress(Timeout), FileLock(shard.file.with_suffix(".lock"), blocking=wait):
                        if not _is_whole(shard.file):
                            self._compute(shard)
                        del pending[shard.file]
                        progress.advance(task, len(shard.rows))

    def _compute(self, shard: _Shard) -> None:
        """Run the frozen layers on a shard's clips, and write its file."""
        stored = shard.corpus.clips.select_columns(["id", "audio"])
        first_samples = shard.corpus.first_samples
        batch_seconds = inference_batch_seconds(self._model.device)
        outputs = {}
        for indices in BucketBatchSampler(np.minimum(shard.seconds, batch_seconds), batch_seconds):
            rows = [shard.rows[index] for index in indices]
            clips = [
                decode_clip(
                    clip["id"], clip["audio"]["bytes"], int(first_samples[row]), shard.corpus.crop_samples
                )
                for row, clip in zip(rows, map(stored.__getitem__, rows), strict=True)
            ]
            for index, output in zip(indices, self._run_layers(clips), strict=True):
                if not output.isfinite().all():
                    clip_id = stored[shard.rows[index]]["id"]
                    raise InputError(
                        f"{clip_id}: the output of layer {self._layers} is not finite in "
                        "float16; check the clip, or drop cache_frozen_layers"
                    )
                outputs[str(index)] = output
        write_tensors(shard.file, outputs)

    @torch.no_grad()
    def _run_layers(self, clips: list[audio.Samples]) -> list[Tensor]:
        """Return each clip's output of the frozen layers, on the host and in the stored type."""
        model = self._model.eval()
        featurizer = self._featurizer
        features, lengths = featurizer(clips)
        samples = np.maximum([len(clip) for clip in clips], featurizer.min_samples)
        frames = featurizer.count_encoder_frames(samples).tolist()
        try:
            with computing_in(self._dtype, model.device):
                features = upload(features, model.device)
                outputs = lower_layers_output(model, features, lengths, frames, self._layers)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise OutOfMemoryError(
                f"{model.device}: ran out of memory while caching the frozen layers; stop other programs "
                "that use the device, or drop cache_frozen_layers"
            ) from error
        return [
            output.to(STORED_DTYPE).cpu().clone(memory_format=torch.contiguous_format) for output in outputs
        ]


def _digest_clips(corpus: ClipSet) -> Iterator[bytes]:
    """Yield a hash of each row's audio. A long clip is hashed once for all its windows."""
    tables = corpus.clips.select_columns("audio").with_format("arrow").iter(_MEAN_SHARD_CLIPS)
    cells = chain.from_iterable(table["audio"] for table in tables)
    for cell, first_sample in zip(cells, corpus.first_samples.tolist(), strict=True):
        if not first_sample:
            digest = hashlib.sha256(cell["bytes"].as_buffer()).digest()
        if corpus.offsets is None:
            yield digest
        else:
            yield hashlib.sha256(digest + f"{first_sample}+{corpus.crop_samples}".encode()).digest()


def _is_whole(file: Path) -> bool:
    """Return whether a shard exists and is not truncated."""
    try:
        with safe_open(file, "pt"):
            return True
    except (OSError, SafetensorError):
        return False
