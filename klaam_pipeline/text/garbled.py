"""Recognise Arabic text that a wrong encoding has destroyed."""

import re

from klaam_pipeline.text.buckwalter import has_arabic_letters

_SECOND_BYTES_IN_CP1256 = re.escape(bytes(range(0x80, 0xC0)).decode("cp1256"))
_MOJIBAKE = re.compile(
    r"(?:[ØÙÿŸ][^\x00-\x7f]){2}"  # UTF-8 that was read as Windows-1252 or Mac Roman
    rf"|(?:[طظ][{_SECOND_BYTES_IN_CP1256}]){{2}}"  # UTF-8 that was read as Windows-1256
    r"|[À-ÿ]{4}"  # Windows-1256 that was read as Windows-1252
    r"|\ufffd"
)
_WORD_OF_QUESTION_MARKS = re.compile(r"(?<!\S)\?{3,}(?!\S)")


def has_lost_letters(text: str) -> bool:
    """Return whether a text's Arabic has become question marks, as in a CSV that Excel saved as ANSI."""
    if "??" not in text or has_arabic_letters([text]):
        return False
    return text.count("?") > sum(map(str.isalpha, text))


def has_lost_word(text: str) -> bool:
    """Return whether any word of a text is only question marks."""
    return "??" in text and (has_lost_letters(text) or bool(_WORD_OF_QUESTION_MARKS.search(text)))


def is_mojibake(text: str) -> bool:
    return _MOJIBAKE.search(text) is not None
