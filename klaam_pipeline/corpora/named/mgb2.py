"""MGB-2 and QASR: XML for training, and Kaldi-style files for dev and test."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from klaam_pipeline.corpora.formats.kaldi import locate_entry
from klaam_pipeline.corpora.named.mgb2_xml import read_xml
from klaam_pipeline.corpora.parsing.kaldi_files import Span, join_spans, read_entries, read_transcripts
from klaam_pipeline.corpora.source import Source, sibling
from klaam_pipeline.segment import AudioRef, Rejection, Row, RowError, Segment

SUFFIXES = (".xml",)
_TEXT_NAMES = ("text.non_overlap_speech", "text.verbatim.nonoverlap")
_ID = re.compile(r"(?P<recording>.+?)(?:_(?P<speaker>spk-?\d+))?_seg-?(?P<start>\d+)[:_-](?P<end>\d+)")


def find(source: Source) -> list[Path]:
    text_files = [file for file in source.files if file.name.lower() in _TEXT_NAMES]
    # Dev has XML as well, but its overlapping speech is not scored.
    splits_with_text = {source.split_of(file) for file in text_files}
    xml_files = {}
    # Each transcript comes in both scripts. The Arabic one sorts last, and so replaces the Buckwalter one.
    for file in sorted(source.with_suffix(*SUFFIXES), key=lambda file: file.parent.name.lower() != "bw"):
        split = source.split_of(file, by_name=False)
        if split not in splits_with_text:
            xml_files[split, file.stem] = file
    if any(_is_transcript(source, file) for file in xml_files.values()):
        return text_files + sorted(xml_files.values())
    return text_files


def read(source: Source) -> Iterator[Row]:
    for file in find(source):
        yield from read_xml(source, file) if file.suffix.lower() == ".xml" else _read_text(source, file)


def _is_transcript(source: Source, xml_file: Path) -> bool:
    return any("<transcript" in line for line in source.peek_lines(xml_file))


def _read_text(source: Source, file: Path) -> Iterator[Row]:
    """Read a Kaldi-style text file, with the `segments` and `wav.scp` beside it where they exist."""
    duplicates: list[Rejection] = []
    transcripts = {id: [entry] for id, entry in read_transcripts(source, file, duplicates).items()}
    segments_name = "segments" + file.name.lower().removeprefix("text")
    spans = read_entries(source, sibling(file.parent, segments_name, "segments"), duplicates)
    recordings = read_entries(source, sibling(file.parent, "wav.scp"), duplicates)
    yield from duplicates

    @cache
    def locate(recording: str) -> AudioRef:
        try:
            return source.audio.named(recording, file)
        except RowError:
            if recording not in recordings:
                raise
            return locate_entry(source, recordings[recording].value, file)

    for row in join_spans(transcripts, spans, source.split_of(file), _span_from_id, locate):
        if isinstance(row, Segment):
            recording = row.audio.path.stem
            id_parts = _ID.fullmatch(row.id)
            # Speakers are numbered anew in each programme.
            speaker = f"{recording}/{id_parts['speaker']}" if id_parts and id_parts["speaker"] else ""
            row = replace(row, recording=recording, speaker=speaker)
        yield row


def _span_from_id(id: str) -> Span:
    id_parts = _ID.fullmatch(id)
    if id_parts is None:
        raise RowError(f"{id} is not in segments and does not end in _seg-<start>:<end>; add its times")
    # The times are in centiseconds.
    return Span(id_parts["recording"], int(id_parts["start"]) / 100, int(id_parts["end"]) / 100)
