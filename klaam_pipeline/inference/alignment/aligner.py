"""Times for a known transcript, and utterances that can be trained on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline.audio import Samples
from klaam_pipeline.clips.model_pass import Piece, UnalignableError
from klaam_pipeline.clips.slicing import Bounds
from klaam_pipeline.inference.acoustic_model import AcousticModel
from klaam_pipeline.inference.alignment import forced_alignment
from klaam_pipeline.inference.alignment.viterbi import ANY_WORD
from klaam_pipeline.inference.alphabet import Emissions
from klaam_pipeline.inference.chunking import stream_each
from klaam_pipeline.inference.transcript import Transcript
from klaam_pipeline.modeling.precision import dtype_name
from klaam_pipeline.pauses import split_to_length
from klaam_pipeline.segment import Word
from klaam_pipeline.text.normalization import normalize
from klaam_pipeline.text.tags import TAG

LONG_PAUSE_SECONDS = 1.5  # it ends an utterance
_MARGIN_SECONDS = 0.3  # CTC marks the middle of a sound, so a word lasts longer than its letters
_LEAST_LINE_SECONDS = 1.0  # a shorter line of the text goes on into the next
_UNTRANSCRIBED_LETTERS = 3  # heard between two words; fewer are a word's own edges


@dataclass(frozen=True)
class AlignedUtterance:
    start: float  # seconds, with a margin
    end: float
    words: tuple[Word, ...]
    score: float  # how well its text fits, from 0 to 1

    @property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)


@dataclass(frozen=True)
class Alignment(Transcript):
    utterances: tuple[AlignedUtterance, ...]


@dataclass
class _Token:
    text: str  # as written
    spelling: list[int]
    line: int


@dataclass(frozen=True)
class _Pause:
    """A margin stops halfway to the next speech, transcribed or not."""

    latest_end: float  # of an utterance before it
    earliest_start: float  # of one after it
    ends_utterance: bool


class Aligner:
    def __init__(self, model: AcousticModel) -> None:
        self._model, self._alphabet = model, model.alphabet
        self.name, self.dtype = model.name, dtype_name(model.dtype)

    def align(self, emissions: Emissions, seconds: float, text: str, bounds: Bounds) -> Alignment:
        tokens = self._tokens(text)
        spellings = [token.spelling for token in tokens]
        if all(own == [ANY_WORD] for own in spellings):
            raise UnalignableError(
                f"the text has no word that {self.name} can spell; check its language and script"
            )
        if len(emissions) < forced_alignment.frames_needed(spellings):
            raise UnalignableError(
                f"{len(tokens):,} words cannot be said in {seconds:.1f} s; check the recording"
            )
        spans = forced_alignment.forced_align(emissions, spellings, self._alphabet)
        words = [
            self._alphabet.word(token.text, span.first, span.last, float(span.log_probabilities.mean()))
            for token, span in zip(tokens, spans, strict=True)
        ]
        utterances = self._utterances(emissions, seconds, tokens, words, bounds)
        return Alignment(tuple(words), seconds, tuple(utterances))

    def split(self, samples: Samples, text: str, bounds: Bounds) -> list[Piece]:
        stream = next(stream_each(self._model, [[samples]], None))
        alignment = self.align(np.concatenate(list(stream)), stream.seconds, text, bounds)
        return [Piece(own.start, own.end, own.text) for own in alignment.utterances]

    def score(self, clips: Sequence[Samples], texts: Sequence[str]) -> list[float]:
        order = sorted(range(len(clips)), key=lambda number: len(clips[number]))
        scores = {
            number: forced_alignment.alignment_score(
                emissions, [token.spelling for token in self._tokens(texts[number])], self._alphabet
            )
            for number, emissions in self._model.emit_each(order, clips.__getitem__)
        }
        return [scores[number] for number in range(len(clips))]

    def _tokens(self, text: str) -> list[_Token]:
        """Every written word. What is not spoken, such as a dash, stays with its neighbour."""
        tokens: list[_Token] = []
        waiting = ""
        for number, line in enumerate(text.splitlines()):
            for written in line.split():
                if normalize(written) or TAG.search(written):
                    tokens.append(_Token(waiting + written, self._spelling(written), number))
                    waiting = ""
                elif tokens and tokens[-1].line == number:
                    tokens[-1].text += f" {written}"
                else:
                    waiting += f"{written} "
        if tokens and waiting:
            tokens[-1].text += f" {waiting.strip()}"
        return tokens

    def _spelling(self, written: str) -> list[int]:
        rows = [row for part in self._model.rules(written).split() for row in self._alphabet.spell(part)]
        known = [row for row in rows if row is not None]
        # By half of its letters or fewer, a word would be sought in the wrong place.
        return known if 2 * len(known) > len(rows) else [ANY_WORD]

    def _utterances(
        self, emissions: Emissions, seconds: float, tokens: list[_Token], words: list[Word], bounds: Bounds
    ) -> Iterator[AlignedUtterance]:
        alphabet, path = self._alphabet, emissions.argmax(-1)
        is_letter = np.isin(path, list(alphabet.rows.values())) & (np.diff(path, prepend=-1) != 0)
        letters = np.flatnonzero(is_letter) * alphabet.frame_seconds
        pauses = _pauses(words, letters, seconds)
        longest = bounds.max_seconds - 0.002  # rounding must not pass the bound
        room = max(longest - 2 * _MARGIN_SECONDS, longest / 2)
        first = 0
        for group in _groups(words, tokens, pauses):
            for run in split_to_length(group, bounds.min_seconds, room):
                last = first + len(run)
                margin = min(_MARGIN_SECONDS, max(longest - (run[-1].end - run[0].start), 0) / 2)
                start = round(max(run[0].start - margin, pauses[first].earliest_start), 3)
                end = round(min(run[-1].end + margin, pauses[last].latest_end), 3)
                own = emissions[int(start / alphabet.frame_seconds) : round(end / alphabet.frame_seconds)]
                score = forced_alignment.alignment_score(
                    own, [token.spelling for token in tokens[first:last]], alphabet
                )
                yield AlignedUtterance(start, end, tuple(run), score)
                first = last


def _pauses(words: Sequence[Word], letters: NDArray[np.floating], seconds: float) -> list[_Pause]:
    """Before each word, and after the last. `letters` are the times at which the model hears one."""
    pauses = []
    edges = zip([0.0, *(word.end for word in words)], [*(word.start for word in words), seconds], strict=True)
    for number, (start, end) in enumerate(edges):
        heard = letters[slice(*letters.searchsorted([start - 1e-3, end - 1e-3]))].tolist()
        if len(heard) >= _UNTRANSCRIBED_LETTERS:
            pauses.append(_Pause((start + heard[0]) / 2, (heard[-1] + end) / 2, ends_utterance=True))
        else:
            middle = 0.0 if number == 0 else seconds if number == len(words) else (start + end) / 2
            pauses.append(_Pause(middle, middle, ends_utterance=end - start > LONG_PAUSE_SECONDS))
    return pauses


def _groups(words: Sequence[Word], tokens: Sequence[_Token], pauses: Sequence[_Pause]) -> list[list[Word]]:
    groups = [[words[0]]]
    for number in range(1, len(words)):
        new_line = tokens[number].line != tokens[number - 1].line
        lasted = groups[-1][-1].end - groups[-1][0].start
        if pauses[number].ends_utterance or (new_line and lasted >= _LEAST_LINE_SECONDS):
            groups.append([])
        groups[-1].append(words[number])
    return groups
