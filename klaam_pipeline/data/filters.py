"""Leaving out the clips that cannot be trained on."""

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
from klaam_pipeline.run_layout import LEFT_OUT_NAME
from klaam_pipeline.sampling.bucketing import Lengths

logger = logging.getLogger(__name__)

Counts = NDArray[np.int64]
FrameCounter = Callable[[Counts], Counts]  # samples to output frames
_Fault = tuple[str, str]  # a reason and a message

_MAX_NAMED = 10  # clips in a warning


@dataclass(frozen=True, kw_only=True)
class LeftOut:
    """A clip that is not trained on, and why."""

    corpus: str
    id: str
    reason: str
    message: str


def select_trainable(
    corpora: Sequence[ClipSet], recipe: Recipe, count_frames: FrameCounter
) -> tuple[list[ClipSet], list[LeftOut]]:
    """Return the corpora without the clips that cannot be trained on, and a list of those clips."""
    kept = []
    all_left_out = []
    for corpus in corpora:
        faults = _find_faults(corpus, recipe, count_frames)
        rows = [row for row, fault in enumerate(faults) if not fault]
        if len(rows) < len(faults):
            left_out = _list_left_out(corpus, faults)
            if not rows:
                first = left_out[0]
                raise InputError(
                    f"{corpus.name}: no clip can be trained on; the first, {first.id}, {first.message}"
                )
            _warn_left_out(left_out)
            all_left_out += left_out
            corpus = corpus.select(rows)
        kept.append(_limit_speeds(corpus, recipe.speed_perturbation or (), count_frames))
    return kept, all_left_out


def _find_faults(corpus: ClipSet, recipe: Recipe, count_frames: FrameCounter) -> list[_Fault | None]:
    """Return each clip's first fault, if it has one."""
    # A prepared folder was cut to its bounds already. Only bounds that the recipe sets narrow them.
    bounds = Bounds(0, LONGEST_CLIP_SECONDS).overridden(recipe.min_seconds, recipe.max_seconds)
    frame_counts = _frame_counts(corpus.seconds, count_frames)
    score_faults = _score_faults(corpus, recipe.min_align_score)
    clips = zip(corpus.seconds.tolist(), corpus.texts, frame_counts, score_faults, strict=True)
    return [
        bounds.fault(seconds) or _text_fault(text, frames) or score_fault
        for seconds, text, frames, score_fault in clips
    ]


def _list_left_out(corpus: ClipSet, faults: Sequence[_Fault | None]) -> list[LeftOut]:
    left_out = []
    for clip_id, fault in zip(corpus.clips["id"][:], faults, strict=True):
        if fault:
            reason, message = fault
            left_out.append(LeftOut(corpus=corpus.name, id=clip_id, reason=str(reason), message=message))
    return left_out


def _can_align(text: str, frames: int) -> bool:
    # No text needs more than two frames a character, so the first test spares most clips the exact count.
    return frames >= 2 * len(text) or frames >= ctc_frames_needed(text)


def _frame_counts(seconds: Lengths, count_frames: FrameCounter, speed: float = 1.0) -> list[int]:
    samples = np.rint(seconds * SAMPLE_RATE) / speed
    return count_frames(samples.astype(np.int64)).tolist()


def _limit_speeds(corpus: ClipSet, speeds: Sequence[float], count_frames: FrameCounter) -> ClipSet:
    """Give each clip the highest of `speeds` that leaves CTC enough frames for its text."""
    max_speeds = np.ones(len(corpus.seconds))
    for speed in sorted(speed for speed in speeds if speed > 1):
        frame_counts = _frame_counts(corpus.seconds, count_frames, speed)
        is_alignable = list(map(_can_align, corpus.texts, frame_counts))
        max_speeds[is_alignable] = speed
    limited = np.count_nonzero(max_speeds < max(speeds, default=1))
    if limited:
        logger.info(
            "%s: %d clips keep their own speed where a faster one would leave too few frames for their text",
            corpus.name,
            limited,
        )
    return replace(corpus, max_speeds=max_speeds)


def _score_faults(corpus: ClipSet, min_score: float | None) -> Sequence[_Fault | None]:
    if min_score and SCORE_COLUMN in corpus.clips.column_names:
        return [
            ("misaligned", describe_low_score(score, min_score)) if score < min_score else None
            for score in corpus.clips[SCORE_COLUMN][:]
        ]
    if min_score:
        logger.warning("%s: has no scores for min_align_score; prepare it with --align_model", corpus.name)
    return [None] * len(corpus.texts)


def _text_fault(text: str, frames: int) -> _Fault | None:
    if not text:
        return "no_text", "has no words once normalised; check its transcript"
    if not _can_align(text, frames):
        message = (
            f"has {frames} frames, and CTC needs {ctc_frames_needed(text)} for its text; check its times"
        )
        return "unalignable", message
    return None


def _warn_left_out(left_out: list[LeftOut]) -> None:
    counts = Counter(clip.reason for clip in left_out)
    reasons = ", ".join(f"{reason}: {count:,}" for reason, count in counts.items())
    lines = [f"{left_out[0].corpus}: clips left out of training ({reasons})"]
    lines += [f"  {clip.id} {clip.message}" for clip in left_out[:_MAX_NAMED]]
    if len(left_out) > _MAX_NAMED:
        lines.append(f"  and {len(left_out) - _MAX_NAMED:,} more; a run lists all in {LEFT_OUT_NAME}")
    logger.warning("%s", "\n".join(lines))
