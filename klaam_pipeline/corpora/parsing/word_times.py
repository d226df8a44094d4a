"""Timed words: reading a list of them, and grouping them into segments."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from klaam_pipeline.corpora.parsing.timestamps import span_id
from klaam_pipeline.pauses import split_at_long_pauses
from klaam_pipeline.segment import AudioRef, Origin, Segment, Word

_OPEN_END_SECONDS = 2.0  # for each untimed word at the end of a row that has no end
PAUSE_SECONDS = 0.5  # a longer silence ends an utterance
SILENCES = frozenset(["", "sil", "sp", "<sil>", "<eps>", "!sil", "[sil]", "<s>", "</s>", "<p:>"])


class WrittenWord(NamedTuple):
    """A word as a file has it. Aligners give no times to what they cannot spell, such as a number."""

    text: str
    start: float | None
    end: float | None


def complete_times(words: Sequence[WrittenWord], start: float, end: float | None) -> tuple[Word, ...]:
    """Give each run of untimed words the whole gap between its neighbours, so that no cut goes through it.

    `start` and `end` are the row's. If no word has times, the result is empty.
    """
    timed = [Word(text, first, last) for text, first, last in words if first is not None and last is not None]
    if len(timed) in (0, len(words)):
        return tuple(timed)
    completed: list[Word] = []
    used = 0  # of the timed words
    for is_untimed, group in groupby(words, lambda word: None in word):
        run = list(group)
        if not is_untimed:
            completed += timed[used : used + len(run)]
            used += len(run)
            continue
        gap_start = timed[used - 1].end if used else start
        gap_end = timed[used].start if used < len(timed) else end
        if gap_end is None:
            gap_end = gap_start + _OPEN_END_SECONDS * len(run)
        completed.append(Word(" ".join(word.text for word in run), min(gap_start, gap_end), gap_end))
    return tuple(completed)


def group_words(
    words: Iterable[tuple[Origin, Word]], split: str, recording: str, audio: AudioRef, speaker: str = ""
) -> Iterator[Segment]:
    """Yield a segment for each run of words between long pauses. Its origin is that of its first word."""
    rows = sorted(words, key=lambda row: row[1].start)
    rows = [(origin, word) for origin, word in rows if word.text.lower() not in SILENCES]
    sorted_words = tuple(word for _, word in rows)
    for run in split_at_long_pauses(sorted_words, lambda seconds: seconds > PAUSE_SECONDS):
        utterance = sorted_words[run]
        origin, _ = rows[run.start]
        start = utterance[0].start
        end = max(word.end for word in utterance)
        yield Segment(
            id=span_id(voice_name(recording, audio, speaker), start, end),
            origin=origin,
            split=split,
            recording=recording,
            audio=audio,
            start=start,
            end=end,
            references=(" ".join(word.text for word in utterance),),
            speaker=speaker,
            words=utterance,
        )


def voice_name(recording: str, audio: AudioRef, speaker: str) -> str:
    """Return the recording with its speaker or channel, so that overlapping speech gets different ids."""
    return "_".join(str(part) for part in (recording, speaker or audio.channel) if part)
