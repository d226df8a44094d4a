"""Turning audio into a model's input, and counting the frames that the model gives for it."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from transformers import PreTrainedConfig, SequenceFeatureExtractor

from klaam_pipeline.audio import SAMPLE_RATE, Samples
from klaam_pipeline.frames import convolved_frames
from klaam_pipeline.modeling.families import encoder_config, family_of
from klaam_pipeline.modeling.inputs import HOP_SAMPLES, WINDOW_SAMPLES, Filterbank, normalize_waveform


class Featurizer:
    """A model's feature extraction and frame counts. It holds no weights, so loader workers can copy it."""

    def __init__(self, config: PreTrainedConfig, extractor: SequenceFeatureExtractor) -> None:
        family = family_of(config)
        self.config = family.encoder_config(config)
        self.extractor = extractor
        self.takes_waveform = extractor.model_input_names[0] == "input_values"
        self.has_fixed_window = family.has_fixed_window
        self._filterbank = None if self.takes_waveform or self.has_fixed_window else Filterbank(extractor)
        self.variance_epsilon = family.variance_epsilon
        self.min_samples = int(self.count_frames(np.arange(SAMPLE_RATE)).searchsorted(1))  # for one frame

    def __call__(self, clips: Sequence[Samples]) -> tuple[Tensor, list[int]]:
        """Return the padded input, and each clip's length in it. One too short for a frame gains silence."""
        clips = [self._pad_to_one_frame(clip) for clip in clips]
        if self.has_fixed_window:
            return self._fixed_window_features(clips)
        if self._filterbank:
            features, lengths = self._filterbank(clips)
            return torch.from_numpy(features), lengths
        padded = np.empty((len(clips), max(map(len, clips))), np.float32)
        for row, clip in zip(padded, clips, strict=True):
            row[: len(clip)] = clip
            row[len(clip) :] = self.extractor.padding_value
            if self.extractor.do_normalize:
                normalize_waveform(row[: len(clip)], self.variance_epsilon)
        return torch.from_numpy(padded), [len(clip) for clip in clips]

    def _fixed_window_features(self, clips: list[Samples]) -> tuple[Tensor, list[int]]:
        """Return spectrograms that fill the window, with the two frames of each position side by side."""
        inputs = self.extractor(clips, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        positions = self.config.max_source_positions
        return inputs["input_features"].mT.reshape(len(clips), positions, -1), [positions] * len(clips)

    def _pad_to_one_frame(self, clip: Samples) -> Samples:
        missing_samples = self.min_samples - len(clip)
        return np.pad(clip, (0, missing_samples)) if missing_samples > 0 else clip

    def blank_time_mask(self, features: Tensor) -> Tensor:
        """Return (clips, encoder frames) for a padded input or for cached frames, with nothing masked."""
        clips, width = features.shape[:2]
        is_waveform = features.ndim == 2
        frames = int(self.count_encoder_frames(width)) if is_waveform else width
        return features.new_zeros((clips, frames), dtype=torch.bool)

    def count_padded_samples(self, samples: NDArray[np.int64]) -> int:
        """Return the samples of a batch of clips of these lengths, with its padding."""
        width = self.extractor.n_samples if self.has_fixed_window else samples.max(initial=0)
        return int(width) * len(samples)

    def count_encoder_frames(self, samples: ArrayLike) -> NDArray[np.int64]:
        """Return the number of frames in the encoder's layers, for each number of samples."""
        if self.has_fixed_window:
            return np.full(np.shape(samples), self.config.max_source_positions, np.int64)
        if self.takes_waveform:
            return convolved_frames(samples, self.config.conv_kernel, self.config.conv_stride)
        return convolved_frames(samples, [WINDOW_SAMPLES], [HOP_SAMPLES]) // self.extractor.stride

    def count_frames(self, samples: ArrayLike) -> NDArray[np.int64]:
        """Return the number of frames of the logits. An adapter's convolutions follow the encoder."""
        return count_adapter_frames(self.config, self.count_encoder_frames(samples))


def count_adapter_frames(config: PreTrainedConfig, encoder_frames: ArrayLike) -> NDArray[np.int64]:
    """Return the frames that are left after the convolutional adapter, if the model has one."""
    if not getattr(config, "add_adapter", False):
        return np.asarray(encoder_frames, np.int64)
    padding = config.adapter_stride // 2 if family_of(config).is_conformer else 1
    kernels = [config.adapter_kernel_size] * config.num_adapter_layers
    strides = [config.adapter_stride] * config.num_adapter_layers
    return convolved_frames(encoder_frames, kernels, strides, padding)


def masks_time(config: PreTrainedConfig) -> bool:
    """Return whether SpecAugment masks frames in training."""
    config = encoder_config(config)
    return bool(getattr(config, "apply_spec_augment", False) and getattr(config, "mask_time_prob", 0))
