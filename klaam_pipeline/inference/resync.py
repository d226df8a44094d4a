"""Give a user's own cues the times at which their words were aligned."""

import re
from itertools import accumulate, pairwise
from pathlib import Path

import numpy as np

from klaam_pipeline.config.options import CueLimits
from klaam_pipeline.corpora.parsing import srt_vtt
from klaam_pipeline.corpora.parsing.cue_files import read_subtitles
from klaam_pipeline.corpora.parsing.cues import Cue
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import read_lines
from klaam_pipeline.inference import subtitles
from klaam_pipeline.inference.subtitles import Passage, ShownCue
from klaam_pipeline.inference.transcript import Alignment
from klaam_pipeline.text.buckwalter import in_native_script
from klaam_pipeline.text.normalization import normalize

_TIMES = re.compile(r"\S+?\s*-+ ?>\s*\S+")  # a cue's position may follow them

Span = tuple[float, float]


class SubtitleFile:
    """Subtitles that are out of sync.

    Attributes:
        text: What to align: a line for each cue that is speech, in the order in which they are shown.
    """

    def __init__(self, file: Path, script: str, encoding: str | None) -> None:
        self._format = file.suffix.lower().removeprefix(".")
        cues = read_subtitles(file, encoding)
        self._lines = read_lines(file, encoding=encoding) if self._format in ("srt", "vtt") else []
        self._shown = srt_vtt.parse_cues(self._lines) or cues  # with speakers' names and repeated lines
        if broken := next((cue for cue in self._shown if cue.error), None):
            raise InputError(f"{file}:{broken.line}: {broken.error}")
        cues = sorted(cues, key=lambda cue: cue.start)
        texts = in_native_script(file, [cue.text for cue in cues], script)
        # Only words are kept, so that the aligner gives each piece of a line its own times.
        words = [list(filter(normalize, text.split())) if normalize(text, "spoken") else [] for text in texts]
        self._spoken = [(cue, len(own)) for cue, own in zip(cues, words, strict=True) if own]
        self.text = "\n".join(" ".join(own) for own in words if own)

    def with_times_of(self, alignment: Alignment, format: str) -> str:
        """Return the subtitles with new times. In the file's own format, nothing else changes."""
        spans = self._new_spans(alignment)
        if format == self._format:
            return self._edit_lines(spans)
        cues = [
            ShownCue(start=start, end=end, text="\n".join(cue.lines))
            for cue, (start, end) in zip(self._shown, spans, strict=True)
            if cue.lines
        ]
        return subtitles.to_srt(cues) if format == "srt" else subtitles.to_vtt(cues)

    def _new_spans(self, alignment: Alignment) -> list[Span]:
        """Return each shown cue's times. One without speech of its own keeps its place among the others."""
        # A cue stays inside its utterances, since there may be speech without text beyond them.
        owners = [utterance for utterance in alignment.utterances for _ in utterance.words]
        edges = pairwise(accumulate((count for _, count in self._spoken), initial=0))
        phrases = [
            Passage(alignment.words[first:end], owners[first].start, owners[end - 1].end)
            for first, end in edges
        ]
        new_spans = list(subtitles.show_times(phrases, CueLimits()))
        by_cue = {_identity(cue): span for (cue, _), span in zip(self._spoken, new_spans, strict=True)}

        old = np.maximum.accumulate([time for cue, _ in self._spoken for time in (cue.start, cue.end)])
        new = np.ravel(new_spans)
        first = min(old[0], *(cue.start for cue in self._shown))
        last = max(old[-1], *(cue.end for cue in self._shown))
        new_first = max(first + new[0] - old[0], 0)
        new_last = max(min(last + new[-1] - old[-1], alignment.seconds), new[-1])

        def moved(seconds: float) -> float:
            return float(np.interp(seconds, [first, *old, last], [new_first, *new, new_last]))

        return [by_cue.get(_identity(cue)) or (moved(cue.start), moved(cue.end)) for cue in self._shown]

    def _edit_lines(self, spans: list[Span]) -> str:
        lines = list(self._lines)
        next_lines = [*(cue.line for cue in self._shown[1:]), len(lines) + 1]
        for cue, span, next_line in zip(self._shown, spans, next_lines, strict=True):
            times = subtitles.time_line(*span, self._format)
            lines[cue.line - 1] = _TIMES.sub(times, lines[cue.line - 1], count=1)
            for index in range(cue.line, next_line - 1):
                lines[index] = _with_inline_times(lines[index], (cue.start, cue.end), span)
        return "\n".join(lines).rstrip("\n") + "\n"


def _identity(cue: Cue) -> tuple[int, float, float]:
    return cue.line, cue.start, cue.end


def _with_inline_times(line: str, old: Span, new: Span) -> str:
    """Move the times that WebVTT gives single words."""
    return srt_vtt.INLINE_TIME.sub(
        lambda time: f"<{subtitles.timestamp(float(np.interp(parse_seconds(time[1]), old, new)))}>", line
    )
