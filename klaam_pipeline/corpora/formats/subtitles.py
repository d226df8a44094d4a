"""Recordings with a subtitle file of the same name: SRT, WebVTT, json3, SBV, TTML or ASS."""

from collections.abc import Iterator
from pathlib import Path

from klaam_pipeline.corpora.parsing.audio_pairs import read_pairs, translated_from
from klaam_pipeline.corpora.parsing.cue_files import SUBTITLE_SUFFIXES, read_rows, read_subtitles
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import Origin, Reason, Row

SUFFIXES = SUBTITLE_SUFFIXES
_NAMED_KINDS = {"srt": (".srt", ".vtt"), "vtt": (".vtt", ".srt"), "json3": (".json3",), "sbv": (".sbv",)}
_NAMED_KINDS |= {"ttml": (".ttml", ".dfxp"), "ass": (".ass", ".ssa")}


def find(source: Source) -> list[Path]:
    """Return the subtitle files, with the preferred suffixes first."""
    suffixes = _NAMED_KINDS.get(source.options.format or "", SUBTITLE_SUFFIXES)
    return [file for suffix in suffixes for file in source.with_suffix(suffix)]


def read(source: Source) -> Iterator[Row]:
    return read_pairs(source, find(source), read_file, ".srt")


def read_file(source: Source, file: Path, recording: str) -> Iterator[Row]:
    """Yield a row for each cue of one file."""
    if language := translated_from(file):
        message = f"its name says that it is translated from {language}; download the original captions"
        return iter([Origin(source.relative(file)).reject("", Reason.FILTERED, message)])
    return read_rows(source, file, recording, read_subtitles)
