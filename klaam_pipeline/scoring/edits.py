"""Aligning a hypothesis with its references, and counting the edits."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import jiwer
import numpy as np
from numpy.typing import NDArray

MAX_MGB3_WORDS = 10_000  # in one utterance; MGB-3's alignment keeps a table of words x words

# A reference word and the hypothesis word aligned with it. None marks an insertion or a deletion.
Pair = tuple[str | None, str | None]


class EditCounts(NamedTuple):
    """The hits and errors of an alignment, in words or in characters."""

    hits: int = 0
    substitutions: int = 0
    deletions: int = 0
    insertions: int = 0

    @property
    def errors(self) -> int:
        return self.substitutions + self.deletions + self.insertions

    @property
    def length(self) -> int:
        """The length of the reference."""
        return self.hits + self.substitutions + self.deletions


def align_words(reference: str, hypothesis: str) -> list[Pair]:
    """Return the word pairs of a minimum-edit alignment."""
    reference_words = reference.split()
    hypothesis_words = hypothesis.split()
    pairs: list[Pair] = []
    for chunk in jiwer.process_words(reference, hypothesis).alignments[0]:
        pairs += zip_longest(
            reference_words[chunk.ref_start_idx : chunk.ref_end_idx],
            hypothesis_words[chunk.hyp_start_idx : chunk.hyp_end_idx],
        )
    return pairs


def align_words_mgb3(reference: str, hypothesis: str) -> list[Pair]:
    """Return the word pairs of the alignment that MGB-3's official scorer makes.

    A substitution costs 2. Tracing back from the end, a tie goes to a substitution, then to a deletion.
    """
    reference_words = reference.split()
    hypothesis_words = hypothesis.split()
    # At those costs, an edit distance is the two lengths less twice their longest common subsequence.
    common = _common_subsequence_lengths(reference_words, hypothesis_words)
    pairs: list[Pair] = []
    row, column = len(reference_words), len(hypothesis_words)
    while row or column:
        reference_word = reference_words[row - 1] if row else None
        hypothesis_word = hypothesis_words[column - 1] if column else None
        length = common[row, column]
        if row and column and (reference_word == hypothesis_word or length == common[row - 1, column - 1]):
            pairs.append((reference_word, hypothesis_word))
            row -= 1
            column -= 1
        elif row and length == common[row - 1, column]:
            pairs.append((reference_word, None))
            row -= 1
        else:
            pairs.append((None, hypothesis_word))
            column -= 1
    return pairs[::-1]


def count_words(pairs: Sequence[Pair]) -> EditCounts:
    return EditCounts(**Counter(map(edit_kind, pairs)))


def count_characters(reference: str, hypothesis: str) -> EditCounts:
    """Count the character edits between two texts. Spaces count as characters."""
    counts = jiwer.process_characters(reference, hypothesis)
    return EditCounts(
        hits=counts.hits,
        substitutions=counts.substitutions,
        deletions=counts.deletions,
        insertions=counts.insertions,
    )


def count_multi_reference(alignments: Sequence[Sequence[Pair]]) -> EditCounts:
    """Count the edits of MR-WER, from one hypothesis's alignment with each of its references.

    Each hypothesis word counts as the best that it is in any alignment: a hit, else a substitution, else an
    insertion. A deletion counts only if every alignment has it.
    """
    kinds_by_reference = []
    deletions_by_reference = []
    for pairs in alignments:
        kinds: list[str] = []
        deletions: set[tuple[int, int]] = set()
        for reference_word, hypothesis_word in pairs:
            if hypothesis_word is None:
                # The official scorer identifies a deletion by the words and the deletions before it.
                deletions.add((len(kinds), len(deletions)))
            else:
                kinds.append(edit_kind((reference_word, hypothesis_word)))
        kinds_by_reference.append(kinds)
        deletions_by_reference.append(deletions)
    kinds_by_word = zip(*kinds_by_reference, strict=True)
    best_kinds = Counter(min(kinds, key=EditCounts._fields.index) for kinds in kinds_by_word)
    return EditCounts(**best_kinds, deletions=len(set.intersection(*deletions_by_reference)))


def edit_kind(pair: Pair) -> str:
    """Return the field of EditCounts that an aligned pair adds to."""
    reference_word, hypothesis_word = pair
    if reference_word is None:
        return "insertions"
    if hypothesis_word is None:
        return "deletions"
    return "hits" if reference_word == hypothesis_word else "substitutions"


def _common_subsequence_lengths(reference_words: list[str], hypothesis_words: list[str]) -> NDArray[np.int16]:
    """Return the length of the longest common subsequence of every two prefixes, by their lengths."""
    lengths = np.zeros((len(reference_words) + 1, len(hypothesis_words) + 1), np.int16)
    word_to_id = {word: position for position, word in enumerate(hypothesis_words)}
    hypothesis_ids = np.array([word_to_id[word] for word in hypothesis_words])
    for row, word in enumerate(reference_words):
        diagonal = lengths[row, :-1] + (hypothesis_ids == word_to_id.get(word, -1))
        lengths[row + 1, 1:] = np.maximum.accumulate(np.maximum(lengths[row, 1:], diagonal))
    return lengths


def count_confusions(texts: Iterable[tuple[str, str]]) -> tuple[Counter[Pair], Counter[Pair]]:
    """Count the word edits of references and hypotheses, and the letter edits inside substituted words."""
    words = Counter(pair for texts_of_clip in texts for pair in _errors_in(align_words(*texts_of_clip)))
    letters: Counter[Pair] = Counter()
    for (reference, hypothesis), count in words.items():
        if reference and hypothesis:
            for pair in _errors_in(align_words(" ".join(reference), " ".join(hypothesis))):
                letters[pair] += count
    return words, letters


def _errors_in(alignment: list[Pair]) -> list[Pair]:
    return [(reference, hypothesis) for reference, hypothesis in alignment if reference != hypothesis]
