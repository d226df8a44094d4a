"""Tags that annotators put among the words, such as <UNK> and [music]."""

import re

LATIN_PREFIX = "@@LAT"

_EVENTS = "unk|noise|spoken_noise|sil|music|laugh|laughter|applause|موسيقى|تصفيق|ضحك"
# A word that was not understood, or a sound that is no word.
_NON_WORD = rf"(?i:<(?:{_EVENTS})>|\[(?:{_EVENTS})\])|(?<!\S)UNK(?!\S)"

# A tag, with the word that it is glued to. Both look like Buckwalter, and neither is.
TAG = re.compile(rf"({_NON_WORD}|{LATIN_PREFIX}\S*)")
_UNSPOKEN = re.compile(rf"{_NON_WORD}|{LATIN_PREFIX}")


def strip_tags(text: str) -> str:
    """Return `text` without its tags. A word that is marked as Latin stays."""
    return _UNSPOKEN.sub(" ", text)
