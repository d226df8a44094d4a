"""Convert between Arabic script and Buckwalter transliteration, and recognise Buckwalter."""

import re
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

from klaam_pipeline.text.spelling import LATIN_PREFIX, TAG

_SYMBOLS = "'|>&<}AbptvjHxd*rzs$SDTZEg" + "_fqklmnhwYyFNKaui~o" + "`{PJVG"
_CODE_POINTS = [
    *range(0x0621, 0x063B),
    *range(0x0640, 0x0653),
    0x0670,
    0x0671,
    0x067E,
    0x0686,
    0x06A4,
    0x06AF,
]
_TO_BUCKWALTER = dict(zip(_CODE_POINTS, _SYMBOLS, strict=True))
# The Arabic Speech Corpus writes ث as ^.
_TO_ARABIC = {ord(symbol): point for point, symbol in _TO_BUCKWALTER.items()} | {ord("^"): ord("ث")}

_WORD = re.compile(r"\S+")
_ARABIC_LETTER = re.compile("[\u0621-\u064a]")
_LATIN_LETTER = re.compile("[A-Za-z]")
_NOT_BUCKWALTER = re.compile("[ceBCILMOQRUWX]")
# Patterns that English lacks: a symbol used as a letter, or a capital inside a word.
_ONLY_IN_BUCKWALTER = re.compile(r"[a-z][A-Z]|[A-Z]{2}[a-z]|[A-Za-z][$*<>|}~]|[$*<>|}{][A-Za-z]")
_NO_VOWEL = re.compile(r"(?=.*[a-z])[^aeiouy]{2,}")
_SAMPLE_WORDS = 20_000
_MIN_POSSIBLE_SHARE = 0.85  # of words that have only Buckwalter's letters
_MIN_LIKELY_SHARE = 0.3  # of words that do not look like English


def to_arabic(text: str) -> str:
    """Convert Buckwalter to Arabic script.

    Args:
        text: Buckwalter text. Tags such as `<UNK>`, and words with letters that Buckwalter lacks, are kept.

    Returns:
        The text in Arabic script.

    Example:
        >>> to_arabic(">hlA bkm <UNK>")
        'أهلا بكم <UNK>'
    """
    return _convert_words(text, _word_to_arabic)


def to_buckwalter(text: str) -> str:
    """Convert Arabic script to Buckwalter.

    Args:
        text: Text in Arabic script.

    Returns:
        The text in Buckwalter. A Latin word gets the prefix `@@LAT`, so that it is not read back as Arabic.

    Example:
        >>> to_buckwalter("في hall")
        'fy @@LAThall'
    """
    return _convert_words(text, _word_to_buckwalter)


def has_arabic_letters(texts: Iterable[str]) -> bool:
    return any(map(_ARABIC_LETTER.search, texts))


def is_buckwalter_file(
    file: Path, texts: Iterable[str], script: str = "auto", *, expected: bool | None = None
) -> bool:
    """Return whether the transcripts of `file` are to be converted from Buckwalter.

    A `script` of "buckwalter" or "native" decides, and with "auto" the texts do. Unless the caller says
    whether Buckwalter is `expected`, it is where the name contains ".bw" or the folder is called "bw".
    """
    if script != "auto":
        return script == "buckwalter"
    if expected is None:
        expected = ".bw" in file.name.lower() or file.parent.name.lower() == "bw"
    return is_buckwalter(texts, expected=expected)


def in_native_script(file: Path, texts: list[str], script: str) -> list[str]:
    """Return the transcripts of `file`, converted to Arabic script if they are Buckwalter."""
    if is_buckwalter_file(file, texts, script):
        return [to_arabic(text) for text in texts]
    return texts


def is_buckwalter(texts: Iterable[str], *, expected: bool = False) -> bool:
    """Return whether the texts, taken together, are Buckwalter and neither Arabic script nor English.

    Where Buckwalter is `expected`, it is enough that nothing speaks against it.
    """
    untagged = (word for text in texts for word in TAG.sub(" ", text).split())
    with_letters = (word for word in untagged if any(map(str.isalpha, word)))
    words = list(islice(with_letters, _SAMPLE_WORDS))
    possible = [word for word in words if _LATIN_LETTER.search(word) and not _NOT_BUCKWALTER.search(word)]
    if len(possible) <= _MIN_POSSIBLE_SHARE * len(words):
        return False
    if expected:
        return True
    if not any(map(_ONLY_IN_BUCKWALTER.search, possible)):
        return False
    likely = [word for word in possible if _ONLY_IN_BUCKWALTER.search(word) or _NO_VOWEL.fullmatch(word)]
    return len(likely) >= _MIN_LIKELY_SHARE * len(words)


def _word_to_arabic(word: str) -> str:
    return word if _NOT_BUCKWALTER.search(word) else word.translate(_TO_ARABIC)


def _word_to_buckwalter(word: str) -> str:
    return LATIN_PREFIX + word if _LATIN_LETTER.search(word) else word.translate(_TO_BUCKWALTER)


def _convert_words(text: str, convert: Callable[[str], str]) -> str:
    pieces = TAG.split(text)  # the odd ones are tags
    pieces[::2] = [_WORD.sub(lambda match: convert(match[0]), piece) for piece in pieces[::2]]
    return "".join(pieces)
