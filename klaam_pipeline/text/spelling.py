"""Turn ligatures and the Uthmani spelling of the Qur'an into standard spelling."""

import re
import unicodedata

LATIN_PREFIX = "@@LAT"

_EVENTS = "unk|noise|spoken_noise|sil|music|laugh|laughter|applause|موسيقى|تصفيق|ضحك"
# A word that was not understood, or a sound that is no word.
_NON_WORD = rf"(?i:<(?:{_EVENTS})>|\[(?:{_EVENTS})\])|(?<!\S)UNK(?!\S)"

# A tag, with the word that it is glued to. Both look like Buckwalter, and neither is.
TAG = re.compile(rf"({_NON_WORD}|{LATIN_PREFIX}\S*)")
_UNSPOKEN = re.compile(rf"{_NON_WORD}|{LATIN_PREFIX}")
# Unicode decomposes few of the honorifics.
_PHRASES = {
    "\ufd40": "رحمه الله",
    "\ufd41": "رضي الله عنه",
    "\ufd42": "رضي الله عنها",
    "\ufd43": "رضي الله عنهم",
    "\ufd44": "رضي الله عنهما",
    "\ufd45": "رضي الله عنهن",
    "\ufd46": "صلى الله عليه وآله",
    "\ufd47": "عليه السلام",
    "\ufd48": "عليهم السلام",
    "\ufd49": "عليهما السلام",
    "\ufd4a": "عليه الصلاة والسلام",
    "\ufd4b": "قدس سره",
    "\ufd4c": "صلى الله عليه وآله وسلم",
    "\ufd4d": "عليها السلام",
    "\ufd4e": "تبارك وتعالى",
    "\ufd4f": "رحمهم الله",
    "\ufdfa": "صلى الله عليه وسلم",
    "\ufdfb": "جل جلاله",
    "\ufdfd": "بسم الله الرحمن الرحيم",
    "\ufdfe": "سبحانه وتعالى",
    "\ufdff": "عز وجل",
}
_PHRASE_TABLE = {ord(ligature): f" {phrase} " for ligature, phrase in _PHRASES.items()}
# Decomposed, these forms of diacritics begin with a space, which would split their word.
_DIACRITIC_FORMS = dict.fromkeys([*range(0xFC5E, 0xFC64), *range(0xFE70, 0xFE80)])
_DIRECTION_MARKS = re.compile("[\u061c\u200b-\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")
_PRESENTATION_FORM = re.compile("[\ufb50-\ufefc]")
# A power, an index, a fraction or a circled number. NFKC turns each into plain digits.
NUMBER_FORM = re.compile("[⁰¹²³⁴-⁹]+|[₀-₉]+|[¼-¾⅐-⅞①-⑳]")
_ALEF_BEFORE_ALLAH = re.compile("[اٱ\ufe8d\ufe8e][\u064b-\u0652]*(?=\ufdf2)")

_DAGGER_ALEF = "\u0670"
_MARK = "[\u064b-\u0653\u06d6-\u06edـ]"  # diacritics, signs for recitation and tatweel
_WORD = re.compile(f"[\u0621-\u0655{_DAGGER_ALEF}\u0671\u06d6-\u06ed]+")
_NEEDS_RESPELLING = re.compile(
    f"[{_DAGGER_ALEF}\u0671]|آ[ءئؤ]|ء\u064eا|\u0650ى|\\wآ(?!\\w)|آ\\w\u064e?\u0651"
)
# Applied in order. A hyphen stands for a dagger alef that is not yet written out.
_WITH_DIACRITICS = (
    (re.compile(f"و{_DAGGER_ALEF}ا?"), "ا"),  # a waw that has no vowel is silent, as in صَلَوٰة
    (re.compile(f"ى{_DAGGER_ALEF}(?={_MARK}*[\u0621-\u064a])"), "ا"),
    (re.compile(f"(?<=[ىا]){_DAGGER_ALEF}"), ""),
    (re.compile("\u0650ى"), "ي"),
    (re.compile("(?<=[^او])ء\u064eا|^ء\u064eا"), "آ"),
    (re.compile(f"آ(?=[ءئؤ]|\\w{_MARK}?\u0651)|(?<=.)آ$"), "ا"),  # a madda for a long vowel
    (re.compile(_MARK), ""),
    (re.compile("ٱ"), "ا"),
    (re.compile(_DAGGER_ALEF), "-"),
)
_WITHOUT_DIACRITICS = (
    # Standard spelling leaves out this alef too.
    (
        re.compile("(ه)-(?=ذ[اهيى]|ؤلاء|كذا)|(ذ)-(?=لك)|(ل)-(?=كن|ئك)|(رحم)-(?=ن)|(لل|إل)-(?=ه)"),
        r"\1\2\3\4\5",
    ),
    (re.compile("^([وف]?ي)-(?=[أآإ]|بني|قوم|ليت|موسى|عيسى|مريم|نوح|عباد)"), r"\1ا "),  # the vocative
    (re.compile("-"), "ا"),
)


def strip_tags(text: str) -> str:
    """Return `text` without its tags. A word that is marked as Latin stays."""
    return _UNSPOKEN.sub(" ", text)


def plain_letters(text: str) -> str:
    """Return a text in NFKC with no direction marks, in which a ligature for a phrase is words of its own."""
    text = _DIRECTION_MARKS.sub("", text)
    if _PRESENTATION_FORM.search(text):
        text = _ALEF_BEFORE_ALLAH.sub("", text)  # the ligature has its alef already
        text = text.translate(_PHRASE_TABLE).translate(_DIACRITIC_FORMS)
    return plain_forms(text)


def plain_forms(text: str) -> str:
    """Return a text in NFKC, in which 10³ has not become 103, nor 1½ become 11/2."""
    return unicodedata.normalize("NFKC", NUMBER_FORM.sub(_apart_from_digits, text))


def _apart_from_digits(form: re.Match[str]) -> str:
    before = form.string[max(form.start() - 1, 0) : form.start()]
    after = form.string[form.end() : form.end() + 1]
    space_before = " " if before.isnumeric() else ""  # another form counts too, as in ½¼
    space_after = " " if after.isdecimal() else ""
    return space_before + form[0] + space_after


def respell_uthmani(text: str) -> str:
    """Return a text in which Uthmani words have their standard letters, and no diacritics."""
    if not _NEEDS_RESPELLING.search(text):
        return text
    return _WORD.sub(lambda word: _respell(word[0]), text)


def _respell(word: str) -> str:
    for pattern, replacement in (*_WITH_DIACRITICS, *_WITHOUT_DIACRITICS):
        word = pattern.sub(replacement, word)
    return word
