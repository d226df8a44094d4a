"""Every private name of Trainer and TrainingArguments that this package uses or overrides.

A release of transformers may rename any of them, and an override would then never be called. So their
presence is checked before training starts, and other modules use only the public names defined here.
"""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any, NoReturn

import transformers
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from klaam_pipeline.errors import InputError

OLDEST_TESTED_VERSION = "5.17"
NEWEST_TESTED_VERSION = "5.27"
REQUIRED_METHODS = (
    "_run_epoch",
    "_get_grad_norm",
    "_save_checkpoint",
    "_save_optimizer_and_scheduler",
    "_save_scaler",
    "get_batch_samples",  # public, but its override would go uncalled just as quietly
)


def require_trainer_internals() -> None:
    """Refuse a release of transformers whose Trainer lacks a method that we rely on."""
    for name in REQUIRED_METHODS:
        if not hasattr(Trainer, name):
            _refuse_version(f"Trainer.{name}")


def use_one_gpu(args: TrainingArguments) -> None:
    """Keep Trainer from wrapping the model in DataParallel, for which there is no public setting."""
    if not hasattr(args, "_n_gpu"):
        _refuse_version("TrainingArguments._n_gpu")
    args._n_gpu = 1


class TrainerWithHooks(Trainer, ABC):
    """A Trainer with public hooks at the three points that no TrainerCallback can serve."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**arguments)
        if not hasattr(self, "model_accepts_loss_kwargs"):
            _refuse_version("Trainer.model_accepts_loss_kwargs")
        self.model_accepts_loss_kwargs = True  # leaves the scaling of the loss to compute_loss

    @abstractmethod
    def has_steps_left(self) -> bool:
        """Return whether to enter the training loop. A callback can end it only after a first step."""

    @abstractmethod
    def check_gradient(self, norm: Tensor) -> None:
        """Receive the gradient norm before the optimiser steps. A callback would have to compute it again."""

    @abstractmethod
    def write_checkpoint(self) -> None:
        """Save a checkpoint in place of Trainer, which would leave half of one if it were killed."""

    def save_optimizer_state(self, folder: Path) -> None:
        """Save the optimiser, the scheduler and fp16's loss scale, as Trainer loads them on resuming."""
        self._save_optimizer_and_scheduler(str(folder))
        self._save_scaler(str(folder))

    def _run_epoch(self, *args: Any, **kwargs: Any) -> None:
        if self.has_steps_left():
            super()._run_epoch(*args, **kwargs)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        norm = super()._get_grad_norm(model, grad_norm=grad_norm)
        self.check_gradient(norm)
        return norm

    def _save_checkpoint(self, *_: Any, **__: Any) -> None:
        self.write_checkpoint()


def _refuse_version(missing_name: str) -> NoReturn:
    raise InputError(
        f"transformers {transformers.__version__}: has no {missing_name}, which training needs; versions "
        f"{OLDEST_TESTED_VERSION} to {NEWEST_TESTED_VERSION} work, so run "
        f"pip install 'transformers=={NEWEST_TESTED_VERSION}.*'"
    )
