"""Named rules that turn a transcript into the text a model learns and is scored on."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cache

from klaam_pipeline.errors import require_choice
from klaam_pipeline.text.tags import strip_tags


@dataclass(frozen=True)
class Profile:
    keep_diacritics: bool = False
    fold_spellings: bool = False


# Models record a profile by name, so a name's rules must not change. New rules get a new name.
PROFILES = {
    "default": Profile(),
    "diacritized": Profile(keep_diacritics=True),
    "folded": Profile(fold_spellings=True),
}

_DIACRITICS = frozenset(map(chr, [*range(0x064B, 0x0653), 0x0670]))
_COMPOSING_MARKS = "\u0653\u0654\u0655"  # madda and hamzas, which make آ أ إ ؤ ئ
_UNCOMPOSED = re.compile(f"[{_COMPOSING_MARKS}]")
# Letters that Persian and Urdu keyboards put in place of Arabic ones, alef wasla, and signs.
_VARIANTS = dict(zip("کڪیھہۃٱ٪٫٬’", "ككيههةا%.,'", strict=True))
_FOLDS = str.maketrans("أإآةى", "اااهي")
_SILENT = frozenset("ـ\u06e5\u06e6")  # tatweel, and the small waw and yeh of Qur'anic spelling
# These three are part of the word in "don't" and "3.5", and punctuation elsewhere.
_LOOSE_SIGN = re.compile(r"(?<![a-z])'|'(?![a-z])|(?<!\d)[.,]|[.,](?!\d)")
_LOOSE_MARKS = re.compile("(?<!\\S)[\u064b-\u0652\u0670]+")


def normalize(text: str, profile: str = "default") -> str:
    """The words of `text` under a profile, joined by single spaces. Normalising twice changes nothing."""
    require_choice("normalization", profile, PROFILES)
    rules = PROFILES[profile]
    text = unicodedata.normalize("NFKC", strip_tags(text)).lower()
    text = text.translate(_replacements(rules.keep_diacritics))
    text = _UNCOMPOSED.sub("", unicodedata.normalize("NFC", text))
    if rules.fold_spellings:
        text = text.translate(_FOLDS)
    return " ".join(_LOOSE_MARKS.sub("", _LOOSE_SIGN.sub(" ", text)).split())


def normalize_without(text: str, profile: str, ignored: str) -> str:
    """`normalize`, with the `ignored` characters deleted, whether they are written or result from it."""
    if not ignored:
        return normalize(text, profile)
    deletions = dict.fromkeys(map(ord, "".join(ignored.split())))
    return " ".join(normalize(strip_tags(text).translate(deletions), profile).translate(deletions).split())


class _Replacements(dict[int, str]):
    """A table for str.translate that fills as characters are met."""

    def __init__(self, keep_diacritics: bool) -> None:
        self._keep_diacritics = keep_diacritics

    def __missing__(self, code: int) -> str:
        return self.setdefault(code, _replacement(chr(code), self._keep_diacritics))


_replacements = cache(_Replacements)


def _replacement(character: str, keep_diacritics: bool) -> str:
    character = _VARIANTS.get(character, character)
    category = unicodedata.category(character)
    if character in _DIACRITICS:
        return character if keep_diacritics else ""
    if character in _COMPOSING_MARKS or character in "%'.,":
        return character
    if character in _SILENT or category == "Cf" or category[0] == "M":
        return ""
    if category == "Nd":
        return str(unicodedata.digit(character))
    return character if category[0] in "LN" or category == "Sc" else " "
