"""The characters of the training text that a user should look at before they enter the vocabulary."""

import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice

import numpy as np

from klaam_pipeline import terminal
from klaam_pipeline.text.normalization import PROFILES, PUNCTUATION

_RARE_COUNT = 10  # a model cannot learn a character from fewer examples
_MAX_SHOWN = 30
_TEXTS_AT_ONCE = 20_000
_ARABIC = frozenset(map(chr, [*range(0x0621, 0x063B), *range(0x0641, 0x0653), 0x0670]))


@dataclass(frozen=True, kw_only=True)
class UnusualCharacter:
    """A character that is rare, or is not one of the 36 Arabic letters and their diacritics."""

    character: str
    count: int
    kind: str  # digit, Latin, other or rare


def count_characters(texts: Iterable[str]) -> Counter[str]:
    """Count the characters but spaces, with NumPy, since Counter takes seconds on a large corpus."""
    counts: Counter[str] = Counter()
    remaining = iter(texts)
    while chunk := list(islice(remaining, _TEXTS_AT_ONCE)):
        by_code = np.bincount(np.frombuffer("".join(chunk).encode("utf-32-le"), "<u4"))
        counts.update({chr(code): int(by_code[code]) for code in np.flatnonzero(by_code)})
    del counts[" "]
    return counts


@cache
def is_latin(character: str) -> bool:
    return unicodedata.name(character, "").startswith("LATIN")


def find_unusual(texts: Iterable[str], normalization: str = "default") -> list[UnusualCharacter]:
    """Return the unusual characters of normalised texts, the rarest first."""
    counts = count_characters(texts)
    # In a corpus of another language, only the rare ones are worth a look.
    is_arabic = 2 * sum(counts[letter] for letter in _ARABIC) > counts.total()
    expected = _ARABIC.union(PUNCTUATION, string.digits) if PROFILES[normalization].as_written else _ARABIC
    unusual = []
    for character, count in sorted(counts.items(), key=lambda item: (item[1], item[0])):
        if is_arabic and character not in expected:
            unusual.append(UnusualCharacter(character=character, count=count, kind=_kind_of(character)))
        elif count < _RARE_COUNT:
            unusual.append(UnusualCharacter(character=character, count=count, kind="rare"))
    return unusual


def describe_unusual(characters: Sequence[UnusualCharacter], normalization: str) -> str:
    """Return a line for each kind of character, with the counts and what to do."""
    spell_out = "" if PROFILES[normalization].as_spoken else "normalization: spoken spells them out; "
    advice = {
        "digit": ("Digits", f"{spell_out}drop_digits leaves their clips out"),
        "Latin": ("Latin letters", "drop_latin leaves their clips out"),
        "other": ("Other non-Arabic", "replacements rewrites them, and chars_to_ignore deletes them"),
        "rare": (f"Seen under {_RARE_COUNT} times", "min_char_count leaves their clips out"),
    }
    lines = ["These characters would enter the vocabulary:"]
    for kind, (heading, what_to_do) in advice.items():
        of_kind = [found for found in characters if found.kind == kind]
        if of_kind:
            listed = ", ".join(map(_with_count, of_kind[:_MAX_SHOWN]))
            more = f" and {len(of_kind) - _MAX_SHOWN} more" if len(of_kind) > _MAX_SHOWN else ""
            lines += [f"  {heading}: {listed}{more}", f"    {what_to_do}"]
    return terminal.printable("\n".join(lines))


def _kind_of(character: str) -> str:
    if character.isdecimal():
        return "digit"
    return "Latin" if is_latin(character) else "other"


def _with_count(found: UnusualCharacter) -> str:
    code_point = "" if found.character.isascii() else f" U+{ord(found.character):04X}"
    return f"{found.character}{code_point} ({found.count:,})"
