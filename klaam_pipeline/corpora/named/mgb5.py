"""MGB-5, as released (`train.txt.bw`) or as klaam arranges it (`text_noverlap.txt`, `all_files/*.txt`)."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

from klaam_pipeline.corpora.parsing.kaldi_files import (
    Span,
    join_spans,
    read_entries,
    read_transcripts,
    span_from_id,
)
from klaam_pipeline.corpora.source import Source, sibling
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.segment import AudioRef, Rejection, Row

_ANNOTATOR = re.compile(r"_annotator_?\d+$", re.IGNORECASE)
# A split's folder may have several layouts, of which the first in this order is read.
_LAYOUTS = ("release", "joined", "pieces")


def find(source: Source) -> list[Path]:
    """Return, for each split's folder, the files of the most original layout that it has."""
    layouts_of: dict[Path, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for file in source.with_suffix(".txt", ".txt.bw"):
        name = file.name.lower()
        if name.endswith(".txt.bw") and canonical_split(name):
            layouts_of[file.parent]["release"].append(file)
        elif name == "text_noverlap.txt" and canonical_split(file.parent.name):
            layouts_of[file.parent]["joined"].append(file)
        elif _is_piece(file):
            layouts_of[file.parent.parent]["pieces"].append(file)
    files = []
    for layouts in layouts_of.values():
        best_layout = min(layouts, key=_LAYOUTS.index)
        files += layouts[best_layout]
    return files


def read(source: Source) -> Iterator[Row]:
    for file in find(source):
        yield from _read_file(source, file)


def _is_piece(file: Path) -> bool:
    """Return whether the file holds the transcripts of one recording, and is named after it."""
    return file.parent.name.lower() == "all_files"


def _read_file(source: Source, file: Path) -> Iterator[Row]:
    duplicates: list[Rejection] = []
    transcripts = {id: [entry] for id, entry in read_transcripts(source, file, duplicates).items()}
    spans = read_entries(source, _segments_file(file), duplicates)
    yield from duplicates

    @cache
    def locate(recording: str) -> AudioRef:
        return source.audio.named(recording, file, otherwise=_ANNOTATOR.sub("", recording))

    split = source.split_of(file, by_name=not _is_piece(file))
    yield from join_spans(transcripts, spans, split, _span_without_annotator, locate)


def _segments_file(text_file: Path) -> Path | None:
    if _is_piece(text_file):
        return None
    stem = text_file.name.lower().partition(".")[0]
    return sibling(text_file.parent, f"{stem}.segments.bw", f"{stem}.segments", "segments")


def _span_without_annotator(id: str) -> Span:
    span = span_from_id(id)
    return replace(span, recording=_ANNOTATOR.sub("", span.recording))
