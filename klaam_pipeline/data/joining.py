"""Joining some training clips end to end, so that a model hears one sentence end and the next begin.

A model that has heard only single sentences writes no space between two. The same clips are joined in every
pass and under every seed, so that the layer cache holds each example once.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.config.data_settings import BatchSettings
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.clip_set import ClipSet, Joins
from klaam_pipeline.data.packing import pack_windows
from klaam_pipeline.data.targets import FrameCounter, target_kind
from klaam_pipeline.frames import DecoderWindow, ctc_frames_needed

_MAX_JOINED_SECONDS = 20.0
_SPARE_FRAMES = 2  # for the space between two texts, and for rounding


def join_clips(
    corpora: Sequence[ClipSet],
    recipe: Recipe,
    count_frames: FrameCounter,
    window: DecoderWindow | None = None,
) -> list[ClipSet]:
    """Return the corpora with about `join_share` of their clips joined to the clip before, or in windows.

    A run that streams has no fixed neighbours, and its loader joins the clips of a batch instead.
    """
    if any(corpus.is_streamed for corpus in corpora):
        return list(corpora)
    if window:
        return [pack_windows(corpus, number, recipe, window) for number, corpus in enumerate(corpora)]
    if not joins_clips(recipe):
        return list(corpora)
    return [_join(corpus, recipe, count_frames) for corpus in corpora]


def joins_clips(settings: BatchSettings) -> bool:
    return bool(settings.join_share) and not target_kind(settings).are_classes


def max_joined_seconds(settings: BatchSettings) -> float:
    """Return the length that joined clips may reach."""
    limit = settings.max_seconds or _MAX_JOINED_SECONDS
    return limit if settings.batch_seconds == "auto" else min(limit, settings.batch_seconds)


def _join(corpus: ClipSet, settings: BatchSettings, count_frames: FrameCounter) -> ClipSet:
    order = pc.sort_indices(corpus.array("speaker")).to_numpy().astype(np.intp)  # the sort is stable
    starts = np.array(_find_starts(corpus, order.tolist(), settings, count_frames))
    edges = np.append(starts, len(order))
    texts = [corpus.targets[row] for row in order.tolist()]
    max_speeds = np.broadcast_to(corpus.max_speeds, corpus.seconds.shape)
    return replace(
        corpus.select(order[starts]),
        seconds=np.add.reduceat(corpus.seconds[order], starts),
        targets=[" ".join(texts[start:end]) for start, end in zip(starts, edges[1:], strict=True)],
        max_speeds=np.minimum.reduceat(max_speeds[order], starts),
        joins=Joins(corpus=corpus, rows=order, edges=edges),
    )


def _find_starts(
    corpus: ClipSet, order: list[int], settings: BatchSettings, count_frames: FrameCounter
) -> list[int]:
    """Return the places in `order` at which an example begins."""
    limit = max_joined_seconds(settings)
    ids = corpus.column("id")
    seconds = corpus.seconds.tolist()
    frames = count_frames((corpus.seconds * SAMPLE_RATE / corpus.max_speeds).astype(np.int64)).tolist()

    def has_spare_frames(row: int) -> bool:
        spare = frames[row] - _SPARE_FRAMES
        text = corpus.targets[row]
        return spare >= 2 * len(text) or spare >= ctc_frames_needed(text)

    starts = []
    length = limit
    for place, row in enumerate(order):
        # A hash of the id decides, so that adding or dropping a clip changes only its neighbours.
        is_drawn = zlib.crc32(ids[row].encode()) < settings.join_share * 2**32
        if is_drawn and length + seconds[row] < limit and has_spare_frames(row):
            length += seconds[row]
        else:
            starts.append(place)
            length = seconds[row]
    return starts
