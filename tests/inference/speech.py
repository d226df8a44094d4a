"""Long recordings whose words have known times."""

import numpy as np

from tests.making import sentence, spoken


def programme(words, seed=0):
    """The samples, and (start, end, word) for each word."""
    rng = np.random.default_rng(seed)
    pieces, spans, length = [], [], 0
    for word in sentence(rng, words).split():
        letters, gap = spoken(word, rng), spoken(" ", rng)
        spans.append((length / 16_000, (length + len(letters)) / 16_000, word))
        pieces += [letters, gap]
        length += len(letters) + len(gap)
    return np.concatenate(pieces), spans


def text_of(spans):
    return " ".join(word for *_, word in spans)


def share_inside(words, spans):
    pairs = zip(words, spans, strict=True)
    return np.mean([start <= (word.start + word.end) / 2 <= end for word, (start, end, _) in pairs])


def emissions_of(frames, alphabet):
    """From one character a frame: _ is the blank, | the gap, and a dict holds the odds of several."""
    rows = alphabet.rows | {"_": alphabet.blank, "|": alphabet.gap}
    odds = np.full((len(frames), alphabet.size), 1e-6)
    for frame, own in zip(odds, frames, strict=True):
        for character, probability in (own if isinstance(own, dict) else {own: 1}).items():
            frame[rows[character]] = probability
    return np.log(odds / odds.sum(axis=1, keepdims=True)).astype(np.float32)
