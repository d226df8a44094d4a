"""Tables, durations and progress bars for people to read."""

import re
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn
from rich.table import Table

_LOG_SECONDS = 120  # between two lines of progress in a log file
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_BREAK = re.compile("[\t\n\u2028\u2029]")


def printable(text: str) -> str:
    """Return `text` with escape codes spelt out, so that a data file cannot steer the terminal."""
    return _CONTROL.sub(_spell_out, text)


def one_line(text: str) -> str:
    """Return `text` with its line breaks and tabs spelt out too, since a file's name may hold them."""
    return _BREAK.sub(_spell_out, printable(text))


def _spell_out(match: re.Match[str]) -> str:
    return ascii(match[0])[1:-1]


def duration(seconds: float) -> str:
    """Describe a length of time in seconds, minutes or hours."""
    if seconds >= 3600:
        return f"{seconds / 3600:,.2f} h"
    return f"{seconds / 60:.1f} min" if seconds >= 60 else f"{seconds:.1f} s"


def size(count: float) -> str:
    """Describe a number of bytes."""
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a plain-text table with names in the first column and figures in the others."""
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for number, title in enumerate(header):
        grid.add_column(title, justify="right" if number else "left", overflow="fold")
    for row in rows:
        grid.add_row(*map(one_line, row))
    console = Console(markup=False, emoji=False, color_system=None, width=160)
    with console.capture() as captured:
        console.print(grid)
    return captured.get().rstrip()


class _Progress(Progress):
    """A bar that also shows in a log file, where rich would print it only at the end."""

    _printed_at = 0.0  # seconds into the task

    def advance(self, task_id: TaskID, advance: float = 1) -> None:
        super().advance(task_id, advance)
        elapsed = self.tasks[task_id].elapsed or 0.0
        if not self.console.is_terminal and elapsed >= self._printed_at + _LOG_SECONDS:
            self._printed_at = elapsed
            self.console.print(self.get_renderable())


def progress_bar() -> Progress:
    """Return a progress bar on standard error, to be used in a `with` block."""
    columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TimeElapsedColumn())
    return _Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
