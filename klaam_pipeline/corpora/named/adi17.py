"""ADI-17: Kaldi folders without text. `<split>` lists videos' dialects, and `<split>_segments` segments'."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from klaam_pipeline.config.options import DEFAULT_LABEL_COLUMN
from klaam_pipeline.corpora.parsing.clip_names import span_in_name
from klaam_pipeline.corpora.parsing.kaldi_files import Entry, Span, parse_span, read_entries
from klaam_pipeline.corpora.source import Source, sibling
from klaam_pipeline.segment import Rejection, Row, RowError, Segment

_BY_SEGMENT = "_segments"


def find(source: Source) -> list[Path]:
    """Return the file that lists each split's segments: `segments`, or else the utt2lang by segment."""
    lists: dict[Path, Path] = {}
    for file in source.files:
        folder = file.parent
        if file.name == "utt2lang" and not sibling(folder, "text"):
            listing = sibling(folder, "segments") or file
            first_words = " ".join(source.peek_lines(listing)[:5]).split()
            if first_words and span_in_name(first_words[0]):
                # Sorted, dev comes before dev_segments.
                lists.setdefault(folder.with_name(folder.name.removesuffix(_BY_SEGMENT)), listing)
    return list(lists.values())


def read(source: Source) -> Iterator[Row]:
    column = source.options.label_column or DEFAULT_LABEL_COLUMN
    for listing in find(source):
        folder = listing.parent
        duplicates: list[Rejection] = []
        dialects = read_entries(source, folder / "utt2lang", duplicates)
        entries = dialects if listing.name == "utt2lang" else read_entries(source, listing, duplicates)
        by_segment = folder.with_name(folder.name + _BY_SEGMENT) / "utt2lang"
        if by_segment.is_file():
            dialects = dialects | read_entries(source, by_segment, duplicates)
        yield from duplicates
        for id, entry in entries.items():
            try:
                span = span_in_name(id) if listing.name == "utt2lang" else parse_span(entry.value)
                if span is None:
                    raise RowError(f"{id} does not end in its times; write <video>_<start>-<end>")
                dialect = dialects.get(id) or dialects.get(span.recording)
                if dialect is None or not dialect.value:
                    raise RowError(f"neither {id} nor its video is in utt2lang; add its dialect")
                yield _segment(source, listing, id, entry, span, {column: dialect.value})
            except RowError as error:
                yield error.at(entry.origin, id)


def _segment(
    source: Source, listing: Path, id: str, entry: Entry, span: Span, metadata: dict[str, str]
) -> Segment:
    """Return a segment whose audio is a file of its own, or else a part of its video's."""
    clip = None
    if source.needs_audio:
        with suppress(RowError):
            clip = source.audio.named(id, listing)
    return Segment(
        id=id,
        origin=entry.origin,
        split=source.split_of(listing),
        recording=span.recording,
        audio=clip or source.audio.named(span.recording, listing),
        start=0.0 if clip else span.start,
        end=None if clip else span.end,
        references=(),
        source_start=span.start if clip else 0.0,
        metadata=metadata,
    )
