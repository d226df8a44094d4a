"""Send the terminal's first Ctrl-C to this process alone, and not to its launcher.

A terminal signals every process of its foreground group. So a small process, which is this file run as a
script, takes the foreground in a group of its own. It passes Ctrl-C to the trainer, and any other signal to
the whole job. It gives the terminal back after a Ctrl-C, or when the trainer ends in any way.
"""

import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_TERMINAL = "/dev/tty"
_POLL_SECONDS = 0.05


@contextmanager
def relaying() -> Iterator[None]:
    """Run the relay inside the block, if this process is in the foreground of a terminal."""
    if not _can_lend_terminal():
        yield
        return
    command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), str(os.getpgrp())]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0):  # leaving closes the pipe
        yield


def _can_lend_terminal() -> bool:
    try:
        import termios

        with open(_TERMINAL, "rb", buffering=0) as terminal:  # noqa: PTH123
            stops_background_output = termios.tcgetattr(terminal)[3] & termios.TOSTOP
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp() and not stops_background_output
    except (ImportError, OSError):
        return False


def _relay(trainer: int, job: int) -> None:
    """Hold the foreground in place of the process group `job`, until Ctrl-C or the end of the input."""
    terminal = os.open(_TERMINAL, os.O_RDONLY)
    relay = os.getpgrp()
    received: list[int] = []
    for number in (signal.SIGINT, signal.SIGTSTP, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda number, _: received.append(number))
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # or it could not take the foreground

    def hand_over(holder: int, taker: int) -> bool:
        with suppress(OSError):  # the terminal or the job has gone
            if os.tcgetpgrp(terminal) == holder:
                os.tcsetpgrp(terminal, taker)
                return True
        return False

    # It is taken at the start, and after Ctrl-Z and `fg`. A job that the shell stopped for reading keeps it.
    wants_terminal = True
    while not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        if wants_terminal:
            wants_terminal = not hand_over(job, relay)
        if not received:
            continue
        caught = received.pop(0)
        hand_over(relay, job)
        if caught == signal.SIGINT:
            os.kill(trainer, caught)
        if caught in (signal.SIGINT, signal.SIGTERM):
            return
        os.killpg(job, caught)
        wants_terminal = True
    hand_over(relay, job)


if __name__ == "__main__":
    with suppress(ProcessLookupError):
        _relay(trainer=int(sys.argv[1]), job=int(sys.argv[2]))
