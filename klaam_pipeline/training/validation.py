"""Evaluate during training, on all ranks. Trainer's loop would need equal batches, and repeats clips."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from accelerate.utils import gather_object
from transformers import PreTrainedModel, ProcessorMixin, TrainingArguments

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.load import text_edits
from klaam_pipeline.evaluation.result_files import utterances_of
from klaam_pipeline.inference.alphabet import Alphabet
from klaam_pipeline.modeling.ctc.loss import clip_losses
from klaam_pipeline.modeling.devices import to_device
from klaam_pipeline.modeling.masked_group_norm import padding_is_neutral
from klaam_pipeline.sampling.bucketing import BucketBatchSampler
from klaam_pipeline.sampling.schedule import PlannedBatch
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.training.loader.batches import Batch, Batches, make_loader
from klaam_pipeline.training.loader.layer_cache import CachedFrames
from klaam_pipeline.training.validation_results import ValidationResult


@dataclass(frozen=True, kw_only=True)
class _DecodedClip:
    """All that is kept of a clip once its batch is decoded."""

    row: int
    hypothesis: str
    loss: float
    is_unalignable: bool


class Validator:
    """Transcribes the evaluation corpora greedily, each clip once on any number of ranks, and scores them."""

    def __init__(
        self,
        corpora: Sequence[ClipSet],
        model: PreTrainedModel,
        processor: ProcessorMixin,
        batch_seconds: float,
        recipe: Recipe,
        cache: CachedFrames | None,
    ) -> None:
        self.corpora = corpora
        self.batches = Batches(corpora, model, processor)
        self._cached_batches = Batches(corpora, model, processor, cache=cache) if cache else None
        self._alphabet = Alphabet(self.batches.collate.vocabulary, model.config.vocab_size, frame_seconds=0)
        self._rules = ScoringRules(recipe.protocol, recipe.normalization, text_edits(recipe))

        max_clips = recipe.training_arguments.get("per_device_eval_batch_size")
        if not padding_is_neutral(model.config):
            max_clips = 1  # or a clip's transcript would depend on its batch
        seconds = np.concatenate([corpus.seconds for corpus in corpora])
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
    ) -> ValidationResult:
        """Score the model in the training precision and from any cache, or if `exact` in float32 from audio.

        Only text is kept of a batch, so memory does not grow with the size of the test set.
        """
        # FSDP needs every rank in every forward pass, so empty batches even out the ranks.
        empty_batches = [PlannedBatch.as_recorded([])] * (-len(self._plan) % args.world_size)
        rank_plan = (self._plan + empty_batches)[args.process_index :: args.world_size]
        batches = self.batches if exact or self._cached_batches is None else self._cached_batches
        model.eval()
        rank_clips: list[_DecodedClip] = []
        for batch in make_loader(batches, rank_plan, args):
            before_batch()
            rank_clips += self._decode(model, to_device(batch, args.device), exact)
        clips = sorted(gather_object(rank_clips), key=lambda clip: clip.row)

        label_count = sum(len(text) for corpus in self.corpora for text in corpus.texts)
        metrics = {
            "loss": sum(clip.loss for clip in clips) / label_count,
            "zeroed_clips": sum(clip.is_unalignable for clip in clips),
            "samples": len(clips),
        }
        utterances = utterances_of(self.corpora, [clip.hypothesis for clip in clips])
        return ValidationResult.score(step, utterances, self._rules, metrics)

    def _decode(self, model: PreTrainedModel, batch: Batch, exact: bool) -> list[_DecodedClip]:
        contents = batch["contents"]
        frames = batch["frames"]
        logits = model(batch["features"], batch["lengths"], first_layer=batch["first_layer"], float32=exact)
        losses = clip_losses(logits, frames, batch["labels"], batch["label_counts"], model.config).tolist()
        best_tokens = logits.argmax(-1).cpu().numpy()
        return [
            _DecodedClip(
                row=row,
                hypothesis=self._alphabet.text(best_tokens[index, : frames[index]]),
                loss=losses[index],
                is_unalignable=bool(contents.unalignable[index]),
            )
            for index, row in enumerate(contents.rows.tolist())
        ]
