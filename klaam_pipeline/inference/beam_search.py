"""CTC beam search with an n-gram language model, through flashlight-text's decoder and KenLM."""

import importlib
import logging
import math
import os
import platform
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from klaam_pipeline.errors import InputError
from klaam_pipeline.inference.alphabet import IMPOSSIBLE, Alphabet, Emissions, TokenPath, greedy_path
from klaam_pipeline.inference.hotwords import Phrase, PhraseScorer, favouring
from klaam_pipeline.inference.lm_weights import LMWeights
from klaam_pipeline.lm import arpa
from klaam_pipeline.text.buckwalter import is_buckwalter, to_arabic
from klaam_pipeline.text.normalization import DIACRITICS

logger = logging.getLogger(__name__)

_TOKENS_PER_FRAME = 12  # the likeliest ones are tried
_BEAM_THRESHOLD = 25.0  # below the best score, in natural logs
_SURELY_BLANK = -1e-3  # a log probability; of a run of such frames, only the first is searched
_WITHOUT_LM = LMWeights(word_bonus=0, unknown_penalty=0)  # so that only a hotword changes the greedy text
_MIN_LM_WEIGHT = 1e-3  # the decoder multiplies the hotwords' bonuses by it too


def missing_decoder() -> str | None:
    """Return None if beam search can run, and otherwise a phrase that says why it cannot."""
    try:
        importlib.import_module("flashlight.lib.text.decoder.kenlm")
    except ImportError:
        system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
        return (
            f"the beam search decoder, ufal.flashlight-text, is missing or does not load for {system} "
            "(it has wheels for Python 3.11 to 3.14 on macOS, x86-64 and Arm Linux, and x86-64 Windows)"
        )
    return None


class BeamSearch:
    """A search over the words of a language model, the hotwords, and the words that greedy decoding finds."""

    def __init__(
        self, file: Path | None, alphabet: Alphabet, beam_size: int, hotwords: Sequence[Phrase] = ()
    ) -> None:
        subject, option = (file, "lm") if file else ("hotwords", "hotwords")
        if reason := missing_decoder():
            raise InputError(
                f"{subject}: cannot be used, as {reason}; install it, or decode without {option}"
            )
        from flashlight.lib.text import decoder

        if alphabet.word_delimiter is None or alphabet.has_subwords:
            raise InputError(
                f"{subject}: needs a model whose tokens are characters and a word delimiter; "
                f"leave out --{option}"
            )
        self._flashlight = decoder
        self._alphabet = alphabet
        self._word_delimiter = alphabet.word_delimiter
        self._beam_size = beam_size
        self._file = file

        unigrams = arpa.read_unigrams(file) if file else {}
        lm_words = arpa.without_markers(unigrams)
        words = lm_words
        if alphabet.is_arabic and is_buckwalter(lm_words, expected=True):
            words = [to_arabic(word) for word in lm_words]
        self._has_diacritics = not (file and all(map(DIACRITICS.isdisjoint, words)))
        new_words = sorted(set(chain.from_iterable(hotwords)).difference(words))
        words = [*words, *new_words]
        self._unknown_word_id = len(words)
        kenlm_words = [*lm_words, *new_words, arpa.UNKNOWN]
        self._lm = _load_kenlm(file, unigrams, kenlm_words) if file else decoder.ZeroLM()
        self._hotwords = PhraseScorer(hotwords, words)
        self._trie = self._build_trie(words, len(lm_words))

    def __call__(self, emissions: Emissions, weights: LMWeights) -> TokenPath:
        """Return the path of the best hypothesis, or the greedy path if the search finds none."""
        if not self._has_diacritics:
            emissions = self._alphabet.without_diacritics(emissions)
        is_blank = emissions[:, self._alphabet.blank] > _SURELY_BLANK
        searched_frames = np.flatnonzero(~is_blank | np.diff(is_blank, prepend=False))
        # A word is scored at the delimiter after it, which a model does not emit after the last word.
        closing_frames = np.full((2, emissions.shape[1]), IMPOSSIBLE, np.float32)
        closing_frames[:, self._alphabet.pause_ids] = 0
        searched = np.concatenate([emissions[searched_frames], closing_frames], dtype=np.float32)

        if self._file is None:
            weights = _WITHOUT_LM
        lm_weight = weights.lm_weight * math.log(10)  # ARPA's logs are to base 10
        lm = self._lm  # the decoder does not keep a Python subclass alive, so this variable must
        if self._hotwords.bonuses:
            lm_weight = max(lm_weight, _MIN_LM_WEIGHT)
            lm = favouring(lm if self._file else None, self._hotwords, lm_weight)
        decoder = self._make_decoder(lm, lm_weight, weights)
        path = greedy_path(emissions)
        greedy_words = self._alphabet.words(path, emissions)
        with self._extra_words(word.text for word in greedy_words):
            hypotheses = decoder.decode(searched.ctypes.data, *searched.shape)
        if hypotheses:
            best = max(hypotheses, key=lambda hypothesis: hypothesis.score)
            path[searched_frames] = best.tokens[1 : len(searched_frames) + 1]  # the first precedes all frames
        return path

    def _make_decoder(self, lm: Any, lm_weight: float, weights: LMWeights) -> Any:
        options = self._flashlight.LexiconDecoderOptions(
            beam_size=self._beam_size,
            beam_size_token=_TOKENS_PER_FRAME,
            beam_threshold=_BEAM_THRESHOLD,
            lm_weight=lm_weight,
            word_score=weights.word_bonus,
            unk_score=weights.word_bonus - weights.unknown_penalty,
            sil_score=0,
            log_add=False,
            criterion_type=self._flashlight.CriterionType.CTC,
        )
        return self._flashlight.LexiconDecoder(
            options,
            self._trie,
            lm,
            sil_token_idx=self._word_delimiter,
            blank_token_idx=self._alphabet.blank,
            unk_token_idx=self._unknown_word_id,
            transitions=[],
            is_token_lm=False,
        )

    def _build_trie(self, words: Sequence[str], lm_word_count: int) -> Any:
        """Return the lexicon: a trie of the token ids of every word that the acoustic model can spell."""
        trie = self._flashlight.Trie(self._alphabet.size, self._word_delimiter)
        start_state = self._lm.start(False)
        unspellable = 0
        for word_id, word in enumerate(words):
            token_ids = self._alphabet.tokenize(word)
            if None in token_ids:
                unspellable += 1
            else:
                _, score = self._lm.score(start_state, word_id)
                if word_id in self._hotwords.bonuses:
                    score = 0  # the best, so that its first letters stay in the beam
                trie.insert([*token_ids, self._word_delimiter], word_id, score)
        if unspellable and unspellable == lm_word_count:
            raise InputError(
                f"{self._file}: has no word that this model can spell; give one for its language"
            )
        if unspellable:
            logger.info(
                "%s: %d of its %d words have letters that the model lacks; decoding uses the others",
                self._file,
                unspellable,
                lm_word_count,
            )
        trie.smear(self._flashlight.SmearingMode.MAX)
        return trie

    @contextmanager
    def _extra_words(self, words: Iterable[str]) -> Iterator[None]:
        """Add `words` to the trie for one search.

        The decoder follows only the trie, so a clearly spoken word outside the lexicon would be broken up.
        """
        changed_nodes = []
        for word in words:
            token_ids = [token_id for token_id in self._alphabet.tokenize(word) if token_id is not None]
            node = self._trie.search([])  # the root; get_root would have Python free it
            for token_id in [*token_ids, self._word_delimiter]:
                children = node.children  # a copy
                if token_id not in children:
                    changed_nodes.append((node, children))
                    child = self._flashlight.TrieNode(token_id)
                    child.max_score = node.max_score
                    node.children = children | {token_id: child}
                node = node.children[token_id]
        try:
            yield
        finally:
            for node, children in reversed(changed_nodes):
                node.children = children


def _load_kenlm(file: Path, unigrams: dict[str, float], words: list[str]) -> Any:
    """Return the language model, in which each word's id is its index in `words`."""
    from flashlight.lib.text.decoder.kenlm import KenLM
    from flashlight.lib.text.dictionary import Dictionary

    dictionary = Dictionary(words)
    try:
        with arpa.readable_by_kenlm(file, unigrams) as plain_file, _silenced_stderr():
            return KenLM(str(plain_file), dictionary)
    except RuntimeError as error:
        last_line = str(error).split("\n")[-1]
        cause = " ".join(last_line.split())[:200]
        raise InputError(f"{file}: is not a model that KenLM reads ({cause}); build it again") from None


@contextmanager
def _silenced_stderr() -> Iterator[None]:
    """Discard what native code prints. KenLM draws a progress bar and gives advice that does not apply."""
    sys.stderr.flush()
    original_stderr = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as devnull:
            os.dup2(devnull.fileno(), 2)
            yield
    finally:
        os.dup2(original_stderr, 2)
        os.close(original_stderr)
