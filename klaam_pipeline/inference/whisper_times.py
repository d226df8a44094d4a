"""When Whisper's words are said: by its attention to the audio, and within the detected speech."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline.inference.speech import Run, Span

_WHOLE_WORD_SECONDS = 0.25


def first_frames(attention: NDArray[np.float32]) -> NDArray[np.intp]:
    """Return the frame at which each token begins, on the path through them that has the most attention.

    Args:
        attention: (heads, tokens, frames), with no more tokens than frames.
    """
    # Some frames draw every token's attention, so each frame's is standardised over the tokens.
    centred = attention - attention.mean(axis=1, keepdims=True)
    scores = (centred / (centred.std(axis=1, keepdims=True) + 1e-9)).mean(axis=0).T
    frames, tokens = scores.shape
    totals = np.full(tokens, -np.inf)
    totals[0] = 0
    moves_on = np.zeros((frames, tokens), bool)
    for frame in range(1, frames):
        moves_on[frame, 1:] = totals[:-1] > totals[1:]
        totals[1:] = np.maximum(totals[:-1], totals[1:])
        totals += scores[frame]
    starts = np.zeros(tokens, np.intp)
    token = tokens - 1
    for frame in range(frames - 1, 0, -1):
        if moves_on[frame, token]:
            starts[token] = frame
            token -= 1
    return starts


def keep_within_speech(spans: Sequence[Span], runs: Sequence[Run]) -> list[Span]:
    """Trim each word to one run, since attention also gives it a pause, and any filler after that.

    The run is the first that holds a whole word's length of it, or else the one that holds most.
    """
    trimmed = []
    for start, end in spans:
        overlaps = [(max(start, run.start), min(end, run.end)) for run in runs]
        first, last = max(overlaps, key=lambda span: min(span[1] - span[0], _WHOLE_WORD_SECONDS))
        trimmed.append((first, last) if first < last else (start, end))
    return trimmed


def spread_over_speech(words: Sequence[str], runs: Sequence[Run]) -> list[Span]:
    """Lay the words over the speech in proportion to their letters."""
    run_ends = np.array([run.end for run in runs])
    speech_ends = np.cumsum([run.end - run.start for run in runs])
    letters = np.cumsum([0, *map(len, words)])
    edges = letters / max(letters[-1], 1) * speech_ends[-1]
    start_runs = np.minimum(speech_ends.searchsorted(edges[:-1], "right"), len(runs) - 1)
    end_runs = np.minimum(speech_ends.searchsorted(edges[1:], "left"), len(runs) - 1)
    pauses_before = run_ends - speech_ends
    starts = edges[:-1] + pauses_before[start_runs]
    ends = edges[1:] + pauses_before[end_runs]
    return list(zip(starts.tolist(), ends.tolist(), strict=True))
