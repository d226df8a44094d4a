"""Cutting a sequence of timed words at its pauses."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import pairwise

from klaam_pipeline.segment import Word

Words = Sequence[Word]


def pause_before(words: Words, index: int) -> float:
    """Return the seconds between a word and the one before it, without floating-point noise."""
    return round(words[index].start - words[index - 1].end, 6)


def split_at_long_pauses(words: Words, is_long: Callable[[float], bool]) -> list[slice]:
    """Return the runs of words between the pauses whose length in seconds `is_long`."""
    if not words:
        return []
    cuts = [index for index in range(1, len(words)) if is_long(pause_before(words, index))]
    return [slice(first, end) for first, end in pairwise([0, *cuts, len(words)])]


def split_until(
    words: Words, fits: Callable[[Words], bool], choose_cut: Callable[[Words], int]
) -> Iterator[Words]:
    """Cut `words` in two, again and again, until each run `fits` or is a single word."""
    pending = [words]
    while pending:
        run = pending.pop()
        if len(run) == 1 or fits(run):
            yield run
        else:
            cut = choose_cut(run)
            pending += [run[cut:], run[:cut]]


def split_to_length(words: Words, min_seconds: float, max_seconds: float) -> Iterator[Words]:
    """Cut `words` at their longest pauses, into runs of at most `max_seconds`."""

    def fits(run: Words) -> bool:
        return run[-1].end - run[0].start <= max_seconds

    return split_until(words, fits, partial(_longest_pause, min_seconds=min_seconds))


def _longest_pause(run: Words, min_seconds: float) -> int:
    """Find the longest pause that leaves `min_seconds` on both sides. Ties go to the most central one."""

    def rank(cut: int) -> tuple[bool, float, float]:
        shorter_side = min(run[cut - 1].end - run[0].start, run[-1].end - run[cut].start)
        return shorter_side >= min_seconds, round(pause_before(run, cut), 2), shorter_side

    return max(range(1, len(run)), key=rank)
