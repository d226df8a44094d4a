"""The characters that a model writes."""

import json
import string
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from transformers import PreTrainedTokenizerBase, Wav2Vec2CTCTokenizer

from klaam_pipeline.text.buckwalter import has_arabic_letters, to_arabic

BLANK = "<pad>"
UNKNOWN = "<unk>"
WORD_DELIMITER = "|"  # normalisation removes it from text
WORD_START = "▁"  # how SentencePiece vocabularies write a space


def build_vocabulary(texts: Iterable[str], inherited: Mapping[str, int] | None = None) -> dict[str, int]:
    """The tokens of an Arabic checkpoint in their order, then the new ones.

    These are sorted, so that they depend neither on the order of the corpora nor on Python's hash seed.
    """
    characters: set[str] = set()
    for text in texts:
        characters.update(text)
    kept = sorted(inherited, key=inherited.__getitem__) if inherited and has_arabic_letters(inherited) else []
    tokens = dict.fromkeys([*kept, BLANK, UNKNOWN, WORD_DELIMITER, *sorted(characters - {" "})])
    return {token: index for index, token in enumerate(tokens)}


def spelt_in_buckwalter(tokens: Collection[str]) -> bool:
    """Buckwalter has letters of both cases, and either none that only English has or signs as letters."""
    letters = {token for token in tokens if len(token) == 1 and token in string.ascii_letters}
    if has_arabic_letters(tokens) or not (any(map(str.isupper, letters)) and any(map(str.islower, letters))):
        return False
    return all(to_arabic(letter) != letter for letter in letters) or len(set("$*<>}&") & set(tokens)) >= 5


def read_token_to_id(tokenizer: PreTrainedTokenizerBase, blank: int, script: str = "auto") -> dict[str, int]:
    """The row of each of a checkpoint's tokens, in Arabic script and with this module's special tokens."""
    rows = tokenizer.get_vocab()
    # A loaded tokenizer's word_delimiter_token is | whatever was saved. Only the map has the true one.
    gap = rows.get(tokenizer.special_tokens_map.get("word_delimiter_token", WORD_DELIMITER), rows.get(" "))
    if "word_delimiter_token" not in tokenizer.special_tokens_map and _spells_characters(rows):
        gap = rows.get(" ", rows.get(WORD_START, gap))
    special = {blank: BLANK, tokenizer.unk_token_id: UNKNOWN, gap: WORD_DELIMITER}
    rows = {token: row for token, row in rows.items() if row not in special}
    if script == "buckwalter" or (script == "auto" and spelt_in_buckwalter(rows)):
        # Both v and ^ are ث. The later one wins, and v is the usual spelling.
        rows = {to_arabic(token) if len(token) == 1 else token: rows[token] for token in sorted(rows)}
    return rows | {token: row for row, token in special.items() if row is not None}


def _spells_characters(tokens: Collection[str]) -> bool:
    """Tell a vocabulary of characters, such as omniASR's, from one of subwords."""
    return not any(token.startswith(WORD_START) and token != WORD_START for token in tokens)


def encode(text: str, vocabulary: Mapping[str, int]) -> list[int]:
    unknown = vocabulary.get(UNKNOWN, vocabulary[WORD_DELIMITER])
    return [vocabulary.get(character, unknown) for character in text.replace(" ", WORD_DELIMITER)]


def make_tokenizer(vocabulary: Mapping[str, int]) -> Wav2Vec2CTCTokenizer:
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
