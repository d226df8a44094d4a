"""Beam search with an n-gram model, by flashlight-text's decoder and KenLM."""

import logging
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from klaam_pipeline.errors import InputError
from klaam_pipeline.inference.alphabet import Alphabet, Emissions, TokenPath
from klaam_pipeline.inference.lm_weights import LMWeights
from klaam_pipeline.lm import arpa
from klaam_pipeline.text.buckwalter import is_buckwalter, to_arabic

logger = logging.getLogger(__name__)

_TOKENS_TRIED = 12  # in each frame
_BEAM_WIDTH = 25.0  # below the best score, in natural logs
_SURELY_BLANK = -1e-3  # of a run of such frames, only the first is searched
_IMPOSSIBLE = -1e4


class BeamSearch:
    def __init__(self, file: Path, alphabet: Alphabet, beam_size: int) -> None:
        try:
            from flashlight.lib.text import decoder, dictionary
            from flashlight.lib.text.decoder.kenlm import KenLM
        except ImportError:
            raise InputError('beam search needs the lm extra; run pip install ".[lm]" in the clone') from None
        if alphabet.gap is None or alphabet.has_subwords:
            raise InputError(f"{file}: needs a model that writes characters and word gaps; leave out --lm")
        if beam_size < 1:
            raise InputError(f"beam_size is {beam_size}; give 1 or more")
        self._native, self._alphabet, self._gap, self._beam_size = decoder, alphabet, alphabet.gap, beam_size
        words = arpa.read_words(file)
        self._unknown = len(words)
        entries = dictionary.Dictionary()
        for word in [*words, arpa.UNKNOWN]:
            entries.add_entry(word)
        try:
            with arpa.readable_by_kenlm(file) as plain, _without_native_messages():
                self._model = KenLM(str(plain), entries)
        except RuntimeError as error:
            cause = " ".join(str(error).split("\n")[-1].split())[:200]
            raise InputError(
                f"{file}: is not an ARPA model that KenLM reads ({cause}); build it again"
            ) from None
        self._trie = self._spell_out(file, words)

    def __call__(self, emissions: Emissions, weights: LMWeights) -> TokenPath:
        native, alphabet = self._native, self._alphabet
        # A word is scored at the gap after it, which a model does not write at the end.
        closing = np.full((1, emissions.shape[1]), _IMPOSSIBLE, np.float32)
        closing[0, [self._gap, alphabet.blank]] = 0
        blank = emissions[:, alphabet.blank] > _SURELY_BLANK
        searched = np.flatnonzero(~blank | np.diff(blank, prepend=False))
        closed = np.concatenate([emissions[searched], closing, closing], dtype=np.float32)
        options = native.LexiconDecoderOptions(
            beam_size=self._beam_size,
            beam_size_token=_TOKENS_TRIED,
            beam_threshold=_BEAM_WIDTH,
            lm_weight=weights.lm_weight * math.log(10),  # ARPA's logs are to base 10
            word_score=weights.word_bonus,
            unk_score=weights.word_bonus - weights.unknown_penalty,
            sil_score=0,
            log_add=False,
            criterion_type=native.CriterionType.CTC,
        )
        search = native.LexiconDecoder(
            options, self._trie, self._model, self._gap, alphabet.blank, self._unknown, [], False
        )
        path = emissions.argmax(-1)
        with self._also_spelling([word.text for word in alphabet.words(path, emissions)]):
            found = search.decode(closed.ctypes.data, *closed.shape)
        if found:
            path[searched] = max(found, key=lambda result: result.score).tokens[1 : len(searched) + 1]
        return path

    def _spell_out(self, file: Path, words: Sequence[str]) -> Any:
        trie = self._native.Trie(self._alphabet.size, self._gap)
        start, spelt = self._model.start(False), 0
        written = (
            map(to_arabic, words)
            if self._alphabet.is_arabic and is_buckwalter(words, expected=True)
            else words
        )
        for number, word in enumerate(written):
            if None not in (tokens := self._alphabet.spell(word)):
                trie.insert([*tokens, self._gap], number, self._model.score(start, number)[1])
                spelt += 1
        if not spelt:
            raise InputError(f"{file}: has no word that this model can spell; give one for its language")
        if spelt < len(words):
            logger.info(
                "%s: this model cannot spell %d of its %d words", file, len(words) - spelt, len(words)
            )
        trie.smear(self._native.SmearingMode.MAX)
        return trie

    @contextmanager
    def _also_spelling(self, words: Sequence[str]) -> Iterator[None]:
        """The decoder follows the lexicon's spellings. With these, a clearly spoken new word stays whole."""
        earlier = []
        for word in words:
            node = self._trie.search([])  # the root; get_root would have Python free it
            for token in [*filter(lambda row: row is not None, self._alphabet.spell(word)), self._gap]:
                if token not in (children := node.children):
                    earlier.append((node, children))
                    child = self._native.TrieNode(token)
                    child.max_score = node.max_score
                    node.children = children | {token: child}
                node = node.children[token]
        try:
            yield
        finally:
            for node, children in reversed(earlier):
                node.children = children


@contextmanager
def _without_native_messages() -> Iterator[None]:
    """KenLM draws a progress bar and gives advice that does not apply here."""
    sys.stderr.flush()
    kept = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)
