"""Loading batches ahead of the device, in worker processes."""

from collections.abc import Iterable
from typing import Any, TypeVar

from torch.utils.data import DataLoader, Dataset
from transformers import TrainingArguments

from klaam_pipeline.training.runtime.signals import leave_sigterm_to_parent

_Batch = TypeVar("_Batch")


def make_loader(batches: Dataset[_Batch], plan: Iterable[Any], args: TrainingArguments) -> DataLoader[_Batch]:
    """Return a loader that yields one batch for each item of `plan`."""
    worker_options = {}
    if args.dataloader_num_workers:  # DataLoader refuses these without workers
        worker_options = {
            "prefetch_factor": args.dataloader_prefetch_factor,
            "multiprocessing_context": getattr(args, "dataloader_multiprocessing_context", None),
            "worker_init_fn": leave_sigterm_to_parent,
        }
    return DataLoader(
        batches,
        sampler=plan,
        batch_size=None,
        num_workers=args.dataloader_num_workers,
        pin_memory=args.dataloader_pin_memory,
        **worker_options,
    )
