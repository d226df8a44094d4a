"""The out-of-memory check: run the worst batches that a batch_seconds allows, before training starts."""

import gc
import math
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from accelerate.utils.memory import clear_device_cache
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import TrainingArguments

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.modeling.devices import is_out_of_memory, to_device
from klaam_pipeline.modeling.families import parts_of
from klaam_pipeline.modeling.features import masks_time
from klaam_pipeline.modeling.precision import computing_in
from klaam_pipeline.sampling.bucketing import Lengths
from klaam_pipeline.training.loader.collator import Batch
from klaam_pipeline.training.model_setup import training_dtype
from klaam_pipeline.training.runtime import distributed
from klaam_pipeline.training.tasks.task import Pass, Task

_UNMEASURED_CLIPS = 10_000
_HOST_OVERHEAD = 1.25  # the allocator's, over the bytes of live tensors
# A container's limit, under cgroup 2 and 1.
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The clips that will be batched, for training or for evaluation."""

    lengths: Lengths  # in seconds, sorted
    max_tokens: int
    max_clips: int | None
    is_training: bool
    cached_layers: int = 0

    @classmethod
    def of(
        cls,
        corpora: Sequence[ClipSet],
        *,
        max_clips: int | None,
        is_training: bool,
        slowest_speed: float = 1.0,
        cached_layers: int = 0,
        longest: float = 0.0,
    ) -> "Workload":
        """Describe `corpora`, with each clip as long as speed perturbation can make it."""
        seconds = np.concatenate([corpus.padded_seconds for corpus in corpora])
        if any(corpus.scale > 1 for corpus in corpora):  # clips up to `longest` may have yet to be measured
            seconds = np.concatenate([seconds, np.linspace(seconds.min(), longest, _UNMEASURED_CLIPS)])
        seconds.sort()
        return cls(
            lengths=seconds / min(slowest_speed, 1),
            max_tokens=max(len(text) for corpus in corpora for text in corpus.targets),
            max_clips=max_clips,
            is_training=is_training,
            cached_layers=cached_layers,
        )

    def worst_shapes(self, batch_seconds: float) -> list[tuple[int, float]]:
        """Return (clips, seconds) of the batches with the most attention, padded audio and clips."""
        lengths = np.minimum(self.lengths, batch_seconds) if self.is_training else self.lengths
        # For each clip, the size of the fullest batch in which it is the longest.
        clips_no_longer = np.arange(1, len(lengths) + 1)
        clips = np.clip(batch_seconds // lengths, 1, clips_no_longer)
        clips = np.minimum(clips, self.max_clips or len(lengths))
        costs = (clips * lengths**2, clips * lengths, clips)
        rows = {int(np.flatnonzero(cost == cost.max())[-1]) for cost in costs}
        return [(int(clips[row]), float(lengths[row])) for row in sorted(rows, reverse=True)]


class MemoryProbe:
    """Runs the bare model, with a block of memory in place of the gradients, optimiser and DDP's buckets.

    A system that runs out of RAM kills the process without a message. So on a CPU, batch memory is estimated
    from one clip and compared with free RAM.
    """

    def __init__(
        self,
        task: Task,
        workloads: Sequence[Workload],
        args: TrainingArguments,
    ) -> None:
        self.device = args.device
        self._task = task
        self._model = task.model
        self._collate = task.collate
        self._workloads = workloads
        self._args = args
        self._trained = [parameter for parameter in task.model.parameters() if parameter.requires_grad]

    @contextmanager
    def worst_case_model(self) -> Iterator[None]:
        """Inside the block, the model drops no layer and keeps no gradient. Call `fits` only there."""
        parts = parts_of(self._model)
        with ExitStack() as undo:
            undo.callback(clear_device_cache, garbage_collection=True)
            undo.callback(parts.set_layerdrop, parts.config.layerdrop)
            parts.set_layerdrop(0.0)
            for parameter in self._trained:
                hook = parameter.register_post_accumulate_grad_hook(_discard_gradient)
                undo.callback(hook.remove)
            yield

    def fits(self, batch_seconds: float) -> bool:
        """Return whether the worst batches of `batch_seconds` fit in the device's memory."""
        if self.device.type == "cpu":
            return self._fits_in_ram(batch_seconds)
        try:
            self._run_worst_batches(batch_seconds)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        else:
            return True
        # Only after the except block has the traceback let go of the batch.
        gc.collect()
        clear_device_cache()
        return False

    def _run_worst_batches(self, batch_seconds: float) -> None:
        reserved = torch.empty(self._reserved_bytes, dtype=torch.uint8, device=self.device)
        for workload in self._workloads:
            for clips, seconds in workload.worst_shapes(batch_seconds):
                self._run_batch(workload, clips, seconds)
        del reserved

    def _fits_in_ram(self, batch_seconds: float) -> bool:
        if self._reserved_bytes > self._free_ram_bytes:
            return False
        batch_bytes = 0.0
        for workload, clip_bytes in zip(self._workloads, self._longest_clip_bytes, strict=True):
            for clips, seconds in workload.worst_shapes(batch_seconds):
                batch_bytes = max(batch_bytes, clip_bytes * clips * seconds / workload.lengths[-1])
        return self._reserved_bytes + batch_bytes * _HOST_OVERHEAD <= self._free_ram_bytes

    def _measure_longest_clip(self, workload: Workload) -> float:
        try:
            return peak_bytes(lambda: self._run_batch(workload, 1, workload.lengths[-1]))
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return math.inf

    def _run_batch(self, workload: Workload, clips: int, seconds: float) -> None:
        is_training = workload.is_training
        model = self._model.train(is_training)
        batch = to_device(self._make_batch(workload, clips, seconds), self.device)
        if is_training and masks_time(model.config):
            batch["time_mask"] = self._collate.featurizer.blank_time_mask(batch["features"])
        dtype = training_dtype(self._args) if is_training else torch.float32  # as the last evaluation is
        with torch.set_grad_enabled(is_training), computing_in(dtype, self.device):
            logits = self._task.logits(model, batch, Pass())
            losses = self._task.losses(logits, batch)
        if is_training:
            losses.sum().backward()

    def _make_batch(self, workload: Workload, clips: int, seconds: float) -> Batch:
        """Return a batch of noise with the longest targets that its frames can hold."""
        if window := self._task.window:  # a long dev clip makes several
            clips *= math.ceil(seconds / window.seconds)
            seconds = window.seconds
        longest = round(seconds * SAMPLE_RATE)
        frames = int(self._collate.featurizer.count_frames(longest))
        sample_counts = [longest] * clips
        texts = [self._collate.costliest_target(workload.max_tokens, frames)] * clips
        if clips > 1:  # padding may call for a costlier attention kernel
            sample_counts[1] = longest * 9 // 10
            texts[1] = "a"
        if workload.cached_layers:
            cached = [self._collate.zero_frames(count) for count in sample_counts]
            return self._collate.of_cached(cached, sample_counts, texts, workload.cached_layers)
        noise = np.random.default_rng(0).normal(0, 0.1, longest).astype(np.float32)
        return self._collate(
            [(noise[:count], text) for count, text in zip(sample_counts, texts, strict=True)]
        )

    @cached_property
    def _longest_clip_bytes(self) -> list[float]:
        return [self._measure_longest_clip(workload) for workload in self._workloads]

    @cached_property
    def _free_ram_bytes(self) -> int:
        return free_bytes()

    @cached_property
    def _reserved_bytes(self) -> int:
        """The memory that training will need beside the weights and a batch."""
        args = self._args
        trained_bytes = sum(parameter.nbytes for parameter in self._trained)
        optimizer = args.optim.value
        optimizer_states = 2 if "adam" in optimizer and "bit" not in optimizer else 1
        copies = 1 + optimizer_states  # the first is the gradients
        if distributed.is_sharded(args):
            weight_bytes = sum(parameter.nbytes for parameter in self._model.parameters())
            shard_bytes = (weight_bytes + copies * trained_bytes) // args.world_size
            return max(shard_bytes - weight_bytes, 0)
        if args.world_size > 1:
            copies += 1  # DDP's buckets
        return copies * trained_bytes


def _discard_gradient(parameter: torch.Tensor) -> None:
    parameter.grad = None


def free_bytes() -> int:
    """Return this rank's share of the RAM that the machine, its container and `ulimit -v` leave free."""
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    process = psutil.Process()
    used = process.memory_info()
    bounds = [psutil.virtual_memory().available // local_ranks]
    for file in _LIMIT_FILES:
        with suppress(OSError, ValueError):  # no such file, or "max"
            container_limit = int(Path(file).read_text())
            bounds.append(container_limit // local_ranks - used.rss)
    if hasattr(process, "rlimit"):
        address_space_limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if address_space_limit > 0:
            bounds.append(address_space_limit - used.vms)
    return int(min(bounds))


def peak_bytes(compute: Callable[[], None]) -> int:
    """Return the most memory that the tensors made by `compute` hold at once."""
    with _LiveTensors() as live_tensors:
        compute()
    return live_tensors.peak_bytes


class _LiveTensors(TorchDispatchMode):
    """Follows each new tensor from the operation that makes it until it is freed."""

    def __init__(self) -> None:
        super().__init__()
        self.peak_bytes = 0
        self._bytes_by_address: dict[int, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        input_addresses = {storage.data_ptr() for storage in _storages([args, kwargs])}
        for storage in _storages(result):
            address = storage.data_ptr()
            if address in input_addresses:  # a view
                continue
            self._bytes_by_address[address] = storage.nbytes()
            weakref.finalize(storage, self._bytes_by_address.pop, address, None)
            self.peak_bytes = max(self.peak_bytes, sum(self._bytes_by_address.values()))
        return result


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    """Return the storages in `tree`. oneDNN's tensors show none, and last for one matrix multiplication."""
    tensors = (leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return [tensor.untyped_storage() for tensor in tensors if not tensor.is_mkldnn]
