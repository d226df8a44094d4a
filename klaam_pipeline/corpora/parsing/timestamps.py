"""Times as transcripts write them."""

import math
import re

from klaam_pipeline.segment import RowError

_CLOCK = re.compile(r"(?:(\d{1,4}):)?(\d{1,4}):(\d{1,2}(?:\.\d+)?)")
_DECIMAL_MARKS = str.maketrans(",٫،", "...")


def parse_seconds(value: object) -> float:
    """Seconds from a number, `12.5`, `12,5`, `01:02.5` or `00:01:02,500`, in digits of any script."""
    text = str(value).strip().translate(_DECIMAL_MARKS)
    if clock := _CLOCK.fullmatch(text):
        return round(int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3]), 6)
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not abs(seconds) < 1e9 or "_" in text:
        raise RowError(f"{str(value)[:40]!r} is not a time; write seconds or hh:mm:ss.mmm")
    return seconds


def span_id(recording: str, start: float, end: float | None) -> str:
    """An id for a row that has none. It has no spaces, as in Kaldi files."""
    name = "_".join(recording.split())
    if end is None:
        return f"{name}_{start:.3f}" if start else name
    return f"{name}_{start:.3f}_{end:.3f}"
