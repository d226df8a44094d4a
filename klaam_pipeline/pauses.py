"""Cutting a sequence of timed words at its pauses."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise

from klaam_pipeline.segment import Word

Words = Sequence[Word]

_UNFINISHED_WORD_SECONDS = 1.0  # a word that ends this near the end of the audio so far may still go on


def join_words(words: Iterable[Word]) -> str:
    return " ".join(word.text for word in words)


def pause_before(words: Words, index: int) -> float:
    """Return the seconds between a word and the one before it, without floating-point noise."""
    return round(words[index].start - words[index - 1].end, 6)


def pause_spans(words: Words, seconds: float) -> list[tuple[float, float]]:
    """Return the start and end of the pause before each word, and of a last one that ends at `seconds`."""
    starts = [0.0, *(word.end for word in words)]
    ends = [*(word.start for word in words), seconds]
    return list(zip(starts, ends, strict=True))


def split_where(words: Words, should_cut: Callable[[int, int], bool]) -> list[slice]:
    """Return the runs of `words`, cut from left to right.

    `should_cut(first, index)` says whether the run that began at word `first` ends before word `index`.
    """
    if not words:
        return []
    firsts = [0]
    for index in range(1, len(words)):
        if should_cut(firsts[-1], index):
            firsts.append(index)
    return [slice(first, end) for first, end in pairwise([*firsts, len(words)])]


def split_at_long_pauses(words: Words, is_long: Callable[[float], bool]) -> list[slice]:
    """Return the runs of words between the pauses whose length in seconds `is_long`."""
    return split_where(words, lambda _first, index: is_long(pause_before(words, index)))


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


def late_cut_seconds(words: Words, seconds: float) -> float:
    """Return where to cut the first `seconds` of a recording that goes on: in its longest late pause.

    That is the middle of the longest pause that ends in the second half, or `seconds` if there is none.
    """
    late_pauses = [
        (end - start, (start + end) / 2)
        for start, end in pause_spans(words, seconds - _UNFINISHED_WORD_SECONDS)
        if end >= max(start, seconds / 2)
    ]
    if not late_pauses:
        return seconds
    _, middle = max(late_pauses)
    return middle


def _longest_pause(run: Words, min_seconds: float) -> int:
    """Find the longest pause that leaves `min_seconds` on both sides. Ties go to the most central one."""

    def rank(cut: int) -> tuple[bool, float, float]:
        shorter_side = min(run[cut - 1].end - run[0].start, run[-1].end - run[cut].start)
        return shorter_side >= min_seconds, round(pause_before(run, cut), 2), shorter_side

    return max(range(1, len(run)), key=rank)
