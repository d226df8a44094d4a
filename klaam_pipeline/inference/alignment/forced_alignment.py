"""Forced alignment of words to emissions, in pieces of bounded size."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from rapidfuzz.distance import Levenshtein

from klaam_pipeline.frames import ctc_frames_needed
from klaam_pipeline.inference.alignment.viterbi import BETWEEN, Labels, best_path
from klaam_pipeline.inference.alphabet import Alphabet, Emissions

_PIECE_FRAMES = 6_000  # a longer piece is cut, if it has a sure place
_MAX_CELLS = 100_000_000  # frames x labels; past it a piece is cut, sure place or not
_SURE_LABELS = 5  # heard just as written, on each side of a cut


@dataclass(frozen=True)
class Span:
    """The frames of one word."""

    first: int
    last: int  # exclusive
    log_probabilities: Emissions  # of those in which it is spoken


def frames_needed(spellings: Sequence[Sequence[int]]) -> int:
    """Return the fewest frames that hold these words, with one more around each."""
    return sum(map(ctc_frames_needed, spellings)) + len(spellings) + 1


def forced_align(emissions: Emissions, spellings: Sequence[Sequence[int]], alphabet: Alphabet) -> list[Span]:
    """A span for each word. There must be `frames_needed`."""
    spans = []
    for words, frames in _pieces(emissions, spellings, alphabet):
        labels = _join(spellings[words])
        places, scores = best_path(emissions[frames], labels, alphabet, all_transcribed=False)
        spoken = np.flatnonzero((places >= 0) & (labels[places] != BETWEEN))
        owners = (labels == BETWEEN).cumsum()[places[spoken]]
        for own in np.split(spoken, np.flatnonzero(np.diff(owners)) + 1):
            spans.append(Span(frames.start + int(own[0]), frames.start + int(own[-1]) + 1, scores[own]))
    return spans


def alignment_score(emissions: Emissions, spellings: Sequence[Sequence[int]], alphabet: Alphabet) -> float:
    """From 0 to 1: for each label, how likely the text is against what the model hears by itself."""
    if not spellings:
        return 0.0
    # Two silent frames leave room for the outer gaps, which take no speech here.
    silence = np.full((1, emissions.shape[1]), -1e4, np.float32)
    silence[0, alphabet.blank] = 0
    emissions = np.concatenate([silence, emissions, silence])
    if len(emissions) < frames_needed(spellings):
        return 0.0
    labels = _join(spellings)
    _, scores = best_path(emissions, labels, alphabet, all_transcribed=True)
    return round(math.exp((scores - emissions.max(-1)).sum() / (len(labels) - 2)), 4)


def _join(spellings: Sequence[Sequence[int]]) -> Labels:
    return np.array([BETWEEN, *(label for own in spellings for label in (*own, BETWEEN))], np.intp)


def _pieces(
    emissions: Emissions, spellings: Sequence[Sequence[int]], alphabet: Alphabet
) -> Iterator[tuple[slice, slice]]:
    """Words and their frames, in order. The cuts lie where the model hears what is written."""
    needed = np.cumsum([0, *(frames_needed([own]) - 1 for own in spellings)])
    sureness, cut_frames = _anchors(emissions, spellings, alphabet)
    pending = [(0, len(spellings), 0, len(emissions))]
    while pending:
        first_word, last_word, first, last = pending.pop()
        words = np.arange(first_word + 1, last_word)
        # The two sides share the frame at the cut, since each needs a gap there.
        lowest, highest = (
            first + needed[words] - needed[first_word],
            last - 1 - needed[last_word] + needed[words],
        )
        too_large = (last - first) * (needed[last_word] - needed[first_word]) > _MAX_CELLS
        sure = (
            (sureness[words] >= _SURE_LABELS) & (lowest <= cut_frames[words]) & (cut_frames[words] <= highest)
        )
        if last - first > _PIECE_FRAMES and sure.any():
            off_centre = np.abs(cut_frames[words] - (first + last) / 2) / (last - first)
            word = words[np.where(sure, np.minimum(sureness[words], 30) * (0.51 - off_centre), -1).argmax()]
            frame = cut_frames[word]
        elif too_large and len(words):
            word = words[middle := len(words) // 2]
            frame = (lowest[middle] + highest[middle]) // 2
        else:
            yield slice(first_word, last_word), slice(first, last)
            continue
        pending += [(int(word), last_word, int(frame), last), (first_word, int(word), first, int(frame) + 1)]


def _anchors(
    emissions: Emissions, spellings: Sequence[Sequence[int]], alphabet: Alphabet
) -> tuple[Labels, Labels]:
    """For the place before each word: the labels on both sides that greedy decoding matches, and a frame."""
    path = emissions.argmax(-1)
    silent = [alphabet.blank, alphabet.blank if alphabet.gap is None else alphabet.gap]
    frames = np.flatnonzero(~np.isin(path, silent) & (np.diff(path, prepend=-1) != 0))
    starts = np.cumsum([0, *map(len, spellings)])
    sureness, cut_frames = np.zeros((2, len(starts)), np.intp)
    written = [label for own in spellings for label in own]
    # RapidFuzz aligns in linear memory.
    for block in Levenshtein.opcodes(written, path[frames].tolist()):
        if block.tag == "equal":
            words = np.arange(
                starts.searchsorted(block.src_start, "right"), starts.searchsorted(block.src_end)
            )
            into = starts[words] - block.src_start
            sureness[words] = np.minimum(into, block.src_end - starts[words])
            cut_frames[words] = (frames[block.dest_start + into - 1] + frames[block.dest_start + into]) // 2
    return sureness, cut_frames
