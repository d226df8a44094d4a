"""Complete word times in which some words have none."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from klaam_pipeline.segment import Word

_OPEN_END_SECONDS = 2.0  # for each untimed word at the end of a row that has no end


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
