"""The faults of a transcript that keep a clip from training a recogniser."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import repeat

import numpy as np

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.characters import count_characters, is_latin
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.selection import text_edits
from klaam_pipeline.frames import ctc_frames_needed
from klaam_pipeline.sampling.bucketing import Lengths
from klaam_pipeline.sampling.windows import Counts
from klaam_pipeline.text.marks import has_unclear_speech, strip_marks
from klaam_pipeline.text.normalization import PROFILES, is_bare_number, is_foreign

logger = logging.getLogger(__name__)

FrameCounter = Callable[[Counts], Counts]  # samples to output frames
Fault = tuple[str, str]  # a reason and a message

_DIGIT = re.compile(r"\d")


def text_faults(corpus: ClipSet, recipe: Recipe, count_frames: FrameCounter) -> Iterable[Fault | None]:
    """Return the first fault of each clip's transcript, if it has one."""
    frame_counts = _frame_counts(corpus.seconds, count_frames)
    clips = zip(corpus.targets, frame_counts, _written_faults(corpus, recipe), strict=True)
    return (written_fault or _text_fault(text, frames) for text, frames, written_fault in clips)


def _written_faults(corpus: ClipSet, recipe: Recipe) -> Iterable[Fault | None]:
    """Yield the faults that normalising may have hidden, such as those that the drop_ keys name."""
    spells_numbers = PROFILES[recipe.normalization].as_spoken
    if not (spells_numbers or recipe.drop_unclear or recipe.drop_digits or recipe.drop_latin):
        yield from repeat(None, len(corpus.targets))
        return

    @cache
    def is_foreign_corpus() -> bool:
        return 2 * sum(map(is_foreign, corpus.targets)) > len(corpus.targets)

    written_texts = map(text_edits(recipe).replace, corpus.values("text"))
    for written, normalized in zip(written_texts, corpus.targets, strict=True):
        if spells_numbers and is_bare_number(written) and is_foreign_corpus():
            yield "bare_number", "is only a number, which would be spelt in Arabic; write it in words"
        else:
            yield _written_fault(written, normalized, recipe)


def _written_fault(written: str, normalized: str, recipe: Recipe) -> Fault | None:
    if recipe.drop_unclear and has_unclear_speech(written):
        return "unclear", "has a mark for unclear speech, and drop_unclear is set"
    if recipe.drop_digits and _DIGIT.search(written) and _DIGIT.search(strip_marks(written)):
        return "digits", "has digits, and drop_digits is set"
    if recipe.drop_latin and any(map(is_latin, set(normalized))):
        return "latin", "has Latin letters, and drop_latin is set"
    return None


def add_rare_character_faults(
    corpora: Sequence[ClipSet], faults_by_corpus: list[list[Fault | None]], min_count: int
) -> None:
    """Leave out clips until no character of those that remain is rare. Each makes its others rarer."""
    while True:
        remaining = [
            (faults, row, text)
            for corpus, faults in zip(corpora, faults_by_corpus, strict=True)
            for row, text in enumerate(corpus.targets)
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


def _can_align(text: str, frames: int) -> bool:
    # No text needs more than two frames a character, so the first test spares most clips the exact count.
    return frames >= 2 * len(text) or frames >= ctc_frames_needed(text)


def _frame_counts(seconds: Lengths, count_frames: FrameCounter, speed: float = 1.0) -> Iterable[int]:
    samples = np.rint(seconds * SAMPLE_RATE) / speed
    return map(int, count_frames(samples.astype(np.int64)))


def find_max_speeds(corpus: ClipSet, speeds: Sequence[float], count_frames: FrameCounter) -> Lengths | float:
    """Return for each clip the highest of `speeds` that leaves CTC enough frames for its text."""
    if max(speeds, default=1) <= 1:
        return 1.0
    max_speeds = np.ones(len(corpus.seconds))
    for speed in sorted(speed for speed in speeds if speed > 1):
        frame_counts = _frame_counts(corpus.seconds, count_frames, speed)
        is_alignable = list(map(_can_align, corpus.targets, frame_counts))
        max_speeds[is_alignable] = speed
    limited = np.count_nonzero(max_speeds < max(speeds, default=1))
    if limited:
        logger.info(
            "%s: %d clips keep their own speed where a faster one would leave too few frames for their text",
            corpus.name,
            limited,
        )
    return max_speeds


def _text_fault(text: str, frames: int) -> Fault | None:
    if not text:
        return "no_text", "has no words once normalised; check its transcript"
    if not _can_align(text, frames):
        message = (
            f"has {frames} frames, and CTC needs {ctc_frames_needed(text)} for its text; check its times"
        )
        return "unalignable", message
    return None
