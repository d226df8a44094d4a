"""Read text without its times: a plain file, or the words of subtitles and labels."""

import re
from pathlib import Path

from klaam_pipeline import audio
from klaam_pipeline.corpora.parsing import srt_vtt
from klaam_pipeline.corpora.parsing.cue_files import SUBTITLE_SUFFIXES, read_subtitles
from klaam_pipeline.corpora.parsing.cues import Cue, as_lines, as_spoken
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import read_lines
from klaam_pipeline.segment import RowError
from klaam_pipeline.text.buckwalter import in_native_script

_DETECTION_LINES = 200
_CLOCK = re.compile(r"\s*[\[(]?\d{1,3}:\d\d(?::\d\d)?(?:[.,]\d+)?[\])]?(?:\s|$)")
_TIME = r"\d{1,6}(?:(?::\d\d){1,2}[.,]\d{1,9}|:\d\d:\d\d|\.\d{1,9})"
# Two times, a bracketed time as in LRC, or the sample numbers that TIMIT puts before a sentence.
LEADING_TIMES = re.compile(
    rf"\s*(?:[\[(]?{_TIME}(?:\s*-+>\s*|\s*[-,]\s*|\s+){_TIME}[\])]?(?:[\s:]|$)|\[{_TIME}\]|0 \d{{4,}} )"
)
_FILE_SUFFIXES = (".txt", ".lab", ".srt", ".vtt", ".json", ".textgrid", ".trn", ".xml", *audio.SUFFIXES)
_LABEL = re.compile(r"\s*(\d+(?:[.,٫]\d+)?)(\s+)(\d+(?:[.,٫]\d+)?)(?:\s(.*))?")
_FREQUENCY_RANGE = "\\"  # begins the line below a label that was made in a spectrogram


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
    return _are_cues(first_lines) or is_label_track(first_lines) or _are_stamped(first_lines)


def _without_times(lines: list[str]) -> list[str]:
    first_lines = _first_lines(lines)
    if _are_cues(first_lines):
        return [cue.text for cue in as_spoken(srt_vtt.parse_cues(lines))]
    if is_label_track(first_lines):
        return [cue.text for cue in parse_cues(lines)]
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


def find_non_speech(text: str) -> str | None:
    """Return the message for a text that is not what somebody said."""
    if text[-9:].lower().endswith(_FILE_SUFFIXES):
        return f"its text is a file's name, {text[:80]}; give the transcript itself, or --text_column"
    if LEADING_TIMES.match(text):
        return f"its text begins with times, {text[:40]!r}; give the times apart from the words"
    return None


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
