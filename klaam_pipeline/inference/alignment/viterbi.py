"""The likeliest path of known labels through a model's emissions.

torchaudio's forced_align has no state that may be skipped, so speech without text could cost nothing to
enter. A common word would then drift from its place to wherever it is said in such a stretch.
"""

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline.inference.alphabet import Alphabet, Emissions

# Two labels beside the model's own. The first stands around every word, the second for one it cannot spell.
BETWEEN, ANY_WORD = -1, -2
_UNTRANSCRIBED = -3

# In natural logs. A frame of speech costs more without text than as an unknown word, so that one finds it.
_UNTRANSCRIBED_FRAME, _ANY_WORD_FRAME = 2.0, 1.0
_UNTRANSCRIBED_ENTRY = 20.0  # more than a misheard word costs
_BLANK_IN_WORD = 0.02  # for each frame; it keeps a word's letters together

Labels = NDArray[np.intp]


def best_path(
    emissions: Emissions, labels: Labels, alphabet: Alphabet, *, all_transcribed: bool
) -> tuple[Labels, Emissions]:
    """For each frame, the place in `labels` that it spells (or -1), and its score.

    `labels` begin and end with BETWEEN. Memory is a byte for each frame and state.
    """
    blank, best = alphabet.blank, emissions.max(-1)
    pause = emissions[:, [blank, blank if alphabet.gap is None else alphabet.gap]].max(-1)
    untranscribed = pause if all_transcribed else np.maximum(pause, best - _UNTRANSCRIBED_FRAME)
    table = np.column_stack([emissions, untranscribed, best - _ANY_WORD_FRAME, pause]).astype(np.float64)
    table[:, blank] -= _BLANK_IN_WORD

    # Each label is followed by a state that may be skipped: a blank, or after BETWEEN any speech.
    states = np.column_stack([labels, np.where(labels == BETWEEN, _UNTRANSCRIBED, blank)]).ravel()
    step_costs = np.where(states == _UNTRANSCRIBED, _UNTRANSCRIBED_ENTRY, 0)
    skip_costs = np.full(len(states), np.inf)
    skip_costs[2::2] = np.where(labels[1:] == labels[:-1], np.inf, 0)

    padded = np.full(len(states) + 2, -np.inf)
    scores = padded[2:]
    scores[:2] = table[0, states[:2]] - step_costs[:2]
    moves = np.zeros((len(table), len(states)), np.int8)  # how many states back the best path was
    for frame in range(1, len(table)):
        stepped, skipped = padded[1:-1] - step_costs, padded[:-2] - skip_costs
        moves[frame] = stepped > scores
        np.maximum(stepped, scores, out=stepped)
        moves[frame, skipped > stepped] = 2
        np.add(np.maximum(stepped, skipped), table[frame].take(states), out=scores)

    path = np.empty(len(table), np.intp)
    state = len(states) - 2 + int(scores[-1] > scores[-2])
    for frame in reversed(range(len(table))):
        path[frame] = state
        state -= int(moves[frame, state])
    chosen = table[np.arange(len(path)), states[path]] + _BLANK_IN_WORD * (states[path] == blank)
    return np.where(path % 2, -1, path // 2), chosen.astype(np.float32)
