"""Leaving out the clips that cannot be learnt from."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.clips.model_pass import describe_low_score
from klaam_pipeline.clips.schema import SCORE_COLUMN
from klaam_pipeline.clips.slicing import LONGEST_CLIP_SECONDS, Bounds
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.errors import InputError
from klaam_pipeline.frames import ctc_frames_needed
from klaam_pipeline.sampling.bucketing import Lengths

logger = logging.getLogger(__name__)

Counts = NDArray[np.int64]
FrameCounter = Callable[[Counts], Counts]  # samples to output frames


@dataclass(frozen=True)
class LeftOut:
    corpus: str
    id: str
    reason: str
    message: str


def select_trainable(
    corpora: Sequence[ClipSet], recipe: Recipe, count_frames: FrameCounter
) -> tuple[list[ClipSet], list[LeftOut]]:
    """The corpora without the clips that cannot be learnt from, and an account of those."""
    # A prepared folder has bounds of its own, which only the recipe's explicit ones narrow.
    bounds = Bounds(0, LONGEST_CLIP_SECONDS).overridden(recipe.min_seconds, recipe.max_seconds)
    kept, left_out = [], []
    for corpus in corpora:
        frames = _frames(corpus.seconds, count_frames)
        faults = [
            bounds.fault(seconds) or _text_fault(text, count) or misfit
            for seconds, text, count, misfit in zip(
                corpus.seconds.tolist(),
                corpus.texts,
                frames,
                _misfits(corpus, recipe.min_align_score),
                strict=True,
            )
        ]
        rows = [row for row, fault in enumerate(faults) if not fault]
        if len(rows) < len(faults):
            ids = corpus.clips["id"][:]
            own = [LeftOut(corpus.name, id, str(f[0]), f[1]) for id, f in zip(ids, faults, strict=True) if f]
            if not rows:
                raise InputError(
                    f"{corpus.name}: no clip can be trained on; the first, {own[0].id}, {own[0].message}"
                )
            _report(own)
            left_out += own
            corpus = corpus.select(rows)
        kept.append(_limit_speeds(corpus, recipe.speed_perturbation or (), count_frames))
    return kept, left_out


def _can_align(text: str, frames: int) -> bool:
    return frames >= 2 * len(text) or frames >= ctc_frames_needed(text)  # the first test spares the count


def _frames(seconds: Lengths, count_frames: FrameCounter, speed: float = 1.0) -> list[int]:
    return count_frames((np.rint(seconds * SAMPLE_RATE) / speed).astype(np.int64)).tolist()


def _limit_speeds(corpus: ClipSet, speeds: Sequence[float], count_frames: FrameCounter) -> ClipSet:
    fastest = np.ones(len(corpus.seconds))
    for speed in sorted(speed for speed in speeds if speed > 1):
        fastest[list(map(_can_align, corpus.texts, _frames(corpus.seconds, count_frames, speed)))] = speed
    if held := int((fastest < max(speeds, default=1)).sum()):
        logger.info(
            "%s: %d clips keep their own speed where a faster one would leave too few frames for their text",
            corpus.name,
            held,
        )
    return replace(corpus, fastest=fastest)


def _misfits(corpus: ClipSet, least: float | None) -> list[tuple[str, str] | None]:
    if least and SCORE_COLUMN in corpus.clips.column_names:
        scores = corpus.clips[SCORE_COLUMN][:]
        return [
            ("misaligned", describe_low_score(score, least)) if score < least else None for score in scores
        ]
    if least:
        logger.warning("%s: has no scores for min_align_score; prepare it with --align_model", corpus.name)
    return [None] * len(corpus.texts)


def _text_fault(text: str, frames: int) -> tuple[str, str] | None:
    if not text:
        return "no_text", "has no words once normalised; check its transcript"
    if not _can_align(text, frames):
        needs = f"has {frames} frames, and CTC needs {ctc_frames_needed(text)} for its text"
        return "unalignable", f"{needs}; check its times"
    return None


def _report(left_out: list[LeftOut], named: int = 10) -> None:
    reasons = ", ".join(
        f"{reason}: {count:,}" for reason, count in Counter(c.reason for c in left_out).items()
    )
    lines = [f"{left_out[0].corpus}: clips left out of training ({reasons})"]
    lines += [f"  {clip.id} {clip.message}" for clip in left_out[:named]]
    if len(left_out) > named:
        lines.append(f"  and {len(left_out) - named:,} more; a run lists all in left_out.jsonl")
    logger.warning("%s", "\n".join(lines))
