"""Parse times as transcripts write them, and make ids from times."""

import math
import re

from klaam_pipeline.segment import RowError

_CLOCK = re.compile(r"(?:(?P<hours>\d{1,4}):)?(?P<minutes>\d{1,4}):(?P<seconds>\d{1,2}(?:\.\d+)?)")
_DECIMAL_MARKS = str.maketrans(",٫،", "...")


def parse_seconds(value: object) -> float:
    """Return the seconds in a number, `12.5`, `12,5`, `01:02.5` or `00:01:02,500`, in any script's digits."""
    text = str(value).strip().translate(_DECIMAL_MARKS)
    clock = _CLOCK.fullmatch(text)
    if clock:
        return round(
            int(clock["hours"] or 0) * 3600 + int(clock["minutes"]) * 60 + float(clock["seconds"]), 6
        )
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    # float() also accepts nan, inf and 1_000.
    if not abs(seconds) < 1e9 or "_" in text:
        raise RowError(f"{str(value)[:40]!r} is not a time; write seconds or hh:mm:ss.mmm")
    return seconds


def span_id(recording: str, start: float, end: float | None) -> str:
    """Return an id for a row that has none. It has no spaces, as in Kaldi files."""
    name = "_".join(recording.split())
    if end is None:
        return f"{name}_{start:.3f}" if start else name
    return f"{name}_{start:.3f}_{end:.3f}"
