"""The command line. It parses arguments, calls the library and prints the result."""

import io
import logging
import os
import re
import sys
from argparse import ArgumentParser
from collections.abc import Sequence
from dataclasses import fields

from klaam_pipeline.cli.parser import make_parser
from klaam_pipeline.config.suggestions import nearest_setting
from klaam_pipeline.errors import InputError

# Exit codes. The last two are those of a process that SIGINT or SIGPIPE ends.
USER_MISTAKE = 2
INTERRUPTED = 130
PIPE_CLOSED = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or else on the command line, and return its exit code."""
    if argv is None:
        argv = sys.argv[1:]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every locale can write Arabic
    try:
        _run_command([_with_underscores(word) for word in argv])
    except BrokenPipeError:  # as after `| head`
        # Python flushes stdout at exit, which would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except InputError as error:
        _print_to_stderr(f"error: {error}")
        return USER_MISTAKE
    except OSError as error:
        _print_to_stderr(f"error: {error}; check the path, its permissions and the free space")
        return USER_MISTAKE
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0


def _run_command(words: list[str]) -> None:
    arguments, unparsed = make_parser(loaded=words[:1]).parse_known_args(words)
    command = arguments.command
    if unparsed and not command.takes_recipe_keys:
        raise _unknown_argument(unparsed[0], arguments.parser)
    given = vars(arguments)
    options = command.options(**{key.name: given[key.name] for key in fields(command.options)})
    keywords = {key.name: given[key.name] for key in command.shared if key.name in given}
    if command.takes_recipe_keys:
        keywords["flags"] = unparsed
    _show_logs()
    command.run(options, **keywords)


def _with_underscores(word: str) -> str:
    """Return `--max-steps=5` as `--max_steps=5`, and any word that is not a flag unchanged."""
    if not word.startswith("--"):
        return word
    name, equals, value = word[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}"


def _unknown_argument(word: str, command_parser: ArgumentParser) -> InputError:
    command = command_parser.prog.split()[-1]
    known = re.findall(r"^  --(\w+)", command_parser.format_help(), re.MULTILINE)
    name = word.partition("=")[0].lstrip("-")
    nearest = nearest_setting(name, known)
    advice = f"did you mean '--{nearest}'?" if nearest else f"see {command_parser.prog} --help"
    return InputError(f"{word}: is not an argument of {command}; {advice}")


def _print_to_stderr(message: str) -> None:
    from klaam_pipeline.terminal import printable  # it imports rich, which --help does not need

    print(printable(message), file=sys.stderr)


class _LogHandler(logging.Handler):
    """Prints log records to standard error, with any terminal escape codes made harmless."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        _print_to_stderr(prefix + record.getMessage())


def _show_logs() -> None:
    if not sys.stderr.isatty():  # transformers would fill a log file with progress bars
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logger = logging.getLogger("klaam_pipeline")
    logger.handlers = [_LogHandler()]
    # Every rank reads the same data, so only the first one logs.
    is_first_rank = os.environ.get("RANK", "0") == "0"
    logger.setLevel(logging.INFO if is_first_rank else logging.ERROR)
