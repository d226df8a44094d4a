"""Laying out timed words as SRT and WebVTT subtitles."""

import html
import re
from collections.abc import Iterator
from dataclasses import dataclass

from klaam_pipeline.corpora.parsing.srt_vtt import WORD_JOINER
from klaam_pipeline.inference.transcript import Alignment, Transcript, join_words
from klaam_pipeline.pauses import Words, longest_central_pause, split_at_long_pauses, split_until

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
