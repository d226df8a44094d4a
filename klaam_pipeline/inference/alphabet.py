"""A model's output tokens: greedy CTC decoding of them to words, and tokenising words back.

A *path* has one token id for each frame. Collapsing its repeats and dropping its blanks gives the text.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline.modeling.ctc.vocabulary import BLANK, UNKNOWN, WORD_DELIMITER, WORD_START
from klaam_pipeline.segment import Word
from klaam_pipeline.text.buckwalter import has_arabic_letters
from klaam_pipeline.text.normalization import DIACRITICS

Emissions = NDArray[np.float32]  # (frames, tokens), natural logs of probabilities
TokenPath = NDArray[np.intp]  # (frames,)
# All that greedy decoding needs of a frame. A device sends this in place of thousands of probabilities.
BEST_TOKEN = np.dtype([("token", np.intp), ("log_probability", np.float32), ("blank", np.float32)])
Frames = NDArray[Any]  # Emissions, or a BEST_TOKEN for each frame

IMPOSSIBLE = -1e4  # a finite log probability for a token that must not be chosen
_SPECIAL_TOKENS = (BLANK, UNKNOWN, WORD_DELIMITER, "<s>", "</s>")


def greedy_path(emissions: Emissions) -> TokenPath:
    """Return the likeliest token of each frame."""
    return emissions.argmax(-1)


def _is_new_token(path: TokenPath) -> NDArray[np.bool_]:
    """Return which frames are left when CTC collapses repeated tokens."""
    return np.diff(path, prepend=-1) != 0


class Alphabet:
    """The token that each column of a model's emissions stands for.

    Attributes:
        blank: The id of the CTC blank.
        word_delimiter: The id of the token between words, or None if the model has none.
        token_to_id: The tokens that spell words, without the special ones.
        size: The number of columns.
        frame_seconds: The time from one frame to the next.
    """

    def __init__(self, token_to_id: dict[str, int], size: int, frame_seconds: float) -> None:
        self.blank = token_to_id[BLANK]
        self.word_delimiter = token_to_id.get(WORD_DELIMITER)
        self.token_to_id = {
            token: token_id
            for token, token_id in token_to_id.items()
            if token_id < size and token not in _SPECIAL_TOKENS
        }
        self.size = size
        self.frame_seconds = frame_seconds
        self.has_subwords = any(token.startswith(WORD_START) for token in self.token_to_id)
        self.is_arabic = has_arabic_letters(self.token_to_id)
        self._diacritic_ids = [
            token_id for token, token_id in self.token_to_id.items() if DIACRITICS.issuperset(token)
        ]
        self._longest_token = max(map(len, self.token_to_id), default=1)

        # These are indexed by token id. In a piece of text, a leading space begins a word.
        self._pieces = [""] * size
        for token, token_id in self.token_to_id.items():
            self._pieces[token_id] = token.replace(WORD_START, " ")
        if self.word_delimiter is not None:
            self._pieces[self.word_delimiter] = " "
        self._letters = np.array([piece.strip() for piece in self._pieces], object)
        self._has_letters = self._letters != ""
        self._begins_word = np.array([piece.startswith(" ") for piece in self._pieces])
        self._spells_words = np.isin(np.arange(size), list(self.token_to_id.values()))

    @property
    def pause_ids(self) -> list[int]:
        """The ids of the tokens that may stand between two words."""
        if self.word_delimiter is None:
            return [self.blank]
        return [self.blank, self.word_delimiter]

    def without_diacritics(self, emissions: Emissions) -> Emissions:
        """Return emissions in which a diacritic counts as a blank, to match text that has none."""
        return self._as_blanks(self._diacritic_ids, emissions)

    def without_signs(self, signs: str, emissions: Emissions) -> Emissions:
        """Return emissions in which each of these signs counts as a blank."""
        return self._as_blanks(
            [self.token_to_id[sign] for sign in signs if sign in self.token_to_id], emissions
        )

    def _as_blanks(self, token_ids: list[int], emissions: Emissions) -> Emissions:
        if not token_ids:
            return emissions
        merged = emissions.copy()
        merged[:, self.blank] = np.logaddexp.reduce(emissions[:, [self.blank, *token_ids]], axis=1)
        merged[:, token_ids] = IMPOSSIBLE
        return merged

    def text(self, path: TokenPath) -> str:
        """Return what `path` spells, which is the text of its `words`."""
        token_ids = path[_is_new_token(path)].tolist()
        text = "".join(self._pieces[token_id] for token_id in token_ids)
        return " ".join(text.split())

    def best_tokens(self, frames: Frames) -> Frames:
        """Return each frame as a BEST_TOKEN."""
        if frames.dtype == BEST_TOKEN:
            return frames
        columns = [greedy_path(frames), frames.max(axis=1), frames[:, self.blank]]
        return np.asarray(np.rec.fromarrays(columns, BEST_TOKEN))

    def greedy_words(self, frames: Frames, first_frame: int = 0) -> list[Word]:
        best = self.best_tokens(frames)
        return self._words(best["token"], best["log_probability"], first_frame)

    def words(self, path: TokenPath, emissions: Emissions, first_frame: int = 0) -> list[Word]:
        """Return the timed words that `path` spells. It begins at `first_frame` of its recording."""
        return self._words(path, emissions[np.arange(len(path)), path], first_frame)

    def _words(self, path: TokenPath, log_probabilities: NDArray[np.float32], first_frame: int) -> list[Word]:
        # This is vectorised because a loop over the frames would keep a GPU waiting.
        is_new = _is_new_token(path)
        frames = np.flatnonzero(self._has_letters[path])
        if not len(frames):
            return []
        word_of_frame = np.cumsum(is_new & self._begins_word[path])[frames]
        firsts = np.flatnonzero(np.diff(word_of_frame, prepend=-1))  # each word's range in `frames`
        ends = np.append(firsts[1:], len(frames))
        means = np.add.reduceat(log_probabilities[frames], firsts) / (ends - firsts)
        letters = np.where(is_new[frames], self._letters[path[frames]], "").tolist()
        recording_frames = (first_frame + frames).tolist()
        return [
            self.timed_word(
                "".join(letters[first:end]), recording_frames[first], recording_frames[end - 1] + 1, mean
            )
            for first, end, mean in zip(firsts.tolist(), ends.tolist(), means.tolist(), strict=True)
        ]

    def token_frames(self, path: TokenPath) -> NDArray[np.intp]:
        """Return the first frame of each token that `path` spells, leaving out the special tokens."""
        return np.flatnonzero(_is_new_token(path) & self._spells_words[path])

    def timed_word(self, text: str, first_frame: int, end_frame: int, mean_log_probability: float) -> Word:
        """Return the word that lasts from `first_frame` up to, and not including, `end_frame`."""
        return Word(
            text=text,
            start=round(first_frame * self.frame_seconds, 3),
            end=round(end_frame * self.frame_seconds, 3),
            confidence=round(math.exp(mean_log_probability), 4),
        )

    def tokenize(self, word: str) -> list[int | None]:
        """Return the token ids that spell `word`, with None for each character that has no token."""
        remaining = WORD_START + word if self.has_subwords else word
        if self._longest_token == 1:  # a quick way, since a language model has very many words
            letter_ids = list(map(self.token_to_id.get, remaining))
            if None not in letter_ids:
                return letter_ids
        token_ids = []
        while remaining:
            token_id, length = self._match_prefix(remaining)
            token_ids.append(token_id)
            remaining = remaining[length:]
        return token_ids

    def _match_prefix(self, text: str) -> tuple[int | None, int]:
        """Return the id of the longest token that begins `text`, in either case, and the length it covers."""
        for length in range(min(self._longest_token, len(text)), 0, -1):
            prefix = text[:length]
            for token in (prefix, prefix.upper(), prefix.lower()):
                if token in self.token_to_id:
                    return self.token_to_id[token], length
        return None, 1
