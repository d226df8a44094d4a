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

_TEXT_NAMES = ("text.non_overlap_speech", "text.verbatim.nonoverlap")
_ID = re.compile(r"(?P<recording>.+?)(?:_(?P<speaker>spk-?\d+))?_seg-?(?P<start>\d+)[:_-](?P<end>\d+)")


def find(source: Source) -> list[Path]:
    texts = [file for file in source.files if file.name.lower() in _TEXT_NAMES]
    # Dev has XML as well, but its overlapping speech is not scored.
    covered = {source.split_of(file) for file in texts}
    candidates = [
        file for file in source.with_suffix(".xml") if source.split_of(file, by_name=False) not in covered
    ]
    # Each transcript comes in both scripts, and the Arabic one is read.
    candidates.sort(key=lambda file: file.parent.name.lower() != "bw")
    xml = {(source.split_of(file, by_name=False), file.stem): file for file in candidates}.values()
    in_corpus = any("<transcript" in line for file in xml for line in source.peek_lines(file))
    return texts + (sorted(xml) if in_corpus else [])


def read(source: Source) -> Iterator[Row]:
    for file in find(source):
        yield from read_xml(source, file) if file.suffix.lower() == ".xml" else _read_text(source, file)


def _read_text(source: Source, file: Path) -> Iterator[Row]:
    repeated: list[Rejection] = []
    transcripts = {id: [entry] for id, entry in read_transcripts(source, file, repeated).items()}
    spans = read_entries(
        source, sibling(file.parent, f"segments{file.name.lower()[4:]}", "segments"), repeated
    )
    recordings = read_entries(source, sibling(file.parent, "wav.scp"), repeated)
    yield from repeated

    @cache
    def locate(recording: str) -> AudioRef:
        try:
            return source.audio.named(recording, file)
        except RowError:
            if recording not in recordings:
                raise
            return locate_entry(source, recordings[recording].value, file)

    for row in join_spans(transcripts, spans, source.split_of(file), _span_in, locate):
        if isinstance(row, Segment):
            recording, parts = row.audio.path.stem, _ID.fullmatch(row.id)
            # Speakers are numbered anew in each programme.
            speaker = f"{recording}/{parts['speaker']}" if parts and parts["speaker"] else ""
            row = replace(row, recording=recording, speaker=speaker)
        yield row


def _span_in(id: str) -> Span:
    if not (parts := _ID.fullmatch(id)):
        raise RowError(f"{id} is not in segments and does not end in _seg-<start>:<end>; add its times")
    return Span(parts["recording"], int(parts["start"]) / 100, int(parts["end"]) / 100)  # centiseconds
