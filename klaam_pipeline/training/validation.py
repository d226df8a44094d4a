"""Decoding the evaluation corpora on all ranks. Trainer's own loop needs equal batches, and repeats clips."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from accelerate.utils import gather_object
from transformers import PreTrainedModel, ProcessorMixin, TrainingArguments

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.evaluation.result_files import utterances_of
from klaam_pipeline.inference.alphabet import Alphabet
from klaam_pipeline.modeling.ctc.loss import clip_losses
from klaam_pipeline.modeling.devices import to_device
from klaam_pipeline.modeling.masked_group_norm import padding_is_neutral
from klaam_pipeline.sampling.bucketing import BucketBatchSampler
from klaam_pipeline.sampling.schedule import PlannedBatch
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.training.loader.batches import Batches, make_loader
from klaam_pipeline.training.loader.layer_cache import CachedFrames
from klaam_pipeline.training.validation_results import ValidationResult


class Validator:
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
        self._quick_batches = Batches(corpora, model, processor, cache=cache) if cache else self.batches
        self._alphabet = Alphabet(self.batches.collate.vocabulary, model.config.vocab_size, frame_seconds=0)
        self._rules = ScoringRules(
            recipe.protocol, recipe.normalization, "".join(recipe.chars_to_ignore or ())
        )
        seconds = np.concatenate([corpus.seconds for corpus in corpora])
        max_clips = (
            recipe.training_arguments.get("per_device_eval_batch_size")
            if padding_is_neutral(model.config)
            else 1
        )
        # A clip over the budget makes a batch by itself.
        sampler = BucketBatchSampler(np.minimum(seconds, batch_seconds), batch_seconds, max_clips=max_clips)
        self._plan = list(map(PlannedBatch.as_recorded, sampler))

    @torch.no_grad()
    def __call__(
        self,
        model: PreTrainedModel,
        args: TrainingArguments,
        step: int,
        between_batches: Callable[[], None],
        *,
        exact: bool,
    ) -> ValidationResult:
        """Score the model in the training precision and from any cache, or if `exact` in float32 from audio.

        Only text is kept of a batch, so memory does not follow the size of the test set.
        """
        # FSDP needs every rank in every forward pass.
        plan = self._plan + [PlannedBatch.as_recorded([])] * (-len(self._plan) % args.world_size)
        batches = self.batches if exact else self._quick_batches
        model.eval()
        decoded = []
        for on_host in make_loader(batches, plan[args.process_index :: args.world_size], args):
            between_batches()
            batch = to_device(on_host, args.device)
            contents, frames = batch["contents"], batch["frames"]
            logits = model(
                batch["features"], batch["lengths"], first_layer=batch["first_layer"], float32=exact
            )
            losses = clip_losses(
                logits, frames, batch["labels"], batch["label_counts"], model.config
            ).tolist()
            paths = logits.argmax(-1).cpu().numpy()
            for place, row in enumerate(contents.rows.tolist()):
                text = self._alphabet.text(paths[place, : frames[place]])
                decoded.append((row, text, losses[place], bool(contents.unalignable[place])))
        _, texts, all_losses, unalignable = zip(*sorted(gather_object(decoded)), strict=True)

        labels = sum(len(text) for corpus in self.corpora for text in corpus.texts)
        figures = {"loss": sum(all_losses) / labels, "zeroed_clips": sum(unalignable), "samples": len(texts)}
        return ValidationResult.score(step, utterances_of(self.corpora, texts), self._rules, figures)
