"""Telling the text that Whisper makes up from the text that it hears."""

import unicodedata

from klaam_pipeline.inference.inventions import find_loop, is_stock_credit
from klaam_pipeline.inference.whisper_decoder import WhisperTranscript
from klaam_pipeline.segment import Reason
from klaam_pipeline.text.normalization import normalize

# Arabic speech has about 6 to 14 letters a second.
_MAX_LETTERS_PER_SECOND = 25
_MIN_LETTERS_PER_SECOND = 2
_MIN_SECONDS_FOR_RATE = 1.0  # a shorter clip is judged as if it were this long
_MIN_LANGUAGE_PROBABILITY = 0.2  # a short clip of a dialect often stays under a half


def find_hallucination(transcript: WhisperTranscript, speech_seconds: float) -> tuple[Reason, str] | None:
    """Return the reason and the message, if the text cannot be what was said."""
    words = normalize(" ".join(output.text for output in transcript.outputs)).split()  # with any loop
    letters = [character for word in words for character in word if character.isalpha()]
    if not words:
        return Reason.NO_TEXT, "the teacher hears no word in it"
    probability = min(output.language_probability for output in transcript.outputs)
    if probability < _MIN_LANGUAGE_PROBABILITY:
        return Reason.OTHER_LANGUAGE, f"is in the teacher's language with a probability of {probability:.2f}"
    if transcript.is_arabic and 2 * sum(map(_is_arabic, letters)) < len(letters):
        return Reason.OTHER_LANGUAGE, f"is mostly not in Arabic letters: {transcript.text[:60]}"
    if is_stock_credit(transcript.text):
        return Reason.STOCK_CREDIT, f"is only a credit that Whisper learnt from subtitles: {transcript.text}"
    if loop := find_loop(words):
        return Reason.REPEATED_PHRASE, f"says {' '.join(words[loop.first :][: loop.length])} again and again"
    if transcript.loop_starts:
        return Reason.REPEATED_PHRASE, "repeats the letters of a word again and again"
    rate = sum(map(len, words)) / max(speech_seconds, _MIN_SECONDS_FOR_RATE)
    is_complete = all(output.is_complete for output in transcript.outputs)
    if not (is_complete and _MIN_LETTERS_PER_SECOND <= rate <= _MAX_LETTERS_PER_SECOND):
        ending = "" if is_complete else ", and does not end"
        return Reason.IMPOSSIBLE_RATE, f"has {rate:.1f} characters for each second of speech{ending}"
    return None


def _is_arabic(letter: str) -> bool:
    return unicodedata.name(letter, "").startswith("ARABIC")
