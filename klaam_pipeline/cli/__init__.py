"""The command line: parses, calls and prints."""

import io
import logging
import os
import re
import sys
from collections.abc import Sequence

from klaam_pipeline.cli.parser import make_parser
from klaam_pipeline.errors import InputError, suggestion

USER_MISTAKE = 2
INTERRUPTED = 130
PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    words = [_with_underscores(word) for word in (sys.argv[1:] if argv is None else argv)]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every locale can write Arabic
    try:
        arguments, flags = make_parser().parse_known_args(words)
        if flags and "recipe" not in arguments:
            known = re.findall(r"--\w+", arguments.parser.format_usage())
            raise InputError(f"{flags[0]}: is not an argument of {words[0]}; {suggestion(flags[0], known)}")
        arguments.flags = flags
        _show_logs()
        arguments.command(arguments)
    except BrokenPipeError:  # as after `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except (InputError, OSError) as error:
        from klaam_pipeline.terminal import printable

        remedy = (
            "" if isinstance(error, InputError) else "; check the path, its permissions and the free space"
        )
        print(printable(f"error: {error}{remedy}"), file=sys.stderr)
        return USER_MISTAKE
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


def _with_underscores(word: str) -> str:
    name, equals, value = word.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if word.startswith("--") else word


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from klaam_pipeline.terminal import printable

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(printable(prefix + record.getMessage()), file=sys.stderr)


def _show_logs() -> None:
    if not sys.stderr.isatty():  # transformers would fill a log with bars for loading and saving weights
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logger = logging.getLogger("klaam_pipeline")
    logger.handlers = [_LogHandler()]
    # Every rank reads the same data, so the first speaks for all.
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
