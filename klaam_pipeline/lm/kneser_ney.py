"""Interpolated modified Kneser-Ney smoothing (Chen and Goodman, 1998), over arrays of word numbers."""

import logging
from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline.errors import InputError

logger = logging.getLogger(__name__)

UNKNOWN, START, END = "<unk>", "<s>", "</s>"
MIN_ORDER, MAX_ORDER = 2, 6  # what KenLM loads
MAX_WORDS = 200_000_000
_START, _END = 1, 2
_USUAL_DISCOUNTS = (0.5, 1.0, 1.5)

Numbers = NDArray[np.int64]


@dataclass
class Level:
    """The n-grams of one length. `contexts` and `suffixes` are rows of the level below."""

    contexts: Numbers  # without the last word
    words: Numbers  # the last
    suffixes: Numbers  # without the first word
    counts: Numbers
    probabilities: NDArray[np.float64] = None  # type: ignore[assignment]
    backoffs: NDArray[np.float64] | None = None  # NaN where the n-gram is no context


@dataclass(frozen=True)
class NgramModel:
    vocabulary: list[str]
    levels: list[Level]
    sentences: int
    words: int


def estimate(sentences: Iterable[str], order: int) -> NgramModel:
    if not MIN_ORDER <= order <= MAX_ORDER:
        raise InputError(f"order is {order}; give {MIN_ORDER} to {MAX_ORDER}")
    vocabulary, tokens = _number_words(sentences)
    levels = _count(tokens, len(vocabulary), order)
    begins = levels[0].words == _START
    lower = np.array([1 / (len(vocabulary) - 1)])  # all words alike; <s> is never predicted
    for length, level in enumerate(levels, start=1):
        counts = level.counts
        if length < len(levels):
            # Below the top, an n-gram counts the different words that precede it. None precedes <s>.
            counts = np.where(begins, counts, np.bincount(levels[length].suffixes, minlength=len(counts)))
        if length == 1:
            counts[_START] = 0
        discounts = np.array([0, *_discounts(counts, length)])[np.minimum(counts, 3)]
        totals, freed = (
            np.bincount(level.contexts, own, minlength=len(lower)) for own in (counts, discounts)
        )
        backoffs = np.divide(freed, totals, out=np.full(len(totals), np.nan), where=totals > 0)
        own = (counts - discounts) / totals[level.contexts]
        lower = level.probabilities = own + backoffs[level.contexts] * lower[level.suffixes]
        if length > 1:
            levels[length - 2].backoffs = backoffs
        if length < len(levels):
            begins = begins[levels[length].contexts]
    ends = int((tokens == _END).sum())
    return NgramModel(vocabulary, levels, ends, len(tokens) - 2 * ends)


def _number_words(sentences: Iterable[str]) -> tuple[list[str], Numbers]:
    numbers, tokens = {UNKNOWN: 0, START: _START, END: _END}, array("q")
    for sentence in sentences:
        if words := [word for word in sentence.split() if word not in (START, END)]:
            tokens.extend([_START, *(numbers.setdefault(word, len(numbers)) for word in words), _END])
        if len(tokens) > MAX_WORDS:
            raise InputError(f"the text has over {MAX_WORDS:,} words; build the model with KenLM's lmplz")
    if not tokens:
        raise InputError("the text has no words once normalised; check the sources")
    return list(numbers), np.frombuffer(tokens, np.int64)


def _count(tokens: Numbers, size: int, order: int) -> list[Level]:
    root = np.zeros(size, np.int64)
    levels = [Level(root, np.arange(size), root, np.bincount(tokens, minlength=size))]
    ending_at = tokens  # for each place, the row of the n-gram that ends there, or -1
    while len(levels) < order:
        places = np.flatnonzero((ending_at[:-1] >= 0) & (tokens[1:] != _START)) + 1
        if not len(places):  # every sentence is shorter
            break
        keys = ending_at[places - 1] * size + tokens[places]
        keys, firsts, rows, counts = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True
        )
        levels.append(Level(keys // size, keys % size, ending_at[places[firsts]], counts))
        ending_at = np.full(len(tokens), -1)
        ending_at[places] = rows
    return levels


def _discounts(counts: Numbers, length: int) -> tuple[float, ...]:
    """For n-grams seen once, twice and more often."""
    seen = np.bincount(np.minimum(counts, 5), minlength=6).tolist()  # how many were seen that often
    if all(seen[1:4]):
        ratio = seen[1] / (seen[1] + 2 * seen[2])
        discounts = tuple(n - (n + 1) * ratio * seen[n + 1] / seen[n] for n in (1, 2, 3))
        if all(discount > 0 for discount in discounts):
            return discounts
    logger.info(
        "The text is too small or too regular to estimate %d-gram discounts; using 0.5, 1, 1.5", length
    )
    return _USUAL_DISCOUNTS
