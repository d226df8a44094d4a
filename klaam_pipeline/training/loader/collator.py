"""Padding decoded clips or cached frames into a batch, for the forward pass of `install_forward`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from klaam_pipeline.audio import Samples
from klaam_pipeline.data.readers import Target
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.training.loader.layer_cache import STORED_DTYPE

# The tensors are features, labels and any time_mask. lengths, token_counts, unalignable and CTC's frames are
# lists, which stay on the host. With first_layer above 0, the features are cached frames.
Batch = dict[str, Any]


class Collator(ABC):
    """A task's collation. It holds no weights, so loader workers can copy it."""

    def __init__(self, featurizer: Featurizer) -> None:
        self.featurizer = featurizer

    def __call__(self, examples: Sequence[tuple[Samples, Target]]) -> Batch:
        """Collate pairs of a clip and its target."""
        clips, targets = zip(*examples, strict=True)
        features, lengths = self.featurizer(clips)
        encoded = self.encode([len(clip) for clip in clips], targets)
        return {"features": features, "lengths": lengths, "first_layer": 0, **encoded}

    def of_cached(
        self, cached: list[Tensor], samples: Sequence[int], targets: Sequence[Target], layers: int
    ) -> Batch:
        """Collate the cached output of the lowest `layers`. `samples` holds the length of each clip."""
        features = pad_sequence(cached, batch_first=True)
        lengths = [len(frames) for frames in cached]
        return {
            "features": features,
            "lengths": lengths,
            "first_layer": layers,
            **self.encode(samples, targets),
        }

    def zero_frames(self, samples: int) -> Tensor:
        """Return zeros in the shape of a clip's cached frames."""
        frames = self.featurizer.count_encoder_frames(max(samples, self.featurizer.min_samples))
        return torch.zeros(int(frames), self.featurizer.config.hidden_size, dtype=STORED_DTYPE)

    def costliest_target(self, characters: int, frames: int) -> Target:
        """Return a target that needs as much memory as any of so many characters, for so many frames."""
        return "a" * min(characters, frames)

    @abstractmethod
    def encode(self, samples: Sequence[int], targets: Sequence[Any]) -> Batch:
        """Return what the loss needs besides the logits. A stand-in clip may have any target."""
