"""Speech recognition with a CTC head."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedModel, ProcessorMixin

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.targets import read_vocabulary_file
from klaam_pipeline.frames import ctc_frames_needed
from klaam_pipeline.inference.alphabet import Alphabet
from klaam_pipeline.modeling import mms_adapters
from klaam_pipeline.modeling.ctc.collator import pad_token_ids
from klaam_pipeline.modeling.ctc.model import clip_losses, fit_to_vocabulary, load_checkpoint, save_processor
from klaam_pipeline.modeling.ctc.vocabulary import build_vocabulary, encode, read_token_to_id
from klaam_pipeline.modeling.devices import upload
from klaam_pipeline.modeling.families import Family, blank_id
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.modeling.masking import valid_frames
from klaam_pipeline.training.language_model import KeptEmissions, LanguageModelStage
from klaam_pipeline.training.loader.collator import Batch, Collator
from klaam_pipeline.training.tasks.task import Evaluation, Pass
from klaam_pipeline.training.tasks.transcripts import TranscriptTask, require_words
from klaam_pipeline.training.validation_results import ValidationResult


class TextCollator(Collator):
    """Collation of normalised texts. `CTCCollator` is its counterpart for a plain transformers model."""

    def __init__(self, model: PreTrainedModel, processor: ProcessorMixin) -> None:
        super().__init__(Featurizer(model.config, processor.feature_extractor))
        self.vocabulary = read_token_to_id(processor.tokenizer, blank_id(model.config), script="native")

    def encode(self, samples: Sequence[int], targets: Sequence[str]) -> Batch:
        token_ids = [encode(text, self.vocabulary) for text in targets]
        width = max(map(len, token_ids)) + 1  # so that a batch of empty texts has a column too
        frames = np.maximum(self.featurizer.count_frames(samples), 1).tolist()
        return {
            "frames": frames,
            "labels": pad_token_ids(token_ids, width),
            "token_counts": [len(text) for text in targets],
            "unalignable": [
                count < ctc_frames_needed(text) for text, count in zip(targets, frames, strict=True)
            ],
        }


@dataclass(frozen=True, kw_only=True)
class _DecodedClip:
    """All that is kept of a clip once its batch is decoded."""

    hypothesis: str
    loss: float
    is_unalignable: bool
    emissions: KeptEmissions | None  # if the language model is to be judged on this clip


class Recognition(TranscriptTask):
    """The targets are characters, and evaluation decodes greedily."""

    failure_metric = "empty"

    @staticmethod
    def supports(family: Family) -> bool:
        return family.has_ctc

    def __init__(self, recipe: Recipe) -> None:
        self._listed_texts = read_vocabulary_file(recipe)
        self._language_model = LanguageModelStage(recipe)
        self._latest_emissions: dict[int, KeptEmissions] = {}
        self._checkpoint = load_checkpoint(recipe)
        self.model = self._checkpoint.model
        self.featurizer = Featurizer(self.model.config, self._checkpoint.feature_extractor)
        self._language = recipe.target_lang or mms_adapters.ARABIC
        super().__init__(recipe)

    def fit_head(
        self, train: Sequence[ClipSet], evaluation: Sequence[ClipSet], kept: list[str] | None = None
    ) -> list[str]:
        require_words(evaluation)
        texts = chain(self._listed_texts, *(corpus.known_targets for corpus in train))
        if kept:
            vocabulary = {token: token_id for token_id, token in enumerate(kept)}
        else:
            vocabulary = build_vocabulary(texts, self._checkpoint.head_rows)
        self.processor = fit_to_vocabulary(self._checkpoint, vocabulary)
        self.collate = collate = TextCollator(self.model, self.processor)
        self._alphabet = Alphabet(collate.vocabulary, self.model.config.vocab_size, frame_seconds=0)
        self._language_model.prepare(self._alphabet, evaluation)
        return list(vocabulary)

    def losses(self, logits: Tensor, batch: Batch) -> Tensor:
        return clip_losses(logits, batch["frames"], batch["labels"], batch["token_counts"], self.model.config)

    def failures(self, logits: Tensor, batch: Batch) -> Tensor:
        """Mark the clips for which the model emits only blanks."""
        is_valid = upload(valid_frames(batch["frames"], logits.shape[1]), logits.device)
        emits_token = (logits.argmax(-1) != blank_id(self.model.config)) & is_valid
        return ~emits_token.any(-1)

    def predict(self, model: nn.Module, batch: Batch, how: Pass) -> list[_DecodedClip]:
        logits = self.logits(model, batch, how)
        losses = self.losses(logits, batch).tolist()
        best_tokens = logits.argmax(-1).cpu().numpy()
        rows = batch["contents"].rows.tolist()
        kept = {index for index, row in enumerate(rows) if row in self._language_model.dev_rows}
        return [
            _DecodedClip(
                hypothesis=self._alphabet.text(best_tokens[index, :frames]),
                loss=losses[index],
                is_unalignable=batch["unalignable"][index],
                emissions=KeptEmissions.of(logits[index, :frames]) if index in kept else None,
            )
            for index, frames in enumerate(batch["frames"])
        ]

    def score(
        self, step: int, corpora: Sequence[ClipSet], predictions: Sequence[_DecodedClip]
    ) -> ValidationResult:
        self._latest_emissions = {
            row: clip.emissions for row, clip in enumerate(predictions) if clip.emissions
        }
        token_count = sum(len(text) for corpus in corpora for text in corpus.targets)
        metrics = {
            "loss": sum(clip.loss for clip in predictions) / token_count,
            "zeroed_clips": sum(clip.is_unalignable for clip in predictions),
        }
        return self._score_texts(step, corpora, [clip.hypothesis for clip in predictions], metrics)

    def complete_model(
        self, folder: Path, train: Sequence[ClipSet], evaluation: Evaluation | None
    ) -> dict[str, Any]:
        """Add the language model. The final evaluation is the last that `score` has seen."""
        assert evaluation is None or isinstance(evaluation, ValidationResult)
        return self._language_model.run(folder, train, evaluation, self._latest_emissions)

    def save_preprocessor(self, folder: Path) -> None:
        save_processor(self.processor, folder)

    def save_final_files(self, folder: Path) -> None:
        if mms_adapters.has_adapters(self.model.config):
            mms_adapters.write_adapter(folder, self._language)
