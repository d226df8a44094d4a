"""Write a combining hamza that Unicode cannot compose, such as one on a tatweel, as a letter."""

import re

_FATHA, _DAMMA, _KASRA = "\u064e\u064f\u0650"
_ABOVE, _BELOW = "\u0654\u0655"
_DAGGER_ALEF = "\u0670"
_MARKS = "\u064b-\u0653\u0656-\u065f\u0670\u06d6-\u06ed\u08d3-\u08ff"  # vowels, and signs for recitation
_SEATS = {"ى": "ئ", "ي": "ئ", "ی": "ئ", "و": "ؤ"}
# Left out are alef, which composes; the hamzas, where a second is a slip; and heh, where it is Persian.
_LOOSE_HAMZA = re.compile(
    f"(?P<carrier>[بت-غـ-نو-يکی])(?P<marks>[{_MARKS}]*+[{_ABOVE}{_BELOW}][{_MARKS}{_ABOVE}{_BELOW}]*)(?P<alef>ا?)"
)
_WORD_SO_FAR = re.compile(f"[\u0621-\u064aٱکی{_MARKS}]*\\Z")
_MARK = re.compile(f"[{_MARKS}ـ]")
_LAST_MARKS = re.compile(f"[{_MARKS}ـ]*\\Z")
_PREFIXES = re.compile("[وف]?[بلك]?")
_LONGEST_WORD = 40  # in characters, with its diacritics


def seat_hamzas(text: str) -> str:
    """Return NFKC text with each loose hamza on the seat that standard spelling gives it."""
    if _ABOVE not in text and _BELOW not in text:
        return text
    return _LOOSE_HAMZA.sub(_seat, text)


def _seat(hamza: re.Match[str]) -> str:
    carrier, alef = hamza["carrier"], hamza["alef"]
    marks = hamza["marks"].replace(_ABOVE, "").replace(_BELOW, "")
    if carrier in _SEATS:
        return _SEATS[carrier] + marks + alef
    consonant = carrier.strip("ـ")
    if consonant == "ل" and alef and not marks:  # text from a PDF puts the hamza of لأ before its alef
        return "لإ" if _BELOW in hamza["marks"] else "لأ"
    if consonant and not marks:  # with no vowel it is a slip, such as for a sukun
        return hamza[0]
    before = _found(_WORD_SO_FAR, hamza.string[max(hamza.start() - _LONGEST_WORD, 0) : hamza.start()])
    letters = _MARK.sub("", before) + consonant
    vowels = marks if consonant else marks + _found(_LAST_MARKS, before)
    # The strongest vowel on either side chooses the seat: kasra, then damma, then fatha.
    is_on_yeh = _KASRA in vowels or letters.endswith(("ي", "ى")) or _BELOW in hamza["marks"]
    is_long = _FATHA in marks and (alef or _DAGGER_ALEF in marks)
    if is_long and (_PREFIXES.fullmatch(letters) or not (is_on_yeh or _DAMMA in vowels)):
        return f"{consonant}آ"
    if not is_on_yeh and _DAMMA in vowels:
        seat = "ؤ"
    elif not is_on_yeh and _FATHA in vowels:
        seat = "أ"
    else:
        seat = "ئ"
    return consonant + seat + marks + alef


def _found(pattern: re.Pattern[str], text: str) -> str:
    match = pattern.search(text)
    return match[0] if match else ""
