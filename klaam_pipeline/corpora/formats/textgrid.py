"""Recordings with a Praat TextGrid of the same name: a tier for each speaker, or tiers of words."""

import re
from collections.abc import Iterator
from pathlib import Path

from klaam_pipeline.corpora.parsing.audio_pairs import audio_beside, read_pairs, reject_unreadable
from klaam_pipeline.corpora.parsing.columns import in_native_script
from klaam_pipeline.corpora.parsing.textgrid_tiers import NON_SPEECH_TIER, Tier, parse_tiers, speaker_of_tier
from klaam_pipeline.corpora.parsing.timestamps import span_id
from klaam_pipeline.corpora.parsing.word_times import SILENCES, group_words, voice_name
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import AudioRef, Origin, Reason, Row, RowError, Segment, Word

SUFFIXES = (".textgrid",)
# "words", or "Sara - words" as the Montreal Forced Aligner writes it.
_WORD_TIER = re.compile(r"(?:(?P<speaker>.*?)[\s_-]+)?words?", re.IGNORECASE)


def find(source: Source) -> list[Path]:
    return source.with_suffix(*SUFFIXES)


def read(source: Source) -> Iterator[Row]:
    rows = list(read_pairs(source, find(source), _read_file, ".TextGrid"))
    return in_native_script(source, source.path, rows)


def _read_file(source: Source, file: Path, recording: str) -> Iterator[Row]:
    file_name = source.relative(file)
    try:
        tiers = list(parse_tiers("\n".join(source.read_lines(file))))
    except InputError as error:
        yield reject_unreadable(source, file, error)
        return
    speech_tiers = _speech_tiers(tiers, source.options.tier)
    if not any(tier.intervals for tier in speech_tiers):
        names = ", ".join(repr(tier.name) for tier in tiers)
        message = f"has no speech in its tiers ({names}); name one with --tier"
        yield Origin(file_name).reject("", Reason.NO_TEXT, message)
    try:
        audio = audio_beside(source, file)
    except RowError as error:
        for tier in speech_tiers:
            yield from (error.at(Origin(file_name, interval.line)) for interval in tier.intervals)
        return
    split = source.split_of(file, by_name=False)
    for tier in speech_tiers:
        yield from _read_tier(tier, file_name, split, recording, audio)


def _speech_tiers(tiers: list[Tier], wanted: str | None) -> list[Tier]:
    """Return the tiers to read. Beside tiers of words, the others only repeat them or hold remarks."""
    if wanted is not None:
        return [tier for tier in tiers if tier.name.casefold() == wanted.casefold()]
    word_tiers = [tier for tier in tiers if tier.intervals and _WORD_TIER.fullmatch(tier.name)]
    return word_tiers or [tier for tier in tiers if not NON_SPEECH_TIER.fullmatch(tier.name)]


def _read_tier(tier: Tier, file_name: str, split: str, recording: str, audio: AudioRef) -> Iterator[Segment]:
    """Yield a segment for each run of words in a tier of words, and for each interval in any other."""
    word_tier = _WORD_TIER.fullmatch(tier.name)
    if word_tier:
        words = [
            (Origin(file_name, interval.line), Word(interval.text, interval.start, interval.end))
            for interval in tier.intervals
        ]
        yield from group_words(words, split, recording, audio, word_tier["speaker"] or "")
        return
    speaker = speaker_of_tier(tier.name)
    for interval in tier.intervals:
        if interval.text.lower() not in SILENCES:
            yield Segment(
                id=span_id(voice_name(recording, audio, speaker), interval.start, interval.end),
                origin=Origin(file_name, interval.line),
                split=split,
                recording=recording,
                audio=audio,
                start=interval.start,
                end=interval.end,
                references=(interval.text,),
                speaker=speaker,
            )
