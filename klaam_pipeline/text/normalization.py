"""Named rules that turn a transcript into the text a model learns and is scored on."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from klaam_pipeline.errors import require_choice
from klaam_pipeline.text.hamza import seat_hamzas
from klaam_pipeline.text.marks import has_unclear_speech, strip_marks
from klaam_pipeline.text.numbers import NUMBER_OR_UNIT, spell_numbers
from klaam_pipeline.text.spelling import (
    LATIN_PREFIX,
    NUMBER_FORM,
    plain_forms,
    plain_letters,
    respell_uthmani,
    strip_tags,
)

RULES_VERSION = 2  # 1 is every run that recorded no version

# Version 2 keeps a loose hamza, and keeps 10³ from becoming 103, in every profile. It also reads numbers by
# their kind, and knows more marks.
_COMBINING_HAMZA = re.compile("[\u0654\u0655]")
_NUMBER_OR_MARK = re.compile(r"[\d%٪٫٬$€£\[(<{*#&]")


@dataclass(frozen=True, kw_only=True)
class Profile:
    """How a normalisation profile differs from the default one."""

    keep_diacritics: bool = False
    fold_letters: bool = False  # merge the letters that writers interchange
    as_spoken: bool = False  # drop the marks of corpora, spell numbers out, and respell Uthmani words
    as_written: bool = False  # as spoken, but with the digits, the punctuation and the case kept

    @property
    def drops_marks(self) -> bool:
        return self.as_spoken or self.as_written


# Models record a profile by name. New rules get a new name, and a correction raises RULES_VERSION.
PROFILES = {
    "default": Profile(),
    "diacritized": Profile(keep_diacritics=True),
    "folded": Profile(fold_letters=True),
    "spoken": Profile(as_spoken=True),
    "written": Profile(as_written=True),
}

SILENT_SIGNS = '.,،;؛:?؟!"«»()'
PUNCTUATION = SILENT_SIGNS + "-'/%+&=@°"  # what the written profile keeps
DIACRITICS = frozenset(map(chr, [*range(0x064B, 0x0653), 0x0670]))
_COMPOSING_MARKS = "\u0653\u0654\u0655"  # madda and hamzas, which make آ أ إ ؤ ئ
_UNCOMPOSED_MARK = re.compile(f"[{_COMPOSING_MARKS}]")
# Letters that Persian and Urdu keyboards put in place of Arabic ones, alef wasla, and signs.
_VARIANTS = dict(zip("کڪیھہۃٱ٪٫٬’", "ككيههةا%.,'", strict=True))
_FOLDS = str.maketrans("أإآةى", "اااهي")
_FOLDS_AND_DIACRITICS = _FOLDS | {ord(diacritic): None for diacritic in DIACRITICS}
_SILENT = frozenset("ـ\u06e5\u06e6")  # tatweel, and the small waw and yeh of Qur'anic spelling
# These three are part of the word in "don't" and "3.5", and punctuation elsewhere.
_SIGN_AS_PUNCTUATION = re.compile(r"(?<![a-z])'|'(?![a-z])|(?<!\d)[.,]|[.,](?!\d)")
_AROUND_PUNCTUATION = re.compile(f"([{re.escape(PUNCTUATION)}]+)")
_PLAIN_PUNCTUATION = str.maketrans("“”„‘’–—٪٫٬۔[]⁄", '"""\'\'--%.,.()/')
_UNSAID_PUNCTUATION = re.compile(
    r"(?<!\w)-+(?!\d)|(?<=\w)-+(?!\w)"  # a dash outside a word, which marks a turn or a break
    r"|\(\W*\)|«\W*»"  # brackets that a mark has left empty
    r"|(?<!\d)%(?=[^\W\d])|(?<!\w)@+|@+(?!\w)"  # the marks of corpora, as in %اه
    r"|^[\s.,،;؛:?؟!]+(?!\d)"
)
# People type a last stop first where an editor lays Arabic out from left to right.
_STOP_TYPED_FIRST = re.compile(r"\s*([.?؟!]) ?([\u0621-\u064a].*\w)\s*")
_LATIN_IN_BRACKETS = re.compile(rf"{LATIN_PREFIX}\(([^()]*)\)")
_SPACE_BEFORE_STOP = re.compile(r" (?=[.,،;؛:?؟!)»](?!\d))|(?<=[(«]) ")
_STOP_WITHOUT_SPACE = re.compile(r"(?<=[.,،;؛:?؟!])(?=[\u0621-\u064a])(?<![\s(«][\u0621-\u064a]\.)")
_ASCII_DIGIT = re.compile("[0-9]")
_ARABIC_LETTER = re.compile("[\u0621-\u064a]")
_OTHER_LETTER = re.compile(r"[^\W\d_\u0600-\u06ff]")
_DIACRITICS_WITHOUT_LETTER = re.compile("(?<!\\S)[\u064b-\u0652\u0670]+")


def normalize(text: str, profile: str = "default") -> str:
    """Return a transcript as a model learns it and is scored on it.

    Punctuation, diacritics, tatweel, invisible characters and tags such as `<UNK>` are removed. Ligatures
    and Persian forms become plain Arabic letters, digits become 0 to 9, and Latin words lower case.

    Args:
        text: The transcript, in Arabic script. Convert Buckwalter with `to_arabic` first.
        profile: "default"; "diacritized", which keeps diacritics; "folded", which also turns أ إ آ into
            ا, ة into ه and ى into ي; "spoken", which also drops marks such as `[موسيقى]`, and spells
            out the numbers of Arabic text; or "written", which drops those marks too, and keeps
            punctuation, digits and case.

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
    if rules.as_spoken:
        return _normalize_as_spoken(text)
    if rules.as_written:
        return _normalize_as_written(text)
    text = seat_hamzas(plain_forms(strip_tags(text))).lower()
    text = _plain_characters(text, rules.keep_diacritics)
    if rules.fold_letters:
        text = text.translate(_FOLDS)
    text = _SIGN_AS_PUNCTUATION.sub(" ", text)
    text = _DIACRITICS_WITHOUT_LETTER.sub("", text)
    return " ".join(text.split())


def fold(normalized: str) -> str:
    """Return normalised text without diacritics, and with the letters that writers interchange merged."""
    return normalized.translate(_FOLDS_AND_DIACRITICS)


def is_bare_number(text: str) -> bool:
    """Return whether a transcript is only ASCII numbers, so that nothing in it shows its language."""
    return bool(_ASCII_DIGIT.search(text)) and not any(map(str.isalpha, strip_marks(text)))


def is_foreign(normalized: str) -> bool:
    """Return whether a text has letters, and none of them is Arabic."""
    return bool(_OTHER_LETTER.search(normalized)) and not _ARABIC_LETTER.search(normalized)


@dataclass(frozen=True)
class TextEdits:
    """A recipe's changes to its transcripts, beside those of its profile."""

    ignored: str = ""  # characters to delete
    replacements: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, chars_to_ignore: Iterable[str] | None, replacements: Mapping[str, str] | None) -> "TextEdits":
        return cls("".join(chars_to_ignore or ()), tuple(sorted((replacements or {}).items())))

    def replace(self, text: str) -> str:
        """Apply the replacements in one pass. Where several match, the longest wins."""
        if not self.replacements:
            return text
        pattern, new_by_old = self._compiled
        return pattern.sub(lambda match: new_by_old[match[0]], text)

    def normalize(self, text: str, profile: str) -> str:
        """Replace, normalise, and delete the ignored characters, both as written and as normalised."""
        text = self.replace(text)
        if not self.ignored:
            return normalize(text, profile)
        deletions = dict.fromkeys(map(ord, "".join(self.ignored.split())))
        without_marks = strip_marks(text) if PROFILES[profile].drops_marks else strip_tags(text)
        text = normalize(without_marks.translate(deletions), profile).translate(deletions)
        return " ".join(text.split())

    @cached_property
    def _compiled(self) -> tuple[re.Pattern[str], dict[str, str]]:
        new_by_old = dict(self.replacements)
        longest_first = sorted(new_by_old, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first))), new_by_old


def _plain_characters(text: str, keep_diacritics: bool = False) -> str:
    text = text.translate(_replacements(keep_diacritics))
    return _UNCOMPOSED_MARK.sub("", unicodedata.normalize("NFC", text))


def _said_text(text: str) -> str:
    """Return a transcript without the marks that nobody says, and in standard spelling."""
    return respell_uthmani(seat_hamzas(strip_marks(plain_letters(text))))


def _normalize_as_written(text: str) -> str:
    text = _LATIN_IN_BRACKETS.sub(r" \1 ", text)
    # Dropping a character can bring two others together, as in (مو_سيقى), so the rules run until they rest.
    while (tidied := _tidy_written(text)) != text:
        text = tidied
    return text if any(map(str.isalnum, text)) else ""


def _tidy_written(text: str) -> str:
    parts = _AROUND_PUNCTUATION.split(strip_tags(_said_text(text)).translate(_PLAIN_PUNCTUATION))
    parts[::2] = map(_plain_characters, parts[::2])  # the odd ones are punctuation
    text = "".join(parts)
    if misplaced := _STOP_TYPED_FIRST.fullmatch(text):
        text = misplaced[2] + misplaced[1]
    text = " ".join(_UNSAID_PUNCTUATION.sub(" ", text).split())
    return _STOP_WITHOUT_SPACE.sub(" ", _SPACE_BEFORE_STOP.sub("", text))


def _normalize_as_spoken(text: str) -> str:
    text = _said_text(text)
    if NUMBER_OR_UNIT.search(text) and _has_arabic_numbers(text):
        text = spell_numbers(text)
    return normalize(text)


def _has_arabic_numbers(text: str) -> bool:
    """Return whether half the words are Arabic, or one beside a number is. A bare number counts as Arabic."""
    if not _OTHER_LETTER.search(text):
        return True
    words = normalize(text).split()
    arabic_count = sum(1 for word in words if _ARABIC_LETTER.search(word))
    other_count = sum(1 for word in words if _OTHER_LETTER.search(word))
    if arabic_count >= other_count:
        return True
    return any(
        _ARABIC_LETTER.search("".join(words[max(index - 1, 0) : index + 2]))
        for index, word in enumerate(words)
        if NUMBER_OR_UNIT.search(word) and not _OTHER_LETTER.search(word)
    )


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
    if character in DIACRITICS:
        return character if keep_diacritics else ""
    if character in _COMPOSING_MARKS or character in "%'.,":
        return character
    if character in _SILENT or category == "Cf" or category[0] == "M":  # invisible, or a combining mark
        return ""
    if category == "Nd":
        return str(unicodedata.digit(character))
    is_spoken = category[0] in "LN" or category == "Sc"  # a letter, a number or a currency sign
    return character if is_spoken else " "


# A run records the version of the rules that it began under. No old rule is kept, so these tests look only
# for the characters that a correction concerns. They may flag too much, and never too little.
def is_affected(raw_text: str, profile: str, version: int) -> bool:
    """Return whether a correction since rules `version` may have changed a transcript, or left it out."""
    if version >= RULES_VERSION:
        return False
    text = unicodedata.normalize("NFKC", raw_text)
    if _COMBINING_HAMZA.search(text) or NUMBER_FORM.search(raw_text) or has_unclear_speech(raw_text):
        return True
    return PROFILES[profile].as_spoken and _NUMBER_OR_MARK.search(text) is not None
