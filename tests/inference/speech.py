"""Long recordings whose words have known times, and emissions written by hand."""

from typing import NamedTuple

import numpy as np

from tests.making import sentence, spoken


class TrueSpan(NamedTuple):
    start: float
    end: float
    word: str


def programme(word_count, seed=0):
    """Return the samples of random words, and the span of each."""
    rng = np.random.default_rng(seed)
    pieces = []
    spans = []
    length = 0
    for word in sentence(rng, word_count).split():
        letters = spoken(word, rng)
        pause = spoken(" ", rng)
        spans.append(TrueSpan(length / 16_000, (length + len(letters)) / 16_000, word))
        pieces += [letters, pause]
        length += len(letters) + len(pause)
    return np.concatenate(pieces), spans


def text_of(spans):
    return " ".join(span.word for span in spans)


def share_inside(words, spans):
    """Return the share of words whose middle lies in their true span."""
    pairs = zip(words, spans, strict=True)
    return np.mean([span.start <= (word.start + word.end) / 2 <= span.end for word, span in pairs])


def emissions_of(frames, alphabet):
    """Return emissions from one token a frame, or a dict of probabilities. _ is the blank."""
    token_to_id = alphabet.token_to_id | {"_": alphabet.blank, "|": alphabet.word_delimiter}
    odds = np.full((len(frames), alphabet.size), 1e-6)
    for index, frame in enumerate(frames):
        probabilities = frame if isinstance(frame, dict) else {frame: 1}
        for token, probability in probabilities.items():
            odds[index, token_to_id[token]] = probability
    return np.log(odds / odds.sum(axis=1, keepdims=True)).astype(np.float32)
