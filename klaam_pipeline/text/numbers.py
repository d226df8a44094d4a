"""Find the numbers of an Arabic text, tell what kind each is, and write it in words."""

import re
import unicodedata
from functools import lru_cache
from typing import NamedTuple

_MAX_PLAIN_DIGITS = 12  # a longer number is an identifier, unless it is round or has separators
_MIN_PHONE_DIGITS = 8
_UNITS = {"%": "بالمائة", "$": "دولار", "€": "يورو", "£": "جنيه"}
_FRACTIONS = {"1⁄2": "نصف", "1⁄3": "ثلث", "1⁄4": "ربع", "2⁄3": "ثلثان", "3⁄4": "ثلاثة أرباع"}
_UNIT = f"[{''.join(_UNITS)}]"
NUMBER_OR_UNIT = re.compile(rf"[\d٪{''.join(_UNITS)}]")

_LATIN = "a-zA-Zà-öø-ÿ"
_NOT_ASCII_DIGIT = re.compile(r"[^\D0-9]")
# In Arabizi the digits 2 to 9 are letters, as in sba7 and 3lik. B12, 1080p, v2.5 and 5km hold numbers.
_ARABIZI = re.compile(
    rf"(?<![{_LATIN}\d])(?<!\d[.,:])(?!\d+(?i:km|kg|cm|mm|ml|mg|[kmgt]b|dh|[ap]m)\b)(?=\d*[{_LATIN}])"
    rf"((?:[{_LATIN}]*+[2-9]{{1,2}}(?!\d))++[{_LATIN}]*+)(?!\d)(?!(?<=\d)[.,:]\d)"
)

# With a plain slash, 1/2 may be a date, so it is a fraction only before a measure.
_FRACTION = re.compile(
    r"(?<![\d/])(?:1[⁄/][234]|2[⁄/]3|3[⁄/]4)"
    r"(?:(?<=⁄\d)(?!\d)|(?= ?(?:ملعق|معلق|كوب|كأس|كاس|فنجان|كيلو|لتر|متر|ساعة|حبة)))"
)
_RANGE = re.compile(
    rf"\b([وف]?(?:من|بين)) (\d[\d.,:]*+{_UNIT}?) ?[-–—~] ?(?=\d[\d.,:]*+(?![-–/]\d))",
)

_PREFIX = r"(?P<prefix>(?<!\w)[وف]?(?:[بلك]|[بك]?ال|لل)?ـ*)?"
_PHONE = re.compile(r"(?<![\d.,:/+–-])(?<!\d )(?:\+ ?\d|0)\d*+(?:[ -]\d++(?![.,:/]\d))*")
_DASHED_DATE = re.compile(r"\d\d?-\d\d?-(?:19|20)?\d\d\b(?!-)|\d\d?[ -](?:\d\d? )?(?:19|20)\d\d\b(?!-)")
_TIME = re.compile(
    rf"(?P<cue>ساع[ةه]\W{{0,3}})?{_PREFIX}(?<!\d)(?<!\d[.:])(?P<hour>[01]?\d|2[0-4])(?(cue)[:.]|:)"
    r"(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d))?(?!\d|[.:]\d)"
)
_TIME_OF_DAY = re.compile(r" ?(?:صباح|مساء|ظهر|عصر|فجر|ليل|بتوقيت|الصبح|بعد الظهر|(?i:[صم]|[ap]\.?m)\b)")

_QUANTITY = re.compile(
    rf"{_PREFIX}(?:(?P<before>{_UNIT}) ?)?"
    r"(?P<number>[1-9]\d{0,2}(?: \d{3}){0,3} 000(?!\d)|\d+(?:[.,٫٬]\d+|،\d{3}(?!\d))*)"
    rf"(?: ?(?P<after>{_UNIT})(?!\d))?"
)
_GROUPED = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<mark>\D)\d{3}(?:\2\d{3})*)(?:(?!\2)[.,٫](?P<decimals>\d+))?"
)
_DECIMAL = re.compile(r"(?P<whole>0|[1-9]\d*)[.,٫](?P<decimals>\d+)")
_SCALE_WORD = re.compile(" ?(?:مليون|مليار|بليون|تريليون)")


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


def spell_numbers(text: str) -> str:
    """Return a text with its digits, per cent signs and currency signs as Arabic words."""
    pieces = _ARABIZI.split(text)  # every second piece is a word of Arabizi
    pieces[::2] = map(_spell_piece, pieces[::2])
    return "".join(pieces)


def _spell_piece(text: str) -> str:
    text = _NOT_ASCII_DIGIT.sub(lambda digit: str(unicodedata.digit(digit[0])), text.replace("٪", "%"))
    text = _FRACTION.sub(lambda match: f" {_FRACTIONS[match[0].replace('/', '⁄')]} ", text)
    text = _RANGE.sub(_join_range, text)
    text = _TIME.sub(_spell_time, text)
    text = _PHONE.sub(_spell_phone, text)
    text = _QUANTITY.sub(_spell_quantity, text)
    return re.sub(_UNIT, lambda match: f" {_UNITS[match[0]]} ", text)


def _join_range(match: re.Match[str]) -> str:
    """Write a range's dash as the word that its preposition calls for. Other dashes may be scores."""
    preposition, start = match.groups()
    return f"{preposition} {start} {'إلى ' if preposition.endswith('من') else 'و'}"


def _spell_time(time: re.Match[str]) -> str:
    hour, minute, second = (int(time[part] or 0) for part in ("hour", "minute", "second"))
    prefix = (time["prefix"] or "").rstrip("ـ")
    # 3:38 may be a verse or a score, which are not padded and seldom round. 00:22:08 is a duration.
    is_padded = "0" in (time["hour"][0], time["minute"][0])
    looks_like_time = (is_padded or minute % 5 == 0) and hour > 0 and not time["second"]
    is_midnight = not (hour or minute or second)
    if time["cue"] or looks_like_time or is_midnight or _TIME_OF_DAY.match(time.string, time.end()):
        words = clock_time(hour, minute, second)
        if prefix.endswith(("ال", "لل")):
            words = words.removeprefix("ال")
        elif prefix.endswith("ل"):
            words = words.removeprefix("ا")
    else:
        words = " ".join(cardinal(part) for part in (hour, minute, second) if part)
    return f"{time['cue'] or ''} {prefix}{words} "


def _spell_phone(phone: re.Match[str]) -> str:
    digits = re.sub(r"\D", "", phone[0])
    if len(digits) < _MIN_PHONE_DIGITS or _DASHED_DATE.match(phone[0]):
        return phone[0]
    return f" {_one_by_one(digits)} "


def _spell_quantity(quantity: re.Match[str]) -> str:
    # Right-to-left text often has the sign before its number.
    units = [unit for unit in (quantity["before"], quantity["after"]) if unit]
    is_small = "%" in units or _SCALE_WORD.match(quantity.string, quantity.end()) is not None
    words = [_spell_number(quantity["number"], is_small), *(_UNITS[unit] for unit in units)]
    return f" {quantity['prefix'] or ''}{' '.join(words)} "


def _spell_number(number: str, is_small: bool) -> str:
    """Spell digits and their separators. `is_small` says that 1.250 is a decimal, as in 1.250%."""
    grouped = _GROUPED.fullmatch(number)
    decimal = _DECIMAL.fullmatch(number)
    if grouped and decimal:
        # Arabic writers mostly mean thousands by 5.000, unless they use the Arabic decimal mark.
        is_decimal = grouped["mark"] != "," and (is_small or grouped["mark"] == "٫")
        if is_decimal and not number.endswith("000"):
            grouped = None
    parsed = grouped or decimal
    if not parsed:  # a plain number, a date, a version or a list
        return " ".join(map(_spell_digits, re.split(r"\D", number)))
    whole = re.sub(r"\D", "", parsed["whole"])
    words = cardinal(int(whole)) if len(whole) <= MAX_DIGITS else _one_by_one(whole)
    decimals = parsed["decimals"]
    if decimals in (None, "00"):
        return words
    return f"{words} فاصلة {_one_by_one(decimals) if decimals[0] == '0' else _spell_digits(decimals)}"


def _spell_digits(digits: str) -> str:
    is_padded_day = len(digits) == 2 and digits != "00"  # nobody says the zero of 04/09
    is_code = digits[0] == "0" and not is_padded_day
    max_digits = MAX_DIGITS if digits.endswith("000") else _MAX_PLAIN_DIGITS
    return _one_by_one(digits) if is_code or len(digits) > max_digits else cardinal(int(digits))


def _one_by_one(digits: str) -> str:
    return " ".join(cardinal(int(digit)) for digit in digits)
