"""The table of commands, and the parser that reads them."""

from __future__ import annotations

from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from collections.abc import Callable, Collection, Mapping, Sequence
from importlib import import_module
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn

from klaam_pipeline.errors import InputError

if TYPE_CHECKING:
    from klaam_pipeline.cli.flags import Command

PROGRAM = "klaam-pipeline"
# Each command is the module of its name in this package.
COMMANDS = {
    "demo": "fine-tune a model on a small synthetic corpus, and show it before and after",
    "prepare": "cut a corpus into a dataset of 16 kHz clips",
    "audit": "find the clips with bad audio or wrong text, and list them in a table to correct",
    "plan": "show the corpus shares, batches and steps of a run, without training",
    "train": "fine-tune a speech recognition model, or a dialect classifier",
    "evaluate": "measure a model's word and character error rates (WER, CER), or a classifier's accuracy",
    "score": "compute WER and CER, or a classifier's accuracy, from files of hypotheses and references",
    "compare": "show two or more systems side by side, with paired intervals against the first",
    "transcribe": "turn audio of any length into text or subtitles",
    "label": "turn untranscribed audio into a corpus of model-labelled clips (pseudo-labels)",
    "classify": "identify the dialect of audio of any length, or give it any other classifier's label",
    "align": "find word timestamps for a known transcript (forced alignment)",
    "lm": "build an n-gram language model in ARPA format",
    "tune": "find the best language model weights on a dev split, and save them with the model",
    "export": "write a CTC model as ONNX, which starts faster and decodes without torch",
    "push": "upload a prepared dataset or a trained model to the Hugging Face Hub",
    "report": "rebuild a folder's report.html",
    "cache": "list the cached folders with their size and last use, and remove some",
}
_EXAMPLES = (
    "demo",
    "train --dataset_name corpora/mgb3 --output_dir runs/mgb3",
    "transcribe episode.mp3 --model runs/mgb3 --format srt",
)


class Parser(ArgumentParser):
    """A parser whose help starts with examples, and which raises InputError instead of exiting."""

    examples: Sequence[str] = _EXAMPLES
    describe_keys: Callable[[bool], str] | None = None
    listed_choices: Mapping[str, Sequence[str]] = MappingProxyType({})  # of flags that take several

    def format_help(self, lists_all: bool = False) -> str:
        heading = "example:" if len(self.examples) == 1 else "examples:"
        example_lines = "".join(f"  {PROGRAM} {example}\n" for example in self.examples)
        sections = [f"{heading}\n{example_lines}", super().format_help()]
        if self.describe_keys:
            sections.append(self.describe_keys(lists_all))
        return "\n".join(sections)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Read `--format srt json` as two flags. With argparse's own lists, a file could not follow it."""
        words: list[str] = []
        flag = ""
        for word in args:
            if word not in self.listed_choices.get(flag, ()):
                flag = word.partition("=")[0]
            elif words[-1] != flag:
                words.append(flag)
            words.append(word)
        return super().parse_known_args(words, namespace)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")


class _PrintAllHelp(Action):
    def __call__(self, parser: Any, *_: Any, **__: Any) -> NoReturn:
        print(parser.format_help(lists_all=True), end="")
        raise SystemExit(0)


class _PrintVersion(Action):
    """Prints the installed version. argparse's own action would look it up before every command."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, *_: Any, **__: Any) -> NoReturn:
        from importlib.metadata import PackageNotFoundError, version

        try:
            print(f"{PROGRAM} {version(PROGRAM)}")
        except PackageNotFoundError:
            print(f"{PROGRAM} (running from a source folder, not installed)")
        parser.exit()


def make_parser(loaded: Collection[str] = COMMANDS) -> Parser:
    """Return the parser of all commands. Only those in `loaded` are imported, and get their flags."""
    parser = Parser(
        prog=PROGRAM,
        description="Fine-tune wav2vec2 on long, timestamped Arabic recordings.",
        epilog=f"{PROGRAM} COMMAND --help describes a command and its flags.",
    )
    parser.add_argument(
        "--version", action=_PrintVersion, nargs=0, default=SUPPRESS, help="show the version and exit"
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True, prog=PROGRAM)
    for name, summary in COMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = subparsers.add_parser(name, help=summary, description=description, allow_abbrev=False)
        if name in loaded:
            _set_up(subparser, name, import_module(f"{__package__}.{name}").COMMAND)
    return parser


def _set_up(parser: Parser, name: str, command: Command) -> None:
    from klaam_pipeline.cli import flags  # it imports pydantic, which the list of commands does without

    parser.usage = f"%(prog)s {command.usage}"
    parser.examples = [f"{name} {example}" for example in command.examples]
    parser.describe_keys = command.describe_keys
    parser.set_defaults(command=command, parser=parser)
    if command.describe_keys:
        parser.add_argument(
            "--help_all", action=_PrintAllHelp, nargs=0, default=SUPPRESS, help="list every flag and exit"
        )
    elif command.takes_recipe_keys:
        parser.epilog = f"It also takes every flag of train; see {PROGRAM} train --help."
    parser.listed_choices = flags.listed_choices(command)
    flags.add_flags(parser, command)
