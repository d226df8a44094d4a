"""Recordings with a Praat TextGrid of the same name: a tier for each speaker, or tiers of words."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from klaam_pipeline.corpora.parsing.audio_pairs import audio_beside, read_pairs, unreadable
from klaam_pipeline.corpora.parsing.columns import in_native_script
from klaam_pipeline.corpora.parsing.textgrid_tiers import Interval, parse_tiers
from klaam_pipeline.corpora.parsing.timestamps import span_id
from klaam_pipeline.corpora.parsing.word_grouping import SILENCES, group_words, voice_name
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import AudioRef, Origin, Reason, Row, RowError, Segment, Word

logger = logging.getLogger(__name__)

# "words", or "Sara - words" as the Montreal Forced Aligner writes it.
_WORDS = re.compile(r"(?:(.*?)[\s_-]+)?words?", re.IGNORECASE)
_NOT_SPEECH = re.compile(
    r"(.*[\s_-])?(phones?|phonemes?|syllables?|notes?|comments?|translation|gloss)", re.IGNORECASE
)
_NO_SPEAKER = re.compile(r"text|utterances?|sentences?|transcript(ion)?|speech|", re.IGNORECASE)

_Tiers = list[tuple[str, list[Interval]]]


def find(source: Source) -> list[Path]:
    return source.with_suffix(".textgrid")


def read(source: Source) -> Iterator[Row]:
    return in_native_script(
        source, source.path, list(read_pairs(source, find(source), _read_file, ".TextGrid"))
    )


def _read_file(source: Source, file: Path, recording: str) -> Iterator[Row]:
    name = source.relative(file)
    try:
        tiers = list(parse_tiers("\n".join(source.read_lines(file))))
    except InputError as error:
        yield unreadable(source, file, error)
        return
    chosen = _choose(tiers, source.options.tier)
    if not any(intervals for _, intervals in chosen):
        names = ", ".join(repr(tier) for tier, _ in tiers)
        yield Origin(name).reject(
            "", Reason.NO_TEXT, f"has no speech in its tiers ({names}); name one with --tier"
        )
    try:
        audio = audio_beside(source, file)
    except RowError as error:
        yield from (
            error.at(Origin(name, interval.line)) for _, intervals in chosen for interval in intervals
        )
        return
    split = source.split_of(file, by_name=False)
    for tier, intervals in chosen:
        if words_of := _WORDS.fullmatch(tier):
            words = ((Origin(name, i.line), Word(i.text, i.start, i.end)) for i in intervals)
            yield from group_words(words, split, recording, audio, words_of[1] or "")
        else:
            yield from _read_utterances(name, tier, intervals, split, recording, audio)


def _choose(tiers: _Tiers, wanted: str | None) -> _Tiers:
    """Tiers of words say all that the others do. Beside them, another tier is phones or remarks."""
    if wanted is not None:
        return [tier for tier in tiers if tier[0].casefold() == wanted.casefold()]
    words = [tier for tier in tiers if tier[1] and _WORDS.fullmatch(tier[0])]
    return words or [tier for tier in tiers if not _NOT_SPEECH.fullmatch(tier[0])]


def _read_utterances(
    file: str, tier: str, intervals: list[Interval], split: str, recording: str, audio: AudioRef
) -> Iterator[Segment]:
    speaker = "" if _NO_SPEAKER.fullmatch(tier) else tier
    for interval in intervals:
        if interval.text.lower() not in SILENCES:
            id = span_id(voice_name(recording, audio, speaker), interval.start, interval.end)
            origin = Origin(file, interval.line)
            yield Segment(
                id, origin, split, recording, audio, interval.start, interval.end, (interval.text,), speaker
            )
