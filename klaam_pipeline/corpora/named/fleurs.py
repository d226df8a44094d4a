"""FLEURS: a TSV file for each split, with no header and no quoting."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from klaam_pipeline.corpora.audio_index import is_audio
from klaam_pipeline.corpora.named.language_folders import in_one_language
from klaam_pipeline.corpora.parsing import csv_rows
from klaam_pipeline.corpora.parsing.columns import read_records
from klaam_pipeline.corpora.parsing.csv_rows import Layout
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Row, Segment

# The first column numbers the sentence, which several people read, so it is no id.
_COLUMNS = ("number", "audio", "as written", "text", "letters", "samples", "gender")


def find(source: Source) -> list[Path]:
    tables = [file for file in source.with_suffix(".tsv") if canonical_split(file.stem)]
    return in_one_language(source, tables) if any(_layout(source, file) for file in tables) else []


def read(source: Source) -> Iterator[Row]:
    for file in find(source):
        if not (layout := _layout(source, file)):
            raise InputError(f"{file}: has no rows of FLEURS's kind; download it again")
        for row in read_records(source, file, csv_rows.records(source, file, layout)):
            yield (
                replace(row, id=row.audio.path.stem, recording=row.audio.path.stem)
                if isinstance(row, Segment)
                else row
            )


def _layout(source: Source, file: Path) -> Layout | None:
    first = csv_rows.find_header(source, file, _is_row, bare_tabs=True)
    # Below the top, a row that lacks some of the columns belongs to another kind of table, with a header.
    if first is None or (first.first_row > 1 and not _is_whole_row(first.names)):
        return None
    return replace(first, names=_COLUMNS, first_row=first.first_row - 1)


def _is_row(cells: Sequence[str]) -> bool:
    return len(cells) >= 4 and cells[0].isdecimal() and is_audio(cells[1]) and any(map(str.isalpha, cells[3]))


def _is_whole_row(cells: Sequence[str]) -> bool:
    return len(cells) == len(_COLUMNS) and cells[5].isdecimal() and cells[6].isupper()
