"""FLEURS: a TSV file for each split, with no header and no quoting."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from klaam_pipeline.corpora.audio_index import is_audio
from klaam_pipeline.corpora.parsing import csv_rows
from klaam_pipeline.corpora.parsing.columns import read_records
from klaam_pipeline.corpora.parsing.csv_rows import Layout
from klaam_pipeline.corpora.source import Source, in_one_language
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Row, Segment

# The first column numbers the sentence, which several people read, so it is no id.
_COLUMNS = ("number", "audio", "as written", "text", "letters", "samples", "gender")


def find(source: Source) -> list[Path]:
    tables = [file for file in source.with_suffix(".tsv") if canonical_split(file.stem)]
    if not any(_layout(source, file) for file in tables):
        return []
    tables = in_one_language(source, tables)
    # The Hub's copy has the same clips again in parquet-data/<language>, which need no unpacking.
    language = tables[0].parent.name
    parquet_files = source.with_suffix(".parquet")
    if any(language in file.relative_to(source.root).parts for file in parquet_files):
        return []
    return tables + parquet_files  # those of other languages are no second corpus


def read(source: Source) -> Iterator[Row]:
    for file in find(source):
        if file.suffix.lower() != ".tsv":
            continue
        layout = _layout(source, file)
        if layout is None:
            raise InputError(f"{file}: has no rows of FLEURS's kind; download it again")
        for row in read_records(source, file, csv_rows.records(source, file, layout)):
            if isinstance(row, Segment):
                row = replace(row, id=row.audio.path.stem, recording=row.audio.path.stem)
            yield row


def _layout(source: Source, file: Path) -> Layout | None:
    """Return the layout if the file has rows like FLEURS's. The first is found as if it were a header."""
    found = csv_rows.find_header(source, file, _starts_like_a_row, bare_tabs=True)
    if found is None:
        return None
    # Below the top, a row that lacks some of the columns belongs to another kind of table, with a header.
    if found.first_row > 1 and not _has_every_column(found.names):
        return None
    return replace(found, names=_COLUMNS, first_row=found.first_row - 1)


def _starts_like_a_row(cells: Sequence[str]) -> bool:
    if len(cells) < 4:
        return False
    number, audio, _, text = cells[:4]
    return number.isdecimal() and is_audio(audio) and any(map(str.isalpha, text))


def _has_every_column(cells: Sequence[str]) -> bool:
    if len(cells) != len(_COLUMNS):
        return False
    samples, gender = cells[-2:]
    return samples.isdecimal() and gender.isupper()
