"""Lay timed words out as cues that can be read, and write those as SRT or WebVTT."""

import html
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from klaam_pipeline.config.options import CueLimits
from klaam_pipeline.corpora.parsing.srt_vtt import WORD_JOINER
from klaam_pipeline.pauses import Words, join_words, pause_before, split_until, split_where
from klaam_pipeline.text.normalization import normalize

CUE_PAUSE_SECONDS = 0.8  # a pause this long ends a cue, unless it follows a particle
_SILENCE_SECONDS = 2.0  # this one always does, since لا may be a whole answer

# Where its neighbours leave room, a cue is shown for longer than its words last.
_LEAD_SECONDS = 0.1
_LINGER_SECONDS = 0.3
_MIN_CUE_SECONDS = 1.0

# Words that mean nothing without the next one, so that no line ends in them.
_PARTICLE_LIST = "في من إلى الى على عن مع حتى منذ هل أن ان لن لم لا ما قد لقد سوف يا و أو او ثم بل لكن إذا كي"
_PARTICLES = frozenset(_PARTICLE_LIST.split())
# What a break is worth after each mark, in seconds of pause.
_MARK_SECONDS = {**dict.fromkeys(".!?؟…", 1.0), **dict.fromkeys(",;:،؛", 0.5)}
_CLOSING_MARKS = "\"'»”)] "
_RIGHT_TO_LEFT = "\u202b"  # an embedding; with the simpler mark, libass still misplaces a Latin word
_END_DIRECTION = "\u202c"

# SRT has no escapes. An invisible character inside an arrow, a tag or an entity makes it plain text.
_INSIDE_SRT_SYNTAX = re.compile(r"(?<=-)(?= ?>)|(?<=[<{&\\])(?=\s?[!-~])")


class Passage(NamedTuple):
    """Words, and the seconds between which they may be shown."""

    words: Words
    earliest_start: float
    latest_end: float


@dataclass(frozen=True, kw_only=True)
class ShownCue:
    """One subtitle, with the seconds at which it appears and disappears."""

    start: float
    end: float
    text: str


def make_cues(passages: Iterable[Passage], limits: CueLimits) -> list[ShownCue]:
    """Return cues that cover their words and do not overlap."""
    phrases = [
        passage._replace(words=words) for passage in passages for words in _phrases(passage.words, limits)
    ]
    return [
        ShownCue(start=start, end=end, text=_with_direction("\n".join(_wrap_lines(phrase.words, limits))))
        for phrase, (start, end) in zip(phrases, show_times(phrases, limits), strict=True)
    ]


def show_times(phrases: Sequence[Passage], limits: CueLimits) -> Iterator[tuple[float, float]]:
    """Yield when each phrase is shown: while it is said, and if there is room, until it has been read."""
    previous_end = 0.0
    for index, (words, earliest_start, latest_end) in enumerate(phrases):
        start = max(words[0].start - _LEAD_SECONDS, previous_end, earliest_start)
        limit = min(latest_end, start + limits.max_cue_seconds)
        if index + 1 < len(phrases):
            limit = min(limit, phrases[index + 1].words[0].start - _LEAD_SECONDS)
        reading_seconds = max(len(join_words(words)) / limits.reading_speed, _MIN_CUE_SECONDS)
        preferred_end = max(words[-1].end + _LINGER_SECONDS, start + reading_seconds)
        previous_end = max(words[-1].end, min(preferred_end, limit))
        yield start, previous_end


def _phrases(words: Words, limits: CueLimits) -> Iterator[Words]:
    """Cut at every long pause, and then at the best break near the middle until each phrase fits a cue."""

    def ends_cue(_first: int, index: int) -> bool:
        longest = CUE_PAUSE_SECONDS if _may_break(words, index) else _SILENCE_SECONDS
        return pause_before(words, index) >= longest

    for run in split_where(words, ends_cue):
        yield from split_until(words[run], partial(_fits_one_cue, limits), _best_central_break)


def _fits_one_cue(limits: CueLimits, words: Words) -> bool:
    is_brief = words[-1].end - words[0].start <= limits.max_cue_seconds - _LEAD_SECONDS - _LINGER_SECONDS
    return is_brief and bool(_wrap_lines(words, limits))


def _wrap_lines(words: Words, limits: CueLimits) -> list[str]:
    """Return the words on one line, or else on two that break well, or nothing if they do not fit."""
    if len(join_words(words)) <= limits.max_line_length or len(words) == 1:
        return [join_words(words)]
    if len(join_words(words)) > 2 * limits.max_line_length + 1:
        return []

    def longer_line(cut: int) -> int:
        return max(len(join_words(words[:cut])), len(join_words(words[cut:])))

    cuts = [cut for cut in range(1, len(words)) if longer_line(cut) <= limits.max_line_length]
    cuts = [cut for cut in cuts if _may_break(words, cut)]
    if not cuts:
        return []
    # A line takes no notice of the short pauses that all words have.
    cut = max(cuts, key=lambda cut: (_break_seconds(words, cut) // 0.25, -longer_line(cut)))
    return [join_words(words[:cut]), join_words(words[cut:])]


def _best_central_break(words: Words) -> int:
    def rank(cut: int) -> tuple[bool, bool, float, int]:
        is_central = min(cut, len(words) - cut) >= len(words) // 4
        return _may_break(words, cut), is_central, _break_seconds(words, cut), -abs(2 * cut - len(words))

    return max(range(1, len(words)), key=rank)


def _may_break(words: Words, cut: int) -> bool:
    before = words[cut - 1].text
    return bool(_mark_seconds(before)) or normalize(before) not in _PARTICLES


def _break_seconds(words: Words, cut: int) -> float:
    return round(pause_before(words, cut) + _mark_seconds(words[cut - 1].text), 2)


def _mark_seconds(word: str) -> float:
    return _MARK_SECONDS.get(word.rstrip(_CLOSING_MARKS)[-1:], 0.0)


def to_srt(cues: Iterable[ShownCue]) -> str:
    blocks = []
    for number, cue in enumerate(cues, start=1):
        text = _INSIDE_SRT_SYNTAX.sub(WORD_JOINER, cue.text)
        blocks.append(f"{number}\n{time_line(cue.start, cue.end, 'srt')}\n{text}\n")
    return "\n".join(blocks)


def to_vtt(cues: Iterable[ShownCue]) -> str:
    blocks = []
    for cue in cues:
        text = html.escape(cue.text, quote=False).replace("{", "&#123;")  # players take {i} for italics
        blocks.append(f"{time_line(cue.start, cue.end, 'vtt')}\n{text}\n")
    return "\n".join(["WEBVTT\n", *blocks])


def _with_direction(text: str) -> str:
    """Mark the lines of an Arabic cue that a player would lay out wrongly, if it assumes left to right.

    libass does, and so shows a final full stop at the start of the line, and a Latin word out of order.
    """
    directions = [unicodedata.bidirectional(character) for character in text]
    if directions.count("AL") <= directions.count("L"):
        return text
    lines = text.split("\n")
    return "\n".join(
        f"{_RIGHT_TO_LEFT}{line}{_END_DIRECTION}" if _needs_mark(line) else line for line in lines
    )


def _needs_mark(line: str) -> bool:
    directions = [unicodedata.bidirectional(character) for character in line]
    return "L" in directions or not {*directions[:1], *directions[-1:]} <= {"AL", "NSM"}


def time_line(start: float, end: float, format: str) -> str:
    line = f"{timestamp(start)} --> {timestamp(end)}"
    return line.replace(".", ",") if format == "srt" else line


def timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02d}:{minutes % 60:02d}:{milliseconds / 1000:06.3f}"
