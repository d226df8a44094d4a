"""Forced alignment of words to emissions, in pieces of bounded size."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from rapidfuzz.distance import Levenshtein

from klaam_pipeline.frames import ctc_frames_needed
from klaam_pipeline.inference.alphabet import IMPOSSIBLE, Alphabet, Emissions, greedy_path

Labels = NDArray[np.intp]

# Labels beside the model's token ids. They are negative, and so index the last columns of the score table.
WORD_BOUNDARY = -1  # stands before and after every word
ANY_WORD = -2  # stands for a word that the model cannot spell
_UNTRANSCRIBED = -3  # speech that has no text

# Costs, in natural logs.
_ANY_WORD_FRAME_COST = 1.0
_UNTRANSCRIBED_FRAME_COST = 2.0  # higher, so that an unspellable word takes the speech near it
_UNTRANSCRIBED_ENTRY_COST = 20.0  # more than a misrecognised word costs
_BLANK_IN_WORD_COST = 0.02  # for each frame; it keeps a word's letters together
TokenizedWords = Sequence[Sequence[int]]  # the token ids of each word

_PIECE_FRAMES = 6_000  # a longer piece is cut, if it has an anchor
_MAX_CELLS = 100_000_000  # frames x labels; a larger piece is cut even without an anchor
_MIN_ANCHOR_TOKENS = 5  # that greedy decoding must match on each side of a cut
_FULL_ANCHOR_TOKENS = 30  # a longer match makes an anchor no better


# torchaudio's forced_align has no state that may be skipped, so speech without text could cost nothing to
# enter. A common word would then drift from its place to wherever it is spoken in such a stretch.
def best_path(
    emissions: Emissions, labels: Labels, alphabet: Alphabet, *, all_transcribed: bool
) -> tuple[Labels, Emissions]:
    """Return, for each frame, the index in `labels` that it emits (or -1 for none) and its log probability.

    `labels` begin and end with WORD_BOUNDARY. Unless `all_transcribed`, speech between two words may be
    passed over at a cost. The search takes one byte for each frame and state.
    """
    # Each label is followed by a state that may be skipped: a blank, or after a boundary any speech.
    optional_states = np.where(labels == WORD_BOUNDARY, _UNTRANSCRIBED, alphabet.blank)
    states = np.column_stack([labels, optional_states]).ravel()
    step_costs = np.where(states == _UNTRANSCRIBED, _UNTRANSCRIBED_ENTRY_COST, 0)
    skip_costs = np.full(len(states), np.inf)
    skip_costs[2::2] = np.where(labels[1:] == labels[:-1], np.inf, 0)  # equal labels need a blank between

    table = _score_table(emissions, alphabet, all_transcribed)
    path = _search(table, states, step_costs, skip_costs)

    log_probabilities = table[np.arange(len(path)), states[path]]
    log_probabilities[states[path] == alphabet.blank] += _BLANK_IN_WORD_COST  # it only steers the search
    label_indices = np.where(path % 2, -1, path // 2)
    return label_indices, log_probabilities.astype(np.float32)


def _score_table(emissions: Emissions, alphabet: Alphabet, all_transcribed: bool) -> NDArray[np.float64]:
    """Return the emissions with three more columns: _UNTRANSCRIBED, ANY_WORD and WORD_BOUNDARY."""
    best = emissions.max(-1)
    pause = emissions[:, alphabet.pause_ids].max(-1)
    untranscribed = pause if all_transcribed else np.maximum(pause, best - _UNTRANSCRIBED_FRAME_COST)
    any_word = best - _ANY_WORD_FRAME_COST
    table = np.column_stack([emissions, untranscribed, any_word, pause]).astype(np.float64)
    table[:, alphabet.blank] -= _BLANK_IN_WORD_COST
    return table


def _search(
    table: NDArray[np.float64],
    states: Labels,
    step_costs: NDArray[np.floating],
    skip_costs: NDArray[np.floating],
) -> NDArray[np.intp]:
    """Return the index in `states` of each frame on the best path.

    From one frame to the next a path stays, steps to the next state or skips one. The costs are those of
    arriving in each state by a step and by a skip.
    """
    padded_scores = np.full(len(states) + 2, -np.inf)  # nothing arrives from before the first state
    scores = padded_scores[2:]
    scores[:2] = table[0, states[:2]] - step_costs[:2]
    moves = np.zeros((len(table), len(states)), np.int8)  # how many states back the best path was
    for frame in range(1, len(table)):
        stepped = padded_scores[1:-1] - step_costs
        skipped = padded_scores[:-2] - skip_costs
        moves[frame] = stepped > scores
        stayed_or_stepped = np.maximum(stepped, scores, out=stepped)
        moves[frame, skipped > stayed_or_stepped] = 2
        np.add(np.maximum(stayed_or_stepped, skipped), table[frame].take(states), out=scores)

    path = np.empty(len(table), np.intp)
    state = len(states) - 1 if scores[-1] > scores[-2] else len(states) - 2
    for frame in reversed(range(len(table))):
        path[frame] = state
        state -= int(moves[frame, state])
    return path


@dataclass(frozen=True, kw_only=True)
class WordSpan:
    """The frames of one word."""

    first_frame: int
    end_frame: int  # exclusive
    log_probabilities: Emissions  # of the frames that emit its tokens


@dataclass(frozen=True, kw_only=True)
class _Anchors:
    """Where a recording can be cut safely. Both arrays are indexed by the word that follows the cut."""

    matched_tokens: NDArray[np.intp]  # how far greedy decoding agrees with the text, on the worse side
    frames: NDArray[np.intp]


def frames_needed(words: TokenizedWords) -> int:
    """Return the fewest frames that hold these words, with one more around each."""
    return sum(map(ctc_frames_needed, words)) + len(words) + 1


def forced_align(emissions: Emissions, words: TokenizedWords, alphabet: Alphabet) -> list[WordSpan]:
    """Return the span of each word. `emissions` must have at least `frames_needed(words)` frames."""
    spans = []
    for word_range, frame_range in _cut_into_pieces(emissions, words, alphabet):
        labels = _join_labels(words[word_range])
        label_indices, scores = best_path(emissions[frame_range], labels, alphabet, all_transcribed=False)
        is_boundary = labels == WORD_BOUNDARY
        spoken_frames = np.flatnonzero((label_indices >= 0) & ~is_boundary[label_indices])
        word_of_frame = is_boundary.cumsum()[label_indices[spoken_frames]]
        word_starts = np.flatnonzero(np.diff(word_of_frame)) + 1
        for frames in np.split(spoken_frames, word_starts):
            span = WordSpan(
                first_frame=frame_range.start + int(frames[0]),
                end_frame=frame_range.start + int(frames[-1]) + 1,
                log_probabilities=scores[frames],
            )
            spans.append(span)
    return spans


def alignment_score(emissions: Emissions, words: TokenizedWords, alphabet: Alphabet) -> float:
    """Return how well `words` fit, from 0 to 1: their probability over the greedy path's, per label."""
    if not words:
        return 0.0
    # Two silent frames leave room for the outer word boundaries, which take no speech here.
    silence = np.full((1, emissions.shape[1]), IMPOSSIBLE, np.float32)
    silence[0, alphabet.blank] = 0
    emissions = np.concatenate([silence, emissions, silence])
    if len(emissions) < frames_needed(words):
        return 0.0
    labels = _join_labels(words)
    _, scores = best_path(emissions, labels, alphabet, all_transcribed=True)
    log_ratio = (scores - emissions.max(-1)).sum()
    inner_labels = len(labels) - 2
    return round(math.exp(log_ratio / inner_labels), 4)


def _join_labels(words: TokenizedWords) -> Labels:
    labels = [WORD_BOUNDARY]
    for token_ids in words:
        labels += [*token_ids, WORD_BOUNDARY]
    return np.array(labels, np.intp)


def _cut_into_pieces(
    emissions: Emissions, words: TokenizedWords, alphabet: Alphabet
) -> Iterator[tuple[slice, slice]]:
    """Yield ranges of words with their ranges of frames, in order, each small enough to align at once."""
    frames_before_word = np.cumsum([0, *(frames_needed([token_ids]) - 1 for token_ids in words)])
    anchors = _find_anchors(emissions, words, alphabet)
    pending = [(slice(0, len(words)), slice(0, len(emissions)))]
    while pending:
        word_range, frame_range = pending.pop()
        cut = _choose_cut(word_range, frame_range, frames_before_word, anchors)
        if cut is None:
            yield word_range, frame_range
            continue
        word, frame = cut
        # The two sides share the frame at the cut, since each needs a word boundary there.
        pending.append((slice(word, word_range.stop), slice(frame, frame_range.stop)))
        pending.append((slice(word_range.start, word), slice(frame_range.start, frame + 1)))


def _choose_cut(
    word_range: slice, frame_range: slice, frames_before_word: NDArray[np.intp], anchors: _Anchors
) -> tuple[int, int] | None:
    """Return the word and the frame that begin a piece's second half, or None to leave it whole.

    `frames_before_word` holds the fewest frames that the words before each word need.
    """
    candidates = np.arange(word_range.start + 1, word_range.stop)
    needed_before = frames_before_word[candidates] - frames_before_word[word_range.start]
    needed_after = frames_before_word[word_range.stop] - frames_before_word[candidates]
    earliest = frame_range.start + needed_before
    latest = frame_range.stop - 1 - needed_after

    frames = anchors.frames[candidates]
    matched_tokens = anchors.matched_tokens[candidates]
    is_anchor = (matched_tokens >= _MIN_ANCHOR_TOKENS) & (earliest <= frames) & (frames <= latest)
    frame_count = frame_range.stop - frame_range.start
    if frame_count > _PIECE_FRAMES and is_anchor.any():
        off_centre = np.abs(frames - (frame_range.start + frame_range.stop) / 2) / frame_count  # up to 0.5
        merit = np.minimum(matched_tokens, _FULL_ANCHOR_TOKENS) * (0.51 - off_centre)
        best = np.where(is_anchor, merit, -1).argmax()
        return int(candidates[best]), int(frames[best])

    label_count = frames_before_word[word_range.stop] - frames_before_word[word_range.start]
    if frame_count * label_count > _MAX_CELLS and len(candidates):
        middle = len(candidates) // 2
        return int(candidates[middle]), int(earliest[middle] + latest[middle]) // 2
    return None


def _find_anchors(emissions: Emissions, words: TokenizedWords, alphabet: Alphabet) -> _Anchors:
    """Find the word boundaries that lie inside stretches where greedy decoding matches the text."""
    path = greedy_path(emissions)
    token_frames = alphabet.token_frames(path)
    hypothesis = path[token_frames].tolist()
    reference = [token_id for token_ids in words for token_id in token_ids]
    word_starts = np.cumsum([0, *map(len, words)])  # indices in `reference`

    matched_tokens = np.zeros(len(word_starts), np.intp)
    frames = np.zeros(len(word_starts), np.intp)
    for block in Levenshtein.opcodes(reference, hypothesis):  # RapidFuzz aligns in linear memory
        if block.tag != "equal":
            continue
        first_word = word_starts.searchsorted(block.src_start, "right")
        end_word = word_starts.searchsorted(block.src_end)
        inside = slice(first_word, end_word)
        matched_before = word_starts[inside] - block.src_start
        matched_after = block.src_end - word_starts[inside]
        matched_tokens[inside] = np.minimum(matched_before, matched_after)
        next_tokens = block.dest_start + matched_before  # indices in `hypothesis`
        frames[inside] = (token_frames[next_tokens - 1] + token_frames[next_tokens]) // 2
    return _Anchors(matched_tokens=matched_tokens, frames=frames)
