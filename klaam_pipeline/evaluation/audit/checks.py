"""The checks of one clip's audio and text that need no model."""

from collections.abc import Iterator

import numpy as np

from klaam_pipeline.audio import SAMPLE_RATE, Samples
from klaam_pipeline.evaluation.audit.findings import Findings, Problem
from klaam_pipeline.text.garbled import has_lost_word, is_mojibake

Finding = tuple[Problem, float, str]  # with its amount and its detail

_MIN_CLIPPED_SHARE = 0.002  # of the samples
_FULL_SCALE = 0.85
_RIPPLE = 0.15  # of a flat top, after resampling or lossy coding
_MIN_HEAP = 1.2
_FRAME = np.hanning(512).astype(np.float32)
_MAX_FRAMES = 64  # of a clip, evenly spread, for its spectrum
_BELOW_CUT = (2_400, 3_400)  # Hz
_ABOVE_CUT = (4_600, 7_000)
_MIN_CLIFF_DB = 38.0
_TELEPHONE_RATE = 8_000
# Letters a second, without spaces or diacritics. Arabic speech has about 6 to 12.
_MAX_RATE = 22.0
_MIN_RATE = 1.0
_MAX_TIMES_USUAL = 2.0
_MIN_TIMES_USUAL = 0.3
_SPARE_LETTERS = 5  # a short clip is often cut tight
_SPARE_SECONDS = 1.5  # or has silence around it


def check_text(text: str) -> Iterator[Finding]:
    if has_lost_word(text):
        yield Problem.LOST_LETTERS, text.count("?") / len(text), "has question marks in place of letters"
    if is_mojibake(text):
        yield Problem.MOJIBAKE, len(text), "was read in a wrong encoding"


def check_audio(samples: Samples, source_rate: int | None) -> Iterator[Finding]:
    """Yield a clip's faults. `source_rate` is that of its file, if it is known."""
    share = _clipped_share(samples)
    if share >= _MIN_CLIPPED_SHARE:
        yield Problem.CLIPPED, share, f"{share:.1%} of its samples are clipped"
    if (source_rate or SAMPLE_RATE) > _TELEPHONE_RATE and (cliff := _cliff_db(samples)) >= _MIN_CLIFF_DB:
        yield Problem.NARROWBAND, cliff, f"its spectrum falls by {cliff:.0f} dB at 4 kHz"


def check_text_lengths(findings: Findings) -> None:
    """Find the texts that nobody could say in their clips, or that are far from the corpus's usual rate."""
    has_text = "shard IS NOT NULL AND letters IS NOT NULL"
    usual = findings.quantile("letters / seconds", 0.5, has_text)
    if usual is None:
        return
    fastest = min(_MAX_RATE, max(_MAX_TIMES_USUAL * usual, _MAX_RATE / 2))
    slowest = max(_MIN_RATE, _MIN_TIMES_USUAL * min(usual, _MAX_RATE / 2))
    for number, letters, seconds in findings.query(
        f"SELECT number, letters, seconds FROM clips WHERE {has_text}"
    ):
        detail = f"has {letters / seconds:.1f} letters a second, where the corpus has {usual:.1f}"
        if letters - _SPARE_LETTERS > fastest * seconds:
            findings.add(number, Problem.TEXT_TOO_LONG, letters / seconds, detail)
        elif not letters or letters < slowest * (seconds - _SPARE_SECONDS):
            findings.add(number, Problem.TEXT_TOO_SHORT, seconds / (letters + 1), detail)


def _clipped_share(samples: Samples) -> float:
    """Return the share of samples that lie on a flat top, or are heaped up at full scale."""
    magnitudes = np.abs(samples)
    peak = float(magnitudes.max())
    is_at_peak = magnitudes >= peak * 0.9995
    flat = np.count_nonzero(is_at_peak[2:] & is_at_peak[1:-1] & is_at_peak[:-2])
    if peak < _FULL_SCALE:
        return int(flat) / len(samples)
    # Louder samples of speech are ever rarer, so more of them at the top than just below it means a ceiling.
    ceiling = np.quantile(magnitudes, 1 - _MIN_CLIPPED_SHARE)  # ripples rise above it
    loudest = np.count_nonzero(magnitudes >= (1 - _RIPPLE) * ceiling)
    below = np.count_nonzero(magnitudes >= (1 - 2 * _RIPPLE) * ceiling) - loudest
    is_heaped = ceiling >= _FULL_SCALE - _RIPPLE and loudest > _MIN_HEAP * below
    return int(max(flat, loudest if is_heaped else 0)) / len(samples)


def _cliff_db(samples: Samples) -> float:
    """Return how much weaker a clip is just above 4 kHz than just below."""
    frames = samples[: len(samples) - len(samples) % len(_FRAME)].reshape(-1, len(_FRAME))
    if not len(frames):
        return 0.0
    frames = frames[:: -(-len(frames) // _MAX_FRAMES)]
    power = (np.abs(np.fft.rfft(frames * _FRAME, norm="forward")) ** 2).mean(axis=0)
    hertz = np.fft.rfftfreq(len(_FRAME), 1 / SAMPLE_RATE)
    below, above = (
        np.median(power[(hertz >= low) & (hertz < high)]) for low, high in (_BELOW_CUT, _ABOVE_CUT)
    )
    return float(10 * np.log10((below + 1e-16) / (above + 1e-16)))
