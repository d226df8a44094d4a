"""What training prints: one progress bar on a terminal, and one plain line for each log elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from transformers import TrainerCallback, TrainerState, TrainingArguments
from transformers.utils.logging import set_tqdm_hook

from klaam_pipeline import terminal
from klaam_pipeline.config.stages import Timing
from klaam_pipeline.training.metrics import TrainingMetrics
from klaam_pipeline.training.tasks.task import Evaluation

_REDRAW_SECONDS = 0.25


class ProgressDisplay(TrainerCallback):
    """Shows loss, learning rate, throughput and time left, and each evaluation. Only the first rank prints.

    Use it as a context manager around training, so that the bar gives the terminal back after an error too.
    """

    def __init__(
        self, args: TrainingArguments, metrics: TrainingMetrics, timing: Timing | None = None
    ) -> None:
        self._timing = timing
        self._metrics = metrics
        self._is_first_rank = args.process_index == 0
        self._wants_bar = self._is_first_rank and not args.disable_tqdm
        self._bar: _ProgressBar | None = None
        self._cleanup = ExitStack()
        self._latest_log: Mapping[str, float] = {}
        self._first_step = 0
        self._started = time.monotonic()

    def __enter__(self) -> None:
        if self._wants_bar and _ProgressBar.is_supported():
            self._bar = self._cleanup.enter_context(_ProgressBar.shown())

    def __exit__(self, *_: object) -> None:
        self._bar = None
        self._cleanup.close()

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        self._first_step = state.global_step
        self._started = time.monotonic()
        if self._bar:
            self._bar.update("Training", state, "")

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, *_: Any, optimizer: Any, **__: Any
    ) -> None:
        if not self._bar:
            return
        shown = self._latest_log
        if not shown:  # the first log may be minutes away
            estimate = self._metrics.estimate_from_this_rank(args.world_size)
            shown = estimate | {"learning_rate": float(optimizer.param_groups[0]["lr"])}
        self._bar.update("Training", state, self._describe(shown, state))

    def on_prediction_step(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if self._bar:
            self._bar.update("Evaluating", state)

    def on_log(
        self, args: TrainingArguments, state: TrainerState, *_: Any, logs: dict[str, float], **__: Any
    ) -> None:
        if "loss" not in logs:  # an evaluation's
            return
        self._latest_log = logs
        if self._bar:
            self._bar.update("Training", state, self._describe(logs, state))
        else:
            position = f"step {state.global_step}/{state.max_steps}  epoch {state.epoch:.2f}"
            self._print(f"{position}  {self._describe(logs, state)}")

    def on_train_end(self, args: TrainingArguments, state: TrainerState, *_: Any, **__: Any) -> None:
        if self._bar:
            self._bar.update("Trained", state)

    def show_evaluation(self, evaluation: Evaluation) -> None:
        self._print(f"\n{evaluation}\n")

    def _describe(self, logs: Mapping[str, float], state: TrainerState) -> str:
        steps_taken = max(state.global_step - self._first_step, 1)
        work_done: float = steps_taken
        work_left: float = state.max_steps - state.global_step
        if self._timing:  # a step of the second stage takes many times as long as one of the first
            work_done = self._timing.of_steps(self._first_step, self._first_step + steps_taken)
            work_left = self._timing.of_steps(state.global_step, state.max_steps)
        seconds_left = (time.monotonic() - self._started) * work_left / work_done
        return (
            f"loss {logs['loss']:.3f}  lr {logs['learning_rate']:.1e}  "
            f"{logs['audio_seconds_per_second']:,.1f} audio s/s  {terminal.duration(seconds_left)} left"
        )

    def _print(self, text: str) -> None:
        if self._is_first_rank:
            # A notebook paints standard error as if it were an error.
            print(text, file=sys.stdout if Console().is_jupyter else sys.stderr, flush=True)


class _ProgressBar:
    """A bar on the last line of the terminal. Whatever else is printed or logged appears above it."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._task: TaskID = progress.add_task("Training", total=None, position="", details="")
        self._activity = ""
        self._drawn_at = 0.0

    @staticmethod
    def is_supported() -> bool:
        """Return whether standard error is a terminal that can redraw a line. A notebook's is not."""
        console = Console(stderr=True)
        return sys.stderr.isatty() and console.is_interactive and not console.is_jupyter

    @classmethod
    @contextmanager
    def shown(cls) -> Iterator["_ProgressBar"]:
        progress = Progress(
            TextColumn("{task.description} {task.fields[position]}"),
            BarColumn(bar_width=None),
            TextColumn("{task.fields[details]}"),
            console=Console(stderr=True, soft_wrap=True),
            auto_refresh=False,  # a drawing thread could hold a lock at the moment a loader worker is forked
            redirect_stdout=sys.stdout.isatty(),
        )
        stdout = sys.stdout
        stderr = sys.stderr
        with progress, _redirect_log_handlers(stdout, sys.stdout), _redirect_log_handlers(stderr, sys.stderr):
            yield cls(progress)

    def update(self, activity: str, state: TrainerState, details: str | None = None) -> None:
        """Move the bar. Without `details`, it keeps those that it has."""
        self._progress.update(
            self._task,
            description=activity,
            completed=state.global_step,
            total=state.max_steps,
            position=f"{state.global_step}/{state.max_steps}",
        )
        if details is not None:
            self._progress.update(self._task, details=details)
        if activity != self._activity or time.monotonic() - self._drawn_at >= _REDRAW_SECONDS:
            self._progress.refresh()
            self._activity = activity
            self._drawn_at = time.monotonic()


@contextmanager
def hide_weight_bars() -> Iterator[None]:
    """Hide transformers' bars for loading and writing weights. huggingface_hub's download bars stay."""

    def make_disabled_bar(factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return factory(*args, **kwargs | {"disable": True})

    previous_hook = set_tqdm_hook(make_disabled_bar)
    try:
        yield
    finally:
        set_tqdm_hook(previous_hook)


@contextmanager
def _redirect_log_handlers(stream: TextIO, replacement: TextIO) -> Iterator[None]:
    """Redirect the handlers that write to `stream`. rich replaces sys.stderr, but they keep the old one."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    with ExitStack() as undo:
        for logger in loggers:
            for handler in getattr(logger, "handlers", ()):  # a placeholder for a logger has none
                if isinstance(handler, logging.StreamHandler) and handler.stream is stream:
                    handler.setStream(replacement)
                    undo.callback(handler.setStream, stream)
        yield
