"""Parse the interval tiers of a Praat TextGrid, in its long or its short form.

Both forms are the same sequence of numbers and quoted strings, with or without labels between them. They
are read here because praatio keeps no line numbers.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from klaam_pipeline.errors import InputError

NON_SPEECH_TIER = re.compile(
    r"(.*[\s_-])?(phones?|phonemes?|syllables?|notes?|comments?|translation|gloss)", re.IGNORECASE
)
# Any other name of a tier is taken for its speaker's.
_GENERIC_TIER = re.compile(r"text|utterances?|sentences?|transcript(ion)?|speech|default|", re.IGNORECASE)
_TOKEN = re.compile(
    r'"(?P<text>(?:[^"]|"")*+)"|![^\n]*|\[[^]\n]*\]|(?<![\w.])(?P<number>-?[\d.]+(?:[eE][-+]?\d+)?)'
)


@dataclass(frozen=True, kw_only=True)
class Interval:
    """A labelled span of a tier, in seconds."""

    line: int
    start: float
    end: float
    text: str


@dataclass(frozen=True)
class Tier:
    """An interval tier, without its empty intervals."""

    name: str
    intervals: list[Interval]


class _Tokens:
    """Reads a TextGrid's strings and numbers in turn. `line` is that of the last one read."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._matches = (match for match in _TOKEN.finditer(text) if match.lastgroup)
        self._upcoming = next(self._matches, None)
        self._position = 0
        self.line = 1

    @property
    def next_kind(self) -> str | None:
        """The kind of the next token, "text" or "number", or None at the end."""
        return self._upcoming.lastgroup if self._upcoming else None

    def text(self) -> str:
        return self._next("text").replace('""', '"')

    def number(self) -> float:
        try:
            return float(self._next("number"))
        except ValueError:
            raise self._missing("number") from None

    def _next(self, kind: str) -> str:
        match = self._upcoming
        self._upcoming = next(self._matches, None)
        position = match.start() if match else len(self._text)
        self.line += self._text.count("\n", self._position, position)
        self._position = position
        if match is None or match.lastgroup != kind:
            raise self._missing(kind)
        return match[kind]

    def _missing(self, kind: str) -> InputError:
        return InputError(
            f"{self.line}: is not a whole TextGrid (a {kind} is missing); save it again from Praat as text"
        )


def speaker_of_tier(name: str) -> str:
    """Return the speaker that a tier's name stands for, or "" for a name such as "text"."""
    return "" if _GENERIC_TIER.fullmatch(name) else name


def parse_tiers(text: str) -> Iterator[Tier]:
    """Yield the interval tiers, and skip the point tiers.

    Scripts write wrong sizes, so a size only serves to tell that a file is cut short.
    """
    tokens = _Tokens(text)
    tokens.text()  # the file type
    tokens.text()  # the object class
    tokens.number()
    tokens.number()
    tiers_left = tokens.number()
    while tiers_left > 0 or tokens.next_kind:
        tiers_left -= 1
        is_interval_tier = tokens.text() == "IntervalTier"
        name = tokens.text()
        intervals = _parse_intervals(tokens, is_interval_tier)
        if is_interval_tier:
            yield Tier(name.strip(), [interval for interval in intervals if interval.text])


def _parse_intervals(tokens: _Tokens, is_interval_tier: bool) -> list[Interval]:
    tokens.number()
    tier_end = tokens.number()
    size = tokens.number()
    intervals: list[Interval] = []
    reached = 0.0
    while tokens.next_kind == "number" or (
        not tokens.next_kind and len(intervals) < size and reached < tier_end
    ):
        start = tokens.number()
        line = tokens.line
        reached = tokens.number() if is_interval_tier else start
        intervals.append(Interval(line=line, start=start, end=reached, text=" ".join(tokens.text().split())))
    return intervals
