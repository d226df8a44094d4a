"""The output of a model's frozen layers, computed once for each clip and kept on disk."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from klaam_pipeline import audio, terminal
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.errors import InputError, OutOfMemoryError
from klaam_pipeline.files import atomic_write
from klaam_pipeline.modeling.devices import inference_batch_seconds, is_out_of_memory, upload
from klaam_pipeline.modeling.encoder import lower_layers_output
from klaam_pipeline.modeling.encoder_parts import parts_of
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.modeling.precision import computing_in, dtype_name, rounded_matrices
from klaam_pipeline.sampling.bucketing import BucketBatchSampler, Rows

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
STORED_DTYPE = torch.float16  # three more bits than bfloat16
_MEAN_SHARD_CLIPS, _MAX_SHARD_CLIPS = 64, 256
# What decides the frozen layers' output besides their weights.
_CONFIG_KEYS = (
    "model_type", "conv_stride", "do_stable_layer_norm", "feat_extract_activation", "hidden_act",
    "layer_norm_eps", "left_max_position_embeddings", "max_bucket_distance", "num_attention_heads",
    "position_embeddings_type", "rotary_embedding_base",
)  # fmt: skip
_EXTRACTOR_KEYS = ("do_normalize", "num_mel_bins", "stride")


@dataclass(frozen=True)
class CachedFrames:
    """Reads the cached frames of corpora that are laid end to end. Loader workers can have a copy."""

    layers: int
    files: list[Path]
    first_rows: Rows  # of each file

    def read(self, row: int) -> Tensor:
        """Return one clip's (frames, hidden size)."""
        number = int(self.first_rows.searchsorted(row, "right")) - 1
        try:
            with safe_open(self.files[number], "pt") as shard:
                return shard.get_tensor(str(row - self.first_rows[number]))
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{self.files[number]}: was removed or damaged during the run; the same command computes it "
                "again and resumes"
            ) from error


@dataclass(frozen=True)
class _Shard:
    file: Path
    corpus: ClipSet
    rows: range

    @property
    def seconds(self) -> np.ndarray:
        return self.corpus.seconds[self.rows.start : self.rows.stop]


class LayerCache:
    """A folder of shards for one model's lowest `layers`.

    The folder is named after the frozen weights, and a shard after its clips' audio. So any run that has the
    same ones finds them, and none finds stale frames.
    """

    def __init__(
        self, root: Path, model: PreTrainedModel, featurizer: Featurizer, layers: int, dtype: torch.dtype
    ) -> None:
        self._model, self._featurizer, self._layers, self._dtype = model, featurizer, layers, dtype
        self.folder = root / f"layers-{self._digest_model()}"

    def fill(self, groups: Sequence[Sequence[ClipSet]]) -> list[CachedFrames]:
        """Compute what no earlier or concurrent run has, and return a reader for each group of corpora."""
        grouped = [[shard for corpus in corpora for shard in self._shards(corpus)] for corpora in groups]
        unique = {shard.file: shard for shards in grouped for shard in shards}
        missing = [shard for shard in unique.values() if not _is_whole(shard.file)]
        if missing:
            self._require_space(missing)
            with rounded_matrices(parts_of(self._model).layers[: self._layers], self._dtype):
                self._compute_all(missing)
        else:
            logger.info("The output of the lowest %d layers is cached in %s", self._layers, self.folder)
        return [self._reader(shards) for shards in grouped]

    def _reader(self, shards: list[_Shard]) -> CachedFrames:
        first_rows = np.cumsum([0, *(len(shard.rows) for shard in shards)])[:-1]
        return CachedFrames(self._layers, [shard.file for shard in shards], first_rows)

    def _digest_model(self) -> str:
        anatomy, extractor = parts_of(self._model), self._featurizer.extractor
        settings = {"format_version": FORMAT_VERSION, "computed_in": dtype_name(self._dtype)}
        settings |= {key: getattr(anatomy.config, key, None) for key in _CONFIG_KEYS}
        settings |= {key: getattr(extractor, key, None) for key in _EXTRACTOR_KEYS}
        digest = hashlib.sha256(json.dumps(settings).encode())
        for module in [*anatomy.below_layers(), *anatomy.layers[: self._layers]]:
            for tensor in module.state_dict().values():
                digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()[:16]

    def _shards(self, corpus: ClipSet) -> Iterator[_Shard]:
        """A clip's own digest says whether it ends a shard, so adding or dropping one changes few shards."""
        stored = corpus.clips.select_columns("audio")
        clips = (clip for batch in stored.iter(_MEAN_SHARD_CLIPS) for clip in batch["audio"])
        first, name = 0, hashlib.sha256()
        for end, clip in enumerate(clips, start=1):
            digest = hashlib.sha256(clip["bytes"]).digest()
            name.update(digest)
            if digest[0] % _MEAN_SHARD_CLIPS == 0 or end in (first + _MAX_SHARD_CLIPS, len(stored)):
                yield _Shard(self.folder / f"{name.hexdigest()[:32]}.safetensors", corpus, range(first, end))
                first, name = end, hashlib.sha256()

    def _require_space(self, shards: list[_Shard]) -> None:
        seconds = np.concatenate([shard.seconds for shard in shards])
        frames = self._featurizer.count_encoder_frames(np.rint(seconds * audio.SAMPLE_RATE))
        needed = int(frames.sum()) * self._featurizer.config.hidden_size * STORED_DTYPE.itemsize
        work = (
            f"the output of the lowest {self._layers} layers for {terminal.duration(seconds.sum())} of audio"
        )
        self.folder.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(self.folder).free
        if needed > free:
            raise InputError(
                f"{self.folder}: has {terminal.size(free)} free, and {work} needs {terminal.size(needed)}; "
                "give another cache_dir, or drop cache_frozen_layers"
            )
        logger.info("Caching %s needs %s of disk in %s", work, terminal.size(needed), self.folder)

    def _compute_all(self, shards: list[_Shard]) -> None:
        """Processes share the shards out through a lock on each, and then wait for those of the others."""
        with terminal.progress_bar() as progress:
            task = progress.add_task("Caching frozen layers", total=sum(len(shard.rows) for shard in shards))
            pending = {shard.file: shard for shard in shards}
            for wait in (False, True):
                for shard in list(pending.values()):
                    with suppress(Timeout), FileLock(shard.file.with_suffix(".lock"), blocking=wait):
                        if not _is_whole(shard.file):
                            self._compute(shard)
                        progress.advance(task, len(pending.pop(shard.file).rows))

    def _compute(self, shard: _Shard) -> None:
        stored = shard.corpus.clips.select_columns(["id", "audio"])[shard.rows.start : shard.rows.stop]
        budget = inference_batch_seconds(self._model.device)
        outputs = {}
        for places in BucketBatchSampler(np.minimum(shard.seconds, budget), budget):
            clips = [audio.from_flac(stored["audio"][place]["bytes"]) for place in places]
            for place, output in zip(places, self._run_layers(clips), strict=True):
                if not output.isfinite().all():
                    raise InputError(
                        f"{stored['id'][place]}: the output of layer {self._layers} is not finite in "
                        "float16; check the clip, or drop cache_frozen_layers"
                    )
                outputs[str(place)] = output
        with atomic_write(shard.file) as draft:
            try:
                save_file(outputs, draft)
            except SafetensorError as error:
                raise OSError(f"{shard.file}: {error}") from error

    @torch.no_grad()
    def _run_layers(self, clips: list[audio.Samples]) -> list[Tensor]:
        model, featurizer = self._model.eval(), self._featurizer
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
        return [output.to(STORED_DTYPE).cpu().clone() for output in outputs]


def _is_whole(file: Path) -> bool:
    try:
        with safe_open(file, "pt"):
            return True
    except (OSError, SafetensorError):
        return False
