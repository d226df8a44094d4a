"""Read the records of one file of transcripts or labels. `score`, `lm` and metadata_file share this."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.audio_index import composed
from klaam_pipeline.corpora.formats import table
from klaam_pipeline.corpora.parsing import csv_rows, kaldi_files
from klaam_pipeline.corpora.parsing.columns import Record, match_columns
from klaam_pipeline.corpora.parsing.csv_rows import Layout
from klaam_pipeline.corpora.parsing.json_lines import read_objects
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Origin, Rejection

# Names of the column that holds a system's output, where `text` holds the reference.
HYPOTHESIS_COLUMNS = ("pred_text", "prediction", "predictions", "predicted_text", "pred", "hypothesis", "hyp")
REFERENCE_COLUMNS = ("reference", "ref", "ground_truth", "target", "truth")
TRN_LINE = re.compile(r"(?P<text>.*)\((?P<id>[^()\s]+)(?: -?\d+)?\)")  # Sphinx puts a score after the id

_INVISIBLE = re.compile("[\u061c\u200b-\u200f\u202a-\u202e\u2066-\u2069\ufeff]")


def open_text(path: Path, options: CorpusOptions) -> Source:
    return Source(path, options, needs_audio=False)


def without_direction_marks(text: str) -> str:
    """Return an id without the invisible marks that editors put around Latin text in an Arabic line."""
    return _INVISIBLE.sub("", text).strip()


def id_key(id: str) -> str:
    """Return the form in which ids are paired. One that is a file's name may have spaces, or be in NFD."""
    return "_".join(composed(without_direction_marks(id)).split())


def read_text_records(source: Source, kind: str) -> Iterator[tuple[Origin, Record]]:
    """Yield the records of JSON or of a table. A bad line raises, since skipping it would change a score."""
    file = source.path
    items = read_objects(source, file) if kind == "jsonl" else csv_rows.records(source, file, _layout(source))
    return _without_rejections(file, items)


def read_keyed_records(source: Source) -> Iterator[tuple[Origin, Record]]:
    """Yield the records of JSON, or of a table whose header names an id, a recording or audio."""
    file = source.path
    if not file.is_file():
        raise InputError(f"{file}: is a folder; give a table or JSON lines")
    if is_json(source):
        return _without_rejections(file, read_objects(source, file))
    layout = keyed_layout(source)
    if layout is None:
        raise InputError(f"{file}: has no header that names an id, recording or audio column; add one")
    return _without_rejections(file, csv_rows.records(source, file, layout))


def is_json(source: Source) -> bool:
    return "".join(source.peek_lines(source.path)[:20]).lstrip().startswith(("{", "["))


def keyed_layout(source: Source) -> Layout | None:
    """Return the layout of a table whose header names an id, a recording or audio, and something else."""

    def is_header(names: Sequence[str]) -> bool:
        fields = match_columns(tuple(names), source.options)
        return len(names) > 1 and not fields.keys().isdisjoint(("id", "recording", "audio"))

    return csv_rows.find_header(source, source.path, is_header)


def _without_rejections(
    file: Path, items: Iterator[tuple[Origin, Record] | Rejection]
) -> Iterator[tuple[Origin, Record]]:
    for item in items:
        if isinstance(item, Rejection):
            raise InputError(f"{file}:{item.line}: {item.message}")
        yield item


def find_column(names: Sequence[str], wanted: Sequence[str]) -> str | None:
    """Return the first of the `wanted` columns that is among `names`, in any case and punctuation."""
    for name in wanted:
        if column := match_columns(tuple(names), _naming_text(name)).get("text"):
            return column
    return None


def _layout(source: Source) -> Layout:
    """Return the layout of a table that has a header, or that has an id and a text on each line."""
    layout = header_layout(source)
    if layout:
        return layout
    layout = table.numbered_layout(source, source.path)
    first_line = next(filter(str.strip, source.peek_lines(source.path)), "")
    first_cell = without_direction_marks(first_line.partition(layout.delimiter)[0]).strip('"')
    if (source.options.text_column or "").isdecimal():
        return layout
    if len(layout.names) == 2 and (kaldi_files.looks_like_id(first_cell) or first_cell.isdecimal()):
        return replace(layout, names=("id", "text"))
    if len(layout.names) == 3 and layout.delimiter == "|":  # as in LJ Speech
        return replace(layout, names=("id", "written", "text"))
    if column := source.options.text_column:
        raise InputError(
            f"{source.path}: has no column {column}, and begins with {first_line[:80]!r}; name one of those"
        )
    raise InputError(
        f"{source.path}: begins with {first_line[:80]!r}, and has no header that names a column of text; "
        "add one, such as id,text"
    )


def header_layout(source: Source) -> Layout | None:
    def is_header(names: Sequence[str]) -> bool:
        columns = match_columns(tuple(names), source.options)
        has_text = "text" in columns or find_column(names, [*HYPOTHESIS_COLUMNS, *REFERENCE_COLUMNS])
        return bool(has_text) and len(names) > 1

    layout = csv_rows.find_header(source, source.path, is_header)
    if layout is None and source.path.suffix.lower() in table.SUFFIXES:  # it may have a single column
        return csv_rows.find_header(source, source.path, lambda names: is_header([*names, ""]))
    return layout


@cache
def _naming_text(column: str) -> CorpusOptions:
    return CorpusOptions(text_column=column)
