"""Writing a transcript as plain text, subtitles, CTM or JSON lines."""

import json
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from klaam_pipeline.config.options import CueLimits
from klaam_pipeline.corpora.parsing.timestamps import span_id
from klaam_pipeline.inference.transcript import AlignedUtterance, Alignment, Transcript
from klaam_pipeline.segment import Word


def render(
    transcript: Transcript,
    format: str,
    audio: Path,
    ctm_channel: str | None = None,
    limits: CueLimits | None = None,
) -> str:
    """Return the content of a file in `format`: srt, vtt, txt, ctm, or else JSON lines."""
    if format in ("srt", "vtt"):
        write = transcript.to_srt if format == "srt" else transcript.to_vtt
        return write(**asdict(limits or CueLimits()))
    if format == "txt":
        lines = [transcript.text]
    elif format == "ctm":
        sides = transcript.channels or {1: transcript}
        first_name = ctm_channel or str(min(sides))
        names = [first_name, chr(ord(first_name[-1]) + 1)]  # a call's sides are 1 and 2, or A and B
        lines = [
            _ctm_line(word, _recording_id(audio), name)
            for name, side in zip(names, sides.values(), strict=False)
            for word in side.words
        ]
    else:
        lines = [json.dumps(row, ensure_ascii=False) for row in _json_rows(transcript, audio)]
    return "".join(f"{line}\n" for line in lines)


def _recording_id(audio: Path) -> str:
    return "_".join(audio.stem.split())


def _ctm_line(word: Word, recording_id: str, channel: str) -> str:
    duration = word.end - word.start
    text = "".join(word.text.split())  # an aligned word may carry punctuation after a space
    return f"{recording_id} {channel} {word.start:.3f} {duration:.3f} {text} {word.confidence:.3f}"


def _json_rows(transcript: Transcript, audio: Path) -> list[dict[str, Any]]:
    """Return a row for each utterance of an alignment, or else for each channel or the whole recording."""
    if isinstance(transcript, Alignment):
        return [_utterance_row(utterance, audio) for utterance in transcript.utterances]
    is_call = len(transcript.channels) > 1
    by_channel = [
        _recording_row(side, audio)
        | {"id": f"{audio.stem}_ch{number}" if is_call else audio.stem, "channel": number}
        for number, side in transcript.channels.items()
    ]
    return by_channel or [_recording_row(transcript, audio)]


def _recording_row(transcript: Transcript, audio: Path) -> dict[str, Any]:
    return {
        "id": audio.stem,
        "audio": _absolute_path(audio),
        "seconds": transcript.seconds,
        "text": transcript.text,
        "words": word_rows(transcript.words),
    }


def _utterance_row(utterance: AlignedUtterance, audio: Path) -> dict[str, Any]:
    row = {
        "id": span_id(audio.stem, utterance.start, utterance.end),
        "audio": _absolute_path(audio),
        "start": utterance.start,
        "end": utterance.end,
        "text": utterance.text,
        "score": utterance.score,
        "words": word_rows(utterance.words),
    }
    return row if utterance.is_spoken else row | {"_skipme": True}  # NeMo's mark, which prepare heeds too


def word_rows(words: Sequence[Word]) -> list[dict[str, Any]]:
    return [
        {"word": word.text, "start": word.start, "end": word.end, "confidence": word.confidence}
        for word in words
    ]


def _absolute_path(audio: Path) -> str:
    return os.path.abspath(audio)  # noqa: PTH100, since resolve() would replace a link by its target
