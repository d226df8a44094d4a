"""Spell numbers in Modern Standard Arabic, in the masculine nominative."""

import re
import unicodedata
from functools import lru_cache

_MAX_DIGITS = 12  # a longer number is read digit by digit, as is one that begins with 0
_UNITS = {"%": "بالمائة", "$": "دولار", "€": "يورو", "£": "جنيه"}
_FRACTIONS = {"1⁄2": "نصف", "1⁄3": "ثلث", "1⁄4": "ربع", "2⁄3": "ثلثان", "3⁄4": "ثلاثة أرباع"}
_SIGNS = str.maketrans("٪٫٬", "%.,")

_UNIT = f"[{''.join(_UNITS)}]"
_QUANTITY = re.compile(
    rf"(?P<prefix>(?<!\w)[وف]?(?:[بلك]|[بك]?ال|لل)?ـ*)?(?:(?P<before>{_UNIT}) ?)?"
    rf"(?P<whole>\d{{1,3}}(?:,\d{{3}})+(?!\d)|\d+)(?:[.,](?P<decimals>\d+)(?![.,]?\d))?"
    rf"(?: ?(?P<after>{_UNIT})(?!\d))?"
)
_FRACTION = re.compile("|".join(_FRACTIONS))
# num2words gives a dual the form that it has before a noun, even where none follows.
_BARE_DUAL = re.compile(r"(مئتا|ألفا|مليونا|مليارا)(?= و|$)")


def spell_numbers(text: str) -> str:
    """Return a text with its digits, per cent signs and currency signs as words."""
    text = _FRACTION.sub(lambda match: f" {_FRACTIONS[match[0]]} ", text.translate(_SIGNS))
    text = _QUANTITY.sub(_spell_quantity, text)
    return re.sub(_UNIT, lambda match: f" {_UNITS[match[0]]} ", text)


def _spell_quantity(quantity: re.Match[str]) -> str:
    words = [_spell_digits(quantity["whole"].replace(",", ""))]
    if quantity["decimals"]:
        words += ["فاصلة", _spell_digits(quantity["decimals"])]
    # Right-to-left text often has the sign before its number.
    words += [_UNITS[unit] for unit in (quantity["before"], quantity["after"]) if unit]
    return f" {quantity['prefix'] or ''}{' '.join(words)} "


def _spell_digits(digits: str) -> str:
    if len(digits) > _MAX_DIGITS or unicodedata.digit(digits[0]) == 0:
        return " ".join(_spell(int(digit)) for digit in digits)
    return _spell(int(digits))


@lru_cache(maxsize=2**14)
def _spell(number: int) -> str:
    from num2words import num2words  # it loads every language

    words = " ".join(num2words(number, lang="ar").split())
    return _BARE_DUAL.sub(r"\1ن", words).replace(" و ", " و")
