"""Each recording's result on disk, which any process may compute and every later run reuses."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from klaam_pipeline import terminal
from klaam_pipeline.corpora.parsing.timestamps import span_id
from klaam_pipeline.inference.writers import word_rows
from klaam_pipeline.pseudo_labels.clips import PseudoLabelledClip
from klaam_pipeline.segment import Origin, Reason
from klaam_pipeline.storage import locks
from klaam_pipeline.storage.atomic import atomic_write
from klaam_pipeline.storage.fingerprints import checksum_file, digest_value, file_state
from klaam_pipeline.storage.records import reporting_damage

logger = logging.getLogger(__name__)

RESULTS_FOLDER = ".recordings"


@dataclass(frozen=True, kw_only=True)
class RecordingResult:
    """An audio file to label."""

    file: Path  # absolute
    name: str  # no other recording's
    result: Path  # named after the file's path, size and date, and the settings

    @classmethod
    def of(cls, file: Path, name: str, folder: Path, settings_key: str) -> "RecordingResult":
        state = file_state(file)
        key = digest_value([os.fspath(file), state[:2] if state else [], settings_key])
        return cls(file=file, name=name, result=folder / RESULTS_FOLDER / key[:2] / f"{key[2:32]}.jsonl")

    def drop_stale_result(self) -> None:
        """Remove a result that is of other audio, or that only says that the file could not be read."""
        if self.result.exists() and not self._is_result_current():
            self.result.unlink(missing_ok=True)

    def _is_result_current(self) -> bool:
        state = file_state(self.file)
        first_line = next(self.read_result())
        if "audio" not in first_line:  # the first format has no fingerprint
            has_failed = first_line.get("rejected", {}).get("reason") == Reason.CORRUPT_AUDIO
            return bool(state and state.changed_ns <= self.result.stat().st_mtime_ns and not has_failed)
        stored = first_line["audio"]
        if not (stored and state):
            return False
        return stored["state"] == list(state) or stored["xxh3_64"] == self.fingerprint().get("xxh3_64")

    def fingerprint(self) -> dict[str, Any]:
        """Return what the audio file is known by, or nothing if it cannot be read."""
        try:
            return {"state": file_state(self.file), "xxh3_64": checksum_file(self.file)}
        except OSError:
            return {}

    def read_result(self) -> Iterator[dict[str, Any]]:
        """Yield its lines: the `audio`'s fingerprint, `clip`s and `rejected` spans, and its `seconds`."""
        line: dict[str, Any] = {}
        with reporting_damage(self.result, "remove it, and run the command again"):
            with self.result.open("rb") as opened:
                for line in map(json.loads, opened):
                    yield line
            if "seconds" not in line:
                raise ValueError("it is cut short")

    def clip_row(self, clip: dict[str, Any]) -> dict[str, Any]:
        """Return a stored clip as a row of the corpus."""
        id = span_id(self._name_of(clip), clip["start"], clip["end"])
        return {"id": id, "audio": os.fspath(self.file), "recording": self.name, **clip}

    def rejected_row(self, rejected: dict[str, Any]) -> dict[str, Any]:
        id = span_id(self._name_of(rejected), *rejected["span"]) if rejected["span"] else self.name
        origin = Origin(os.fspath(self.file))
        return origin.reject(id, Reason(rejected["reason"]), rejected["message"], "train").to_json()

    def _name_of(self, row: dict[str, Any]) -> str:
        """Both sides of a call may have a clip with one span."""
        return f"{self.name}_ch{row['channel']}" if row.get("channel") else self.name


class ResultWriter:
    """The lock and the draft of a recording. Its result appears whole or not at all."""

    def __init__(self, recording: RecordingResult, lock: locks.Lock) -> None:
        self.recording = recording
        self.seconds = 0.0
        self._pending = 1  # its pieces that are with the teacher, and the reading itself
        self._cleanup = ExitStack()
        self._cleanup.callback(lock.release)
        draft = self._cleanup.enter_context(atomic_write(recording.result))
        self._file = self._cleanup.enter_context(draft.open("w", encoding="ascii"))
        self._write({"audio": recording.fingerprint()})

    @classmethod
    def claim(cls, recording: RecordingResult, *, wait: bool) -> "ResultWriter | None":
        """Return a writer, unless the result is there or, without `wait`, another process is making it."""
        if recording.result.exists():
            return None
        recording.result.parent.mkdir(parents=True, exist_ok=True)
        lock = locks.take(recording.result.with_suffix(".lock"), wait=wait)
        if lock is None:
            return None
        if recording.result.exists():
            lock.release()
            return None
        return cls(recording, lock)

    def expect_piece(self) -> None:
        self._pending += 1

    def add(self, clips: list[PseudoLabelledClip], channel: int | None) -> None:
        place: dict[str, Any] = {"channel": channel} if channel else {}
        for clip in clips:
            if clip.fault:
                self._reject(*clip.fault, place | {"span": [clip.start, clip.end]})
                continue
            row = {"start": clip.start, "end": clip.end, "text": clip.text, "confidence": clip.confidence}
            row |= place
            if clip.disagreement is not None:
                row["disagreement"] = clip.disagreement
            self._write({"clip": row | {"words": word_rows(clip.words)} if clip.words else row})

    def add_damage(self, message: str) -> None:
        logger.warning("%s: %s", terminal.one_line(os.fspath(self.recording.file)), message)
        self._reject(Reason.CORRUPT_AUDIO, message, {"span": None})

    def finish_part(self) -> bool:
        """Note that a piece or the reading is done. After the last, write the result and return True."""
        self._pending -= 1
        if not self._pending:
            self._write({"seconds": self.seconds})
            self._cleanup.close()
        return not self._pending

    def abandon(self, error: BaseException) -> None:
        self._cleanup.__exit__(type(error), error, error.__traceback__)

    def _reject(self, reason: Reason, message: str, place: dict[str, Any]) -> None:
        self._write({"rejected": {**place, "reason": reason.value, "message": message}})

    def _write(self, line: dict[str, Any]) -> None:
        self._file.write(json.dumps(line) + "\n")
