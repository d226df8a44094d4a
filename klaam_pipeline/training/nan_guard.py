"""Steps whose gradient is not finite: which clips they held, and when to give up."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from accelerate.utils import gather_object
from transformers import TrainingArguments

from klaam_pipeline.errors import InputError
from klaam_pipeline.files import write_text
from klaam_pipeline.run_layout import SKIPPED_STEPS_NAME
from klaam_pipeline.sampling.bucketing import Rows
from klaam_pipeline.training.metrics import Outcome

logger = logging.getLogger(__name__)

# fp16 overflows for a few steps in a row while its loss scale comes down from 2^16.
MAX_SKIPPED_IN_A_ROW = 25
_NAMED = 5  # clips in a warning


class NanGuard:
    def __init__(self, args: TrainingArguments, ids: Callable[[Rows], list[str]]) -> None:
        self.in_a_row = 0
        self._args, self._ids = args, ids
        self._file = Path(args.output_dir, SKIPPED_STEPS_NAME)

    def forget_after(self, step: int) -> None:
        """A resumed run takes those steps again. A kill may have left the last line unfinished."""
        if self._args.should_save and self._file.exists():
            *lines, _ = self._file.read_text(encoding="ascii").split("\n")
            write_text(self._file, "".join(f"{line}\n" for line in lines if json.loads(line)["step"] <= step))

    def trace(self, step: int, outcomes: Sequence[Outcome]) -> None:
        """Ranks share one gradient, so they all call this for the same steps."""
        own = [
            pair
            for outcome in outcomes
            for pair in zip(self._ids(outcome.contents.rows), outcome.losses.isfinite().tolist(), strict=True)
        ]
        clips = gather_object(own)
        at_fault = [id for id, finite in clips if not finite]
        if self._args.should_save:
            row = {"step": step, "non_finite_loss": at_fault, "clips": [id for id, _ in clips]}
            with self._file.open("a", encoding="ascii") as file:
                file.write(json.dumps(row) + "\n")
        named = ", ".join(at_fault[:_NAMED]) + " and more" * (len(at_fault) > _NAMED)
        cause = f"the loss of {named}" if at_fault else "the gradient"
        logger.warning(
            "step %d: %s is not finite; the step is skipped, and is in %s", step, cause, self._file
        )
        self.in_a_row += 1
        if self.in_a_row >= min(MAX_SKIPPED_IN_A_ROW, self._args.max_steps):
            raise InputError(
                f"{self._file}: the gradient was not finite in the {self.in_a_row} steps up to {step}; check "
                "those clips, or add a lower --learning_rate or --no_bf16, and --resume_from_checkpoint last "
                "if there is a checkpoint"
            )
