"""Finding the times of a known transcript's words, and grouping them into utterances to train on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline.audio import Samples
from klaam_pipeline.config.options import MIN_SPOKEN_SCORE
from klaam_pipeline.inference.acoustic_model import AcousticModel
from klaam_pipeline.inference.alphabet import Emissions, greedy_path
from klaam_pipeline.inference.chunking import choose_window_seconds, stream_each
from klaam_pipeline.inference.forced_alignment import ANY_WORD, alignment_score, forced_align, frames_needed
from klaam_pipeline.inference.transcript import AlignedUtterance, Alignment
from klaam_pipeline.pauses import Words, pause_spans, split_to_length, split_where
from klaam_pipeline.prepare.model_pass import Piece, UnalignableError
from klaam_pipeline.prepare.slicing import Bounds
from klaam_pipeline.text.normalization import PROFILES, SILENT_SIGNS, normalize
from klaam_pipeline.text.spelling import TAG

LONG_PAUSE_SECONDS = 1.5  # a longer pause ends an utterance
_MARGIN_SECONDS = 0.3  # CTC marks the middle of a sound, so a word lasts longer than its letters
_MIN_LINE_SECONDS = 1.0  # a shorter line of the text goes on into the next
_MIN_UNTRANSCRIBED_TOKENS = 3  # recognised between two words; fewer are the edges of those words


@dataclass(kw_only=True)
class _WrittenWord:
    """A word of the transcript, before it has times."""

    text: str  # as written, with any punctuation that stands beside it
    token_ids: list[int]
    line: int


@dataclass(frozen=True, kw_only=True)
class _Pause:
    """The time between two words. A margin stops halfway to the next speech, transcribed or not."""

    latest_end: float  # of an utterance before it
    earliest_start: float  # of one after it
    ends_utterance: bool


class Aligner:
    """Forced alignment with one model. `split` and `score` serve `prepare --align_model`."""

    def __init__(self, model: AcousticModel) -> None:
        self.name = model.name
        self.dtype = model.dtype_name
        self._model = model
        self._alphabet = model.alphabet
        # Where a model puts its commas says nothing of whether the words fit.
        self._ignored_signs = SILENT_SIGNS if PROFILES[model.rules.normalization].as_written else ""

    def align(
        self, emissions: Emissions, seconds: float, text: str, bounds: Bounds, min_score: float = 0.0
    ) -> Alignment:
        """Align `text` to the emissions of a recording that lasts `seconds`."""
        emissions = self._as_text_is_spelt(emissions)
        written_words = self._parse_text(text)
        tokenized = [word.token_ids for word in written_words]
        if all(token_ids == [ANY_WORD] for token_ids in tokenized):
            raise UnalignableError(
                f"the text has no word that {self.name} can spell; check its language and script"
            )
        if len(emissions) < frames_needed(tokenized):
            raise UnalignableError(
                f"{len(tokenized):,} words cannot be said in {seconds:.1f} s; check the recording"
            )
        spans = forced_align(emissions, tokenized, self._alphabet)
        words = []
        for written, span in zip(written_words, spans, strict=True):
            mean = float(span.log_probabilities.mean())
            words.append(self._alphabet.timed_word(written.text, span.first_frame, span.end_frame, mean))
        utterances = self._group_utterances(emissions, seconds, written_words, words, bounds)
        judged = (replace(utterance, is_spoken=utterance.score >= min_score) for utterance in utterances)
        return Alignment(words=tuple(words), seconds=seconds, utterances=tuple(judged))

    def split(self, samples: Samples, text: str, bounds: Bounds) -> list[Piece]:
        """Cut a long clip and its text into pieces within `bounds`."""
        stream = next(
            stream_each(self._model, [[samples]], choose_window_seconds(self._model, None), vad=False)
        )
        emissions = np.concatenate(list(stream))
        alignment = self.align(emissions, stream.seconds, text, bounds)
        return [Piece(utterance.start, utterance.end, utterance.text) for utterance in alignment.utterances]

    def score(self, clips: Sequence[Samples], texts: Sequence[str]) -> list[float]:
        """Return how well each text fits its clip, from 0 to 1."""
        shortest_first = sorted(range(len(clips)), key=lambda index: len(clips[index]))  # to pad little
        scores = [0.0] * len(clips)
        for index, emissions in self._model.emit_each(shortest_first, lambda index: clips[index]):
            words = self._parse_text(texts[index])
            scores[index] = self._score_words(self._as_text_is_spelt(emissions), words)
        return scores

    def _as_text_is_spelt(self, emissions: Emissions) -> Emissions:
        emissions = self._alphabet.without_signs(self._ignored_signs, emissions)
        keeps_diacritics = PROFILES[self._model.rules.normalization].keep_diacritics
        return emissions if keeps_diacritics else self._alphabet.without_diacritics(emissions)

    def _score_words(self, emissions: Emissions, words: Sequence[_WrittenWord]) -> float:
        return alignment_score(emissions, [word.token_ids for word in words], self._alphabet)

    def _parse_text(self, text: str) -> list[_WrittenWord]:
        """Return the words of `text`. What is not spoken, such as a dash, is joined to its neighbour."""
        words: list[_WrittenWord] = []
        prefix = ""  # what is not spoken at the start of a line, and waits for a word
        for line_number, line in enumerate(text.splitlines()):
            for written in line.split():
                if normalize(written) or TAG.search(written):
                    token_ids = self._tokenize(written)
                    words.append(_WrittenWord(text=prefix + written, token_ids=token_ids, line=line_number))
                    prefix = ""
                elif words and words[-1].line == line_number:
                    words[-1].text += f" {written}"
                else:
                    prefix += f"{written} "
        if words and prefix:
            words[-1].text += f" {prefix.strip()}"
        return words

    def _tokenize(self, written: str) -> list[int]:
        """Return a word's token ids, or ANY_WORD if the model cannot spell most of it."""
        token_ids = []
        for part in self._model.rules(written).split():
            token_ids += self._alphabet.tokenize(part.translate(dict.fromkeys(map(ord, self._ignored_signs))))
        known_ids = [token_id for token_id in token_ids if token_id is not None]
        # By half of its letters or fewer, a word would be sought in the wrong place.
        return known_ids if 2 * len(known_ids) > len(token_ids) else [ANY_WORD]

    def _group_utterances(
        self,
        emissions: Emissions,
        seconds: float,
        written_words: Sequence[_WrittenWord],
        words: Words,
        bounds: Bounds,
    ) -> Iterator[AlignedUtterance]:
        """Yield utterances within `bounds`, each with its margins and its score."""
        frame_seconds = self._alphabet.frame_seconds
        token_times = self._alphabet.token_frames(greedy_path(emissions)) * frame_seconds
        pauses = _find_pauses(words, token_times, seconds)
        max_seconds = bounds.max_seconds - 0.002  # rounding must not pass the bound
        max_speech_seconds = max(max_seconds - 2 * _MARGIN_SECONDS, max_seconds / 2)

        first_word = 0
        for passage in _split_into_passages(words, written_words, pauses):
            for run in split_to_length(words[passage], bounds.min_seconds, max_speech_seconds):
                end_word = first_word + len(run)
                start, end = _add_margins(run, pauses[first_word], pauses[end_word], max_seconds)
                frames = slice(int(start / frame_seconds), round(end / frame_seconds))
                score = self._score_words(emissions[frames], written_words[first_word:end_word])
                yield AlignedUtterance(start=start, end=end, words=tuple(run), score=score)
                first_word = end_word


def _find_pauses(words: Words, token_times: NDArray[np.floating], seconds: float) -> list[_Pause]:
    """Return the pause before each word, and the one after the last.

    `token_times` are the seconds at which greedy decoding finds a token, with or without text for it.
    """
    pauses = []
    for index, (start, end) in enumerate(pause_spans(words, seconds)):
        first_token, end_token = token_times.searchsorted([start - 1e-3, end - 1e-3])  # times are rounded
        if end_token - first_token >= _MIN_UNTRANSCRIBED_TOKENS:
            latest_end = (start + float(token_times[first_token])) / 2
            earliest_start = (float(token_times[end_token - 1]) + end) / 2
            pauses.append(_Pause(latest_end=latest_end, earliest_start=earliest_start, ends_utterance=True))
            continue
        if index == 0:
            limit = 0.0
        elif index == len(words):
            limit = seconds
        else:
            limit = (start + end) / 2
        is_long = end - start > LONG_PAUSE_SECONDS
        pauses.append(_Pause(latest_end=limit, earliest_start=limit, ends_utterance=is_long))
    return pauses


def _split_into_passages(
    words: Words, written_words: Sequence[_WrittenWord], pauses: Sequence[_Pause]
) -> list[slice]:
    """Cut where an utterance must end: at a long pause, at speech without text, and at a line break."""
    heard_lines = {
        written.line
        for written, word in zip(written_words, words, strict=True)
        if word.confidence >= MIN_SPOKEN_SCORE
    }

    def should_cut(first: int, index: int) -> bool:
        before, line = written_words[index - 1].line, written_words[index].line
        is_long_enough = words[index - 1].end - words[first].start >= _MIN_LINE_SECONDS
        # A line that was never spoken must not take its neighbour with it.
        borders_unheard = (before in heard_lines) != (line in heard_lines)
        return pauses[index].ends_utterance or (line != before and (is_long_enough or borders_unheard))

    return split_where(words, should_cut)


def _add_margins(run: Words, before: _Pause, after: _Pause, max_seconds: float) -> tuple[float, float]:
    """Return the start and end of an utterance, as wide as its pauses and `max_seconds` allow."""
    spare_seconds = max(max_seconds - (run[-1].end - run[0].start), 0)
    margin = min(_MARGIN_SECONDS, spare_seconds / 2)
    start = max(run[0].start - margin, before.earliest_start)
    end = min(run[-1].end + margin, after.latest_end)
    return round(start, 3), round(end, 3)
