"""Aligning a hypothesis with its references, and counting what differs."""

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import jiwer
import numpy as np

MAX_OFFICIAL_WORDS = 10_000  # in one utterance; the official alignment keeps a table of words x words

# A reference word and the hypothesis word that stands for it. None is a deletion or an insertion.
Pair = tuple[str | None, str | None]


class EditCounts(NamedTuple):
    hits: int = 0
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def length(self) -> int:
        """Of the reference."""
        return self.hits + self.substitutions + self.deletions


def align_words(reference: str, hypothesis: str) -> list[Pair]:
    """With the fewest edits."""
    said, heard = reference.split(), hypothesis.split()
    pairs: list[Pair] = []
    for chunk in jiwer.process_words(reference, hypothesis).alignments[0]:
        own, other = (
            said[chunk.ref_start_idx : chunk.ref_end_idx],
            heard[chunk.hyp_start_idx : chunk.hyp_end_idx],
        )
        pairs += zip_longest(own, other)
    return pairs


def align_officially(reference: str, hypothesis: str) -> list[Pair]:
    """As MGB-3 does: a substitution costs 2, and from the end a tie goes to it, then to a deletion."""
    said, heard = reference.split(), hypothesis.split()
    # At those costs, a distance is the two lengths less twice their longest common subsequence.
    common = np.zeros((len(said) + 1, len(heard) + 1), np.int16)
    numbers = {word: number for number, word in enumerate(heard)}
    heard_numbers = np.array([numbers[word] for word in heard])
    for row, word in enumerate(said):
        diagonal = common[row, :-1] + (heard_numbers == numbers.get(word, -1))
        common[row + 1, 1:] = np.maximum.accumulate(np.maximum(common[row, 1:], diagonal))

    pairs: list[Pair] = []
    row, column = len(said), len(heard)
    while row or column:
        here = common[row, column]
        if row and column and (said[row - 1] == heard[column - 1] or here == common[row - 1, column - 1]):
            row, column = row - 1, column - 1
            pairs.append((said[row], heard[column]))
        elif row and here == common[row - 1, column]:
            row -= 1
            pairs.append((said[row], None))
        else:
            column -= 1
            pairs.append((None, heard[column]))
    return pairs[::-1]


def count_words(pairs: Sequence[Pair]) -> EditCounts:
    return EditCounts(**Counter(map(kind_of, pairs)))


def count_characters(reference: str, hypothesis: str) -> EditCounts:
    """Spaces included."""
    counts = jiwer.process_characters(reference, hypothesis)
    return EditCounts(counts.hits, counts.substitutions, counts.deletions, counts.insertions)


def count_against_all(alignments: Sequence[Sequence[Pair]]) -> EditCounts:
    """For MR-WER: each hypothesis word gets its best verdict, and a deletion needs every reference."""
    verdicts, deletions = [], []
    for pairs in alignments:
        own: list[str] = []
        places: set[tuple[int, int]] = set()
        for pair in pairs:
            if pair[1] is None:
                # The official scorer never resets its count of deletions within an utterance.
                places.add((len(own), len(places)))
            else:
                own.append(kind_of(pair))
        verdicts.append(own)
        deletions.append(places)
    best = Counter(min(own, key=EditCounts._fields.index) for own in zip(*verdicts, strict=True))
    return EditCounts(**best, deletions=len(set.intersection(*deletions)))


def kind_of(pair: Pair) -> str:
    """The field of Counts that it adds to."""
    said, heard = pair
    if said is None or heard is None:
        return "insertions" if said is None else "deletions"
    return "hits" if said == heard else "substitutions"
