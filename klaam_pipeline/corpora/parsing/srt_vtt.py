"""Parse the cues of an SRT or WebVTT file.

pysubs2 does not serve here: it keeps no line numbers, and it appends a cue with a mistyped time, a
WebVTT note or a cue's name to the text of the cue before.
"""

import html
import re
from dataclasses import dataclass, field

_TIME_LINE_LENGTH = 200  # as much of a line as is searched for times
_MAX_REPEATED_LINES = 4
_TIMING = re.compile(r"\s*(\S+?)\s*-+ ?>\s*(\S+)(?:\s.*)?")
_LOOKS_TIMED = re.compile(r".*-->|\s*\d+:\d+[:.,]\d+\S*\s.*\d+:\d+[:.,]\d+")
_NOT_A_CUE = re.compile(r"(?:WEBVTT|NOTE|STYLE|REGION)\b")
_VOICE = re.compile(r"<v(?:\.[^\s<>]*)?\s([^<>]*)>")
_MARKUP = re.compile(
    r"</?(?:[ibusvc]|font|span|lang|ruby|rt)(?:[\s.][^<>]*)?>|<\d[\d:.]*>|\{\\[^{}]*\}", re.IGNORECASE
)
_ENTITY = re.compile(r"&#?\w{1,30};")  # without the semicolon, & is a Buckwalter letter
_BREAK = re.compile(r"<br ?/?>|\\N", re.IGNORECASE)
_DIRECTION_MARKS = re.compile("[\u200e\u200f\u202a-\u202e]")


@dataclass
class Cue:
    """One subtitle: its times and the lines that it shows."""

    line: int
    times: tuple[str, str] | None  # as written; None for text without a valid time line above it
    raw_lines: list[str] = field(default_factory=list)

    @property
    def lines(self) -> list[str]:
        """The lines that are not blank, without markup."""
        without_markup = (_MARKUP.sub("", _BREAK.sub(" ", line)) for line in self.raw_lines)
        unescaped = (_ENTITY.sub(lambda match: html.unescape(match[0]), line) for line in without_markup)
        return [" ".join(line.split()) for line in unescaped if line.strip()]

    @property
    def speaker(self) -> str:
        """The name in WebVTT's voice tags, where the cue has only one voice."""
        voices = {voice.strip() for voice in _VOICE.findall(" ".join(self.raw_lines))}
        return voices.pop() if len(voices) == 1 else ""


def parse_cues(lines: list[str]) -> list[Cue]:
    """Return the cues of a file, without their numbers and names, and without WebVTT's notes and styles."""
    is_vtt = next(filter(None, lines), "").startswith("WEBVTT")
    line_starts = [_DIRECTION_MARKS.sub("", line[:_TIME_LINE_LENGTH]) for line in lines]
    is_time_line = [bool(_LOOKS_TIMED.match(line_start)) for line_start in line_starts]
    is_time_line.append(False)  # so that the last line has a next one
    cues: list[Cue] = []
    in_note = False
    after_blank = True
    for index, line in enumerate(lines):
        # YouTube puts a line of one space inside its WebVTT cues.
        is_blank = not line or (not is_vtt and line.isspace())
        is_cue_name = is_time_line[index + 1] and (after_blank or line_starts[index].strip().isdigit())
        if is_time_line[index]:
            timing = _TIMING.fullmatch(line_starts[index])
            cues.append(Cue(index + 1, (timing[1], timing[2]) if timing else None))
            in_note = False
        elif is_blank:
            in_note = False
        elif in_note or (after_blank and is_vtt and _NOT_A_CUE.match(line)):
            in_note = True
        elif not is_cue_name and line.strip():
            if not cues or (after_blank and cues[-1].raw_lines):
                cues.append(Cue(index + 1, None))
            cues[-1].raw_lines.append(line)
        after_blank = is_blank
    return cues


def new_lines(cues: list[list[str]]) -> list[list[str]]:
    """Return the lines that each cue adds. Only rolling captions show a line again in the next cue."""
    previous_cues = [[], *cues[:-1]]
    repeat_counts = [
        _count_repeated(previous, cue) for previous, cue in zip(previous_cues, cues, strict=False)
    ]
    repeating_cues = sum(count > 0 for count in repeat_counts)
    multiline_cues = sum(len(cue) > 1 for cue in cues)
    is_rolling = repeating_cues > multiline_cues / 2
    if not is_rolling:
        return cues
    added = []
    for previous, cue, count in zip(previous_cues, cues, repeat_counts, strict=False):
        is_only_a_repeat = count == 0 and cue == previous[-len(cue) :]
        added.append([] if is_only_a_repeat else cue[count:])
    return added


def _count_repeated(previous: list[str], cue: list[str]) -> int:
    """Return how many lines at the top of a cue, short of all of them, end the previous cue."""
    for count in range(min(len(cue) - 1, _MAX_REPEATED_LINES), 0, -1):
        if previous[-count:] == cue[:count]:
            return count
    return 0
