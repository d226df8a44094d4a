"""Parse a label track that Audacity exports: a start, an end and a text on each line."""

import re

from klaam_pipeline.corpora.parsing.cues import Cue, as_lines
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds
from klaam_pipeline.segment import RowError

_LABEL = re.compile(r"\s*(\d+(?:[.,٫]\d+)?)(\s+)(\d+(?:[.,٫]\d+)?)(?:\s(.*))?")
_FREQUENCY_RANGE = "\\"  # begins the line below a label that was made in a spectrogram


def is_label_track(lines: list[str]) -> bool:
    """Return whether half of these lines are labels. Two whole numbers and a space may begin a sentence."""
    lines = [line for line in lines if line.strip() and not line.startswith(_FREQUENCY_RANGE)]
    labels = [label for label in map(_LABEL.fullmatch, lines) if label]
    certain = [label for label in labels if label[2] == "\t" or not (label[1] + label[3]).isdecimal()]
    return bool(certain) and len(certain) >= len(lines) / 2


def parse_cues(lines: list[str]) -> list[Cue]:
    cues = []
    for number, line in enumerate(lines, start=1):
        if not line.strip() or line.startswith(_FREQUENCY_RANGE):
            continue
        try:
            label = _LABEL.fullmatch(line)
            if label is None:
                raise RowError("is no label; write <start> <end> <text>, with tabs between them")
            start, end = map(parse_seconds, (label[1], label[3]))
            cues.append(Cue(line=number, start=start, end=end, lines=as_lines(label[4] or "")))
        except RowError as error:
            cues.append(Cue(line=number, error=error))
    return cues
