"""The words of a number in Modern Standard Arabic, in the masculine nominative."""

from functools import lru_cache
from typing import NamedTuple


class _Scale(NamedTuple):
    size: int
    one: str
    two: str
    few: str  # after 3 to 10
    many: str  # after 11 to 99, where more of the number follows


_SCALES = (
    _Scale(10**12, "تريليون", "تريليونان", "تريليونات", "تريليونا"),
    _Scale(10**9, "مليار", "ملياران", "مليارات", "مليارا"),
    _Scale(10**6, "مليون", "مليونان", "ملايين", "مليونا"),
    _Scale(10**3, "ألف", "ألفان", "آلاف", "ألفا"),
)
MAX_DIGITS = 15
_ORDINALS = (
    "الحادية",
    "الثانية",
    "الثالثة",
    "الرابعة",
    "الخامسة",
    "السادسة",
    "السابعة",
    "الثامنة",
    "التاسعة",
)
_HOURS = (
    "الثانية عشرة",  # midnight
    "الواحدة",
    *_ORDINALS[1:],
    "العاشرة",
    *(f"{ordinal} عشرة" for ordinal in _ORDINALS),
    "العشرون",
    *(f"{ordinal} والعشرون" for ordinal in _ORDINALS[:4]),
)
_PARTS_OF_AN_HOUR = {15: "الربع", 30: "النصف"}


@lru_cache(maxsize=2**14)
def cardinal(number: int) -> str:
    """Return the words of a whole number of at most `MAX_DIGITS` digits."""
    parts = []
    for scale in _SCALES:
        count, number = divmod(number, scale.size)
        if count:
            parts.append(_counted(count, scale, is_last=not number))
    if number or not parts:
        parts.append(_below_a_thousand(number))
    return " و".join(parts)


def clock_time(hour: int, minute: int, second: int = 0) -> str:
    """Return the words of a time of day, with an hour from 0 to 24."""
    parts = [_HOURS[hour]]
    if minute:
        parts.append(_PARTS_OF_AN_HOUR.get(minute) or cardinal(minute))
    if second:
        parts.append(f"{cardinal(second)} ثانية")
    return " و".join(parts)


def _counted(count: int, scale: _Scale, *, is_last: bool) -> str:
    """Return so many thousands or millions. The noun agrees with the last two digits of its count."""
    last_two = count % 100
    if last_two in (1, 2):
        noun = scale.one if last_two == 1 else scale.two
        return noun if count < 100 else f"{_counted(count - last_two, scale, is_last=False)} و{noun}"
    if count == 200:
        return f"مئتا {scale.one}"  # a dual loses its ن before a noun
    if 3 <= last_two <= 10:
        return f"{_below_a_thousand(count)} {scale.few}"
    noun = scale.one if is_last or not last_two else scale.many
    return f"{_below_a_thousand(count)} {noun}"


def _below_a_thousand(number: int) -> str:
    """Return num2words' spelling. Above this range it gets plurals wrong, and some numbers too."""
    from num2words import num2words  # it loads every language

    if number == 200:
        return "مئتان"  # num2words gives the form that it has before a noun
    return " ".join(num2words(number, lang="ar").split()).replace(" و ", " و")
