"""Counting frames and windows: those that convolutions give, that CTC needs, and that cover a clip."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

# wav2vec2's standard feature encoder, seen as one convolution: a 25 ms window every 20 ms.
_WINDOW_SAMPLES = 400
_HOP_SAMPLES = 320
WHISPER_FRAME_SECONDS = 0.02  # of its encoder, and from one timestamp token to the next
_CLIP_TIMESTAMPS = 2  # tokens, for a clip's start and its end
_FRAMING_TOKENS = 5  # Whisper's start, language, task, choice of timestamps and end

Length = TypeVar("Length", bound=Any)  # an int, a numpy array or a torch tensor
Counts = NDArray[np.int64]


def convolved_length(length: Length, kernel: int, stride: int, padding: int = 0) -> Length:
    """Return the output length of one convolution. Too short an input gives 0 or less.

    A tensor of lengths stays on its device.
    """
    return (length + 2 * padding - kernel) // stride + 1


def convolved_frames(
    lengths: ArrayLike, kernels: Sequence[int], strides: Sequence[int], padding: int = 0
) -> NDArray[np.int64]:
    """Return the output length of a stack of convolutions for each input length. Too short an input has 0."""
    frames = np.asarray(lengths, np.int64)
    for kernel, stride in zip(kernels, strides, strict=True):
        convolved = convolved_length(frames, kernel, stride, padding)
        frames = np.where(frames > 0, np.maximum(convolved, 0), 0)
    return frames


def wav2vec2_frames(samples: ArrayLike) -> NDArray[np.int64]:
    """Return the frames of a standard wav2vec2 for each number of samples, without loading a model."""
    return convolved_frames(samples, [_WINDOW_SAMPLES], [_HOP_SAMPLES])


def w2v_bert_frames(samples: ArrayLike) -> NDArray[np.int64]:
    """Return the frames of w2v-BERT's layers, each of which stacks two filterbank frames."""
    return convolved_frames(samples, [_WINDOW_SAMPLES], [_HOP_SAMPLES // 2]) // 2


def ctc_frames_needed(labels: Sequence[object]) -> int:
    """Return the fewest frames that can emit `labels`: one each, and a blank between two that are equal."""
    return len(labels) + sum(first == second for first, second in pairwise(labels))


def count_windows(samples: Counts, window: int) -> Counts:
    return np.maximum(-(-samples // window), 1)


def place_windows(samples: Counts, window: int) -> tuple[Counts, Counts, NDArray[np.float64]]:
    """Return each window's clip, first sample and weight. A clip's weights add up to 1.

    The last window ends with the clip, and so overlaps the one before it. It weighs as much as it adds.
    """
    counts = count_windows(samples, window)
    clips = np.repeat(np.arange(len(samples)), counts)
    index_in_clip = np.arange(len(clips)) - (counts.cumsum() - counts)[clips]
    lengths = np.maximum(samples[clips], 1)
    starts = np.minimum(index_in_clip * window, np.maximum(lengths - window, 0))
    weights = np.minimum(lengths - index_in_clip * window, window) / lengths
    return clips, starts, weights


@dataclass(frozen=True, kw_only=True)
class DecoderWindow:
    """The most that a model with a decoder, such as Whisper, hears and writes at once."""

    seconds: float
    samples: int
    positions: int  # of the decoder
    count_tokens: Callable[[str], int]

    @property
    def text_tokens(self) -> int:
        """The positions that are left for text and timestamps."""
        return self.positions - _FRAMING_TOKENS

    def count_timed_tokens(self, text: str) -> int:
        """Return the tokens of a clip's text, with a timestamp at each end."""
        return self.count_tokens(text) + _CLIP_TIMESTAMPS

    def has_room_for(self, text: str) -> bool:
        """Return whether a clip's text fits in the decoder, with its timestamps."""
        most_tokens = len(f" {text}".encode())  # a token is at least a byte, so few texts need tokenising
        room = self.text_tokens - _CLIP_TIMESTAMPS
        return most_tokens <= room or self.count_tokens(text) <= room
