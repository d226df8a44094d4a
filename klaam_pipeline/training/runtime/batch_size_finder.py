"""Check before step 1 that batch_seconds fits in memory, or find the largest that does."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from accelerate.utils import gather_object
from transformers import TrainingArguments

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.config.stages import Stages
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.plan import longest_seconds
from klaam_pipeline.errors import OutOfMemoryError
from klaam_pipeline.modeling.families import parts_of
from klaam_pipeline.sampling.bucketing import require_room
from klaam_pipeline.training.runtime.memory_probe import MemoryProbe, Workload
from klaam_pipeline.training.tasks.task import Task

logger = logging.getLogger(__name__)

_MAX_TRIED_SECONDS = 1300.0  # beyond it, wav2vec2's first convolution has over 2^31 outputs
_MARGIN = 0.9  # the share of what fits that is used; changing shapes fragment the memory
_MAX_AUTO_SECONDS = _MAX_TRIED_SECONDS * _MARGIN
_SEARCH_PRECISION = 1.03  # the ratio of the bounds at which the search ends


def fit_to_memory(
    recipe: Recipe,
    args: TrainingArguments,
    task: Task,
    train: Sequence[ClipSet],
    evaluation: Sequence[ClipSet],
    *,
    can_change: bool,
) -> Recipe:
    """Return the recipe with a batch_seconds whose worst batches fit, or else raise OutOfMemoryError.

    With `can_change`, a default batch that is too large is divided, and the step keeps its audio.
    """
    longest = longest_seconds(train, recipe)
    if recipe.batch_seconds != "auto":
        require_room(recipe.batch_seconds, longest)
    stages = Stages.of(recipe, len(parts_of(task.model).layers))
    training = Workload.of(
        train,
        max_clips=recipe.training_arguments.get("per_device_train_batch_size"),
        is_training=True,
        slowest_speed=1.0 if task.window else min(recipe.speed_perturbation or [1.0]),
        cached_layers=stages.cached_at(stages.adapter_steps),  # the second stage needs the most
        longest=longest,
    )
    longest_played = float(training.lengths[-1])
    if task.window and recipe.streams_any:  # clips of over half a window have one each
        training = replace(training, lengths=np.full_like(training.lengths, task.window.seconds / 2))
    workloads = []
    if args.do_train or not evaluation:
        workloads.append(training)
    if evaluation:
        max_clips = recipe.training_arguments.get("per_device_eval_batch_size")
        workloads.append(Workload.of(evaluation, max_clips=max_clips, is_training=False))
    probe = MemoryProbe(task, workloads, args)
    if can_change and recipe.batch_seconds != "auto":
        can_accumulate = "gradient_accumulation_steps" not in recipe.given
        seconds, parts = divide_batch(
            recipe.batch_seconds, probe, longest_clip=longest_played, can_accumulate=can_accumulate
        )
        if task.window and seconds < recipe.batch_seconds:  # a part of a window is of no use
            seconds = max(seconds // task.window.seconds, 1) * task.window.seconds
            parts = round(recipe.batch_seconds / seconds) if can_accumulate else 1
        return recipe.with_defaults({"batch_seconds": seconds, "gradient_accumulation_steps": parts})
    # More than an epoch in one step would only repeat clips.
    max_useful = float(training.lengths.sum() / (args.world_size * args.gradient_accumulation_steps))
    seconds = find_batch_seconds(
        recipe.batch_seconds, probe, longest_clip=longest_played, max_useful=max_useful
    )
    return replace(recipe, batch_seconds=seconds)


def find_batch_seconds(
    requested: float | Literal["auto"], probe: MemoryProbe, *, longest_clip: float, max_useful: float
) -> float:
    """Return `requested` if it fits on every rank, and otherwise raise OutOfMemoryError.

    For auto, return the most that fits with a margin, from `longest_clip` up to `max_useful` seconds.
    """
    target = max(min(max_useful, _MAX_AUTO_SECONDS), longest_clip) if requested == "auto" else requested
    fits_on_all_ranks, safe_seconds = _measure_ranks(probe, target, longest_clip)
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


def divide_batch(
    batch_seconds: float, probe: MemoryProbe, *, longest_clip: float, can_accumulate: bool
) -> tuple[float, int]:
    """Return a batch_seconds that fits on every rank, and how many such batches stand for one of these."""
    _, safe_seconds = _measure_ranks(probe, batch_seconds, longest_clip)
    if safe_seconds >= batch_seconds:
        return batch_seconds, 1
    smallest = math.floor(longest_clip) + 1
    parts = 1
    if can_accumulate:
        parts = max(min(math.ceil(batch_seconds / safe_seconds), int(batch_seconds // smallest)), 1)
    fitted = max(round(min(batch_seconds / parts, safe_seconds), 2), smallest)
    logger.info("To fit in %s, a step has %d batch(es) of %g s on each device", probe.device, parts, fitted)
    return float(fitted), parts


def _measure_ranks(probe: MemoryProbe, target: float, longest_clip: float) -> tuple[bool, float]:
    """Return whether `target` fits on every rank, and the most seconds up to it that leave all a margin."""
    with probe.worst_case_model():
        measured = _measure(probe.fits, target, min(longest_clip, target))
    ranks = gather_object([measured])
    safe_seconds = min(seconds for _, seconds in ranks)
    if not safe_seconds:
        raise OutOfMemoryError(
            f"{probe.device}: has too little memory for the model and the longest clip; lower max_seconds, "
            "or use --gradient_checkpointing, freeze_layers or a smaller model"
        )
    return all(fits for fits, _ in ranks), safe_seconds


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
