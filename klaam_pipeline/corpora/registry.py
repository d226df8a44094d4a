"""Choosing a corpus's reader, and the checks that hold for every format."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from klaam_pipeline.corpora.formats import (
    arrow,
    ctm,
    jsonl,
    kaldi,
    lhotse,
    parquet,
    sidecar,
    stm,
    subtitles,
    table,
    textgrid,
    webdataset,
)
from klaam_pipeline.corpora.named import common_voice, fleurs, masc, mgb2, mgb3, mgb5, sada
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError, require_choice
from klaam_pipeline.segment import Reason, Rejection, Row, Segment

logger = logging.getLogger(__name__)

# Where a folder fits several, the first wins: named corpora, then manifests, then files beside the audio.
FORMATS = {
    "arrow": arrow,
    "mgb2": mgb2,
    "mgb5": mgb5,
    "mgb3": mgb3,
    "common_voice": common_voice,
    "masc": masc,
    "sada": sada,
    "fleurs": fleurs,
    "kaldi": kaldi,
    "lhotse": lhotse,
    "parquet": parquet,
    "jsonl": jsonl,
    "table": table,
    "subtitles": subtitles,
    "textgrid": textgrid,
    "stm": stm,
    "ctm": ctm,
    "sidecar": sidecar,
    "webdataset": webdataset,
}
_ALIASES = {
    "qasr": "mgb2",
    "nemo": "jsonl",
    "csv": "table",
    "tsv": "table",
    "srt": "subtitles",
    "vtt": "subtitles",
}


def detect_format(source: Source) -> str:
    wanted = source.options.format
    if wanted is not None:
        require_choice("format", wanted, [*FORMATS, *_ALIASES])
    elif arrow.find(source):  # its JSON files may look like manifests
        return "arrow"
    names = [_ALIASES.get(wanted, wanted)] if wanted else list(FORMATS)
    found = {name: files for name in names if (files := FORMATS[name].find(source))}
    if not found:
        if tables := source.with_suffix(*table.SUFFIXES):
            raise InputError(table.why_unreadable(tables[0]))
        kinds = f"the format {wanted}" if wanted else f"any format ({', '.join(FORMATS)})"
        raise InputError(f"{source.path}: found no transcripts in {kinds}; give the folder that holds them")
    (chosen, own), *others = found.items()
    if chosen != "webdataset":  # otherwise tars are where the chosen format's audio is
        others = [(name, files) for name, files in others if name != "webdataset"]
    _check_others(source, chosen, own, others)
    return chosen


def _check_others(source: Source, chosen: str, own: list[Path], others: list[tuple[str, list[Path]]]) -> None:
    """Other transcripts among a corpus's own are taken for copies; those elsewhere are another corpus."""
    home, accounted = Path(os.path.commonpath([file.parent for file in own])), set(own)
    for name, files in others:
        if accounted.isdisjoint(files):
            if not all(file.is_relative_to(home) for file in files):
                raise InputError(
                    f"{source.path}: holds corpora of several formats ({chosen}, {name}); "
                    "give the folder of one, or choose with --format"
                )
            example = source.relative(files[0])
            logger.warning(
                "%s: reading it as %s; --format %s would read %s instead", source.path, chosen, name, example
            )


def read_corpus(source: Source, format: str) -> Iterator[Row]:
    """Every row of a corpus. Each Segment has a unique id, some text and times in order."""
    rows = FORMATS[format].read(source)
    if source.options.word_times:
        rows = ctm.with_word_times(source, [source.root / Path(source.options.word_times).expanduser()], rows)
    seen: dict[tuple[str, str], Segment] = {}
    split_of_id: dict[str, str] = {}
    renamed = 0
    for row in rows:
        if isinstance(row, Segment):
            row = _checked(row, seen, source.options.channel)
        if isinstance(row, Segment) and split_of_id.setdefault(row.id, row.split) != row.split:
            row = replace(row, id=f"{row.split}/{row.id}")
            renamed += 1
        yield row
    if renamed:
        logger.warning(
            "%s: %d ids recur in another split; they are stored as <split>/<id>", source.path, renamed
        )


def _checked(segment: Segment, seen: dict[tuple[str, str], Segment], channel: int | None) -> Row:
    namesake = seen.get((segment.split, segment.id))
    if namesake and segment.audio.member and segment.audio != namesake.audio:
        # On the Hub an id often numbers the sentence, which several people read.
        segment = replace(segment, id=f"{segment.id}_{Path(segment.origin.file).stem}_{segment.origin.line}")
        namesake = None
    if fault := _fault(segment, namesake):
        return fault
    if channel and segment.audio.channel is None:
        segment = replace(segment, audio=segment.audio._replace(channel=channel))
    seen[segment.split, segment.id] = segment
    return segment


def _fault(segment: Segment, namesake: Segment | None) -> Rejection | None:
    if namesake:
        first = f"{namesake.origin.file}:{namesake.origin.line}"
        return segment.reject(
            Reason.DUPLICATE, f"{segment.id} is also at {first}; remove one, or give each an id"
        )
    if not any(segment.references):
        return segment.reject(Reason.NO_TEXT, "has no transcript; add one")
    if segment.start < 0:
        return segment.reject(Reason.BAD_TIMES, f"starts at {segment.start:g} s; times cannot be negative")
    if segment.end is not None and segment.end <= segment.start:
        message = f"starts at {segment.start:g} s and ends at {segment.end:g} s; the end must come later"
        return segment.reject(Reason.BAD_TIMES, message)
    return None
