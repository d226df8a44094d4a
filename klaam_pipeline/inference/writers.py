"""Timed words as text, subtitles, CTM and JSON."""

import html
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from klaam_pipeline.corpora.parsing.timestamps import span_id
from klaam_pipeline.inference.alignment.aligner import Alignment
from klaam_pipeline.inference.transcript import Transcript
from klaam_pipeline.pauses import pause_before, split_at_long_pauses, split_until
from klaam_pipeline.segment import Word

LINE_LENGTH = 42  # characters; a cue has up to two lines
MAX_CUE_SECONDS = 7.0
CUE_PAUSE_SECONDS = 0.8  # a pause this long always ends a cue
_LEAD_SECONDS, _LINGER_SECONDS, _MIN_CUE_SECONDS = 0.1, 0.3, 1.0  # where the neighbours leave room


def render(transcript: Transcript, format: str, audio: Path) -> str:
    if format in ("srt", "vtt"):
        return "\n".join(_subtitles(transcript, vtt=format == "vtt"))
    if format == "ctm":
        lines = [_ctm_line(_recording(audio), word) for word in transcript.words]
    elif format == "txt":
        lines = [transcript.text]
    else:
        rows = (
            _utterances(transcript, audio)
            if isinstance(transcript, Alignment)
            else [_whole(transcript, audio)]
        )
        lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    return "".join(f"{line}\n" for line in lines)


def _recording(audio: Path) -> str:
    return "_".join(audio.stem.split())


def _ctm_line(recording: str, word: Word) -> str:
    times, text = f"{word.start:.3f} {word.end - word.start:.3f}", "".join(word.text.split())
    return f"{recording} 1 {times} {text} {word.confidence:.3f}"


def _whole(transcript: Transcript, audio: Path) -> dict[str, Any]:
    return {
        "id": _recording(audio),
        "audio": os.path.abspath(audio),  # noqa: PTH100, links keep their names
        "seconds": transcript.seconds,
        "text": transcript.text,
        "words": _words(transcript.words),
    }


def _utterances(alignment: Alignment, audio: Path) -> list[dict[str, Any]]:
    return [
        {
            "id": span_id(audio.stem, utterance.start, utterance.end),
            "audio": os.path.abspath(audio),  # noqa: PTH100
            "start": utterance.start,
            "end": utterance.end,
            "text": utterance.text,
            "score": utterance.score,
            "words": _words(utterance.words),
        }
        for utterance in alignment.utterances
    ]


def _words(words: Sequence[Word]) -> list[dict[str, Any]]:
    return [{"word": w.text, "start": w.start, "end": w.end, "confidence": w.confidence} for w in words]


def _subtitles(transcript: Transcript, vtt: bool) -> Iterator[str]:
    if vtt:
        yield "WEBVTT\n"
    # Beyond an aligned utterance there may be speech that has no text.
    spans = [(transcript.words, 0.0, transcript.seconds)]
    if isinstance(transcript, Alignment):
        spans = [(own.words, own.start, own.end) for own in transcript.utterances]
    cues = [(cue, earliest, latest) for words, earliest, latest in spans for cue in _cues(words)]
    end = 0.0
    for number, (cue, earliest, latest) in enumerate(cues):
        start = max(cue[0].start - _LEAD_SECONDS, end, earliest)
        if number + 1 < len(cues):
            latest = min(latest, cues[number + 1][0][0].start - _LEAD_SECONDS)
        end = max(cue[-1].end, min(max(cue[-1].end + _LINGER_SECONDS, start + _MIN_CUE_SECONDS), latest))
        text = "\n".join(_lines(cue))
        if vtt:
            yield f"{_clock(start)} --> {_clock(end)}\n{html.escape(text, quote=False)}\n"
        else:
            times = f"{_clock(start)} --> {_clock(end)}".replace(".", ",")
            yield f"{number + 1}\n{times}\n{text.replace('-->', '->')}\n"


def _cues(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """Cut at every long pause, and then at the longest near the middle until each cue can be read."""
    for run in split_at_long_pauses(words, lambda seconds: seconds >= CUE_PAUSE_SECONDS):
        yield from split_until(words[run], _is_readable, _central_pause)


def _is_readable(cue: Sequence[Word]) -> bool:
    is_brief = cue[-1].end - cue[0].start <= MAX_CUE_SECONDS - _LEAD_SECONDS - _LINGER_SECONDS
    return is_brief and max(map(len, _lines(cue))) <= LINE_LENGTH


def _central_pause(cue: Sequence[Word]) -> int:
    """Find the longest pause in the middle half of a cue. Ties go to the most central one."""

    def rank(cut: int) -> tuple[float, int, int]:
        return round(pause_before(cue, cut), 2), -abs(2 * cut - len(cue)), cut

    quarter = len(cue) // 4
    return max(range(max(quarter, 1), len(cue) - quarter), key=rank)


def _lines(cue: Sequence[Word]) -> Sequence[str]:
    texts = [word.text for word in cue]
    if len(whole := " ".join(texts)) <= LINE_LENGTH or len(texts) == 1:
        return [whole]
    halves = ((" ".join(texts[:cut]), " ".join(texts[cut:])) for cut in range(1, len(texts)))
    return min(halves, key=lambda lines: max(map(len, lines)))


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02d}:{minutes % 60:02d}:{milliseconds / 1000:06.3f}"
