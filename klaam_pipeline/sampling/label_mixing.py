"""Batches for a classifier, each of which holds several classes.

Bucketing alone would give a batch one class wherever a class has its own corpus or its own clip lengths.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline.sampling.bucketing import MAX_JITTER, Lengths, Rows, fill_batches

Labels = NDArray[np.integer]

_JITTER = MAX_JITTER / 2


def mixed_batches(
    lengths: Lengths,
    labels: Labels,
    batch_seconds: float,
    rng: np.random.Generator,
    *,
    max_clips: int | None,
    group_by_length: bool,
) -> Iterator[Rows]:
    """Yield each of these clips once, in batches in which the classes have about their overall shares.

    Each class's longest clips go with the other classes' longest, which keeps padding low.
    """
    sort_keys = rng.random(len(lengths))
    if group_by_length:
        sort_keys = _JITTER * sort_keys - np.log(lengths)
    order = _spread_classes(sort_keys.argsort(), labels, rng)
    max_clips = max_clips or len(lengths)
    edges = fill_batches(lengths[order], batch_seconds, max_clips)
    _even_out_last_batches(edges, lengths[order], batch_seconds)
    spans = list(pairwise(edges))
    for index in rng.permutation(len(spans)):
        start, end = spans[index]
        yield order[start:end]


def _spread_classes(order: Rows, labels: Labels, rng: np.random.Generator) -> Rows:
    """Interleave the classes evenly, each in its given order."""
    by_class = order[labels[order].argsort(kind="stable")]
    _, counts = np.unique(labels, return_counts=True)
    classes = np.split(by_class, counts.cumsum()[:-1])
    largest = classes.pop(int(counts.argmax()))
    if not classes:
        return largest
    # The others are spread as one, so that the largest class has no longer runs than it must.
    others = _interleave(classes, rng.random(len(classes)))
    return _interleave([largest, others], np.full(2, 0.5))


def _interleave(sequences: list[Rows], phases: NDArray[np.float64]) -> Rows:
    positions = [
        (np.arange(len(rows)) + phase) / len(rows) for rows, phase in zip(sequences, phases, strict=True)
    ]
    return np.concatenate(sequences)[np.concatenate(positions).argsort(kind="stable")]


def _even_out_last_batches(edges: list[int], lengths: Lengths, batch_seconds: float) -> None:
    """Move clips toward a last batch that is too small to mix, for as long as that evens the sizes out."""
    for index in range(len(edges) - 2, 0, -1):
        before, end = edges[index - 1], edges[index + 1]
        while end - edges[index] + 1 < edges[index] - before:
            widened = lengths[edges[index] - 1 : end]
            if widened.max() * len(widened) > batch_seconds:
                break
            edges[index] -= 1
        if edges[index] - before > 2:  # it has not become too small itself
            return
