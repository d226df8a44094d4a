"""Covering a clip with windows of one length, as a classifier scores it."""

import numpy as np
from numpy.typing import NDArray

Counts = NDArray[np.int64]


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
