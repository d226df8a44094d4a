"""Listen for SIGTERM, which schedulers send before they take a machine away."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# torchrun sets the first, and accelerate the second when it starts one process.
_LAUNCHER_VARIABLES = {"TORCHELASTIC_RUN_ID", "ACCELERATE_DYNAMO_USE_FULLGRAPH"}
_LAUNCHER_PID = os.getppid() if _LAUNCHER_VARIABLES & set(os.environ) else None


class StopRequest:
    """Set by SIGTERM, or by the death of the launcher, whose ranks would otherwise hold their GPUs unseen."""

    def __init__(self) -> None:
        self._signalled = False

    def is_set(self) -> bool:
        launcher_has_died = _LAUNCHER_PID is not None and os.getppid() != _LAUNCHER_PID
        return self._signalled or launcher_has_died

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle SIGTERM inside the block. Python lets only the main thread do so; elsewhere, do nothing."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous_handler = signal.signal(signal.SIGTERM, self._handle_signal)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous_handler)

    def _handle_signal(self, *_: object) -> None:
        self._signalled = True


def leave_sigterm_to_parent(_worker: int) -> None:
    """Make a loader worker ignore SIGTERM from any process but its parent.

    Launchers signal every process, and a dead worker would crash the last step before the checkpoint.
    """
    parent = multiprocessing.parent_process()
    if parent is None or not hasattr(signal, "sigwaitinfo"):
        return

    def exit_on_parents_signal() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=exit_on_parents_signal, daemon=True).start()
