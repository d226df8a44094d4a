"""Tell what kind of transcript file a file is, and read its records. `score` and `lm` share this."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.formats import table
from klaam_pipeline.corpora.parsing import csv_rows, kaldi_files, plain_text, stm_ctm
from klaam_pipeline.corpora.parsing.columns import Record, match_columns
from klaam_pipeline.corpora.parsing.csv_rows import Layout
from klaam_pipeline.corpora.parsing.cue_files import SUBTITLE_SUFFIXES
from klaam_pipeline.corpora.parsing.json_lines import is_list, read_objects
from klaam_pipeline.corpora.registry import find_format
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Origin, Rejection
from klaam_pipeline.text.buckwalter import has_arabic_letters, is_buckwalter

# Names of the column that holds a system's output, where `text` holds the reference.
HYPOTHESIS_COLUMNS = ("pred_text", "prediction", "predictions", "predicted_text", "pred", "hypothesis", "hyp")
REFERENCE_COLUMNS = ("reference", "ref", "ground_truth", "target", "truth")
TRN_LINE = re.compile(r"(?P<text>.*)\((?P<id>[^()\s]+)(?: -?\d+)?\)")  # Sphinx puts a score after the id

_DETECTION_LINES = 200
_KIND_BY_SUFFIX = {
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "jsonl"),
    **dict.fromkeys(table.SUFFIXES, "table"),
    **dict.fromkeys(SUBTITLE_SUFFIXES, "timed"),
    **dict.fromkeys([".parquet", ".textgrid", ".xml", ".eaf", ".trs", ".tar"], "corpus"),
    **{".ctm": "ctm", ".stm": "stm", ".trn": "trn"},
}
_NUMBER = r"\d+(?:[.,]\d+)?"
# For files with another suffix. No Kaldi transcript begins with a channel and two times.
_LINE_PATTERNS = {
    "jsonl": re.compile(r'\{\s*"'),
    "ctm": re.compile(rf"\S+\s+\w\s+{_NUMBER}\s+\d+[.,]\d+\s+\S+(\s+{_NUMBER})?$"),
    "stm": re.compile(rf"\S+\s+\w\s+\S+\s+{_NUMBER}\s+\d+[.,]\d+(\s|$)"),
}
_ID_BEFORE_DELIMITER = re.compile(r"([^\s,;|]+)[,;|]")
_INVISIBLE = re.compile("[\u061c\u200b-\u200f\u202a-\u202e\u2066-\u2069\ufeff]")


def open_text(path: Path, options: CorpusOptions) -> Source:
    return Source(path, options, needs_audio=False)


def without_direction_marks(text: str) -> str:
    """Return an id without the invisible marks that editors put around Latin text in an Arabic line."""
    return _INVISIBLE.sub("", text).strip()


def detect_kind(source: Source) -> str:
    """Return what a file is.

    Returns:
        "jsonl" or "table", which have records; "kaldi", "trn", "stm" or "ctm"; "sentences", one on each
        line; "timed", the cues of one recording; or "corpus", which only a corpus's reader understands.
    """
    file = source.path
    if file.is_dir():
        return "corpus"
    kind = _KIND_BY_SUFFIX.get(Path(file.name.lower().removesuffix(".gz")).suffix)
    if kind in ("jsonl", "table", None) and _needs_its_reader(source):
        return "corpus"
    if kind:
        return kind
    peeked = source.peek_lines(file)
    whole_lines = peeked[:-1] if len(peeked) > _DETECTION_LINES else peeked
    lines = [without_direction_marks(line) for line in whole_lines[:_DETECTION_LINES]]
    lines = [line for line in lines if line and not stm_ctm.is_comment(line)]
    for kind, pattern in _LINE_PATTERNS.items():
        if lines and all(map(pattern.match, lines)):
            return kind
    return _kind_of_plain_lines(source, lines)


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


def _needs_its_reader(source: Source) -> bool:
    return find_format(source) in ("lhotse", "whisper", "fleurs", "common_voice", "arabic_speech_corpus")


def _kind_of_plain_lines(source: Source, lines: list[str]) -> str:
    if is_list(lines):
        return "jsonl"
    if lines and all(map(_is_trn_line, lines)):
        return "trn"
    if plain_text.has_times(lines):
        return "timed"
    if _header_layout(source) or (lines and all(map(_begins_with_id_cell, lines))):
        return "table"
    return "kaldi" if _begin_with_ids(lines) else "sentences"


def _is_trn_line(line: str) -> bool:
    fields = TRN_LINE.fullmatch(line)
    return fields is not None and not fields["id"].isalpha()


def _begins_with_id_cell(line: str) -> bool:
    cell = _ID_BEFORE_DELIMITER.match(line)
    return cell is not None and kaldi_files.looks_like_id(cell[1])


def _begin_with_ids(lines: list[str]) -> bool:
    """Return whether the first word of each line is an id, and not the beginning of a sentence."""
    split_lines = [kaldi_files.split_line(line) for line in lines]
    first_words = [first for first, _ in split_lines]
    certain = [word for word in first_words if kaldi_files.looks_like_id(word) or word.isdecimal()]
    if 2 * len(certain) >= len(lines):
        return True
    if has_arabic_letters(first_words) or is_buckwalter(first_words):
        return False
    # Ids of bare Latin letters are possible. But an id does not recur, and is no word of the text.
    later_words = {word.lower() for _, rest in split_lines for word in rest.split()}
    long_words = [word.lower() for word in first_words if len(word) > 1]
    return len(set(long_words)) == len(long_words) and later_words.isdisjoint(long_words)


def _layout(source: Source) -> Layout:
    """Return the layout of a table that has a header, or that has an id and a text on each line."""
    layout = _header_layout(source)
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
    raise InputError(
        f"{source.path}: begins with {first_line[:80]!r}, and has no header that names a column of text; "
        "add one, such as id,text"
    )


def _header_layout(source: Source) -> Layout | None:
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
