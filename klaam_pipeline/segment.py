"""The records that every corpus format becomes."""

import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from klaam_pipeline.errors import InputError

MAX_NAME_LENGTH = 1_000  # characters of an id, a recording or a speaker
# What every clip has. Its metadata has other names.
CLIP_COLUMNS = (
    "id",
    "corpus",
    "recording",
    "speaker",
    "start",
    "end",
    "seconds",
    "audio",
    "text",
    "references",
)
BEFORE_COLUMN = "text_before_correction"  # empty for a clip that was not corrected
DROPPED_COLUMN = "is_dropped_by_correction"
NO_GROUP = "(none)"
OVERLAP_REASON = "overlaps_held_out"  # for leaving a clip out of training

Metadata = Mapping[str, Any]  # a row's other columns; an empty cell is None


class Cell(str):
    """Text from a file that has no types. It becomes a number if all of its column are numbers."""

    __slots__ = ()


def group_name(value: object) -> str:
    """Return a value of a column as the name of a group or of a class."""
    if value is None or value == "":
        return NO_GROUP
    if isinstance(value, float) and value.is_integer():  # pandas writes 1 as 1.0 in a column that has gaps
        value = int(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def label_key(label: str) -> str:
    """Return what the spellings of one class have in common."""
    return unicodedata.normalize("NFC", label).strip().casefold()


def require_distinct_labels(labels: Iterable[str], where: object) -> None:
    """Refuse two classes whose names differ only in case or in outer spaces."""
    first_spellings: dict[str, str] = {}
    for label in sorted(set(labels)):
        first = first_spellings.setdefault(label_key(label), label)
        if first != label:
            raise InputError(
                f"{where}: the labels {first!r} and {label!r} differ only in case or spaces; spell them alike"
            )


class Reason(StrEnum):
    """Why a row became no clip. The values are stored in rejected.jsonl."""

    MALFORMED = "malformed_row"
    DUPLICATE = "duplicate"
    NO_TEXT = "no_text"
    BAD_TIMES = "bad_times"
    TOO_SHORT = "too_short"
    TOO_LONG = "too_long"
    PAST_END = "past_end"
    MISSING_AUDIO = "missing_audio"
    CORRUPT_AUDIO = "corrupt_audio"
    SILENT = "silent"
    REPEATED_CAPTION = "repeated_caption"
    FILTERED = "filtered"
    MISALIGNED = "misaligned"
    LOST_LETTERS = "lost_letters"
    DROPPED = "dropped"  # by a file of corrections
    # What Whisper makes up, which only `label` rejects.
    REPEATED_PHRASE = "repeated_phrase"
    STOCK_CREDIT = "stock_credit"
    IMPOSSIBLE_RATE = "impossible_rate"
    OTHER_LANGUAGE = "other_language"


@dataclass(frozen=True, slots=True)
class Rejection:
    """A row or a file of a corpus that became no clip, and why."""

    id: str
    file: str
    line: int  # 0 stands for the whole file
    reason: Reason
    message: str
    split: str = ""  # empty if the row was rejected before its split was known
    # Where only the audio is at fault, the columns of the clips that it would have been.
    rows: tuple[dict[str, Any], ...] = field(default=(), hash=False)

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> "Rejection":
        """Return the rejection that a line of rejected.jsonl stores."""
        return cls(
            id=row["id"],
            file=row["file"],
            line=row["line"],
            reason=Reason(row["reason"]),
            message=row["message"],
            split=row.get("split", ""),
            rows=tuple(row.get("rows", ())),
        )

    def to_json(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value != ()}

    def __str__(self) -> str:
        return f"{self.file}:{self.line}: {self.message}" if self.line else f"{self.file}: {self.message}"


@dataclass(frozen=True, slots=True)
class Origin:
    """The file and line that a row was read from."""

    file: str  # relative to the corpus folder
    line: int = 0

    def reject(self, id: str, reason: Reason, message: str, split: str = "") -> Rejection:
        return Rejection(
            id=id[:MAX_NAME_LENGTH],
            file=self.file,
            line=self.line,
            reason=reason,
            message=message[: 2 * MAX_NAME_LENGTH],  # it may quote a cell of any length
            split=split,
        )


class RowError(InputError):
    """An error in one row. The row is rejected, and the rest of the corpus is still read."""

    def __init__(self, message: str, reason: Reason = Reason.MALFORMED) -> None:
        super().__init__(message)
        self.reason = reason

    def at(self, origin: Origin, id: str = "") -> Rejection:
        """Return this error as the rejection of the row at `origin`."""
        return origin.reject(id, self.reason, str(self))


class Member(NamedTuple):
    """Audio inside a tar or Parquet file. Members sort in the order in which they are stored."""

    group: int  # members of a group are read in one pass: a row group, or a compressed tar
    position: int  # the row in its group, or the byte offset in the tar
    name: str
    column: str = ""  # Parquet only
    size: int = 0  # bytes; tar only


class AudioRef(NamedTuple):
    """Where a recording is stored, and which of its tracks and channels is wanted."""

    file: Path
    member: Member | None = None
    channel: int | None = None  # from 1; None mixes all
    track: str = ""  # an FFmpeg stream specifier, such as a:1; empty chooses the only or the Arabic track

    @property
    def path(self) -> Path:
        """Where the audio would be if it were unpacked."""
        return self.file.parent / self.member.name if self.member else self.file


@dataclass(frozen=True, slots=True)
class Word:
    """A word, and when it is spoken.

    Attributes:
        text: The word.
        start: Seconds into the recording at which it begins.
        end: Seconds into the recording at which it ends.
        confidence: From 0 to 1, the geometric mean of its frames' probabilities. A corpus's words have 1.
    """

    text: str
    start: float
    end: float
    confidence: float = 1.0


@dataclass(frozen=True, slots=True)
class Segment:
    """A transcribed or labelled span of a recording, before it is cut."""

    id: str
    origin: Origin
    split: str
    recording: str
    audio: AudioRef
    start: float  # seconds
    end: float | None  # None is the end of the recording
    references: tuple[str, ...]  # one for each annotator, in the native script; none if only its label counts
    speaker: str = ""
    words: tuple[Word, ...] = ()  # the first reference, word by word, where the times are known
    source_start: float = 0.0  # where audio that comes ready cut began in its recording
    metadata: Metadata = field(default_factory=dict, hash=False)

    @property
    def text(self) -> str:
        return self.references[0] if self.references else ""

    @property
    def is_timed_file(self) -> bool:
        """Whether only its words say where it ends."""
        return self.end is None and bool(self.words)

    def reject(self, reason: Reason, message: str) -> Rejection:
        return self.origin.reject(self.id, reason, message, self.split)


Row = Segment | Rejection
