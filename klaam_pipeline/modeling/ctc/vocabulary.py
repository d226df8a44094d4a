"""A CTC vocabulary: building one from transcripts, reading one from a tokenizer, and encoding text."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from klaam_pipeline.modeling.model_facts import is_buckwalter_vocabulary
from klaam_pipeline.text.buckwalter import has_arabic_letters, to_arabic

if TYPE_CHECKING:  # an exported model reads its tokens without transformers
    from transformers import PreTrainedTokenizerBase, Wav2Vec2CTCTokenizer

BLANK = "<pad>"
UNKNOWN = "<unk>"
WORD_DELIMITER = "|"  # normalisation removes it from text
WORD_START = "▁"  # how SentencePiece vocabularies write a space


def build_vocabulary(texts: Iterable[str], inherited: Mapping[str, int] | None = None) -> dict[str, int]:
    """Return the id of each token: an Arabic checkpoint's `inherited` tokens in their order, then new ones.

    The new ones are sorted, so that they depend neither on the order of the corpora nor on the hash seed.
    """
    characters: set[str] = set()
    for text in texts:
        characters.update(text)
    characters.discard(" ")
    kept_tokens = []
    if inherited and has_arabic_letters(inherited):
        kept_tokens = sorted(inherited, key=inherited.__getitem__)
    tokens = dict.fromkeys([*kept_tokens, BLANK, UNKNOWN, WORD_DELIMITER, *sorted(characters)])
    return {token: token_id for token_id, token in enumerate(tokens)}


def has_subwords(tokens: Collection[str]) -> bool:
    """Return whether the tokens are SentencePiece subwords. omniASR's, for example, are characters."""
    return any(token.startswith(WORD_START) and token != WORD_START for token in tokens)


def read_token_to_id(tokenizer: PreTrainedTokenizerBase, blank: int, script: str = "auto") -> dict[str, int]:
    """Return the id of each of a tokenizer's tokens, in Arabic script and with this module's special tokens.

    Args:
        blank: The id of the CTC blank.
        script: How the vocabulary writes Arabic: native, buckwalter, or auto to detect it.
    """
    special_tokens = {
        blank: BLANK,
        tokenizer.unk_token_id: UNKNOWN,
        _find_word_delimiter_id(tokenizer): WORD_DELIMITER,
    }
    token_to_id = {
        token: token_id for token, token_id in tokenizer.get_vocab().items() if token_id not in special_tokens
    }
    if script == "buckwalter" or (script == "auto" and is_buckwalter_vocabulary(token_to_id)):
        token_to_id = _to_arabic_script(token_to_id)
    for token_id, token in special_tokens.items():
        if token_id is not None:
            token_to_id[token] = token_id
    return token_to_id


def encode(text: str, vocabulary: Mapping[str, int]) -> list[int]:
    """Return the token id of each character of a normalised text."""
    unknown_id = vocabulary.get(UNKNOWN, vocabulary[WORD_DELIMITER])
    return [vocabulary.get(character, unknown_id) for character in text.replace(" ", WORD_DELIMITER)]


def make_tokenizer(vocabulary: Mapping[str, int]) -> Wav2Vec2CTCTokenizer:
    """Return a tokenizer that has exactly the tokens of `vocabulary`."""
    from transformers import Wav2Vec2CTCTokenizer

    with TemporaryDirectory() as folder:
        file = Path(folder, "vocab.json")
        file.write_text(json.dumps(vocabulary))
        # Unless they are None, <s> and </s> are added, and the tokenizer outgrows the head.
        return Wav2Vec2CTCTokenizer(
            str(file),
            bos_token=None,
            eos_token=None,
            unk_token=UNKNOWN,
            pad_token=BLANK,
            word_delimiter_token=WORD_DELIMITER,
            clean_up_tokenization_spaces=False,
        )


def _find_word_delimiter_id(tokenizer: PreTrainedTokenizerBase) -> int | None:
    token_to_id = tokenizer.get_vocab()
    # A loaded tokenizer's word_delimiter_token is | whatever was saved. Only the map has the true one.
    word_delimiter = tokenizer.special_tokens_map.get("word_delimiter_token")
    if word_delimiter is not None:
        candidates = [word_delimiter, " "]
    elif has_subwords(token_to_id):
        candidates = [WORD_DELIMITER, " "]
    else:
        candidates = [" ", WORD_START, WORD_DELIMITER]
    return next((token_to_id[token] for token in candidates if token in token_to_id), None)


def _to_arabic_script(token_to_id: Mapping[str, int]) -> dict[str, int]:
    converted = {}
    # Both ^ and v stand for ث. In sorted order v wins, and it is the standard one.
    for token in sorted(token_to_id):
        arabic_token = to_arabic(token) if len(token) == 1 else token
        converted[arabic_token] = token_to_id[token]
    return converted
