"""Tuning a language model's weights on a corpus."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from klaam_pipeline import terminal
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.evaluation.evaluate import emit_corpus
from klaam_pipeline.inference import lm_weights
from klaam_pipeline.inference.alphabet import Emissions
from klaam_pipeline.inference.decoder import Decoder
from klaam_pipeline.inference.lm_weights import LMWeights, TunedWeights
from klaam_pipeline.inference.transcript import join_words
from klaam_pipeline.scoring import edits
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.segment import Word

logger = logging.getLogger(__name__)

MAX_TUNING_SECONDS = 1200  # of audio, which the search decodes about 50 times


@dataclass(frozen=True, kw_only=True)
class TuningResult:
    """What `tune` found. As a string, it is a summary for the terminal.

    Attributes:
        weights: The weights that gave the fewest errors.
        clips: The number of clips that were decoded.
        greedy_wer: Their WER without the language model, as a fraction.
        tuned_wer: Their WER with the language model and `weights`.
        saved_in: The model's folder, or None if the model is not local and nothing was saved.
    """

    weights: LMWeights
    clips: int
    greedy_wer: float
    tuned_wer: float
    saved_in: Path | None

    def __str__(self) -> str:
        rates = f"WER is {self.greedy_wer:.2%} greedy and {self.tuned_wer:.2%} with {self.weights}"
        if self.saved_in is None:
            outcome = "The model is not a local folder, so nothing is saved; give these flags with --lm"
        else:
            outcome = f"Saved in {self.saved_in}; --lm now uses these weights"
        return f"On {self.clips:,} clips, {rates}\n{outcome}"


def tune(decoder: Decoder, corpus: ClipSet, rules: ScoringRules, lm: Path) -> TuningResult:
    """Search for the weights with the lowest WER on `corpus`, and save them if the model is local."""
    sample = _sample_evenly(corpus)
    references = [rules(text) for text in sample.column("text")]
    emitted = list(emit_corpus(decoder, sample))

    def count_errors(decode: Callable[[Emissions], list[Word]]) -> tuple[int, int]:
        """Return the word errors, and the character errors that break ties."""
        word_errors = character_errors = 0
        for row, emissions in emitted:
            hypothesis = rules(join_words(decode(emissions)))
            word_errors += edits.count_words(edits.align_words(references[row], hypothesis)).errors
            character_errors += edits.count_characters(references[row], hypothesis).errors
        return word_errors, character_errors

    logger.info("Searching for weights on %s of audio", terminal.duration(sample.seconds.sum()))
    best = lm_weights.search_weights(lambda weights: count_errors(partial(decoder.decode, weights=weights)))
    greedy_errors, _ = count_errors(decoder.decode_greedily)
    tuned_errors, _ = count_errors(partial(decoder.decode, weights=best))
    reference_words = max(sum(len(reference.split()) for reference in references), 1)

    folder = Path(decoder.model.name)
    is_local = folder.is_dir()
    if is_local:
        lm_digest = lm_weights.digest_file(lm)
        clips_digest = lm_weights.digest_ids(corpus.column("id"))
        TunedWeights(weights=best, lm_digest=lm_digest, clips_digest=clips_digest).save(folder)
    return TuningResult(
        weights=best,
        clips=len(references),
        greedy_wer=greedy_errors / reference_words,
        tuned_wer=tuned_errors / reference_words,
        saved_in=folder if is_local else None,
    )


def _sample_evenly(corpus: ClipSet) -> ClipSet:
    """Return every n-th clip, so that about MAX_TUNING_SECONDS of audio remain at most."""
    step = math.ceil(corpus.seconds.sum() / MAX_TUNING_SECONDS)
    if step <= 1:
        return corpus
    return corpus.select(range(0, len(corpus.seconds), step))
