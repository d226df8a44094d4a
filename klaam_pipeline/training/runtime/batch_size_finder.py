"""Trying the worst batches before step 1, and finding the largest batch_seconds that fits."""

import gc
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal

import numpy as np
import torch
from accelerate.utils import gather_object
from accelerate.utils.memory import clear_device_cache
from transformers import PreTrainedModel, TrainingArguments

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.errors import OutOfMemoryError
from klaam_pipeline.modeling.ctc.loss import clip_losses
from klaam_pipeline.modeling.devices import is_out_of_memory, to_device
from klaam_pipeline.modeling.encoder_parts import parts_of
from klaam_pipeline.modeling.masking import masks_time
from klaam_pipeline.modeling.precision import computing_in
from klaam_pipeline.sampling.bucketing import Lengths
from klaam_pipeline.training.loader.batches import Batch, Collator
from klaam_pipeline.training.precision import training_dtype
from klaam_pipeline.training.runtime import host_memory

logger = logging.getLogger(__name__)

_MAX_TRIED_SECONDS = 1300.0  # beyond it, wav2vec2's first convolution has over 2^31 outputs
_MARGIN = 0.9  # of the largest budget that fits; changing shapes fragment the memory
MAX_AUTO_SECONDS = _MAX_TRIED_SECONDS * _MARGIN
_HOST_OVERHEAD = 1.25  # the allocator's, over the bytes of live tensors


@dataclass(frozen=True)
class Load:
    """The clips that will be batched, for training or for evaluation."""

    lengths: Lengths  # sorted
    max_labels: int
    max_clips: int | None
    trains: bool
    cached_layers: int = 0

    @classmethod
    def of(
        cls,
        corpora: Sequence[ClipSet],
        max_clips: int | None,
        *,
        trains: bool,
        slowest: float = 1.0,
        cached_layers: int = 0,
    ) -> "Load":
        lengths = np.sort(np.concatenate([corpus.seconds for corpus in corpora])) / min(slowest, 1)
        max_labels = max(len(text) for corpus in corpora for text in corpus.texts)
        return cls(lengths, max_labels, max_clips, trains, cached_layers)

    def worst_shapes(self, budget: float) -> list[tuple[int, float]]:
        """(clips, seconds) with the most attention, the most padded audio, and the most clips."""
        lengths = np.minimum(self.lengths, budget) if self.trains else self.lengths
        clips = np.clip(budget // lengths, 1, np.arange(1, len(lengths) + 1))
        clips = np.minimum(clips, self.max_clips or len(lengths))
        rows = {len(lengths) - 1 - int((clips * lengths**power)[::-1].argmax()) for power in (2, 1, 0)}
        return [(int(clips[row]), float(lengths[row])) for row in sorted(rows, reverse=True)]


def find_batch_seconds(wanted: float | Literal["auto"], probe: "Probe", longest: float, most: float) -> float:
    """`wanted` if it fits on every rank. auto lies between the `longest` clip and the `most` of any use."""
    most = max(min(most, MAX_AUTO_SECONDS), longest) if wanted == "auto" else wanted
    with probe.ready():
        if probe.fits(min(most / _MARGIN, max(most, _MAX_TRIED_SECONDS))):
            fits, with_margin = True, most
        elif probe.fits(most):
            fits, with_margin = True, max(math.floor(most * _MARGIN), min(longest, most))
        else:
            fits, with_margin = False, _largest_that_fits(probe.fits, min(longest, most), most)
    ranks_fit, budgets = zip(*gather_object([(fits, with_margin)]), strict=True)
    fitting = min(budgets)
    if not fitting:
        raise OutOfMemoryError(
            f"{probe.place}: has too little memory for the model and the longest clip; lower max_seconds, "
            "or use --gradient_checkpointing, freeze_layers or a smaller model"
        )
    if wanted == "auto":
        fitting = math.ceil(fitting)
        logger.info("batch_seconds is %g, which fits in the memory of %s", fitting, probe.place)
    elif all(ranks_fit):
        if fitting < wanted:
            logger.warning(
                "%s: batch_seconds %g only just fits, and may run out of memory later; %g leaves a margin",
                probe.place,
                wanted,
                math.ceil(fitting),
            )
        fitting = wanted
    else:
        fitting = math.ceil(fitting)
        accumulation = math.ceil(wanted / fitting)
        raise OutOfMemoryError(
            f"{probe.place}: has too little memory for batch_seconds {wanted:g}; give --batch_seconds "
            f"{fitting:g}, with {accumulation} times the gradient_accumulation_steps to keep a step as "
            "large, or use --gradient_checkpointing"
        )
    return float(fitting)


def _largest_that_fits(fits: Callable[[float], bool], low: float, high: float) -> float:
    """With a margin. 0 where not even `low` fits."""
    least = low
    if not fits(low):
        return 0
    while high > 1.03 * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if fits(middle) else (low, middle)
    return max(math.floor(low * _MARGIN), least)


class Probe:
    """Runs the bare model, with a block of memory in place of gradients, optimiser and DDP's buckets.

    A system that runs out of main memory kills a process without a word. So on a CPU one clip is run and
    measured, and the rest is reckoned.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        collate: Collator,
        loads: Sequence[Load],
        args: TrainingArguments,
        sharded: bool,
    ) -> None:
        self._model, self._collate, self._loads, self._args = model, collate, loads, args
        self._sharded, self._device = sharded, args.device
        self.place = str(self._device)
        self._host_bytes = cache(self._measure_on_host)

    @contextmanager
    def ready(self) -> Iterator[None]:
        anatomy = parts_of(self._model)
        with ExitStack() as undo:
            undo.callback(clear_device_cache, garbage_collection=True)
            undo.callback(anatomy.set_layerdrop, anatomy.config.layerdrop)
            anatomy.set_layerdrop(0.0)  # the worst step drops no layer
            for parameter in self._trained:
                hook = parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
                undo.callback(hook.remove)
            yield

    def fits(self, budget: float) -> bool:
        if self._device.type == "cpu":
            needed = max(
                self._host_bytes(number) * clips * seconds / load.lengths[-1]
                for number, load in enumerate(self._loads)
                for clips, seconds in load.worst_shapes(budget)
            )
            return self._reserved_bytes + needed * _HOST_OVERHEAD <= self._free_on_host
        try:
            self._try_on_device(budget)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        else:
            return True
        gc.collect()
        clear_device_cache()
        return False

    def _try_on_device(self, budget: float) -> None:
        reserved = torch.empty(self._reserved_bytes, dtype=torch.uint8, device=self._device)
        for load in self._loads:
            for clips, seconds in load.worst_shapes(budget):
                self._run(load, clips, seconds)
        del reserved

    def _measure_on_host(self, number: int) -> float:
        load = self._loads[number]
        if self._reserved_bytes > self._free_on_host:
            return math.inf
        try:
            return host_memory.peak_bytes(lambda: self._run(load, 1, load.lengths[-1]))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return math.inf

    def _run(self, load: Load, clips: int, seconds: float) -> None:
        model = self._model.train(load.trains)
        batch = to_device(self._make_batch(load, clips, seconds), self._device)
        masked = load.trains and masks_time(model.config)
        time_mask = self._collate.featurizer.blank_time_mask(batch["features"]) if masked else None
        dtype = training_dtype(self._args) if load.trains else torch.float32  # as the last evaluation is
        with torch.set_grad_enabled(load.trains), computing_in(dtype, self._device):
            logits = model(batch["features"], batch["lengths"], time_mask, first_layer=batch["first_layer"])
            losses = clip_losses(
                logits, batch["frames"], batch["labels"], batch["label_counts"], model.config
            )
        if load.trains:
            losses.sum().backward()

    def _make_batch(self, load: Load, clips: int, seconds: float) -> Batch:
        longest = round(seconds * SAMPLE_RATE)
        samples = [longest] * clips
        texts = ["a" * min(load.max_labels, int(self._collate.featurizer.count_frames(longest)))] * clips
        if clips > 1:  # padding may call for a costlier attention kernel
            samples[1], texts[1] = longest * 9 // 10, "a"
        if load.cached_layers:
            cached = [self._collate.zero_frames(count) for count in samples]
            return self._collate.of_cached(cached, samples, texts, load.cached_layers)
        noise = np.random.default_rng(0).normal(0, 0.1, longest).astype(np.float32)
        return self._collate([(noise[:count], text) for count, text in zip(samples, texts, strict=True)])

    @cached_property
    def _trained(self) -> list[torch.nn.Parameter]:
        return [parameter for parameter in self._model.parameters() if parameter.requires_grad]

    @cached_property
    def _free_on_host(self) -> int:
        return host_memory.free_bytes()

    @cached_property
    def _reserved_bytes(self) -> int:
        args, trained = self._args, sum(parameter.nbytes for parameter in self._trained)
        optimizer = str(getattr(args.optim, "value", args.optim))
        copies = 1 + (2 if "adam" in optimizer and "bit" not in optimizer else 1)
        if self._sharded:
            weights = sum(parameter.nbytes for parameter in self._model.parameters())
            return max((weights + copies * trained) // args.world_size - weights, 0)
        return (copies + (args.world_size > 1)) * trained
