"""Check before step 1 that batch_seconds fits in memory, or find the largest that does."""

import logging
import math
from collections.abc import Callable
from typing import Literal

from accelerate.utils import gather_object

from klaam_pipeline.errors import OutOfMemoryError
from klaam_pipeline.training.runtime.memory_probe import MemoryProbe

logger = logging.getLogger(__name__)

_MAX_TRIED_SECONDS = 1300.0  # beyond it, wav2vec2's first convolution has over 2^31 outputs
_MARGIN = 0.9  # the share of what fits that is used; changing shapes fragment the memory
_MAX_AUTO_SECONDS = _MAX_TRIED_SECONDS * _MARGIN
_SEARCH_PRECISION = 1.03  # the ratio of the bounds at which the search ends


def find_batch_seconds(
    requested: float | Literal["auto"], probe: MemoryProbe, *, longest_clip: float, max_useful: float
) -> float:
    """Return `requested` if it fits on every rank, and otherwise raise OutOfMemoryError.

    For auto, return the most that fits with a margin, from `longest_clip` up to `max_useful` seconds.
    """
    target = max(min(max_useful, _MAX_AUTO_SECONDS), longest_clip) if requested == "auto" else requested
    with probe.worst_case_model():
        measured = _measure(probe.fits, target, min(longest_clip, target))
    ranks = gather_object([measured])
    fits_on_all_ranks = all(fits for fits, _ in ranks)
    safe_seconds = min(seconds for _, seconds in ranks)
    if not safe_seconds:
        raise OutOfMemoryError(
            f"{probe.device}: has too little memory for the model and the longest clip; lower max_seconds, "
            "or use --gradient_checkpointing, freeze_layers or a smaller model"
        )

    advised = math.ceil(safe_seconds)
    if requested == "auto":
        logger.info("batch_seconds is %g, which fits in the memory of %s", advised, probe.device)
        return float(advised)
    if not fits_on_all_ranks:
        raise OutOfMemoryError(
            f"{probe.device}: has too little memory for batch_seconds {requested:g}; give --batch_seconds "
            f"{advised:g}, with {math.ceil(requested / advised)} times the gradient_accumulation_steps to "
            "keep a step as large, or use --gradient_checkpointing"
        )
    if safe_seconds < requested:
        logger.warning(
            "%s: batch_seconds %g only just fits, and may run out of memory later; %g leaves a margin",
            probe.device,
            requested,
            advised,
        )
    return float(requested)


def _measure(fits: Callable[[float], bool], target: float, minimum: float) -> tuple[bool, float]:
    """Return whether `target` fits, and the most seconds up to it that leave a margin.

    Those are at least `minimum`, or 0 if not even that fits.
    """
    target_with_margin = min(target / _MARGIN, max(target, _MAX_TRIED_SECONDS))
    if fits(target_with_margin):
        return True, target
    if fits(target):
        return True, max(math.floor(target * _MARGIN), minimum)
    if not fits(minimum):
        return False, 0
    largest = _bisect(fits, minimum, target)
    return False, max(math.floor(largest * _MARGIN), minimum)


def _bisect(fits: Callable[[float], bool], low: float, high: float) -> float:
    """Return about the most seconds that fit, where `low` fits and `high` does not."""
    while high > _SEARCH_PRECISION * low:
        middle = math.sqrt(low * high)
        if fits(middle):
            low = middle
        else:
            high = middle
    return low
