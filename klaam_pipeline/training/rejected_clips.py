"""Counting and naming the rows of streamed corpora that turn out to be unusable."""

import json
import logging
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.left_out import LeftOut, describe_left_out
from klaam_pipeline.run_layout import REJECTED_NAME
from klaam_pipeline.storage.outputs import write_json_lines
from klaam_pipeline.storage.records import reporting_damage

logger = logging.getLogger(__name__)


class RejectedClips(TrainerCallback):
    """Lists each such row once in rejected.jsonl, whichever rank or pass meets it."""

    def __init__(self, args: TrainingArguments, pending: list[LeftOut], *, is_resumed: bool) -> None:
        self._file = Path(args.output_dir, REJECTED_NAME)
        self._writes = args.should_save
        self._is_written = False
        self._pending = pending  # the schedule adds to it too
        self._listed = dict.fromkeys(self._read() if is_resumed and self._writes else ())

    @classmethod
    def of(
        cls, corpora: Sequence[ClipSet], args: TrainingArguments, pending: list[LeftOut], *, is_resumed: bool
    ) -> "RejectedClips | None":
        """If any corpus is streamed, return a list that begins with the faults of its light columns."""
        streamed = [corpus for corpus in corpora if corpus.is_streamed]
        if not streamed:
            return None
        rejected = cls(args, pending, is_resumed=is_resumed)
        for corpus in streamed:
            rejected._listed |= dict.fromkeys(corpus.unusable_rows)
        return rejected

    def __len__(self) -> int:
        return len(self._listed)

    def add(self, clips: Iterable[LeftOut]) -> None:
        self._pending.extend(clips)

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.flush()

    def flush(self) -> None:
        """Write what all ranks have met since the last call. Every rank calls this."""
        new = [clip for clip in dict.fromkeys(gather_object(self._pending[:])) if clip not in self._listed]
        self._pending.clear()
        self._listed |= dict.fromkeys(new)
        if self._writes and (new or not self._is_written):
            self._is_written = True
            write_json_lines(self._file, [asdict(clip) for clip in self._listed])
        for corpus in dict.fromkeys(clip.corpus for clip in new):
            logger.warning(
                "%s", describe_left_out([clip for clip in new if clip.corpus == corpus], self._file.name)
            )

    def _read(self) -> list[LeftOut]:
        if not self._file.exists():
            return []
        with reporting_damage(self._file, "remove it, and run the command again"):
            return [LeftOut(**json.loads(line)) for line in self._file.read_bytes().splitlines()]
