"""Named rules that turn a transcript into the text a model learns and is scored on."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cache

from klaam_pipeline.errors import require_choice
from klaam_pipeline.text.tags import strip_tags


@dataclass(frozen=True, kw_only=True)
class Profile:
    """How a normalisation profile differs from the default one."""

    keep_diacritics: bool = False
    fold_letters: bool = False  # merge the letters that writers interchange


# Models record a profile by name, so a name's rules must not change. New rules get a new name.
PROFILES = {
    "default": Profile(),
    "diacritized": Profile(keep_diacritics=True),
    "folded": Profile(fold_letters=True),
}

_DIACRITICS = frozenset(map(chr, [*range(0x064B, 0x0653), 0x0670]))
_COMPOSING_MARKS = "\u0653\u0654\u0655"  # madda and hamzas, which make آ أ إ ؤ ئ
_UNCOMPOSED_MARK = re.compile(f"[{_COMPOSING_MARKS}]")
# Letters that Persian and Urdu keyboards put in place of Arabic ones, alef wasla, and signs.
_VARIANTS = dict(zip("کڪیھہۃٱ٪٫٬’", "ككيههةا%.,'", strict=True))
_FOLDS = str.maketrans("أإآةى", "اااهي")
_SILENT = frozenset("ـ\u06e5\u06e6")  # tatweel, and the small waw and yeh of Qur'anic spelling
# These three are part of the word in "don't" and "3.5", and punctuation elsewhere.
_SIGN_AS_PUNCTUATION = re.compile(r"(?<![a-z])'|'(?![a-z])|(?<!\d)[.,]|[.,](?!\d)")
_DIACRITICS_WITHOUT_LETTER = re.compile("(?<!\\S)[\u064b-\u0652\u0670]+")


def normalize(text: str, profile: str = "default") -> str:
    """Return a transcript as a model learns it and is scored on it.

    Punctuation, diacritics, tatweel, invisible characters and tags such as `<UNK>` are removed. Ligatures
    and Persian forms become plain Arabic letters, digits become 0 to 9, and Latin words lower case.

    Args:
        text: The transcript, in Arabic script. Convert Buckwalter with `to_arabic` first.
        profile: "default"; "diacritized", which keeps diacritics; or "folded", which also turns أ إ آ into
            ا, ة into ه and ى into ي.

    Returns:
        The words, joined by single spaces. Normalising them again changes nothing.

    Raises:
        InputError: If the profile is unknown.

    Example:
        >>> normalize("كَتَبَ الوَلَدُ.")
        'كتب الولد'
        >>> normalize("إلى المدرسة", "folded")
        'الي المدرسه'
    """
    require_choice("normalization", profile, PROFILES)
    rules = PROFILES[profile]
    text = unicodedata.normalize("NFKC", strip_tags(text)).lower()
    text = text.translate(_replacements(rules.keep_diacritics))
    text = _UNCOMPOSED_MARK.sub("", unicodedata.normalize("NFC", text))
    if rules.fold_letters:
        text = text.translate(_FOLDS)
    text = _SIGN_AS_PUNCTUATION.sub(" ", text)
    text = _DIACRITICS_WITHOUT_LETTER.sub("", text)
    return " ".join(text.split())


def normalize_without(text: str, profile: str, ignored: str) -> str:
    """Normalise a text and delete the `ignored` characters, both as written and as normalised."""
    if not ignored:
        return normalize(text, profile)
    deletions = dict.fromkeys(map(ord, "".join(ignored.split())))
    text = strip_tags(text).translate(deletions)
    text = normalize(text, profile).translate(deletions)
    return " ".join(text.split())


class _Replacements(dict[int, str]):
    """A table for str.translate that computes each character's entry on first use."""

    def __init__(self, keep_diacritics: bool) -> None:
        self._keep_diacritics = keep_diacritics

    def __missing__(self, code: int) -> str:
        return self.setdefault(code, _replacement(chr(code), self._keep_diacritics))


_replacements = cache(_Replacements)


def _replacement(character: str, keep_diacritics: bool) -> str:
    """Return what a character becomes: itself, its plain form, a space or nothing."""
    character = _VARIANTS.get(character, character)
    category = unicodedata.category(character)
    if character in _DIACRITICS:
        return character if keep_diacritics else ""
    if character in _COMPOSING_MARKS or character in "%'.,":
        return character
    if character in _SILENT or category == "Cf" or category[0] == "M":  # invisible, or a combining mark
        return ""
    if category == "Nd":
        return str(unicodedata.digit(character))
    is_spoken = category[0] in "LN" or category == "Sc"  # a letter, a number or a currency sign
    return character if is_spoken else " "
