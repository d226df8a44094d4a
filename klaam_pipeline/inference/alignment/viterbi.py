"""The Viterbi algorithm for CTC: the likeliest path of known labels through a model's emissions.

torchaudio's forced_align has no state that may be skipped, so speech without text could cost nothing to
enter. A common word would then drift from its place to wherever it is spoken in such a stretch.
"""

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline.inference.alphabet import Alphabet, Emissions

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
