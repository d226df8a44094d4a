"""Writing a transcript as plain text, subtitles, CTM or JSON lines."""

import html
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from klaam_pipeline.corpora.parsing.srt_vtt import WORD_JOINER
from klaam_pipeline.corpora.parsing.timestamps import span_id
from klaam_pipeline.inference.transcript import AlignedUtterance, Alignment, Transcript, join_words
from klaam_pipeline.pauses import Words, longest_central_pause, split_at_long_pauses, split_until
from klaam_pipeline.segment import Word

LINE_LENGTH = 42  # characters; a cue has up to two lines
MAX_CUE_SECONDS = 7.0
CUE_PAUSE_SECONDS = 0.8  # a pause this long always ends a cue

# Where its neighbours leave room, a cue is shown for longer than its words last.
_LEAD_SECONDS = 0.1
_LINGER_SECONDS = 0.3
_MIN_CUE_SECONDS = 1.0

# SRT has no escapes. An invisible character inside an arrow, a tag or an entity makes it plain text.
_INSIDE_SRT_SYNTAX = re.compile(r"(?<=-)(?= ?>)|(?<=[<{&\\])(?=\s?[!-~])")


@dataclass(frozen=True, kw_only=True)
class _Cue:
    """One subtitle, with the seconds at which it appears and disappears."""

    start: float
    end: float
    text: str


@dataclass(frozen=True, kw_only=True)
class _Phrase:
    """The words of one cue, and the seconds between which it may be shown."""

    words: Words
    earliest_start: float
    latest_end: float


def to_srt(transcript: Transcript) -> str:
    blocks = []
    for number, cue in enumerate(_cues(transcript), start=1):
        times = _time_line(cue).replace(".", ",")
        text = _INSIDE_SRT_SYNTAX.sub(WORD_JOINER, cue.text)
        blocks.append(f"{number}\n{times}\n{text}\n")
    return "\n".join(blocks)


def to_vtt(transcript: Transcript) -> str:
    blocks = []
    for cue in _cues(transcript):
        text = html.escape(cue.text, quote=False).replace("{", "&#123;")  # players take {i} for italics
        blocks.append(f"{_time_line(cue)}\n{text}\n")
    return "\n".join(["WEBVTT\n", *blocks])


def _cues(transcript: Transcript) -> Iterator[_Cue]:
    """Yield cues that cover their words and do not overlap."""
    phrases = list(_phrases(transcript))
    previous_end = 0.0
    for index, phrase in enumerate(phrases):
        start = max(phrase.words[0].start - _LEAD_SECONDS, previous_end, phrase.earliest_start)
        latest_end = phrase.latest_end
        if index + 1 < len(phrases):
            latest_end = min(latest_end, phrases[index + 1].words[0].start - _LEAD_SECONDS)
        speech_end = phrase.words[-1].end
        preferred_end = max(speech_end + _LINGER_SECONDS, start + _MIN_CUE_SECONDS)
        end = max(speech_end, min(preferred_end, latest_end))
        yield _Cue(start=start, end=end, text="\n".join(_wrap_lines(phrase.words)))
        previous_end = end


def _phrases(transcript: Transcript) -> Iterator[_Phrase]:
    if isinstance(transcript, Alignment):
        # A cue stays inside its utterance, since there may be speech without text beyond it.
        for utterance in transcript.utterances:
            yield from _split_into_phrases(utterance.words, utterance.start, utterance.end)
    else:
        yield from _split_into_phrases(transcript.words, 0.0, transcript.seconds)


def _split_into_phrases(words: Words, start: float, end: float) -> Iterator[_Phrase]:
    """Cut at every long pause, and then at the longest near the middle until each phrase fits a cue."""
    for run in split_at_long_pauses(words, lambda seconds: seconds >= CUE_PAUSE_SECONDS):
        for phrase_words in split_until(words[run], _fits_one_cue, longest_central_pause):
            yield _Phrase(words=phrase_words, earliest_start=start, latest_end=end)


def _fits_one_cue(words: Words) -> bool:
    is_brief = words[-1].end - words[0].start <= MAX_CUE_SECONDS - _LEAD_SECONDS - _LINGER_SECONDS
    return is_brief and max(map(len, _wrap_lines(words))) <= LINE_LENGTH


def _wrap_lines(words: Words) -> list[str]:
    """Return the words on one line if they fit, and otherwise on two lines of the most equal length."""
    one_line = join_words(words)
    if len(one_line) <= LINE_LENGTH or len(words) == 1:
        return [one_line]
    texts = [word.text for word in words]
    layouts = ([" ".join(texts[:cut]), " ".join(texts[cut:])] for cut in range(1, len(texts)))
    return min(layouts, key=lambda lines: max(map(len, lines)))


def _time_line(cue: _Cue) -> str:
    return f"{_timestamp(cue.start)} --> {_timestamp(cue.end)}"


def _timestamp(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02d}:{minutes % 60:02d}:{milliseconds / 1000:06.3f}"


def render(transcript: Transcript, format: str, audio: Path, ctm_channel: str = "1") -> str:
    """Return the content of a file in `format`: srt, vtt, txt, ctm, or else JSON lines."""
    if format == "srt":
        return to_srt(transcript)
    if format == "vtt":
        return to_vtt(transcript)
    if format == "txt":
        lines = [transcript.text]
    elif format == "ctm":
        lines = [_ctm_line(word, _recording_id(audio), ctm_channel) for word in transcript.words]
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
    """Return a row for each utterance of an alignment, or one row for a whole transcript."""
    if isinstance(transcript, Alignment):
        return [_utterance_row(utterance, audio) for utterance in transcript.utterances]
    return [_recording_row(transcript, audio)]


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
