"""Give a user's own cues the times at which their words were aligned."""

import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from klaam_pipeline.config.options import CueLimits
from klaam_pipeline.corpora.parsing import srt_vtt
from klaam_pipeline.corpora.parsing.cue_files import read_subtitles
from klaam_pipeline.corpora.parsing.cues import Cue
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds
from klaam_pipeline.files import read_lines
from klaam_pipeline.inference import subtitles
from klaam_pipeline.inference.aligner import is_spoken_word
from klaam_pipeline.inference.subtitles import Passage, ShownCue
from klaam_pipeline.inference.transcript import Alignment

_TIMES = re.compile(r"\S+?\s*-+ ?>\s*\S+")  # a cue's position may follow them

Times = dict[int, tuple[float, float]]  # each cue's new start and end, by the number of its line


def resync(file: Path, encoding: str | None, texts: Sequence[str], alignment: Alignment, format: str) -> str:
    """Return a subtitle file with new times. In its own format, nothing else in it changes.

    Args:
        texts: Each cue's text, as it was aligned.
    """
    cues = read_subtitles(file, encoding)
    times = _spoken_times(cues, texts, alignment)
    if file.suffix.lower() == f".{format}":
        return _with_new_times(read_lines(file, encoding=encoding), times, format)
    times = _with_unspoken(cues, times)
    shown = [
        ShownCue(start=times[cue.line][0], end=times[cue.line][1], text="\n".join(cue.lines))
        for cue in cues
        if cue.lines
    ]
    return subtitles.to_srt(shown) if format == "srt" else subtitles.to_vtt(shown)


def _spoken_times(cues: Sequence[Cue], texts: Sequence[str], alignment: Alignment) -> Times:
    remaining = iter(alignment.words)
    phrases = {}
    for cue, text in zip(cues, texts, strict=True):
        if words := list(islice(remaining, sum(map(is_spoken_word, text.split())))):
            phrases[cue.line] = Passage(words, 0.0, alignment.seconds)
    return dict(zip(phrases, subtitles.show_times(list(phrases.values()), CueLimits()), strict=True))


def _with_unspoken(cues: Sequence[Cue], times: Times) -> Times:
    """Add the cues that have no words of their own, such as ♪. Each moves as its neighbours did."""
    spoken = [cue for cue in cues if cue.line in times]
    lines = [cue.line for cue in spoken]
    shifts = [times[cue.line][0] - cue.start for cue in spoken]
    moved = {}
    for cue in cues:
        shift = float(np.interp(cue.line, lines, shifts))
        moved[cue.line] = max(cue.start + shift, 0.0), max(cue.end + shift, 0.0)
    return moved | times


def _with_new_times(lines: list[str], times: Times, format: str) -> str:
    cues = srt_vtt.parse_cues(lines)
    times = _with_unspoken(cues, times)
    for cue, next_line in zip(cues, [*(cue.line for cue in cues[1:]), len(lines) + 1], strict=True):
        start, end = times[cue.line]
        if srt_vtt.is_time_line(old := lines[cue.line - 1]):
            new = subtitles.time_line(start, end, format)
            lines[cue.line - 1] = new if cue.error else _TIMES.sub(new, old, count=1)
        for index in range(cue.line, next_line - 1):
            lines[index] = _with_inline_times(lines[index], start - cue.start)
    return "\n".join(lines).rstrip("\n") + "\n"


def _with_inline_times(line: str, shift: float) -> str:
    """Move the times that WebVTT gives single words."""
    return srt_vtt.INLINE_TIME.sub(
        lambda time: f"<{subtitles.timestamp(max(parse_seconds(time[1]) + shift, 0))}>", line
    )
