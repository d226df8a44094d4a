"""STM: `<recording> <channel> <speaker> <start> <end> [<labels>] <text>`."""

import re
from collections.abc import Iterator
from pathlib import Path

from klaam_pipeline.corpora.formats import ctm
from klaam_pipeline.corpora.parsing import stm_ctm
from klaam_pipeline.corpora.parsing.columns import in_native_script
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds, span_id
from klaam_pipeline.corpora.parsing.word_grouping import voice_name
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import Reason, Row, RowError, Segment

# Buckwalter words begin with < too, but hold no comma.
_LABELS = re.compile(r"<(?:[oO]?|NA|[^<>]*,[^<>]*)>")
_NOBODY = ("unknown", "<na>", "-")


def find(source: Source) -> list[Path]:
    files = source.with_suffix(".stm")
    return files + ctm.find(source) if files else []


def read(source: Source) -> Iterator[Row]:
    rows = (
        row
        for file in source.with_suffix(".stm")
        for row in in_native_script(source, file, list(_read_file(source, file)))
    )
    return ctm.with_word_times(source, ctm.find(source), rows)


def parse_fields(fields: list[str]) -> tuple[str, str, str, float, float, str]:
    """Recording, channel, speaker, start, end and text."""
    if len(fields) < 5:
        raise RowError(
            f"has {len(fields)} fields; write <recording> <channel> <speaker> <start> <end> <text>"
        )
    recording, channel, speaker = fields[:3]
    start, end = map(parse_seconds, fields[3:5])
    text = " ".join(fields[6:] if _LABELS.fullmatch("".join(fields[5:6])) else fields[5:])
    return recording, channel, "" if speaker.lower() in _NOBODY else speaker, start, end, text


def is_ignored(text: str) -> bool:
    return text.lower() == "ignore_time_segment_in_scoring"


def _read_file(source: Source, file: Path) -> Iterator[Row]:
    lines = stm_ctm.read_fields(source, file)
    locate, split = stm_ctm.locator(source, file, lines), stm_ctm.split_of(source, file, lines)
    for origin, fields in lines:
        try:
            recording, channel, speaker, start, end, text = parse_fields(fields)
            if is_ignored(text):
                raise RowError("is marked to be ignored", Reason.FILTERED)
            audio = locate(recording, channel)
            id = span_id(voice_name(recording, audio, speaker), start, end)
            yield Segment(id, origin, split, recording, audio, start, end, (text,), speaker)
        except RowError as error:
            yield error.at(origin)
