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
from accelerate.utils.memory import clear_device_cache, should_reduce_batch_size
from transformers import PreTrainedModel, TrainingArguments

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling.forward import clip_losses
from klaam_pipeline.modeling.freezing import masks_time
from klaam_pipeline.planning.data import ClipSet
from klaam_pipeline.sampling.bucketing import Lengths
from klaam_pipeline.training import host_memory
from klaam_pipeline.training.batches import Collator

logger = logging.getLogger(__name__)

MAX_AUTO_SECONDS = 1300.0  # beyond it, wav2vec2's first convolution has over 2^31 outputs
_MARGIN = 0.9  # of the largest budget that fits; changing shapes fragment the memory
_HOST_OVERHEAD = 1.25  # the allocator's, over the bytes of live tensors


@dataclass(frozen=True)
class Load:
    """The clips that will be batched, for training or for evaluation."""

    lengths: Lengths  # sorted
    max_labels: int
    max_clips: int | None
    trains: bool

    @classmethod
    def of(
        cls, corpora: Sequence[ClipSet], max_clips: int | None, *, trains: bool, slowest: float = 1.0
    ) -> "Load":
        lengths = np.sort(np.concatenate([corpus.seconds for corpus in corpora])) / min(slowest, 1)
        return cls(lengths, max(len(text) for corpus in corpora for text in corpus.texts), max_clips, trains)

    def worst_shapes(self, budget: float) -> list[tuple[int, float]]:
        """(clips, seconds) with the most attention, the most padded audio, and the most clips."""
        lengths = np.minimum(self.lengths, budget) if self.trains else self.lengths
        clips = np.clip(budget // lengths, 1, np.arange(1, len(lengths) + 1))
        clips = np.minimum(clips, self.max_clips or len(lengths))
        rows = {len(lengths) - 1 - int((clips * lengths**power)[::-1].argmax()) for power in (2, 1, 0)}
        return [(int(clips[row]), float(lengths[row])) for row in sorted(rows, reverse=True)]


def settle_batch_seconds(
    wanted: float | Literal["auto"], probe: "Probe", longest: float, most: float
) -> float:
    """`wanted` if it fits on every rank. auto lies between the `longest` clip and the `most` of any use."""
    most = max(min(most, MAX_AUTO_SECONDS), longest) if wanted == "auto" else wanted
    with probe.ready():
        own = most if probe.fits(most) else _largest_that_fits(probe.fits, min(longest, most), most)
    fitting = min(gather_object([own]))
    if not fitting:
        raise InputError(
            f"{probe.place}: has too little memory for the model and the longest clip; lower max_seconds, "
            "or use --gradient_checkpointing, freeze_layers or a smaller model"
        )
    if wanted == "auto":
        fitting = math.ceil(fitting)
        logger.info("batch_seconds is %g, which fits in the memory of %s", fitting, probe.place)
    elif fitting < wanted:
        fitting = math.ceil(fitting)
        accumulation = math.ceil(wanted / fitting)
        raise InputError(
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
        config, layerdrop = self._model.config, self._model.config.layerdrop
        with ExitStack() as undo:
            undo.callback(clear_device_cache, garbage_collection=True)
            undo.callback(setattr, config, "layerdrop", layerdrop)
            config.layerdrop = 0.0  # the worst step drops no layer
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
            if not should_reduce_batch_size(error):
                raise
        else:
            return True
        gc.collect()
        clear_device_cache()
        return False

    def _try_on_device(self, budget: float) -> None:
        self._model.to(self._device)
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
            if not should_reduce_batch_size(error):
                raise
            return math.inf

    def _run(self, load: Load, clips: int, seconds: float) -> None:
        model, args = self._model.train(load.trains), self._args
        noise = np.random.default_rng(0).normal(0, 0.1, round(seconds * SAMPLE_RATE)).astype(np.float32)
        text = "a" * min(load.max_labels, int(self._collate.featurizer.count_frames(len(noise))))
        # One clip is shorter, since padding may call for a costlier attention kernel.
        pair = self._collate([(noise, text), (noise[: len(noise) * 9 // 10], "a")])
        rows = (torch.arange(clips) == 1).long()
        lengths = np.array(pair.pop("lengths"))[rows.numpy()].tolist()
        batch = {key: tensor[rows].to(self._device) for key, tensor in pair.items()}
        masked = load.trains and masks_time(model)
        time_mask = self._collate.featurizer.blank_time_mask(batch["features"]) if masked else None
        half = args.mixed_precision in ("bf16", "fp16")
        dtype = torch.float16 if args.mixed_precision == "fp16" else torch.bfloat16
        with torch.set_grad_enabled(load.trains), torch.autocast(self._device.type, dtype, enabled=half):
            logits = model(batch["features"], lengths, time_mask)
            loss = clip_losses(logits, batch["frames"], batch["labels"], model).sum()
        if load.trains:
            loss.backward()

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
