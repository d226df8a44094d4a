"""What a call to train returns. Importing this module does not import torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from klaam_pipeline.training.tasks.task import Evaluation


@dataclass(frozen=True, kw_only=True)
class TrainingRun:
    """The outcome of a training run.

    Attributes:
        output_dir: The run's folder. Once the run has finished, it holds the model and `report.html`.
        metrics: What `all_results.json` holds, such as `eval_wer`, `eval_accuracy` and `train_loss`. It is
            the same on every rank, and is empty if the run was stopped.
        finished: False if Ctrl-C or SIGTERM stopped the run. The same call then resumes it.
        step: The number of optimiser steps taken, including those before the run was resumed.
        first_validation: The predictions and scores of this call's first evaluation. None if it made none,
            as when the run had already finished.
        latest_validation: Those of this call's latest evaluation, which may also be its first.

    Example:
        >>> import klaam_pipeline as kp
        >>> run = kp.train("recipe.yaml", output_dir="runs/first", max_steps=500)
        >>> if run.finished:
        ...     print(f"WER {run.metrics['eval_wer']:.1%} after {run.step} steps")
        ...     recognizer = kp.Recognizer(run.output_dir)
    """

    output_dir: Path
    metrics: dict[str, Any]
    finished: bool
    step: int
    first_validation: "Evaluation | None" = field(default=None, repr=False)
    latest_validation: "Evaluation | None" = field(default=None, repr=False)
