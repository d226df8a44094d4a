"""Tuning a language model's weights on a corpus."""

import logging
import math
from functools import partial
from pathlib import Path

from klaam_pipeline import terminal
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.evaluation.evaluate import emit_corpus, join_words
from klaam_pipeline.inference import lm_weights
from klaam_pipeline.inference.decoder import Decoder
from klaam_pipeline.scoring import edits
from klaam_pipeline.scoring.protocols import ScoringRules

logger = logging.getLogger(__name__)

MAX_TUNING_SECONDS = 1200  # of audio, which the search decodes about 50 times


def tune(decoder: Decoder, corpus: ClipSet, rules: ScoringRules, lm: Path) -> str:
    ids = corpus.clips["id"][:]
    if (every := math.ceil(corpus.seconds.sum() / MAX_TUNING_SECONDS)) > 1:
        corpus = corpus.select(range(0, len(ids), every))
    references = [rules(text) for text in corpus.clips["text"][:]]
    emitted = list(emit_corpus(decoder, corpus))

    def count_errors(tried: lm_weights.LMWeights | None) -> tuple[int, int]:
        """Of words, and to break ties of characters. Without weights, those of greedy decoding."""
        decode = partial(decoder.decode, weights=tried) if tried else decoder.decode_greedily
        pairs = [(references[row], rules(join_words(decode(own)))) for row, own in emitted]
        return (
            sum(edits.count_words(edits.align_words(*pair)).errors for pair in pairs),
            sum(edits.count_characters(*pair).errors for pair in pairs),
        )

    logger.info("Searching for weights on %s of audio", terminal.duration(corpus.seconds.sum()))
    best = lm_weights.search(count_errors)
    words = max(sum(len(reference.split()) for reference in references), 1)
    greedy, tuned = (count_errors(tried)[0] / words for tried in (None, best))
    lines = [f"On {len(references):,} clips, WER is {greedy:.2%} greedy and {tuned:.2%} with {best}"]
    if (folder := Path(decoder.model.name)).is_dir():
        lm_weights.TunedWeights(best, lm_weights.digest_file(lm), lm_weights.digest_ids(ids)).save(folder)
        return "\n".join([*lines, f"Saved in {folder}; --lm now uses these weights"])
    return "\n".join(
        [*lines, "The model is no local folder, so nothing is saved; give these flags with --lm"]
    )
