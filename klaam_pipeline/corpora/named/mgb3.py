"""MGB-3: a `text_noverlap` file for each annotator, in either script, with times in `segments` or the ids."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from klaam_pipeline.corpora.parsing.kaldi_files import (
    Entry,
    join_spans,
    read_entries,
    read_transcripts,
    span_from_id,
)
from klaam_pipeline.corpora.source import Source, sibling
from klaam_pipeline.segment import Rejection, Row

_TEXT_NAME = "text_noverlap"


def find(source: Source) -> list[Path]:
    return [
        file
        for file in source.files
        if file.name.lower().split(".")[0] == _TEXT_NAME and file.suffix.lower() not in (".bak", ".gz")
    ]


def read(source: Source) -> Iterator[Row]:
    files_by_split = defaultdict(list)
    for file in find(source):
        files_by_split[source.split_of(file)].append(file)
    for split, files in files_by_split.items():
        yield from _read_split(source, split, files)


def _read_split(source: Source, split: str, files: list[Path]) -> Iterator[Row]:
    duplicates: list[Rejection] = []
    transcripts = _transcripts(source, files, duplicates)
    spans: dict[str, Entry] = {}
    for folder in dict.fromkeys(file.parent for file in files):
        # Where annotators disagree on the times, the first folder wins.
        spans = read_entries(source, sibling(folder, "segments"), duplicates) | spans
    yield from duplicates
    locate = cache(partial(source.audio.named, named_in=files[0]))
    yield from join_spans(transcripts, spans, split, span_from_id, locate)


def _transcripts(source: Source, files: list[Path], duplicates: list[Rejection]) -> dict[str, list[Entry]]:
    """Return for each id the transcript of every annotator who has one, in the order of their names."""
    annotators: dict[tuple[Path, str], dict[str, Entry]] = defaultdict(dict)
    # Where an annotator has both scripts, the Buckwalter file supplies only the ids that the other lacks.
    for file in sorted(files, key=lambda file: ".bw" in file.name.lower()):
        name_parts = [part for part in file.name.lower().split(".")[1:] if part not in ("bw", "txt")]
        entries = annotators[file.parent, ".".join(name_parts)]
        for id, entry in read_transcripts(source, file, duplicates).items():
            if id not in entries or not entries[id].value:
                entries[id] = entry
    transcripts = defaultdict(list)
    for annotator in sorted(annotators):
        for id, entry in annotators[annotator].items():
            transcripts[id].append(entry)
    return transcripts
