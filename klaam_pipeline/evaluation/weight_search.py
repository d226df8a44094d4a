"""Search for a language model's weights, and keep the untuned ones unless the gain is beyond noise.

Of dozens of weights, the best always looks good on the clips that chose it. So it is chosen on some clips,
and must then beat the untuned weights on the others.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline import terminal
from klaam_pipeline.inference.lm_weights import LMWeights, search_weights
from klaam_pipeline.scoring import bootstrap, edits
from klaam_pipeline.scoring.protocols import ScoringRules

logger = logging.getLogger(__name__)

MAX_SEARCH_SECONDS = 480  # of audio, which the search decodes about 50 times
MIN_CLIPS = 20  # a bootstrap over fewer than half as many cannot be believed


@dataclass(frozen=True, kw_only=True)
class TuningClip:
    """A clip that can be decoded again and again without the acoustic model."""

    corpus: str
    seconds: float
    reference: str
    decode: Callable[[LMWeights], str]


def choose_weights(clips: Sequence[TuningClip], rules: ScoringRules) -> LMWeights:
    """Return tuned weights if they are better beyond noise and harm no corpus, and else the untuned ones."""
    untuned = LMWeights()
    if len(clips) < MIN_CLIPS:
        return untuned
    stride = max(math.ceil(sum(clip.seconds for clip in clips) / MAX_SEARCH_SECONDS), 2)
    searched = clips[::stride]
    held_out = [clip for index, clip in enumerate(clips) if index % stride]
    before = _count_errors(held_out, untuned, rules)
    if not _is_sure_gain(before, np.zeros_like(before)):  # not even a perfect result would be
        return untuned

    seconds = sum(clip.seconds for clip in searched)
    logger.info("Searching for the language model's weights on %s of audio", terminal.duration(seconds))

    def total_errors(weights: LMWeights) -> tuple[int, int]:
        word_errors, character_errors = _count_errors(searched, weights, rules).sum(axis=0).tolist()
        return word_errors, character_errors

    best = search_weights(total_errors)
    after = _count_errors(held_out, best, rules)
    corpora = np.array([clip.corpus for clip in held_out])
    added_errors = after[:, 0] - before[:, 0]
    harms_a_corpus = any(added_errors[corpora == corpus].sum() > 0 for corpus in set(corpora))
    return best if _is_sure_gain(before, after) and not harms_a_corpus else untuned


def _count_errors(clips: Sequence[TuningClip], weights: LMWeights, rules: ScoringRules) -> NDArray[np.int64]:
    """Return each clip's word errors, and the character errors that break ties."""
    counts = []
    for clip in clips:
        reference = rules(clip.reference)
        hypothesis = rules(clip.decode(weights))
        words = edits.count_words(edits.align_words(reference, hypothesis))
        counts.append((words.errors, edits.count_characters(reference, hypothesis).errors))
    return np.array(counts, np.int64)


def _is_sure_gain(before: NDArray[np.int64], after: NDArray[np.int64]) -> bool:
    """Return whether a paired bootstrap's 95% interval of the change in word errors lies below zero."""
    changes = after[:, 0] - before[:, 0]
    totals = np.array([weights @ changes for weights in bootstrap.resampled_weights(len(changes))])
    return bootstrap.interval(totals)[1] < 0
