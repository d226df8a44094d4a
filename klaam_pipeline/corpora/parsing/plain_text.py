"""Read text without its times: a plain file, or the words of subtitles and labels."""

import re
from pathlib import Path

from klaam_pipeline.corpora.parsing import audacity, srt_vtt
from klaam_pipeline.corpora.parsing.cue_files import SUBTITLE_SUFFIXES, read_subtitles
from klaam_pipeline.corpora.parsing.cues import as_spoken
from klaam_pipeline.corpora.parsing.not_speech import LEADING_TIMES
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import read_lines
from klaam_pipeline.text.buckwalter import in_native_script

_DETECTION_LINES = 200
_CLOCK = re.compile(r"\s*[\[(]?\d{1,3}:\d\d(?::\d\d)?(?:[.,]\d+)?[\])]?(?:\s|$)")


def read_text(file: Path, script: str, *, encoding: str | None = None) -> list[str]:
    """Return the lines of a text file, or the words of its cues, in their native script."""
    if file.suffix.lower() not in SUBTITLE_SUFFIXES:
        return in_native_script(file, _without_times(read_lines(file, encoding=encoding)), script)
    try:
        cues = read_subtitles(file, encoding)
    except InputError as error:
        raise InputError(f"{file}:{str(error).removeprefix(f'{file}:')}") from None
    return in_native_script(file, [cue.text for cue in cues], script)


def has_times(lines: list[str]) -> bool:
    """Return whether a text file is subtitles or labels, or has a time before many of its lines."""
    first_lines = _first_lines(lines)
    return _are_cues(first_lines) or audacity.is_label_track(first_lines) or _are_stamped(first_lines)


def _without_times(lines: list[str]) -> list[str]:
    first_lines = _first_lines(lines)
    if _are_cues(first_lines):
        return [cue.text for cue in as_spoken(srt_vtt.parse_cues(lines))]
    if audacity.is_label_track(first_lines):
        return [cue.text for cue in audacity.parse_cues(lines)]
    if _are_stamped(first_lines):
        return [line[_stamp_length(line) :] for line in lines]
    return lines


def _first_lines(lines: list[str]) -> list[str]:
    return [line for line in lines[:_DETECTION_LINES] if line.strip()]


def _are_cues(lines: list[str]) -> bool:
    """Return whether there are time lines, and not only times with text after them as Whisper prints."""
    return any(srt_vtt.is_time_line(line) and ":" in line and not line.startswith("[") for line in lines)


def _are_stamped(lines: list[str]) -> bool:
    stamped = sum(_stamp_length(line) > 0 for line in lines)
    return stamped > len(lines) / 3


def _stamp_length(line: str) -> int:
    stamp = LEADING_TIMES.match(line) or _CLOCK.match(line)
    return stamp.end() if stamp else 0
