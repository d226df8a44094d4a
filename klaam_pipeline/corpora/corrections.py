"""audit.csv: how its cells are written, and the corrections that a person has typed into it."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from copy import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora import text_files
from klaam_pipeline.corpora.parsing import csv_rows
from klaam_pipeline.corpora.parsing.columns import column_key
from klaam_pipeline.corpora.splits import SPLITS, canonical_split
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import BEFORE_COLUMN, DROPPED_COLUMN, Rejection
from klaam_pipeline.storage.fingerprints import digest_value
from klaam_pipeline.text.buckwalter import in_native_script
from klaam_pipeline.text.garbled import has_lost_letters, is_mojibake

logger = logging.getLogger(__name__)

DROP = "DROP"

# A spreadsheet takes these for a formula, a number, a date or a boolean. An apostrophe keeps them text.
_NOT_TEXT = re.compile(
    r"""['"=+\-@#＝＋－＠].*|[\d\s.,:/%$eE()+-]*\d[\d\s.,:/%$eE()+-]*([ap]m)?|true|false"""
    r"|\d*[ -]?(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*[ -]?\d+",
    re.IGNORECASE,
)
_PLAIN_NUMBER = re.compile(r"[1-9]\d{0,10}|0", re.ASCII)  # it comes back as it was written
_SPACE_OR_CONTROL = re.compile(r"[\s\x00-\x1f\x7f]+")
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[?!]?|Err:\d+|=.*")
_REMARK = re.compile(r"[a-z]+\W*|(drop|delete|remove)\b.*|[اإيت]?حذف", re.IGNORECASE)
_SPLIT_PREFIX = rf"^({'|'.join(SPLITS)})/"  # of an id that recurs in another split
_MAX_NAMED = 20
_OUTDATED = "their text has changed since the audit; audit again, or empty their text cell"
_UNKNOWN = "no clip that was read has their id, split and recording; check the options that read the corpus"
_AWAITED = "their clips have not been read yet; they are applied if a later tar has their id and their text"


def as_cell(text: str) -> str:
    """Return text on one line, in a form that a spreadsheet neither runs nor changes."""
    text = _SPACE_OR_CONTROL.sub(" ", text).strip()
    return f"'{text}" if _NOT_TEXT.fullmatch(text) and not _PLAIN_NUMBER.fullmatch(text) else text


def _from_cell(cell: str) -> str:
    """Undo `as_cell`. Some spreadsheets keep the apostrophe, and others remove it."""
    text = _SPACE_OR_CONTROL.sub(" ", cell).strip()
    return text[1:] if text.startswith("'") and _NOT_TEXT.fullmatch(text[1:]) else text


def _last_name(recording: str) -> str:
    """Return a recording's name without its folders, which depend on how its corpus was given."""
    return _comparable(recording.rpartition("/")[2])


def _may_be_equal(first: str, second: str) -> bool:
    return first == second or not (first and second)


def _comparable(text: str) -> str:
    return text_files.id_key(_SPACE_OR_CONTROL.sub(" ", text)).lstrip("'")


@dataclass(frozen=True, kw_only=True)
class Correction:
    """One row that has a correction."""

    line: int
    id: str
    split: str | None  # if the row says
    recording: str  # its last name; empty if the row does not say
    text_before: str  # as the audit saw it; empty if the row does not say
    text: str | None  # None drops the clip

    @property
    def has_only_id(self) -> bool:
        """Whether nothing but its id and its split tells its clip, as in a row that a person has added."""
        return not (self.recording or self.text_before)

    def may_share_clip(self, other: "Correction") -> bool:
        """Tell whether two rows with one id may be of the same clip."""
        if self.has_only_id and not _may_be_equal(self.split or "", other.split or ""):
            return False
        return _may_be_equal(self.recording, other.recording)


class Corrections:
    """The corrections in one file. It remembers which of them have found their clips.

    Attributes:
        awaits_clips: Whether some ids are known only once their tars are fetched.
    """

    def __init__(self, file: str | Path) -> None:
        self.file = Path(file).expanduser()
        self.awaits_clips = False
        self.rows = _in_native_script(self.file, list(_read(self.file)))
        self._splits: Collection[str] = SPLITS
        self._by_id: dict[str, list[Correction]] = defaultdict(list)  # corpora may share ids
        for row in self.rows:
            same_id = self._by_id[_comparable(row.id)]
            alike = [other for other in same_id if row.may_share_clip(other)]
            for other in alike:
                if _may_be_equal(other.text_before, row.text_before) and other.text != row.text:
                    raise InputError(
                        f"{self.file}:{row.line}: {row.id} has another correction on line {other.line}; "
                        "keep one"
                    )
            if not any(other.text_before == row.text_before for other in alike):
                same_id.append(row)
        self.rows = sorted((row for rows in self._by_id.values() for row in rows), key=lambda row: row.line)
        self._applied: set[Correction] = set()
        self._needless: set[Correction] = set()
        self._outdated: set[Correction] = set()
        self._misplaced: set[Correction] = set()  # their id was met in another split
        self._clip_of: dict[Correction, tuple[str, str]] = {}
        if not self.rows:
            logger.warning("%s: has no correction; type a text or %s into that column", self.file, DROP)

    @property
    def digest(self) -> str:
        return digest_value(
            sorted(
                [row.id, row.split or "", row.recording, row.text_before, row.text or DROP]
                for row in self.rows
            )
        )

    @property
    def without_clip(self) -> list[Correction]:
        return [row for row in self.rows if row not in self._applied]

    def within(self, *splits: str) -> "Corrections":
        """Return a view for the clips of some splits. What it applies is remembered here too."""
        view = copy(self)
        view._splits = [canonical_split(split) or "train" for split in splits]
        return view

    def gives_text(self, id: str) -> bool:
        return any(row.text for row in self._rows_of(id))

    def find(
        self, id: str, text: str, text_before: str | None = None, recording: str = ""
    ) -> Correction | None:
        """Return a clip's correction. `text_before` is its first text, if it has been corrected before."""
        texts = {"", _comparable(text), _comparable(text_before or "")}
        name = _last_name(recording)
        for row in self._rows_of(id):
            # An id that is not made of its recording's name may number a sentence, which many have read.
            if not (_may_be_equal(row.recording, name) or _last_name(id).startswith(f"{name}_")):
                continue
            if row.has_only_id and self._clip_of.setdefault(row, (id, name)) != (id, name):
                raise InputError(
                    f"{self.file}:{row.line}: several clips have the id {row.id}; fill in the split, the "
                    "recording or the text of the one that you mean"
                )
            if _comparable(row.text_before) in texts or _comparable(row.text or DROP) == _comparable(text):
                self._applied.add(row)
                return row
            self._outdated.add(row)
        return None

    def count_rejected(self, rejections: Collection[Rejection]) -> None:
        """Take note of the drops of rows that became no clip anyway."""
        for rejection in rejections:
            self._needless.update(row for row in self._rows_of(rejection.id) if not row.text)

    def apply(self, clips: pa.Table) -> pa.Table:
        """Return the same rows with their corrected text, and with BEFORE_COLUMN and DROPPED_COLUMN."""
        if BEFORE_COLUMN not in clips.column_names:
            clips = clips.append_column(BEFORE_COLUMN, pa.nulls(len(clips), pa.string()))
        cells: dict[str, dict[int, Any]] = defaultdict(dict)  # by column and row
        is_dropped = np.zeros(len(clips), bool)
        for row in self._named_rows(clips["id"]):
            text, before = (clips[name][row].as_py() for name in ("text", BEFORE_COLUMN))
            correction = self.find(
                clips["id"][row].as_py(), text or "", before, clips["recording"][row].as_py()
            )
            if correction and correction.text is None:
                is_dropped[row] = True
            elif correction and correction.text != text:
                cells["text"][row] = correction.text
                cells[BEFORE_COLUMN][row] = (text or "") if before is None else before
                if "references" in clips.column_names:  # other annotators' text stays
                    references = clips["references"][row].as_py() or []
                    cells["references"][row] = [correction.text, *references[1:]]
        for name, values in cells.items():
            clips = with_cells(clips, name, values)
        return clips.append_column(DROPPED_COLUMN, pa.array(is_dropped))

    def report(self, splits: Collection[str | None]) -> None:
        """Name the corrections of these splits that no clip has taken."""
        unapplied = [
            row
            for row in self.without_clip
            if (row.split in (None, *splits) or row in self._misplaced) and row not in self._needless
        ]
        problems = {
            _OUTDATED: [row for row in unapplied if row in self._outdated],
            _AWAITED if self.awaits_clips else _UNKNOWN: [
                row for row in unapplied if row not in self._outdated
            ],
        }
        for cause, rows in problems.items():
            if rows:
                names = ", ".join(f"{row.id} (line {row.line})" for row in rows[:_MAX_NAMED])
                more = f" and {len(rows) - _MAX_NAMED:,} more" if len(rows) > _MAX_NAMED else ""
                message = "%s: %d correction(s) are not applied, since %s: %s%s"
                logger.warning(message, self.file, len(rows), cause, names, more)
        corrected = sum(row.text is not None for row in self._applied)
        dropped = len(self._applied | self._needless) - corrected
        logger.info("%s: %d clip(s) corrected, and %d dropped", self.file, corrected, dropped)

    def _rows_of(self, id: str) -> Iterator[Correction]:
        """Yield the rows that name a clip. A person who adds one takes the id from the corpus's own files."""
        prefix = re.match(_SPLIT_PREFIX, id)
        splits = [prefix[1]] if prefix else self._splits
        rows = self._by_id.get(_comparable(id), [])
        if prefix:
            unprefixed = self._by_id.get(_comparable(id[prefix.end() :]), [])
            rows = rows + [row for row in unprefixed if row.has_only_id]
        for row in rows:
            if not row.has_only_id or row.split in (None, *splits):
                yield row
            else:
                self._misplaced.add(row)

    def _named_rows(self, ids: pa.ChunkedArray) -> list[int]:
        """Return the rows that may have a correction, without a loop over all of them."""

        def letters_and_digits(names: pa.Array | pa.ChunkedArray) -> Any:
            names = pc.replace_substring_regex(names, _SPLIT_PREFIX, "")
            return pc.replace_substring_regex(pc.utf8_normalize(names, "NFKD"), r"[^\pL\pN]", "")

        known = letters_and_digits(pa.array(list(self._by_id), pa.string()))
        return np.flatnonzero(pc.is_in(letters_and_digits(ids), known)).tolist()


def with_cells(table: pa.Table, column: str, values: Mapping[int, Any]) -> pa.Table:
    """Return a table with other values in some rows of a column."""
    old = table[column]
    picks = np.arange(len(table))
    picks[list(values)] = len(table) + np.arange(len(values))
    both = pa.chunked_array([*old.chunks, pa.array(list(values.values()), old.type)], old.type)
    return table.set_column(table.column_names.index(column), column, both.take(picks))


def _read(file: Path) -> Iterator[Correction]:
    if not file.is_file():
        raise InputError(f"{file}: file not found; give the audit.csv that you edited, or its .xlsx")
    source = text_files.open_text(file, CorpusOptions())
    layout = csv_rows.find_header(source, source.path, lambda names: {"id", "correction"} <= _keys(names))
    if layout is None:
        source.read_lines(source.path)  # it says why, if the file cannot be read at all
        raise InputError(f"{file}: has no header with id and correction; edit audit.csv, opened as UTF-8")
    if sum(column_key(name) == "correction" for name in layout.names) > 1:
        raise InputError(f"{file}: has two columns called correction; keep one")
    for item in csv_rows.records(source, source.path, layout):
        if isinstance(item, Rejection):
            raise InputError(f"{file}:{item.line}: {item.message}")
        origin, record = item
        cells = {column_key(name): cell for name, cell in record.items()}
        if text_files.without_direction_marks(cells["correction"]):
            yield _to_correction(cells, file, origin.line)


def _in_native_script(file: Path, rows: list[Correction]) -> list[Correction]:
    texts = in_native_script(file, [row.text or "" for row in rows], "auto")
    return [replace(row, text=text or None) for row, text in zip(rows, texts, strict=True)]


def _keys(names: Collection[str]) -> set[str]:
    return set(map(column_key, names))


def _to_correction(cells: Mapping[str, str], file: Path, line: int) -> Correction:
    id, before, text = (_from_cell(cells.get(name, "")) for name in ("id", "text", "correction"))
    is_drop = text_files.without_direction_marks(text).upper() == DROP
    if not id:
        raise InputError(f"{file}:{line}: has a correction and no id; put the clip's id back")
    split = cells.get("split", "").strip()
    if split and not canonical_split(split):
        raise InputError(f"{file}:{line}: its split is {split[:40]!r}; write {', '.join(SPLITS)} or nothing")
    if has_lost_letters(text) or is_mojibake(text):
        raise InputError(
            f"{file}:{line}: its correction is {text[:40]!r}, so the file was not saved as Unicode; type it "
            "again, and save as CSV UTF-8 or as .xlsx"
        )
    if _SPREADSHEET_ERROR.fullmatch(cells["correction"]):
        raise InputError(
            f"{file}:{line}: its correction is the formula or error {text[:40]!r}; type the text"
        )
    is_foreign_clip = before.isascii() and any(map(str.isalpha, before))
    if _REMARK.fullmatch(text) and not (is_drop or is_foreign_clip):
        raise InputError(
            f"{file}:{line}: its correction is {text[:40]!r}, which looks like a remark; type {DROP}, or "
            "what is said, in Arabic and with a full stop, or leave the cell empty if the text is right"
        )
    return Correction(
        line=line,
        id=id,
        split=canonical_split(split),
        recording=_last_name(_from_cell(cells.get("recording", ""))),
        text_before=before,
        text=None if is_drop else text,
    )
