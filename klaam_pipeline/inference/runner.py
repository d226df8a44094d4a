"""What every model that is run on audio needs: a device, a precision, batches and a forward pass."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from klaam_pipeline.audio import SAMPLE_RATE, Samples
from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.errors import InputError
from klaam_pipeline.inference.acoustic_model import Item
from klaam_pipeline.modeling import devices, fast_path, precision, pretrained
from klaam_pipeline.modeling.encoder import HeadFunction, install_forward
from klaam_pipeline.modeling.families import family_of
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.modeling.masked_group_norm import padding_is_neutral

_MIN_INPUT_SAMPLES = SAMPLE_RATE // 2  # for an architecture whose shortest input is not known
_GPU_BATCHES_AHEAD = 4  # a thread computes features at about 1,000 times real time

Prepared = TypeVar("Prepared")


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """A padded batch, still on the host."""

    arguments: dict[str, Any]  # of the model's forward pass
    count_frames: Callable[[int], list[int]]  # each clip's frames, from those of the padded batch


class ModelRunner:
    """A checkpoint on its device. A subclass says what its output means.

    In float32, a clip's output does not depend on its batch. In half precision, near ties may.

    Attributes:
        name: The folder or Hub id.
        module: The transformers model.
    """

    def __init__(self, name: str, options: DecodingOptions) -> None:
        self.name = name
        self._device = devices.choose_device(options.device)
        self.reader_threads = devices.count_reader_threads(self._device)
        self.batches_ahead = 0 if self._device.type == "cpu" else _GPU_BATCHES_AHEAD
        self.dtype = precision.choose_dtype(options.dtype, self._device)
        self.dtype_name = precision.dtype_name(self.dtype)
        self.batch_seconds = options.batch_seconds or devices.inference_batch_seconds(self._device)
        self._config = pretrained.load_config(name)
        self.recorded: Mapping[str, Any] = getattr(self._config, "klaam_pipeline", {})  # by training
        self.featurizer: Featurizer | None = None  # without one, transformers' forward pass runs, unpadded
        self._can_pad = False

    def _load(self, auto_class: Any) -> list[str]:
        """Load the model onto its device, and return the names of the weights that its checkpoint lacks."""
        model, missing = pretrained.load_model(self.name, self._config, auto_class)
        with devices.explaining_out_of_memory(
            self._device, "the model does not fit, so free memory or use another device"
        ):
            self.module = self._to_device(model).eval().requires_grad_(False)
        devices.disable_cudnn_attention()
        return sorted(key for key in missing if "masked_spec_embed" not in key)  # only SpecAugment uses that

    def _to_device(self, model: PreTrainedModel) -> PreTrainedModel:
        return model.to(self._device)

    def _load_extractor(self) -> None:
        self._extractor = pretrained.load_feature_extractor(self.name, self._config)
        # The length to which every clip is padded, or else 0.
        self._fixed_samples: int = (
            self._extractor.n_samples if family_of(self._config).has_fixed_window else 0
        )

    def _set_up_forward_pass(self, head: HeadFunction | None, use_fast_path: bool | None) -> None:
        """Install our forward pass with this head. With None, the model keeps transformers' own."""
        candidates = fast_path.candidate_paths(self.module, self._device, use_fast_path)
        if head:
            self.featurizer = Featurizer(self._config, self._extractor)
            self._can_pad = padding_is_neutral(self._config)
            install_forward(self.module, head)
            fast_path.enable_fast_path(self.module, self.featurizer, candidates, self.dtype)
        elif use_fast_path:
            raise InputError(
                f"{self.name}: the fast path does not apply to this architecture; drop fast_path"
            )
        if self.dtype != torch.float32:
            precision.round_matrices(self.module, self.dtype)
            precision.release_checkpoint(self.module)

    def _batches(
        self, items: Iterable[Item], audio_of: Callable[[Item], Samples]
    ) -> Iterator[tuple[list[Item], list[Samples]]]:
        """Yield batches of consecutive items, with their audio."""
        batch_items: list[Item] = []
        clips: list[Samples] = []
        for item in items:
            clip = audio_of(item)
            if clips and not self._can_share_batch([*clips, clip]):
                yield batch_items, clips
                batch_items = []
                clips = []
            batch_items.append(item)
            clips.append(clip)
        if clips:
            yield batch_items, clips

    def _prepared_batches(
        self,
        items: Iterable[Item],
        audio_of: Callable[[Item], Samples],
        prepare: Callable[[Sequence[Samples]], Prepared],
    ) -> Iterator[tuple[list[Item], Prepared]]:
        """Yield each batch with its features. For a GPU, other threads compute those of the next batches."""
        batches = self._batches(items, audio_of)
        if not self.batches_ahead:
            yield from ((batch_items, prepare(clips)) for batch_items, clips in batches)
            return
        pending: deque[tuple[list[Item], Future[Prepared]]] = deque()
        with ThreadPoolExecutor(self.batches_ahead) as threads:
            for batch_items, clips in batches:
                pending.append((batch_items, threads.submit(prepare, clips)))
                if len(pending) > self.batches_ahead:
                    ready_items, features = pending.popleft()
                    yield ready_items, features.result()
            yield from ((ready_items, features.result()) for ready_items, features in pending)

    def _can_share_batch(self, clips: Sequence[Samples]) -> bool:
        """Return whether the clips fit in `batch_seconds`, with no padding that would change the output."""
        lengths = [self._fixed_samples or len(clip) for clip in clips]
        fits = max(lengths) * len(lengths) <= self.batch_seconds * SAMPLE_RATE
        return fits and (self._can_pad or len(set(lengths)) == 1)

    def _prepare(self, clips: Sequence[Samples]) -> Inputs:
        sample_counts = [len(clip) for clip in clips]
        if self.featurizer:
            features, lengths = self.featurizer(clips)
            frame_counts = self.featurizer.count_frames(sample_counts).tolist()
            arguments = {"features": features, "lengths": lengths}
            return Inputs(arguments=arguments, count_frames=lambda _padded_frames: frame_counts)

        padded = [np.pad(clip, (0, max(_MIN_INPUT_SAMPLES - len(clip), 0))) for clip in clips]
        arguments = dict(self._extractor(padded, sampling_rate=SAMPLE_RATE, return_tensors="pt"))

        def count_frames(padded_frames: int) -> list[int]:
            return [padded_frames * samples // len(padded[0]) for samples in sample_counts]

        return Inputs(arguments=arguments, count_frames=count_frames)

    @torch.inference_mode()
    def _logits(self, inputs: Inputs) -> Tensor:
        """Start the forward pass, without waiting for the device."""
        with self._explaining_out_of_memory(), precision.computing_in(self.dtype, self._device):
            output = self.module(**devices.to_device(inputs.arguments, self._device))
        return output if self.featurizer else output.logits

    def _require_finite(self, output: np.ndarray) -> None:
        """Refuse the result of an overflow, which would pass for silence."""
        if self.dtype == torch.float16 and np.isnan(output).any():
            raise InputError(f"{self.name}: overflows in float16; give --dtype float32")

    def _explaining_out_of_memory(self) -> AbstractContextManager[None]:
        return devices.explaining_out_of_memory(self._device, "lower batch_seconds")
