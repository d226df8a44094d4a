"""Audio to a model's input, and the number of frames that come out."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from transformers import PreTrainedConfig, SequenceFeatureExtractor

from klaam_pipeline.audio import SAMPLE_RATE, Samples

_FILTERBANK_WINDOW, _FILTERBANK_HOP = 400, 160  # samples; fixed in SeamlessM4TFeatureExtractor


class Featurizer:
    """Holds no weights, so loader workers can have a copy."""

    def __init__(self, config: PreTrainedConfig, extractor: SequenceFeatureExtractor) -> None:
        self.config, self._extractor = config, extractor
        self.takes_waveform = extractor.model_input_names[0] == "input_values"
        self._min_samples = int(self.count_frames(np.arange(SAMPLE_RATE)).searchsorted(1))

    def __call__(self, clips: Sequence[Samples]) -> tuple[Tensor, list[int]]:
        """The padded input, and each clip's length in it. One too short for a frame gains silence."""
        clips = [np.pad(clip, (0, max(self._min_samples - len(clip), 0))) for clip in clips]
        # Given a mask, the extractor normalises each clip over its own samples.
        batch = self._extractor(
            clips, sampling_rate=SAMPLE_RATE, padding=True, return_attention_mask=True, return_tensors="pt"
        )
        return batch[self._extractor.model_input_names[0]], batch["attention_mask"].sum(-1).tolist()

    def blank_time_mask(self, features: Tensor) -> Tensor:
        """(clips, encoder frames), with nothing masked."""
        clips, width = features.shape[:2]
        frames = int(self.count_encoder_frames(width)) if self.takes_waveform else width
        return features.new_zeros((clips, frames), dtype=torch.bool)

    def count_encoder_frames(self, samples: ArrayLike) -> NDArray[np.int64]:
        frames = np.asarray(samples, np.int64)
        if not self.takes_waveform:
            windows = (frames - _FILTERBANK_WINDOW) // _FILTERBANK_HOP + 1
            return np.maximum(windows // self._extractor.stride, 0)
        for kernel, stride in zip(self.config.conv_kernel, self.config.conv_stride, strict=True):
            frames = (frames - kernel) // stride + 1
        return np.maximum(frames, 0)

    def count_frames(self, samples: ArrayLike) -> NDArray[np.int64]:
        """Of the logits. Some checkpoints have strided layers after the encoder."""
        frames, config = self.count_encoder_frames(samples), self.config
        for _ in range(config.num_adapter_layers if getattr(config, "add_adapter", False) else 0):
            frames = (frames - 1) // config.adapter_stride + 1
        return frames
