"""Each recording's result on disk, which any process may compute and every later run reuses."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from klaam_pipeline import terminal
from klaam_pipeline.corpora.parsing.timestamps import span_id
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import atomic_write
from klaam_pipeline.inference.writers import word_rows
from klaam_pipeline.labeling.clips import LabelledClip
from klaam_pipeline.segment import Origin, Reason

logger = logging.getLogger(__name__)

RESULTS_FOLDER = ".recordings"


@dataclass(frozen=True, kw_only=True)
class Recording:
    """An audio file to label."""

    file: Path  # absolute
    name: str  # no other recording's
    result: Path  # named after the file's path, size and date, and the settings

    @classmethod
    def of(cls, file: Path, name: str, folder: Path, settings_key: str) -> "Recording":
        try:
            status = file.stat()
            version = [status.st_size, status.st_mtime_ns]
        except OSError:  # a link may dangle
            version = []
        key = hashlib.sha256(json.dumps([os.fspath(file), version, settings_key]).encode()).hexdigest()
        return cls(file=file, name=name, result=folder / RESULTS_FOLDER / key[:2] / f"{key[2:32]}.jsonl")

    def read_result(self) -> Iterator[dict[str, Any]]:
        """Yield its lines: `clip`s and `rejected` spans, and last its length in `seconds`."""
        line: dict[str, Any] = {}
        try:
            with self.result.open("rb") as opened:
                for line in map(json.loads, opened):
                    yield line
            if "seconds" not in line:
                raise ValueError("it is cut short")
        except ValueError as error:
            raise InputError(f"{self.result}: is damaged; remove it, and run the command again") from error

    def clip_row(self, clip: dict[str, Any]) -> dict[str, Any]:
        """Return a stored clip as a row of the corpus."""
        id = span_id(self.name, clip["start"], clip["end"])
        return {"id": id, "audio": os.fspath(self.file), "recording": self.name, **clip}

    def rejected_row(self, rejected: dict[str, Any]) -> dict[str, Any]:
        id = span_id(self.name, *rejected["span"]) if rejected["span"] else self.name
        origin = Origin(os.fspath(self.file))
        return asdict(origin.reject(id, Reason(rejected["reason"]), rejected["message"], "train"))


class ResultWriter:
    """The lock and the draft of a recording. Its result appears whole or not at all."""

    def __init__(self, recording: Recording, lock: FileLock) -> None:
        self.recording = recording
        self.seconds = 0.0
        self._pending = 1  # its pieces that are with the teacher, and the reading itself
        self._cleanup = ExitStack()
        self._cleanup.callback(lock.release)
        draft = self._cleanup.enter_context(atomic_write(recording.result))
        self._file = self._cleanup.enter_context(draft.open("w", encoding="ascii"))

    @classmethod
    def claim(cls, recording: Recording, *, wait: bool) -> "ResultWriter | None":
        """Return a writer, unless the result is there or, without `wait`, another process is making it."""
        if recording.result.exists():
            return None
        recording.result.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(recording.result.with_suffix(".lock"))
        try:
            lock.acquire(blocking=wait)
        except Timeout:
            return None
        if recording.result.exists():
            lock.release()
            return None
        return cls(recording, lock)

    def expect_piece(self) -> None:
        self._pending += 1

    def add(self, clips: list[LabelledClip]) -> None:
        for clip in clips:
            if clip.fault:
                self._reject(*clip.fault, span=[clip.start, clip.end])
                continue
            row = {"start": clip.start, "end": clip.end, "text": clip.text, "confidence": clip.confidence}
            if clip.disagreement is not None:
                row["disagreement"] = clip.disagreement
            self._write({"clip": row | {"words": word_rows(clip.words)} if clip.words else row})

    def add_damage(self, message: str) -> None:
        logger.warning("%s: %s", terminal.one_line(os.fspath(self.recording.file)), message)
        self._reject(Reason.CORRUPT_AUDIO, message, span=None)

    def finish_part(self) -> bool:
        """Note that a piece or the reading is done. After the last, write the result and return True."""
        self._pending -= 1
        if not self._pending:
            self._write({"seconds": self.seconds})
            self._cleanup.close()
        return not self._pending

    def abandon(self, error: BaseException) -> None:
        self._cleanup.__exit__(type(error), error, error.__traceback__)

    def _reject(self, reason: Reason, message: str, span: list[float] | None) -> None:
        self._write({"rejected": {"span": span, "reason": reason.value, "message": message}})

    def _write(self, line: dict[str, Any]) -> None:
        self._file.write(json.dumps(line) + "\n")
