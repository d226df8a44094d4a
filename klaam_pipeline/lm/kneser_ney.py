"""Interpolated modified Kneser-Ney smoothing (Chen and Goodman, 1998), over arrays of word ids.

Pruning is by count, as with lmplz's `--prune 0 0 1`: what a dropped n-gram held goes to its context's
back-off weight, so the probabilities still add up to one.
"""

import logging
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline.errors import InputError

logger = logging.getLogger(__name__)

UNKNOWN = "<unk>"
START = "<s>"
END = "</s>"
MIN_ORDER, MAX_ORDER = 2, 6  # what KenLM loads
MAX_WORDS = 70_000_000  # at order 6, a word takes up to 200 bytes, so this fits in 16 GB
UNPRUNED_WORDS = 50_000  # at the start of the text: about six hours of transcripts
_SHORTEST_PRUNED = 3  # every word and every pair of words stays
_UNKNOWN_ID, _START_ID, _END_ID = range(3)
_DEFAULT_DISCOUNTS = (0.5, 1.0, 1.5)

Integers = NDArray[np.integer]  # int32 where they are kept, which halves the memory
Floats = NDArray[np.float64]


@dataclass(kw_only=True)
class Level:
    """The n-grams of one length, as arrays with a row for each. Smoothing fills in the last two."""

    contexts: Integers  # the n-gram without its last word, as a row of the level below
    words: Integers  # the id of its last word
    suffixes: Integers  # the n-gram without its first word, as a row of the level below
    counts: Integers
    is_kept: NDArray[np.bool_]  # by pruning; the context and the suffix of a kept n-gram are kept too
    probabilities: Floats = field(init=False)
    backoffs: Floats | None = None  # NaN where the n-gram is no context; None on the top level


@dataclass(frozen=True, kw_only=True)
class NgramModel:
    """A back-off language model, and the size of the text that it was estimated from."""

    vocabulary: list[str]  # by word id
    levels: list[Level]  # unigrams first
    sentences: int
    words: int


def estimate(sentences: Iterable[str], order: int, prune: bool = True) -> NgramModel:
    """Estimate a word n-gram model of up to this order from normalised sentences.

    Pruning drops the n-grams of three or more words that occur once. It spares the first `UNPRUNED_WORDS`
    words, so a small text stays whole, alone or ahead of a large one.
    """
    if not MIN_ORDER <= order <= MAX_ORDER:
        raise InputError(f"order is {order}; give {MIN_ORDER} to {MAX_ORDER}")
    vocabulary, token_ids = _encode(sentences)
    unpruned_tokens = _tokens_of_first_words(token_ids, UNPRUNED_WORDS) if prune else len(token_ids)
    levels = _count_ngrams(token_ids, len(vocabulary), order, unpruned_tokens)
    _smooth(levels)
    _drop_pruned(levels)
    sentence_count = int((token_ids == _END_ID).sum())
    word_count = len(token_ids) - 2 * sentence_count
    return NgramModel(vocabulary=vocabulary, levels=levels, sentences=sentence_count, words=word_count)


def _encode(sentences: Iterable[str]) -> tuple[list[str], Integers]:
    """Return the vocabulary, and the whole text as word ids with each sentence between <s> and </s>."""
    word_to_id = {UNKNOWN: _UNKNOWN_ID, START: _START_ID, END: _END_ID}
    token_ids = array("i")
    for sentence in sentences:
        words = [word for word in sentence.split() if word not in (START, END)]
        if not words:
            continue
        word_ids = [word_to_id.setdefault(word, len(word_to_id)) for word in words]
        token_ids.extend([_START_ID, *word_ids, _END_ID])
        if len(token_ids) > MAX_WORDS:
            raise InputError(f"the text has over {MAX_WORDS:,} words; build the model with KenLM's lmplz")
    if not token_ids:
        raise InputError("the text has no words once normalised; check the sources")
    return list(word_to_id), np.frombuffer(token_ids, np.intc)


def _tokens_of_first_words(token_ids: Integers, words: int) -> int:
    """Return how many tokens precede the word that follows the first `words` words."""
    head = token_ids[: 3 * (words + 1)]  # at most, each word has its own <s> and </s>
    words_so_far = np.cumsum((head != _START_ID) & (head != _END_ID))
    return int(np.searchsorted(words_so_far, words, side="right"))


def _count_ngrams(token_ids: Integers, vocabulary_size: int, order: int, unpruned_tokens: int) -> list[Level]:
    empty_context = np.zeros(vocabulary_size, np.int64)
    unigrams = Level(
        contexts=empty_context,
        words=np.arange(vocabulary_size),
        suffixes=empty_context,
        counts=np.bincount(token_ids, minlength=vocabulary_size),
        is_kept=np.ones(vocabulary_size, bool),
    )
    levels = [unigrams]
    row_ending_at = token_ids  # for each position in the text, the row of the n-gram that ends there, or -1
    while len(levels) < order:
        continues = np.append(False, (row_ending_at[:-1] >= 0) & (token_ids[1:] != _START_ID))
        if not continues.any():  # every sentence is shorter
            break
        positions: Integers = np.flatnonzero(continues).astype(np.int32)
        # One integer holds both an n-gram's context and its last word.
        keys = row_ending_at[positions - 1].astype(np.int64) * vocabulary_size + token_ids[positions]
        positions, is_first = _group(positions, keys)
        firsts = np.flatnonzero(is_first).astype(np.int32)
        counts = np.diff(firsts, append=np.int32(len(positions)))
        first_positions = np.minimum.reduceat(positions, firsts)
        is_short = len(levels) + 1 < _SHORTEST_PRUNED
        level = Level(
            contexts=row_ending_at[first_positions - 1],
            words=token_ids[first_positions],
            suffixes=row_ending_at[first_positions],
            counts=counts,
            is_kept=is_short | (counts > 1) | (first_positions < unpruned_tokens),
        )
        levels.append(level)
        row_ending_at = np.full(len(token_ids), -1, np.int32)
        row_ending_at[positions] = np.cumsum(is_first, dtype=np.int32) - 1
    return levels


def _group(positions: Integers, keys: NDArray[np.int64]) -> tuple[Integers, NDArray[np.bool_]]:
    """Return the positions sorted by key, and which is the first of its key. np.unique takes more memory."""
    positions = positions[keys.argsort()]
    keys.sort()
    return positions, np.append(True, keys[1:] != keys[:-1])


def _smooth(levels: list[Level]) -> None:
    """Fill in each level's probabilities and back-off weights, from the unigrams up."""
    unigrams = levels[0]
    starts_sentence = unigrams.words == _START_ID
    # Below the unigrams is a uniform distribution over all words but <s>, which is never predicted.
    lower_probabilities = np.array([1 / (len(unigrams.words) - 1)])
    for length, level in enumerate(levels, start=1):
        counts = level.counts
        if length < len(levels):
            # Below the top level, an n-gram counts the different words that precede it. None precedes <s>.
            higher = levels[length]
            counts = np.where(starts_sentence, counts, np.bincount(higher.suffixes, minlength=len(counts)))
            starts_sentence = starts_sentence[higher.contexts]
        if length == 1:
            counts[_START_ID] = 0
        level.probabilities, backoffs = _interpolate(level, counts, lower_probabilities, length)
        if length > 1:
            levels[length - 2].backoffs = backoffs
        lower_probabilities = level.probabilities


def _interpolate(
    level: Level, counts: Integers, lower_probabilities: Floats, length: int
) -> tuple[Floats, Floats]:
    """Return the probability of each n-gram, and the back-off weight of each row of the level below."""
    context_count = len(lower_probabilities)
    discount_by_count = np.array([0, *_estimate_discounts(counts, length)])
    discounts = np.where(level.is_kept, discount_by_count[np.minimum(counts, 3)], counts)
    context_totals = np.bincount(level.contexts, weights=counts, minlength=context_count)
    context_discounts = np.bincount(level.contexts, weights=discounts, minlength=context_count)
    backoffs = np.full(context_count, np.nan)
    np.divide(context_discounts, context_totals, out=backoffs, where=context_totals > 0)
    probabilities = (counts - discounts) / context_totals[level.contexts]
    probabilities += backoffs[level.contexts] * lower_probabilities[level.suffixes]
    return probabilities, backoffs


def _drop_pruned(levels: list[Level]) -> None:
    """Remove the n-grams that are not kept, and the back-off weights of contexts that are left empty."""
    for length in range(len(levels), 1, -1):
        level = levels[length - 1]
        lower = levels[length - 2]
        kept = level.is_kept
        if lower.backoffs is not None:
            is_context = np.bincount(level.contexts[kept], minlength=len(lower.words)) > 0
            lower.backoffs = np.where(is_context, lower.backoffs, np.nan)[lower.is_kept]
        new_lower_rows = np.cumsum(lower.is_kept, dtype=np.int32) - 1
        level.contexts = new_lower_rows[level.contexts[kept]]
        level.suffixes = new_lower_rows[level.suffixes[kept]]
        level.words = level.words[kept]
        level.counts = level.counts[kept]
        level.probabilities = level.probabilities[kept]
        level.is_kept = kept[kept]
    while not len(levels[-1].words):  # KenLM refuses an empty section
        levels.pop()
    levels[-1].backoffs = None


def _estimate_discounts(counts: Integers, length: int) -> tuple[float, ...]:
    """Return the discounts of n-grams seen once, twice and more often."""
    counts_of_counts = np.bincount(np.minimum(counts, 5), minlength=6).tolist()
    if all(counts_of_counts[1:4]):
        ratio = counts_of_counts[1] / (counts_of_counts[1] + 2 * counts_of_counts[2])
        discounts = tuple(
            count - (count + 1) * ratio * counts_of_counts[count + 1] / counts_of_counts[count]
            for count in (1, 2, 3)
        )
        if all(discount > 0 for discount in discounts):
            return discounts
    logger.info(
        "The text is too small or too regular to estimate %d-gram discounts; using 0.5, 1, 1.5", length
    )
    return _DEFAULT_DISCOUNTS
