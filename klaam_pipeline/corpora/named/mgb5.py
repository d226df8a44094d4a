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
from klaam_pipeline.segment import Rejection, Row

_ANNOTATOR = re.compile(r"_annotator_?\d+$", re.IGNORECASE)


def find(source: Source) -> list[Path]:
    """For each split's folder, the files of the most original layout that it has."""
    layouts: dict[Path, dict[int, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for file in source.with_suffix(".txt", ".txt.bw"):
        name = file.name.lower()
        if name.endswith(".txt.bw") and canonical_split(name):
            layouts[file.parent][0].append(file)
        elif name == "text_noverlap.txt" and canonical_split(file.parent.name):
            layouts[file.parent][1].append(file)
        elif file.parent.name.lower() == "all_files":
            layouts[file.parent.parent][2].append(file)
    return [file for found in layouts.values() for file in found[min(found)]]


def read(source: Source) -> Iterator[Row]:
    for file in find(source):
        yield from _read_file(source, file)


def _read_file(source: Source, file: Path) -> Iterator[Row]:
    repeated: list[Rejection] = []
    transcripts = {id: [entry] for id, entry in read_transcripts(source, file, repeated).items()}
    stem, is_piece = file.name.lower().partition(".")[0], file.parent.name.lower() == "all_files"
    segments = (
        None if is_piece else sibling(file.parent, f"{stem}.segments.bw", f"{stem}.segments", "segments")
    )
    spans = read_entries(source, segments, repeated)
    yield from repeated

    locate = cache(lambda name: source.audio.named(name, file, otherwise=_ANNOTATOR.sub("", name)))
    yield from join_spans(transcripts, spans, source.split_of(file, by_name=not is_piece), _span_in, locate)


def _span_in(id: str) -> Span:
    span = span_from_id(id)
    return replace(span, recording=_ANNOTATOR.sub("", span.recording))
