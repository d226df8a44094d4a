"""Tuning a language model's weights on a corpus."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path

from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.errors import InputError
from klaam_pipeline.evaluation.evaluate import EvaluationSettings, clips_to_score, emit_corpus
from klaam_pipeline.evaluation.result_files import corrected_rows
from klaam_pipeline.evaluation.weight_search import TuningClip, choose_weights
from klaam_pipeline.inference import lm_weights
from klaam_pipeline.inference.decoder import Decoder
from klaam_pipeline.inference.lm_weights import LMWeights, TunedWeights
from klaam_pipeline.inference.model_files import has_own_lm
from klaam_pipeline.pauses import join_words
from klaam_pipeline.run_layout import LM_NAME, LM_WEIGHTS_NAME
from klaam_pipeline.scoring import edits
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.summary import caveats
from klaam_pipeline.scoring.utterances import Results
from klaam_pipeline.storage.fingerprints import short_digest
from klaam_pipeline.storage.outputs import require_replaceable

MAX_TUNING_SECONDS = 1200  # of audio, whose emissions are held in memory


@dataclass(frozen=True, kw_only=True)
class TuningResult:
    """What `tune` found. As a string, it is a summary for the terminal.

    Attributes:
        weights: The tuned weights if their gain is beyond noise, and otherwise the untuned ones.
        clips: The number of clips that were decoded.
        greedy_wer: Their WER without the language model, as a fraction.
        tuned_wer: Their WER with the language model and `weights`.
        saved_in: The model's folder, or None if the model is not local and nothing was saved.
        trained_clips: How many of the corpus's clips the model was trained on, where those were asked for.
        corrections: The `corrected_rows` and `dropped_rows` of the corpus, if it has any.
    """

    weights: LMWeights
    clips: int
    greedy_wer: float
    tuned_wer: float
    saved_in: Path | None
    trained_clips: int = 0
    corrections: Results = field(default_factory=dict)

    def __str__(self) -> str:
        rates = f"WER is {self.greedy_wer:.2%} greedy and {self.tuned_wer:.2%} with {self.weights}"
        lines = [f"On {self.clips:,} clips, {rates}"]
        lines += caveats({"trained_clips_scored": self.trained_clips, **self.corrections})
        if self.weights == LMWeights():
            lines.append("These are the untuned weights: no others were better beyond noise")
        if self.saved_in is None:
            lines.append("The model is not a local folder, so nothing is saved; give these flags to decode")
        else:
            lines.append(f"Saved in {self.saved_in}; this language model is now decoded with these weights")
        return "\n".join(lines)


def tune(decoder: Decoder, corpus: ClipSet, rules: ScoringRules, *, overwrite: bool = False) -> TuningResult:
    """Choose the weights of the decoder's language model on `corpus`, and save them if the model is local."""
    model = decoder.model.name
    if decoder.lm is None:
        raise InputError(f"{model}: has no language model of its own to tune; give one with --lm")
    folder = Path(model).expanduser()
    is_local = folder.is_dir()
    stored = lm_weights.load_tuned(model) if is_local and has_own_lm(model) and not overwrite else None
    own_lm = folder / LM_NAME
    if stored and decoder.tuned is None and own_lm.is_file() and stored.lm_digest == short_digest(own_lm):
        raise InputError(
            f"{model}: holds the tuned weights of its own language model, and has room for only one set; "
            "tune a copy of the folder, or replace them with --overwrite"
        )
    sample = _sample_evenly(corpus)
    references = sample.column("text")
    emissions = dict(emit_corpus(decoder, sample))

    @cache
    def decode(row: int, weights: LMWeights) -> str:
        return join_words(decoder.decode(emissions[row], weights=weights))

    clips = [
        TuningClip(
            corpus=corpus.name, seconds=seconds, reference=references[row], decode=partial(decode, row)
        )
        for row, seconds in enumerate(sample.seconds.tolist())
    ]
    weights = choose_weights(clips, rules)
    greedy_texts = [join_words(decoder.decode_greedily(emissions[row])) for row in range(len(clips))]

    if is_local:
        lm_digest = short_digest(decoder.lm)
        digests = (lm_weights.digest_ids(corpus.column("id")),)
        TunedWeights(weights=weights, lm_digest=lm_digest, corpus_digests=digests).save(folder)
    return TuningResult(
        weights=weights,
        clips=len(clips),
        greedy_wer=_word_error_rate(references, greedy_texts, rules),
        tuned_wer=_word_error_rate(references, [clip.decode(weights) for clip in clips], rules),
        saved_in=folder if is_local else None,
    )


def _word_error_rate(references: Sequence[str], hypotheses: Sequence[str], rules: ScoringRules) -> float:
    pairs = zip(map(rules, references), map(rules, hypotheses), strict=True)
    counts = [edits.count_words(edits.align_words(*pair)) for pair in pairs]
    return sum(count.errors for count in counts) / max(sum(count.length for count in counts), 1)


def _sample_evenly(corpus: ClipSet) -> ClipSet:
    """Return every n-th clip, so that about MAX_TUNING_SECONDS of audio remain at most."""
    step = math.ceil(corpus.seconds.sum() / MAX_TUNING_SECONDS)
    if step <= 1:
        return corpus
    return corpus.select(range(0, len(corpus.seconds), step))


def tune_model(
    settings: EvaluationSettings, decoding: DecodingOptions, *, include_trained: bool, overwrite: bool
) -> TuningResult:
    """Find and save the best weights for a language model on the one corpus of `settings`."""
    require_replaceable([Path(settings.model).expanduser() / LM_WEIGHTS_NAME], overwrite=overwrite)
    (clips,), details = clips_to_score(settings, include_trained)
    decoder = Decoder(settings.model, decoding)
    result = tune(decoder, clips, settings.rules or decoder.rules, overwrite=overwrite)
    return replace(
        result, trained_clips=details.get("trained_clips_scored", 0), corrections=corrected_rows([clips])
    )
