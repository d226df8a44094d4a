"""Parse the interval tiers of a Praat TextGrid, in its long or its short form.

Both forms are the same sequence of numbers and quoted strings, with or without labels between them. They
are read here because praatio keeps no line numbers.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from klaam_pipeline.errors import InputError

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
        self._position = 0
        self.line = 1

    def text(self) -> str:
        return self._next("text").replace('""', '"')

    def number(self) -> float:
        try:
            return float(self._next("number"))
        except ValueError:
            raise self._missing("number") from None

    def count(self) -> int:
        """Read a number of items. It is capped, since a damaged file may hold any number here."""
        return int(min(self.number(), len(self._text)))

    def skip_span(self) -> None:
        self.number()
        self.number()

    def _next(self, kind: str) -> str:
        match = next(self._matches, None)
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


def parse_tiers(text: str) -> Iterator[Tier]:
    """Yield the interval tiers, and skip the point tiers."""
    tokens = _Tokens(text)
    tokens.text()  # the file type
    tokens.text()  # the object class
    tokens.skip_span()
    for _ in range(tokens.count()):
        is_interval_tier = tokens.text() == "IntervalTier"
        name = tokens.text()
        tokens.skip_span()
        intervals = []
        for _ in range(tokens.count()):
            start = tokens.number()
            line = tokens.line
            end = tokens.number() if is_interval_tier else start
            label = " ".join(tokens.text().split())
            if label:
                intervals.append(Interval(line=line, start=start, end=end, text=label))
        if is_interval_tier:
            yield Tier(name.strip(), intervals)
