"""Record the steps whose gradient is not finite, and stop a run that has diverged."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from klaam_pipeline.errors import DivergenceError
from klaam_pipeline.run_layout import SKIPPED_STEPS_NAME
from klaam_pipeline.storage.atomic import write_text
from klaam_pipeline.storage.records import reporting_damage
from klaam_pipeline.training.metrics import BatchOutcome

logger = logging.getLogger(__name__)

# fp16 overflows for a few steps in a row while its loss scale comes down from 2^16.
MAX_SKIPPED_IN_A_ROW = 25
_MAX_CLIPS_IN_WARNING = 5


class NanGuard(TrainerCallback):
    """Lists skipped steps in skipped_steps.jsonl, and postpones checkpoints until a step succeeds."""

    def __init__(self, args: TrainingArguments) -> None:
        self._args = args
        self._file = Path(args.output_dir, SKIPPED_STEPS_NAME)
        self._skipped_in_a_row = 0
        self._save_postponed = False
        self._scales_loss = False

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **parts: Any) -> None:
        """Forget the steps after the checkpoint, since a resumed run takes them again."""
        self._scales_loss = args.fp16 or getattr(parts.get("optimizer"), "scaler", None) is not None
        if args.should_save and self._file.exists():
            lines = self._file.read_text("ascii", "replace").split("\n")[:-1]  # a kill may have cut the last
            with reporting_damage(self._file, "remove it, and run the command again"):
                kept = [line for line in lines if json.loads(line)["step"] <= state.global_step]
            write_text(self._file, "".join(f"{line}\n" for line in kept))

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        """Postpone saving while steps are skipped: a new checkpoint could replace the last good one."""
        save_is_due = control.should_save or self._save_postponed
        self._save_postponed = save_is_due and self._skipped_in_a_row > 0
        control.should_save = save_is_due and not self._save_postponed

    def record_finite_step(self) -> None:
        self._skipped_in_a_row = 0

    def record_skipped_step(self, step: int, outcomes: Sequence[BatchOutcome]) -> None:
        """Name the step's clips, and raise DivergenceError after too many such steps in a row.

        Ranks share one gradient, so they all call this for the same steps.
        """
        clips = self._gather_clips(outcomes)
        at_fault = [clip_id for clip_id, is_finite in clips if not is_finite]
        if self._args.should_save:
            row = {"step": step, "non_finite_loss": at_fault, "clips": [clip_id for clip_id, _ in clips]}
            with self._file.open("a", encoding="ascii") as file:
                file.write(json.dumps(row) + "\n")
        is_overflow = self._scales_loss and not at_fault
        if is_overflow:
            logger.info("step %d: overflowed in fp16, so it is skipped and the loss scale is halved", step)
        else:
            cause = _describe_cause(at_fault)
            logger.warning(
                "step %d: %s is not finite; the step is skipped, and is in %s", step, cause, self._file
            )

        self._skipped_in_a_row += 1
        skipped_all = self._skipped_in_a_row >= self._args.max_steps
        if self._skipped_in_a_row >= MAX_SKIPPED_IN_A_ROW or (skipped_all and not is_overflow):
            raise DivergenceError(
                f"{self._file}: the gradient was not finite in the {self._skipped_in_a_row} steps up to "
                f"{step}; check those clips, or add a lower --learning_rate or --dtype float32, and "
                "--resume_from_checkpoint last if there is a checkpoint"
            )
        if skipped_all:
            logger.warning(
                "Every step went into finding fp16's loss scale, so the model has learnt nothing; train for "
                "more steps, or give --dtype float32"
            )

    def _gather_clips(self, outcomes: Sequence[BatchOutcome]) -> list[tuple[str, bool]]:
        """Return the id of each clip on all ranks, and whether its loss was finite."""
        clips: list[tuple[str, bool]] = []
        for outcome in outcomes:
            is_finite = outcome.losses.isfinite().tolist()
            clips += zip(outcome.contents.ids, is_finite, strict=True)
        return gather_object(clips)


def _describe_cause(clips_at_fault: list[str]) -> str:
    if not clips_at_fault:
        return "the gradient"
    named = ", ".join(clips_at_fault[:_MAX_CLIPS_IN_WARNING])
    if len(clips_at_fault) > _MAX_CLIPS_IN_WARNING:
        named += " and more"
    return f"the loss of {named}"
