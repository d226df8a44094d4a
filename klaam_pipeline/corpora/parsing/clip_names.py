"""The recording and the times that ADI-5 and ADI-17 write into a clip's name."""

import re

from klaam_pipeline.corpora.parsing.kaldi_files import Span

_ADI5 = re.compile(r"(.+)__(\d{1,6}(?:\.\d+)?)_(\d{1,6}(?:\.\d+)?)", re.ASCII)  # seconds
_ADI17 = re.compile(r"(.+)_(\d{6,7})-(\d{6,7})", re.ASCII)  # centiseconds


def span_in_name(name: str) -> Span | None:
    """Return the span of `<recording>__1.25_7.5` or `<recording>_000125-000750`."""
    for pattern, units_per_second in ((_ADI5, 1), (_ADI17, 100)):
        if match := pattern.fullmatch(name):
            start = float(match[2]) / units_per_second
            end = float(match[3]) / units_per_second
            return Span(match[1], start, end) if start < end else None
    return None
