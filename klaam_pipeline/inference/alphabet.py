"""A model's output tokens: from token ids to words, and back."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline.modeling.ctc.vocabulary import BLANK, UNKNOWN, WORD_DELIMITER, WORD_START
from klaam_pipeline.segment import Word
from klaam_pipeline.text.buckwalter import has_arabic_letters

Emissions = NDArray[np.float32]  # (frames, tokens), natural logs of probabilities
TokenPath = NDArray[np.intp]  # a token for each frame
_UNSPOKEN = (BLANK, UNKNOWN, "<s>", "</s>")


class Alphabet:
    """What each column of a model's emissions stands for."""

    def __init__(self, rows: dict[str, int], size: int, frame_seconds: float) -> None:
        self.blank, self.gap, self.frame_seconds = rows[BLANK], rows.get(WORD_DELIMITER), frame_seconds
        self.rows = {
            token: row
            for token, row in rows.items()
            if row < size and token not in (*_UNSPOKEN, WORD_DELIMITER)
        }
        self.has_subwords = any(token.startswith(WORD_START) for token in self.rows)
        self.is_arabic = has_arabic_letters(self.rows)
        self.size = size
        self._pieces = [""] * size  # a leading space begins a word
        for token, row in self.rows.items():
            self._pieces[row] = token.replace(WORD_START, " ")
        if self.gap is not None:
            self._pieces[self.gap] = " "
        self._letters = np.array([piece.strip() for piece in self._pieces], object)
        self._has_letters = self._letters != ""
        self._begins_word = np.array([piece.startswith(" ") for piece in self._pieces])
        self._longest = max(map(len, self.rows), default=1)

    def text(self, path: TokenPath) -> str:
        """Return what `path` spells, which is the text of its `words`."""
        tokens = path[np.diff(path, prepend=-1) != 0].tolist()
        return " ".join("".join(self._pieces[token] for token in tokens).split())

    def words(self, path: TokenPath, emissions: Emissions, first_frame: int = 0) -> list[Word]:
        """Return the timed words that `path` spells. A loop over its frames would keep a GPU waiting."""
        is_new = np.diff(path, prepend=-1) != 0
        frames = np.flatnonzero(self._has_letters[path])
        if not len(frames):
            return []
        word_of_frame = np.cumsum(is_new & self._begins_word[path])[frames]
        firsts = np.flatnonzero(np.diff(word_of_frame, prepend=-1))  # places in `frames`
        ends = np.append(firsts[1:], len(frames))
        means = np.add.reduceat(emissions[frames, path[frames]], firsts) / (ends - firsts)
        letters = np.where(is_new[frames], self._letters[path[frames]], "").tolist()
        times = (first_frame + frames).tolist()
        return [
            self.word("".join(letters[first:end]), times[first], times[end - 1] + 1, mean)
            for first, end, mean in zip(firsts.tolist(), ends.tolist(), means.tolist(), strict=True)
        ]

    def word(self, text: str, first_frame: int, last_frame: int, mean_log_probability: float) -> Word:
        start, end = round(first_frame * self.frame_seconds, 3), round(last_frame * self.frame_seconds, 3)
        return Word(text, start, end, round(math.exp(mean_log_probability), 4))

    def spell(self, word: str) -> Sequence[int | None]:
        """Its tokens, in either case and longest first. None stands for a character that has none."""
        word = WORD_START * self.has_subwords + word
        tokens: list[int | None] = []
        while word:
            sizes = range(min(self._longest, len(word)), 0, -1)
            forms = ((size, form) for size in sizes for form in _cases(word[:size]) if form in self.rows)
            size, form = next(forms, (1, ""))
            tokens.append(self.rows.get(form))
            word = word[size:]
        return tokens


def _cases(text: str) -> tuple[str, str, str]:
    return text, text.upper(), text.lower()
