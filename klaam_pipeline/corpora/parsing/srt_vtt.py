"""The cues of an SRT or WebVTT file.

pysubs2 does not serve here: it keeps no line numbers, and it appends a cue with a mistyped time, a
WebVTT note or a cue's name to the text of the cue before.
"""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

_TIME_LINE_LENGTH = 200  # as much of a line as is searched for times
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
    line: int
    times: tuple[str, str] | None  # as written; None for text that no valid time line heads
    raw: list[str] = field(default_factory=list)

    @property
    def lines(self) -> list[str]:
        bare = (_MARKUP.sub("", _BREAK.sub(" ", line)) for line in self.raw)
        plain = (_ENTITY.sub(lambda match: html.unescape(match[0]), line) for line in bare)
        return [" ".join(line.split()) for line in plain if line.strip()]

    @property
    def speaker(self) -> str:
        voices = {voice.strip() for voice in _VOICE.findall(" ".join(self.raw))}
        return voices.pop() if len(voices) == 1 else ""


def parse_cues(lines: list[str]) -> Iterator[Cue]:
    is_vtt = next(filter(None, lines), "").startswith("WEBVTT")
    bare = [_DIRECTION_MARKS.sub("", line[:_TIME_LINE_LENGTH]) for line in lines]
    timed = [bool(_LOOKS_TIMED.match(line)) for line in bare]
    cue, in_note, after_gap = None, False, True
    for number, (line, (is_timed, precedes_time)) in enumerate(
        zip(lines, pairwise([*timed, False]), strict=True), start=1
    ):
        # YouTube puts a line of one space inside its WebVTT cues.
        is_gap = not line or (not is_vtt and line.isspace())
        is_name = precedes_time and (after_gap or bare[number - 1].strip().isdigit())
        if is_timed:
            yield from [cue] if cue else []
            timing = _TIMING.fullmatch(bare[number - 1])
            cue, in_note = Cue(number, (timing[1], timing[2]) if timing else None), False
        elif is_gap:
            in_note = False
        elif in_note or (after_gap and is_vtt and _NOT_A_CUE.match(line)):
            in_note = True
        elif not is_name and line.strip():
            if cue is None or (after_gap and cue.raw):
                yield from [cue] if cue else []
                cue = Cue(number, None)
            cue.raw.append(line)
        after_gap = is_gap
    yield from [cue] if cue else []


def new_lines(cues: list[list[str]]) -> list[list[str]]:
    """The lines that each cue adds. Rolling captions show a line again in the next cue; others do not."""
    previous = [[], *cues[:-1]]
    carried = [_carried(before, cue) for before, cue in zip(previous, cues, strict=False)]
    if sum(map(bool, carried)) <= sum(len(cue) > 1 for cue in cues) / 2:
        return cues
    return [
        [] if not count and cue == before[-len(cue) :] else cue[count:]
        for before, cue, count in zip(previous, cues, carried, strict=False)
    ]


def _carried(before: list[str], cue: list[str]) -> int:
    """How many lines at the top of a cue, short of all, end the cue before."""
    return next((count for count in range(min(len(cue) - 1, 4), 0, -1) if before[-count:] == cue[:count]), 0)
