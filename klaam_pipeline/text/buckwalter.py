"""Buckwalter transliteration, in both directions."""

import re
from collections.abc import Callable, Iterable
from itertools import islice
from pathlib import Path

from klaam_pipeline.text.tags import LATIN_PREFIX, TAG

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
# Spellings that English lacks: a symbol used as a letter, or a capital inside a word.
_TELLING = re.compile(r"[a-z][A-Z]|[A-Z]{2}[a-z]|[A-Za-z][$*<>|}~]|[$*<>|}{][A-Za-z]")
_NO_VOWEL = re.compile(r"(?=.*[a-z])[^aeiouy]{2,}")
_SAMPLE_WORDS = 20_000


def to_arabic(text: str) -> str:
    """Arabic script for Buckwalter. Tags, and words with letters that Buckwalter lacks, stay as they are."""
    return _convert_words(
        text, lambda word: word if _NOT_BUCKWALTER.search(word) else word.translate(_TO_ARABIC)
    )


def to_buckwalter(text: str) -> str:
    """Buckwalter for Arabic script. A Latin word is marked @@LAT, so that it is not read back as Arabic."""
    return _convert_words(
        text,
        lambda word: LATIN_PREFIX + word if _LATIN_LETTER.search(word) else word.translate(_TO_BUCKWALTER),
    )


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
    """Whether the transcripts of one file are Buckwalter, and neither Arabic script nor English.

    Where Buckwalter is `expected`, it is enough that nothing speaks against it.
    """
    untagged = (word for text in texts for word in TAG.sub(" ", text).split())
    words = list(islice((word for word in untagged if any(map(str.isalpha, word))), _SAMPLE_WORDS))
    possible = [word for word in words if _LATIN_LETTER.search(word) and not _NOT_BUCKWALTER.search(word)]
    if len(possible) <= 0.85 * len(words):
        return False
    if expected:
        return True
    telling = [bool(_TELLING.search(word)) for word in possible]
    likely = sum(
        tells or bool(_NO_VOWEL.fullmatch(word)) for word, tells in zip(possible, telling, strict=True)
    )
    return any(telling) and likely >= 0.3 * len(words)


def _convert_words(text: str, convert: Callable[[str], str]) -> str:
    pieces = TAG.split(text)  # the odd ones are tags
    pieces[::2] = [_WORD.sub(lambda match: convert(match[0]), piece) for piece in pieces[::2]]
    return "".join(pieces)
