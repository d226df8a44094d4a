"""SIGTERM, which schedulers send before they take a machine away."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# torchrun sets the first, and accelerate the second when it starts one process.
_LAUNCHER = (
    os.getppid() if {"TORCHELASTIC_RUN_ID", "ACCELERATE_DYNAMO_USE_FULLGRAPH"} & set(os.environ) else None
)


class Interrupted(Exception):
    """The run was asked to stop, and has saved where it is."""


class StopRequest:
    """SIGTERM, or the death of the launcher, whose ranks would otherwise hold their GPUs unseen."""

    def __init__(self) -> None:
        self._signalled = False

    def __bool__(self) -> bool:
        return self._signalled or (_LAUNCHER is not None and os.getppid() != _LAUNCHER)

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # only that one may handle signals
            yield
            return
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)


def leave_sigterm_to_parent(_worker: int) -> None:
    """For a loader worker. Launchers signal every process, and a dead worker would crash the last step."""
    parent = multiprocessing.parent_process()
    if parent is None or not hasattr(signal, "sigwaitinfo"):
        return

    def exit_when_parent_says() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=exit_when_parent_says, daemon=True).start()
