"""The interval tiers of a TextGrid, long or short.

Both forms are the same run of numbers and quoted strings, with or without labels between them. They are
read here because praatio keeps no line numbers.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from klaam_pipeline.errors import InputError

_TOKEN = re.compile(
    r'"(?P<text>(?:[^"]|"")*+)"|![^\n]*|\[[^]\n]*\]|(?<![\w.])(?P<number>-?[\d.]+(?:[eE][-+]?\d+)?)'
)


@dataclass(frozen=True)
class Interval:
    line: int
    start: float
    end: float
    text: str


class _Tokens:
    def __init__(self, text: str) -> None:
        self._text, self._matches = text, (match for match in _TOKEN.finditer(text) if match.lastgroup)
        self._position, self.line = 0, 1

    def text(self) -> str:
        return self._next("text").replace('""', '"')

    def number(self) -> float:
        try:
            return float(self._next("number"))
        except ValueError:
            raise self._broken("number") from None

    def count(self) -> range:
        return range(int(min(self.number(), len(self._text))))

    def _next(self, kind: str) -> str:
        match = next(self._matches, None)
        position = match.start() if match else len(self._text)
        self.line += self._text.count("\n", self._position, position)
        self._position = position
        if match is None or match.lastgroup != kind:
            raise self._broken(kind)
        return match[kind]

    def _broken(self, kind: str) -> InputError:
        return InputError(
            f"{self.line}: is not a whole TextGrid (a {kind} is missing); save it again from Praat as text"
        )


def parse_tiers(text: str) -> Iterator[tuple[str, list[Interval]]]:
    """Each interval tier's name, and its intervals that are not empty."""
    tokens = _Tokens(text)
    tokens.text(), tokens.text(), tokens.number(), tokens.number()  # the file's type, its class and its span
    for _ in tokens.count():
        kind, name = tokens.text(), tokens.text()
        tokens.number(), tokens.number()
        intervals = []
        for _ in tokens.count():
            start = tokens.number()
            line = tokens.line
            end = tokens.number() if kind == "IntervalTier" else start
            if label := " ".join(tokens.text().split()):
                intervals.append(Interval(line, start, end, label))
        if kind == "IntervalTier":
            yield name.strip(), intervals
