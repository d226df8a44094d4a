"""Build a run's language model after its last step, and keep it with the model if it helps on dev."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.evaluation.weight_search import TuningClip, choose_weights
from klaam_pipeline.inference import beam_search
from klaam_pipeline.inference.alphabet import IMPOSSIBLE, Alphabet, Emissions
from klaam_pipeline.inference.lm_weights import LMWeights, TunedWeights, digest_ids
from klaam_pipeline.lm import arpa, kneser_ney
from klaam_pipeline.run_layout import LM_NAME, LM_WEIGHTS_NAME, MODEL_CONFIG_NAME, OWN_LM_KEY
from klaam_pipeline.storage.fingerprints import short_digest
from klaam_pipeline.storage.outputs import write_json
from klaam_pipeline.training.lm_text import LMText, find_in_training
from klaam_pipeline.training.validation_results import ValidationResult

logger = logging.getLogger(__name__)

ORDER = 4
MAX_DEV_SECONDS = 7200  # whose emissions are kept; about 90 MB
_KEPT_TOKENS = 32  # of each frame, so that a large vocabulary takes no more memory
_HOPELESS_CER = 0.7  # a model that emits blanks or noise is beyond a language model's help


@dataclass(frozen=True, kw_only=True)
class KeptEmissions:
    """The likeliest tokens of each frame of a dev clip, so that the encoder need not run again."""

    token_ids: NDArray[np.int32]
    log_probabilities: Emissions

    @classmethod
    def of(cls, logits: Tensor) -> Self:
        best = logits.float().log_softmax(-1).topk(min(_KEPT_TOKENS, logits.shape[-1]))
        return cls(token_ids=best.indices.int().cpu().numpy(), log_probabilities=best.values.cpu().numpy())

    def expand(self, size: int) -> Emissions:
        emissions = np.full((len(self.token_ids), size), IMPOSSIBLE, np.float32)
        np.put_along_axis(emissions, self.token_ids, self.log_probabilities, axis=1)
        return emissions


class LanguageModelStage:
    """What a run does about its language model, from the checks before step 1 to the saved file."""

    def __init__(self, recipe: Recipe) -> None:
        self._has_lm_text = bool(recipe.lm_text)
        self._text = LMText(recipe) if recipe.build_lm else None
        self._dev: Sequence[ClipSet] = ()
        # The rows of the dev corpora, laid end to end, whose emissions it needs.
        self.dev_rows: frozenset[int] = frozenset()
        if self._text and (reason := beam_search.missing_decoder()):
            self._give_up(reason)

    def prepare(self, alphabet: Alphabet, dev: Sequence[ClipSet]) -> None:
        """Take the fitted head's alphabet, and choose the dev clips to judge the language model on."""
        self._alphabet = alphabet
        self._dev = dev
        if self._text and (alphabet.word_delimiter is None or alphabet.has_subwords):
            self._give_up("beam search needs a model that writes characters and a word delimiter")
        if self._text:
            self.dev_rows = _sample_rows(dev)

    def run(
        self,
        folder: Path,
        train: Sequence[ClipSet],
        greedy: ValidationResult | None,
        emissions: Mapping[int, KeptEmissions],
    ) -> dict[str, Any]:
        """Add the language model to the saved model if it helps, and return the entries for the results."""
        results: dict[str, Any] = {"lm_used": False}
        if self._text is None:
            return results
        if greedy is None and not self._has_lm_text:
            logger.info(
                "No language model is built, since no dev score can show that it helps; give --lm_text to "
                "keep one unscored, or see klaam-pipeline lm"
            )
            return results
        if greedy and greedy.metrics["cer"] >= _HOPELESS_CER:
            logger.info("No language model is built, since the model does not spell words yet")
            return results
        try:
            logger.info("Building the language model")
            results["lm_words"] = _build(self._text, train, self._dev, folder / LM_NAME)
            judged = self._judge(folder, train, greedy, emissions) if greedy else _keep_unscored(folder)
            if judged["lm_used"]:
                _declare_own_lm(folder)
            results |= judged
        except Exception as error:  # whatever it is, the trained model must still get its results
            logger.warning(
                "The language model could not be built (%s); the model is saved, and decodes greedily. See "
                "klaam-pipeline lm",
                str(error) or type(error).__name__,
            )
        finally:
            if not results["lm_used"]:
                (folder / LM_NAME).unlink(missing_ok=True)
                (folder / LM_WEIGHTS_NAME).unlink(missing_ok=True)
        return results

    def _give_up(self, reason: str) -> None:
        logger.warning("This run builds no language model, since %s", reason)
        self._text = None

    def _rows_read_in_training(self, train: Sequence[ClipSet]) -> set[int]:
        """Return the dev clips whose sentence a training speaker says too, as in a corpus of read prompts.

        The language model knows those by heart, so weights tuned on them would trust it far too much.
        """
        targets = [text for corpus in self._dev for text in corpus.targets]
        shared = find_in_training(set(targets), train)
        rows = {row for row in self.dev_rows if targets[row] in shared}
        if rows:
            logger.info(
                "%s dev clips have a training clip's text, so they flatter the language model and do not "
                "tune it",
                f"{len(rows):,}",
            )
        return rows

    def _judge(
        self,
        folder: Path,
        train: Sequence[ClipSet],
        greedy: ValidationResult,
        emissions: Mapping[int, KeptEmissions],
    ) -> dict[str, Any]:
        """Choose the weights, and compare the language model with greedy decoding on the same clips."""
        search = beam_search.BeamSearch(folder / LM_NAME, self._alphabet, DecodingOptions().beam_size)

        @cache
        def decode(row: int, weights: LMWeights) -> str:
            return self._alphabet.text(search(emissions[row].expand(self._alphabet.size), weights))

        utterances = {row: greedy.utterances[row] for row in sorted(emissions)}
        read_rows = self._rows_read_in_training(train)
        clips = [
            TuningClip(
                corpus=utterance.corpus,
                seconds=utterance.seconds or 0.0,
                reference=utterance.references[0],
                decode=partial(decode, row),
            )
            for row, utterance in utterances.items()
            if row not in read_rows
        ]
        weights = choose_weights(clips, greedy.rules)
        is_tuned = weights != LMWeights()
        if is_tuned:
            digests = tuple(digest_ids(corpus.column("id")) for corpus in self._dev)
            lm_digest = short_digest(folder / LM_NAME)
            TunedWeights(weights=weights, lm_digest=lm_digest, corpus_digests=digests).save(folder)

        decoded = [replace(utterance, text=decode(row, weights)) for row, utterance in utterances.items()]
        unheard = [utterance for utterance in greedy.utterances if not utterance.is_heard]
        unheard = unheard[
            :: (len(greedy.utterances) - len(unheard)) // len(decoded)
        ]  # as the clips are sampled
        rates, greedy_rates = (
            ValidationResult.score(greedy.step, [*scored, *unheard], greedy.rules, {}).metrics
            for scored in (decoded, utterances.values())
        )
        helps = rates["wer"] < greedy_rates["wer"]
        logger.info(
            "Language model: WER is %s with it (weights %s) and %s without, on %s dev clips; %s",
            f"{rates['wer']:.1%}",
            "tuned on these" if is_tuned else "untuned",
            f"{greedy_rates['wer']:.1%}",
            f"{len(decoded):,}",
            "transcribe and evaluate now use it" if helps else "it does not help, and is not kept",
        )
        results = {
            "lm_used": helps,
            "lm_tuned": is_tuned,
            "lm_clips": len(decoded),
            "lm_wer": rates["wer"],
            "lm_cer": rates["cer"],
            "lm_greedy_wer": greedy_rates["wer"],
            "lm_greedy_cer": greedy_rates["cer"],
        }
        for corpus in self._dev:
            for rate in ("wer", "cer"):
                results[f"lm_eval_{corpus.name}_{rate}"] = rates[f"{corpus.name}_{rate}"]
        return results


def _build(text: LMText, train: Sequence[ClipSet], dev: Sequence[ClipSet], file: Path) -> int:
    """Write the language model, and return the number of words that it learnt from."""
    model = kneser_ney.estimate(text.sentences(train, dev), ORDER)
    arpa.write(model, file)
    return model.words


def _keep_unscored(folder: Path) -> dict[str, Any]:
    logger.info(
        "Language model: kept in %s with untuned weights, since lm_text is given. No dev score shows that "
        "it helps; --no_lm decodes without it",
        folder,
    )
    return {"lm_used": True, "lm_tuned": False}


def _declare_own_lm(folder: Path) -> None:
    """Say in config.json that the model has a language model. New weights come with a new config.json."""
    config = json.loads((folder / MODEL_CONFIG_NAME).read_bytes())
    config["klaam_pipeline"][OWN_LM_KEY] = True
    write_json(folder / MODEL_CONFIG_NAME, config)


def _sample_rows(corpora: Sequence[ClipSet]) -> frozenset[int]:
    """Return every n-th clip of each corpus, so that about MAX_DEV_SECONDS remain at most."""
    stride = max(math.ceil(sum(corpus.seconds.sum() for corpus in corpora) / MAX_DEV_SECONDS), 1)
    rows: list[int] = []
    first_row = 0
    for corpus in corpora:
        rows += range(first_row, first_row + len(corpus.seconds), stride)
        first_row += len(corpus.seconds)
    return frozenset(rows)
