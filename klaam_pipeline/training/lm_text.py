"""The text of a run's language model: its training transcripts and `lm_text`, without its dev transcripts."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.corpora.hub_datasets import is_hub_id
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.load import run_text
from klaam_pipeline.data.targets import text_edits
from klaam_pipeline.errors import InputError
from klaam_pipeline.lm import kneser_ney
from klaam_pipeline.lm.sentences import HeldOutText, read_sentences
from klaam_pipeline.run_layout import is_run
from klaam_pipeline.scoring.protocols import ScoringRules

logger = logging.getLogger(__name__)

# About 3 GB and a few minutes, while the model is still in memory and the other ranks wait.
MAX_WORDS = min(20_000_000, kneser_ney.MAX_WORDS // 2)
_FILE_SUFFIXES = (".txt", ".gz", ".csv", ".tsv", ".xlsx", ".json", ".jsonl", ".srt", ".vtt")


class LMText:
    """The sentences to learn, as the model writes them. A bad `lm_text` is refused at once."""

    def __init__(self, recipe: Recipe) -> None:
        self._sources = recipe.lm_text or []
        self._normalize = ScoringRules(None, recipe.normalization, text_edits(recipe))
        # The text is read again after training, so that no rank holds it meanwhile.
        self._given_words = sum(map(self._count_source, self._sources))
        if self._sources and not self._given_words:
            raise InputError(f"lm_text: {', '.join(self._sources)} has no words; give text, or remove it")
        if self._given_words > MAX_WORDS:
            logger.warning(
                "lm_text has %s words, and a run learns an even sample of at most %s; to learn all, use "
                "klaam-pipeline lm afterwards",
                f"{self._given_words:,}",
                f"{MAX_WORDS:,}",
            )

    def sentences(self, train: Sequence[ClipSet], evaluation: Sequence[ClipSet]) -> Iterator[str]:
        """Yield the training transcripts, and then `lm_text`. Pruning spares what comes first."""
        dev_texts = {
            self._normalize(text)
            for corpus in evaluation
            for references in corpus.values("references")
            for text in references
        }
        # A line that the training text has too, such as a greeting, tells nothing new about dev.
        dev = HeldOutText(dev_texts - find_in_training(dev_texts, train))
        training_words = sum(_count_words(_transcripts(corpus)) for corpus in train)
        training_limit = min(training_words, max(MAX_WORDS - self._given_words, MAX_WORDS // 2))
        given_limit = min(self._given_words, MAX_WORDS - training_limit)
        if training_limit + given_limit < training_words + self._given_words:
            logger.warning(
                "The language model learns an even sample of %s of the text's %s words",
                f"{training_limit + given_limit:,}",
                f"{training_words + self._given_words:,}",
            )
        for corpus in train:
            if corpus.whole_targets is None:
                logger.warning(
                    "%s: is streamed, so the language model has only a sample of its text", corpus.name
                )
            texts = _sample(_transcripts(corpus), training_limit, training_words)
            # Only loading a stream would tell which of its clips with a dev text are copies.
            yield from dev.remove_from(texts, corpus.name) if corpus.is_streamed else texts
        for source in self._sources:
            texts = _sample(_read(source), given_limit, self._given_words)
            yield from dev.remove_from(map(self._normalize, texts), source)

    def _count_source(self, source: str) -> int:
        texts = _read(source)
        if any(map(self._normalize, texts)):
            return _count_words(texts)
        logger.warning("%s: adds no words to the language model", source)
        return 0


def find_in_training(texts: set[str], train: Sequence[ClipSet]) -> set[str]:
    """Return those of the normalised texts that are also the transcript of a training clip on disk."""
    prepared = (corpus for corpus in train if not corpus.is_streamed)
    return texts.intersection(text for corpus in prepared for text in corpus.targets)


def _read(source: str) -> Sequence[str]:
    path = Path(source).expanduser()
    if is_run(path):
        return run_text(path)[0]
    if not path.exists() and (source.lower().endswith(_FILE_SUFFIXES) or not is_hub_id(source)):
        raise InputError(f"{source}: file not found; check the path in lm_text")
    return read_sentences(source, "train", CorpusOptions())


def _transcripts(corpus: ClipSet) -> Sequence[str]:
    return corpus.whole_targets or corpus.targets


def _count_words(texts: Iterable[str]) -> int:
    return sum(len(text.split()) for text in texts)


def _sample(texts: Iterable[str], kept: int, total: int) -> Iterator[str]:
    """Yield evenly spaced texts, with at most `kept` of every `total` words."""
    credit = 0
    for text in texts:
        words = len(text.split())
        credit += words * kept
        if credit >= words * total:
            credit -= words * total
            yield text
