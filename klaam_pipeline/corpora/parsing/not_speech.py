"""Recognise a cell or a file that was taken for a transcript, and holds times or a file's name."""

import re

from klaam_pipeline import audio

_TIME = r"\d{1,6}(?:(?::\d\d){1,2}[.,]\d{1,9}|:\d\d:\d\d|\.\d{1,9})"
# Two times, a bracketed time as in LRC, or the sample numbers that TIMIT puts before a sentence.
LEADING_TIMES = re.compile(
    rf"\s*(?:[\[(]?{_TIME}(?:\s*-+>\s*|\s*[-,]\s*|\s+){_TIME}[\])]?(?:[\s:]|$)|\[{_TIME}\]|0 \d{{4,}} )"
)
_FILE_SUFFIXES = (".txt", ".lab", ".srt", ".vtt", ".json", ".textgrid", ".trn", ".xml", *audio.SUFFIXES)


def find_non_speech(text: str) -> str | None:
    """Return the message for a text that is not what somebody said."""
    if text[-9:].lower().endswith(_FILE_SUFFIXES):
        return f"its text is a file's name, {text[:80]}; give the transcript itself, or --text_column"
    if LEADING_TIMES.match(text):
        return f"its text begins with times, {text[:40]!r}; give the times apart from the words"
    return None
