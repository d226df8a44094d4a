"""Speech recognition with Whisper's own decoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path

from torch import Tensor, nn
from transformers import PreTrainedModel, WhisperProcessor

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.characters import count_characters
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.inference.inventions import without_loops
from klaam_pipeline.inference.whisper_search import GreedySearch, Hypothesis
from klaam_pipeline.modeling.ctc.collator import IGNORED_LABEL
from klaam_pipeline.modeling.ctc.model import save_processor
from klaam_pipeline.modeling.families import Family
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.modeling.whisper import allow_characters, decoder_head, load_checkpoint
from klaam_pipeline.training.loader.collator import Batch
from klaam_pipeline.training.loader.window_collator import WindowCollator
from klaam_pipeline.training.tasks.task import Pass
from klaam_pipeline.training.tasks.transcripts import TranscriptTask, require_words
from klaam_pipeline.training.validation_results import ValidationResult


@dataclass(kw_only=True)
class _DecodedClip:
    """All that is kept of a clip once its batch is decoded."""

    hypothesis: str = ""
    loss: float = 0.0
    token_count: int = 0


class WhisperRecognition(TranscriptTask):
    """The targets are the tokens of packed windows, and evaluation generates text, a clip at a time."""

    failure_metric = "mostly_wrong"

    @staticmethod
    def supports(family: Family) -> bool:
        return family.generates_text

    def __init__(self, recipe: Recipe) -> None:
        self._checkpoint = checkpoint = load_checkpoint(recipe)
        self.model = checkpoint.model
        self.window = checkpoint.window
        self.featurizer = Featurizer(self.model.config, checkpoint.feature_extractor)
        self.collate = WindowCollator(self.featurizer, checkpoint.tokens, checkpoint.window)
        super().__init__(recipe)

    def fit_head(
        self, train: Sequence[ClipSet], evaluation: Sequence[ClipSet], kept: list[str] | None = None
    ) -> list[str]:
        """Whisper's tokens spell any text, so it gains none."""
        require_words(evaluation)
        texts = chain.from_iterable(corpus.known_targets for corpus in train)
        allow_characters(self._checkpoint, count_characters(texts))
        self._search = GreedySearch(self.model, self._checkpoint.tokens)
        return []

    def logits(self, model: nn.Module, batch: Batch, how: Pass) -> Tensor:
        return self._call(model, batch, how, head=partial(decoder_head, tokens=batch["tokens"]))

    def losses(self, logits: Tensor, batch: Batch) -> Tensor:
        labels = batch["labels"]
        losses = nn.functional.cross_entropy(
            logits.flatten(0, 1).float(), labels.flatten(), ignore_index=IGNORED_LABEL, reduction="none"
        )
        return losses.view(labels.shape).sum(-1)

    def failures(self, logits: Tensor, batch: Batch) -> Tensor:
        """Mark the windows in which the model predicts fewer than half of the tokens."""
        labels = batch["labels"]
        return 2 * (logits.argmax(-1) == labels).sum(-1) < (labels != IGNORED_LABEL).sum(-1)

    def predict(self, model: nn.Module, batch: Batch, how: Pass) -> list[_DecodedClip]:
        clips = [_DecodedClip() for _ in batch["contents"].rows]
        if not batch["owners"]:  # all the clips are digital silence
            return clips
        hypotheses: list[Hypothesis] = []

        def search_too(model: PreTrainedModel, encoded: Tensor, frames: Sequence[int]) -> Tensor:
            hypotheses.extend(self._search(encoded, batch["window_samples"]))
            return decoder_head(model, encoded, frames, tokens=batch["tokens"])

        losses = self.losses(self._call(model, batch, how, head=search_too), batch).tolist()
        for window, (row, hypothesis) in enumerate(zip(batch["owners"], hypotheses, strict=True)):
            text = " ".join(self._checkpoint.tokens.decode(hypothesis.tokens).split())
            text = without_loops(text, is_complete=hypothesis.is_complete)
            clips[row].hypothesis = f"{clips[row].hypothesis} {text}".strip()
            clips[row].loss += losses[window]
            clips[row].token_count += batch["token_counts"][window]
        return clips

    def score(
        self, step: int, corpora: Sequence[ClipSet], predictions: Sequence[_DecodedClip]
    ) -> ValidationResult:
        token_count = sum(clip.token_count for clip in predictions)
        loss = sum(clip.loss for clip in predictions) / max(token_count, 1)
        return self._score_texts(step, corpora, [clip.hypothesis for clip in predictions], {"loss": loss})

    def save_final_files(self, folder: Path) -> None:
        # Trainer has turned the decoder's cache off, and the saved configuration would keep that.
        self.model.config.use_cache = True
        self.model.config.save_pretrained(folder)

    def save_preprocessor(self, folder: Path) -> None:
        checkpoint = self._checkpoint
        save_processor(WhisperProcessor(checkpoint.feature_extractor, checkpoint.tokens.tokenizer), folder)
