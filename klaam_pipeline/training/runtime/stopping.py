"""Stop all ranks at one step after Ctrl-C or SIGTERM, with a checkpoint to resume from."""

import multiprocessing
import os
import select
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from accelerate import Accelerator
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from klaam_pipeline.corpora import hub_errors
from klaam_pipeline.training.runtime import terminal_relay

_UNDER_TORCHRUN = "TORCHELASTIC_RUN_ID" in os.environ  # as the ranks of `accelerate launch` are too
_UNDER_ACCELERATE = "ACCELERATE_DYNAMO_USE_FULLGRAPH" in os.environ
LAUNCHER_PID = os.getppid() if _UNDER_TORCHRUN or _UNDER_ACCELERATE else None

_STDOUT, _STDERR = 1, 2
_NOTICE = b"\nSaving the run before it stops; a second Ctrl-C ends it at once, without saving\n"


class StopRequest:
    """Set by Ctrl-C, SIGTERM or the death of the launcher, whose ranks would else hold their GPUs unseen."""

    def __init__(self) -> None:
        self._signalled = False
        self._interrupted = False
        self._undo: ExitStack | None = None  # while listening

    def is_set(self) -> bool:
        launcher_has_died = LAUNCHER_PID is not None and os.getppid() != LAUNCHER_PID
        if not (self._signalled or launcher_has_died):
            return False
        _discard_unread_output()
        return True

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle both signals in the block. Python lets only the main thread do so; elsewhere, do nothing."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        with ExitStack() as undo:
            handlers = {signal.SIGTERM: self._handle_sigterm, signal.SIGINT: self._handle_ctrl_c}
            for number, handler in handlers.items():
                previous_handler = signal.signal(number, handler)
                undo.callback(signal.signal, number, previous_handler or signal.SIG_DFL)
            self._undo = undo
            try:
                yield
            finally:
                self._undo = None

    def keep_ctrl_c_from_launcher(self) -> None:
        """Have the terminal's next Ctrl-C come here alone, for as long as the request is listening.

        `accelerate launch` would kill its one process 5 s later, which is too soon to save a large model.
        """
        if self._undo and _UNDER_ACCELERATE and not _UNDER_TORCHRUN:
            self._undo.enter_context(terminal_relay.relaying())

    def _handle_sigterm(self, *_: object) -> None:
        self._signalled = True
        hub_errors.stop_waiting()

    def _handle_ctrl_c(self, *_: object) -> None:
        if _UNDER_TORCHRUN:  # it passes the first Ctrl-C on as SIGINT, and the second as SIGTERM
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        elif self._interrupted:
            raise KeyboardInterrupt
        if not self._interrupted and os.environ.get("RANK", "0") == "0":
            with suppress(OSError):
                os.write(_STDERR, _NOTICE)  # logging could be inside a write of its own
        self._interrupted = True
        self._handle_sigterm()


def _discard_unread_output() -> None:
    """Ctrl-C also ends a `tee` that reads the output, and the next log line would fail before the save."""
    if not hasattr(select, "poll"):
        return
    outputs = select.poll()
    for descriptor in (_STDOUT, _STDERR):
        outputs.register(descriptor, select.POLLOUT)
    for descriptor, events in outputs.poll(0):
        if events & (select.POLLERR | select.POLLHUP):
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, descriptor)
            os.close(nowhere)


def leave_signals_to_parent() -> None:
    """Make a loader worker ignore Ctrl-C, and SIGTERM from any process but its parent.

    Terminals and launchers signal every process, and a dead worker would crash the step before the save.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent = multiprocessing.parent_process()
    if parent is None or not hasattr(signal, "sigwaitinfo"):
        return

    def exit_on_parents_signal() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=exit_on_parents_signal, daemon=True).start()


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
