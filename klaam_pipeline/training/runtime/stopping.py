"""Stop all ranks at the same step after Ctrl-C or SIGTERM, with a checkpoint to resume from."""

from typing import Any

import torch
from accelerate import Accelerator
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from klaam_pipeline.training.runtime.signals import StopRequest


class Interrupted(Exception):
    """The run was asked to stop, and has saved a checkpoint."""


class GracefulStop(TrainerCallback):
    """Turns a stop request into a checkpoint, and then raises Interrupted. It must be the last callback.

    A signal may reach one rank only. The trainer tells the others along with each step's token count, and
    sets `agreed` from the answer, so that agreeing costs no further wait for the device.
    """

    def __init__(self, request: StopRequest) -> None:
        self.agreed = False
        self.evaluation_due = False  # left for the resumed run to make
        self._request = request
        self._is_stopping = False

    def poll_ranks(self, accelerator: Accelerator) -> bool:
        """Return whether any rank was asked to stop. Every rank calls this, and waits for the others."""
        if accelerator.num_processes == 1:
            return self._request.is_set()
        vote = torch.tensor(int(self._request.is_set()), device=accelerator.device)
        return bool(accelerator.reduce(vote, "sum"))

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        """Take over Ctrl-C only now, since an earlier callback may ask for a login on the terminal."""
        self._request.keep_ctrl_c_from_launcher()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        must_stop = self.agreed or (args.world_size == 1 and self._request.is_set())
        if must_stop and not control.should_training_stop:  # a run that is at its end finishes
            self._is_stopping = True
            self.evaluation_due = control.should_evaluate
            control.should_evaluate = False
            control.should_save = True

    def on_save(self, *_: Any, **__: Any) -> None:
        if self._is_stopping:
            raise Interrupted
