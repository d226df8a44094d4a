"""Leaving out the clips that cannot be trained on."""

import logging
import re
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
from klaam_pipeline.data.characters import count_characters, is_latin
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.load import text_edits
from klaam_pipeline.errors import InputError
from klaam_pipeline.frames import ctc_frames_needed
from klaam_pipeline.run_layout import LEFT_OUT_NAME
from klaam_pipeline.sampling.bucketing import Lengths
from klaam_pipeline.text.marks import has_unclear_speech, strip_marks

logger = logging.getLogger(__name__)

Counts = NDArray[np.int64]
FrameCounter = Callable[[Counts], Counts]  # samples to output frames
_Fault = tuple[str, str]  # a reason and a message

_MAX_NAMED = 10  # clips in a warning
_DIGIT = re.compile(r"\d")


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
    faults_by_corpus = [_find_faults(corpus, recipe, count_frames) for corpus in corpora]
    if recipe.min_char_count:
        _add_rare_character_faults(corpora, faults_by_corpus, recipe.min_char_count)
    for corpus, faults in zip(corpora, faults_by_corpus, strict=True):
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
    written_faults = _written_faults(corpus, recipe)
    clips = zip(
        corpus.seconds.tolist(), corpus.texts, frame_counts, score_faults, written_faults, strict=True
    )
    return [
        bounds.fault(seconds) or written_fault or _text_fault(text, frames) or score_fault
        for seconds, text, frames, score_fault, written_fault in clips
    ]


def _written_faults(corpus: ClipSet, recipe: Recipe) -> Sequence[_Fault | None]:
    """Return the faults that the recipe's drop_ keys name. Normalising may have hidden them."""
    if not (recipe.drop_unclear or recipe.drop_digits or recipe.drop_latin):
        return [None] * len(corpus.texts)
    edits = text_edits(recipe)
    written_texts = map(edits.replace, corpus.clips["text"][:])
    return [_written_fault(*texts, recipe) for texts in zip(written_texts, corpus.texts, strict=True)]


def _written_fault(written: str, normalized: str, recipe: Recipe) -> _Fault | None:
    if recipe.drop_unclear and has_unclear_speech(written):
        return "unclear", "has a mark for unclear speech, and drop_unclear is set"
    if recipe.drop_digits and _DIGIT.search(written) and _DIGIT.search(strip_marks(written)):
        return "digits", "has digits, and drop_digits is set"
    if recipe.drop_latin and any(map(is_latin, set(normalized))):
        return "latin", "has Latin letters, and drop_latin is set"
    return None


def _add_rare_character_faults(
    corpora: Sequence[ClipSet], faults_by_corpus: list[list[_Fault | None]], min_count: int
) -> None:
    """Leave out clips until no character of those that remain is rare. Each makes its others rarer."""
    while True:
        remaining = [
            (faults, row, text)
            for corpus, faults in zip(corpora, faults_by_corpus, strict=True)
            for row, text in enumerate(corpus.texts)
            if not faults[row]
        ]
        counts = count_characters(text for _, _, text in remaining)
        rare = {character for character, count in counts.items() if count < min_count}
        if not rare:
            return
        for faults, row, text in remaining:
            if not rare.isdisjoint(text):
                character = min(rare.intersection(text))
                message = (
                    f"has {character!r}, seen {counts[character]} times, under min_char_count ({min_count})"
                )
                faults[row] = ("rare_character", message)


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
