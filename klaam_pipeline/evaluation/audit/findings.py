"""What an audit knows of each clip. It is kept in SQLite, so that memory does not follow the corpus."""

import sqlite3
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Any

from klaam_pipeline.audio import Samples
from klaam_pipeline.audio.archives import map_arrow_file
from klaam_pipeline.prepare.prepared_folder import decode_clip

Clip = sqlite3.Row  # of the table `clips`


class Problem(StrEnum):
    """Why a clip is doubtful, from the worst to the mildest. The values stand in audit.csv."""

    LOST_LETTERS = "lost_letters"
    MOJIBAKE = "mojibake"
    POOR_FIT = "poor_fit"
    TEXT_TOO_LONG = "text_too_long"
    TEXT_TOO_SHORT = "text_too_short"
    SHIFTED = "shifted"
    IN_TRAIN = "in_train"
    DUPLICATE = "duplicate"
    CLIPPED = "clipped"
    NARROWBAND = "narrowband"
    SPEAKER_IN_TRAIN = "speaker_in_train"


DESCRIPTIONS = {
    Problem.LOST_LETTERS: "Letters have become question marks",
    Problem.MOJIBAKE: "The text was read in a wrong encoding",
    Problem.POOR_FIT: "The model hears other words than the text has",
    Problem.TEXT_TOO_LONG: "The text is too long for the clip",
    Problem.TEXT_TOO_SHORT: "The text is too short for the clip",
    Problem.SHIFTED: "All the times of the recording are shifted",
    Problem.IN_TRAIN: "A dev or test clip is also in train",
    Problem.DUPLICATE: "The audio repeats another clip's",
    Problem.CLIPPED: "The audio was recorded too loud, and is clipped",
    Problem.NARROWBAND: "The audio is 8 kHz audio in a wider file",
    Problem.SPEAKER_IN_TRAIN: "A dev or test speaker is also in train",
}
_PROBLEMS = list(Problem)
# `clips.text` is the corrected text. A clip that corrections drop, or that has no audio, has no `shard`.
_SCHEMA = """
CREATE TABLE clips (
    number INTEGER PRIMARY KEY, id, corpus, split, recording, speaker, start, end, seconds, file, line,
    text, text_before, correction, letters, text_hash, samples_hash, peaks, shard, shard_row,
    heard, heard_words, misfit
);
CREATE TABLE findings (clip, rank, amount, detail, twin, PRIMARY KEY (clip, rank));
"""


class Findings:
    """The clips of a corpus, and the problems that have been found with them."""

    def __init__(self, file: Path) -> None:
        self._database = sqlite3.connect(file)
        self._database.row_factory = sqlite3.Row
        self._database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; {_SCHEMA}")

    def close(self) -> None:
        self._database.close()

    def query(self, sql: str, *parameters: object) -> sqlite3.Cursor:
        return self._database.execute(sql, parameters)

    def add_clip(self, **cells: Any) -> int:
        """Store a clip, and return its number."""
        marks = ", ".join("?" * len(cells))
        return (
            self.query(f"INSERT INTO clips ({', '.join(cells)}) VALUES ({marks})", *cells.values()).lastrowid
            or 0
        )

    def add(self, clip: int, problem: Problem, amount: float, detail: str, twin: int | None = None) -> None:
        """Record a problem. A greater `amount` is worse, and `twin` is a clip with the same sound."""
        cells = (clip, _PROBLEMS.index(problem), amount, detail, twin)
        self.query("INSERT OR IGNORE INTO findings VALUES (?, ?, ?, ?, ?)", *cells)

    def clip(self, number: int) -> Clip:
        return self.query("SELECT * FROM clips WHERE number = ?", number).fetchone()

    def quantile(self, expression: str, share: float, condition: str) -> float | None:
        """Return the value below which this share of the clips that meet a condition lie."""
        (count,) = self.query(f"SELECT count(*) FROM clips WHERE {condition}").fetchone()
        sql = f"SELECT {expression} FROM clips WHERE {condition} ORDER BY 1 LIMIT 1 OFFSET ?"
        return self.query(sql, int(share * count)).fetchone()[0] if count else None

    def counts(self) -> dict[str, int]:
        """Return how many clips have each problem."""
        rows = self.query("SELECT rank, count(*) FROM findings GROUP BY rank ORDER BY rank")
        return {_PROBLEMS[rank].value: count for rank, count in rows}

    def problems_of(self, clip: int) -> dict[Problem, str]:
        """Return the detail of each of a clip's problems, the worst first."""
        rows = self.query("SELECT rank, detail FROM findings WHERE clip = ? ORDER BY rank", clip)
        return {_PROBLEMS[rank]: detail for rank, detail in rows}

    def worst_first(self) -> Iterator[Clip]:
        """Yield the doubtful clips by their worst problem, and then the others that have a correction."""
        # Beside min(), SQLite takes `amount` from the row that has the minimum.
        return self.query(
            """SELECT clips.* FROM clips
            LEFT JOIN (SELECT clip, min(rank) AS rank, amount FROM findings GROUP BY clip) ON clip = number
            WHERE rank IS NOT NULL OR correction IS NOT NULL
            ORDER BY rank IS NULL, rank, amount DESC, number"""
        )

    def worst_with(self, problem: Problem, count: int) -> list[Clip]:
        """Return the clips that have a problem most, each with its `detail` and `twin`."""
        sql = """SELECT clips.*, detail, twin FROM findings JOIN clips ON clip = number
            WHERE rank = ? ORDER BY amount DESC, number LIMIT ?"""
        return self.query(sql, _PROBLEMS.index(problem), count).fetchall()


def read_samples(clip: Clip) -> Samples:
    """Decode a clip. Its shard is mapped only for that, since mapped pages count as memory."""
    cell = map_arrow_file(Path(clip["shard"]))["audio"][clip["shard_row"]]
    return decode_clip(clip["id"], cell["bytes"].as_py())
