"""Parse the cues of an SRT, WebVTT or SBV file.

pysubs2 does not serve here: it keeps no line numbers, and it appends a cue with a mistyped time, a
WebVTT note or a cue's name to the text of the cue before.
"""

import html
import re
from dataclasses import dataclass, field

from klaam_pipeline.corpora.parsing.cues import Cue, as_lines, words_from_starts
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds
from klaam_pipeline.segment import RowError, Word

WORD_JOINER = "\u2060"  # invisible; our SRT output has one inside text that would read as markup

_TIME_LINE_LENGTH = 200  # as much of a line as is searched for times
_TIMING = re.compile(r"\s*(\S+?)\s*-+ ?>\s*(\S+)(?:\s.*)?")
_SBV_TIMING = re.compile(r"\s*(\d+:\d+:\d+\.\d+),(\d+:\d+:\d+\.\d+)\s*")
_LOOKS_TIMED = re.compile(r".*-->|\s*\d+:\d+[:.,]\d+\S*[\s,].*\d+:\d+[:.,]\d+")
# What is left of a cue whose time line is mistyped: its number, or a time.
_BROKEN_CUE_START = re.compile(r"\s*(\d+\s*$|\d+:\d+[:.,]\d)")
_NOT_A_CUE = re.compile(r"(?:WEBVTT|NOTE|STYLE|REGION)\b")
_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?\s([^<>]*)>")
_RUBY_TEXT = re.compile(r"<r[tp](?:\.[^<>]*)?>[^<]*", re.IGNORECASE)  # a reading aid above a word
_MARKUP = re.compile(
    r"</?(?:[ibusvc]|font|span|lang|ruby|r[tp])(?:[\s.][^<>]*)?>|<\d[\d:.]*>"
    r"|\{\\[^{}]*\}|\{/?[ibus]\}|\{y:[ibus]+\}",
    re.IGNORECASE,
)
_HIGHLIGHT = re.compile(r"<(?:u|b|font\s[^<>]*)>", re.IGNORECASE)
INLINE_TIME = re.compile(r"<(\d{1,4}:\d\d(?::\d\d)?\.\d+)>")
_ENTITY = re.compile(r"&#?\w{1,30};")  # without the semicolon, & is a Buckwalter letter
_BREAK = re.compile(r"<br ?/?>|\[br\]|\\N", re.IGNORECASE)
_DIRECTION_MARKS = re.compile("[\u200e\u200f\u202a-\u202e]")


@dataclass
class _Block:
    """A time line, and the lines below it."""

    line: int
    time_line: str  # empty for text that has none above it
    raw_lines: list[str] = field(default_factory=list)


def is_time_line(line: str) -> bool:
    """Return whether a line is meant to give a cue's times, even if they are mistyped."""
    return _LOOKS_TIMED.match(_line_start(line)) is not None


def parse_cues(lines: list[str]) -> list[Cue]:
    """Return the cues of a file, without their numbers and names, and without WebVTT's notes and styles."""
    return [_to_cue(block) for block in _split_blocks(lines)]


def _split_blocks(lines: list[str]) -> list[_Block]:
    is_vtt = next(filter(None, lines), "").startswith("WEBVTT")
    time_lines = {index for index, line in enumerate(lines) if is_time_line(line)}
    blocks: list[_Block] = []
    in_note = False
    after_blank = True
    for index, line in enumerate(lines):
        # YouTube puts a line of one space inside its WebVTT cues.
        is_blank = not line or (not is_vtt and line.isspace())
        follows_text = after_blank and (not blocks or bool(blocks[-1].raw_lines))
        if index in time_lines:
            blocks.append(_Block(index + 1, _line_start(line)))
            in_note = False
        elif is_blank:
            in_note = False
        elif in_note or (after_blank and is_vtt and _NOT_A_CUE.match(line)):
            in_note = True
        elif line.strip() and not _is_cue_name(lines, index, time_lines, after_blank, follows_text):
            # Any other text after a blank line is the rest of its cue.
            if not blocks or (follows_text and _BROKEN_CUE_START.match(_line_start(line))):
                blocks.append(_Block(index + 1, ""))
            blocks[-1].raw_lines.append(line)
        after_blank = is_blank
    return blocks


def _is_cue_name(
    lines: list[str], index: int, time_lines: set[int], after_blank: bool, follows_text: bool
) -> bool:
    is_number = _line_start(lines[index]).strip().isdigit()
    if index + 1 in time_lines:
        return after_blank or is_number
    # Some files have a blank line after every line.
    return is_number and follows_text and index + 2 in time_lines and not lines[index + 1].strip()


def _line_start(line: str) -> str:
    return _DIRECTION_MARKS.sub("", line[:_TIME_LINE_LENGTH])


def _to_cue(block: _Block) -> Cue:
    raw_text = "\n".join(block.raw_lines)
    lines = as_lines(_plain(raw_text))
    timing = _SBV_TIMING.fullmatch(block.time_line) or _TIMING.fullmatch(block.time_line)
    try:
        if timing is None:
            raise RowError("has no time line; begin each cue with 00:00:01,000 --> 00:00:02,500")
        start, end = map(parse_seconds, timing.groups())
    except RowError as error:
        return Cue(line=block.line, lines=lines, error=error)
    voices = {voice.strip() for voice in _VOICE.findall(raw_text)}
    highlights = list(_HIGHLIGHT.finditer(raw_text))
    return Cue(
        line=block.line,
        start=start,
        end=end,
        lines=lines,
        speaker=voices.pop() if len(voices) == 1 else "",
        words=_inline_words(block.raw_lines, start, end),
        highlight=len(_plain(raw_text[: highlights[-1].start()]).split()) if highlights else None,
    )


def _plain(raw_text: str) -> str:
    without_markup = _MARKUP.sub("", _RUBY_TEXT.sub("", _BREAK.sub(" ", raw_text)))
    return _ENTITY.sub(lambda match: html.unescape(match[0]), without_markup).replace(WORD_JOINER, "")


def _inline_words(raw_lines: list[str], start: float, end: float) -> tuple[Word, ...]:
    """Return the words of `first<00:00:01.500><c> second</c>`. A line without times is the cue before."""
    timed_text = " ".join(line for line in raw_lines if INLINE_TIME.search(line))
    pieces = INLINE_TIME.split(timed_text)  # texts and times in turn
    starts = [start, *map(parse_seconds, pieces[1::2])]
    return words_from_starts(list(zip(starts, map(_plain, pieces[::2]), strict=True)), end)
