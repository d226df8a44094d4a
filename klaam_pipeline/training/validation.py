"""Evaluate during training, on all ranks. Trainer's loop would need equal batches, and repeats clips."""

from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from transformers import PreTrainedModel, TrainingArguments

from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.modeling.devices import to_device
from klaam_pipeline.modeling.masked_group_norm import padding_is_neutral
from klaam_pipeline.sampling.bucketing import BucketBatchSampler
from klaam_pipeline.sampling.schedule import PlannedBatch
from klaam_pipeline.training.loader.batches import Batches
from klaam_pipeline.training.loader.layer_cache import CachedFrames
from klaam_pipeline.training.loader.workers import make_loader
from klaam_pipeline.training.tasks.task import Evaluation, Pass, Task


class Validator:
    """Runs the model on the evaluation corpora, each clip once on any number of ranks, and scores it."""

    def __init__(
        self,
        corpora: Sequence[ClipSet],
        task: Task,
        batch_seconds: float,
        max_clips: int | None,
        cache: CachedFrames | None,
    ) -> None:
        self.corpora = corpora
        self._task = task
        windows = [corpus.in_windows() for corpus in corpora]
        self.batches = Batches(windows, task.collate)
        self._batches_by_depth = {0: self.batches}
        for depth in cache.files if cache else ():
            cached_layers = partial(_always, depth)
            self._batches_by_depth[depth] = Batches(
                windows, task.collate, cache=cache, cached_layers=cached_layers
            )

        if not padding_is_neutral(task.model.config):
            max_clips = 1  # or a clip's result would depend on its batch
        seconds = np.concatenate([corpus.padded_seconds for corpus in windows])
        # A clip that is longer than batch_seconds makes a batch by itself.
        sampler = BucketBatchSampler(np.minimum(seconds, batch_seconds), batch_seconds, max_clips=max_clips)
        self._plan = [PlannedBatch.as_recorded(rows) for rows in sampler]

    @torch.no_grad()
    def __call__(
        self,
        model: PreTrainedModel,
        args: TrainingArguments,
        step: int,
        before_batch: Callable[[], None],
        *,
        exact: bool,
        cached_layers: int,
    ) -> Evaluation:
        """Score the model in the training precision and from any cache, or if `exact` in float32 from audio.

        Only predictions are kept of a batch, so memory does not grow with the hours of the test set.
        """
        # FSDP needs every rank in every forward pass, so empty batches even out the ranks.
        empty_batches = [PlannedBatch.as_recorded([])] * (-len(self._plan) % args.world_size)
        rank_plan = (self._plan + empty_batches)[args.process_index :: args.world_size]
        batches = self.batches if exact else self._batches_by_depth.get(cached_layers, self.batches)
        model.eval()
        rank_rows: list[tuple[int, Any]] = []
        for host_batch in make_loader(batches, rank_plan, args):
            before_batch()
            batch = to_device(host_batch, args.device)
            predictions = self._task.predict(model, batch, Pass(float32=exact))
            rows = batch["contents"].rows.tolist()  # none in a batch that has only a stand-in clip
            rank_rows += zip(rows, predictions, strict=False)
        in_order = sorted(gather_object(rank_rows), key=itemgetter(0))
        return self._task.score(step, self.corpora, [prediction for _, prediction in in_order])


def _always(depth: int, _batch_number: int) -> int:
    return depth
