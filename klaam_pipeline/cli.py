"""The command line: parses, calls and prints. Each command imports what it needs, so --help is instant."""

import argparse
import io
import json
import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import NoReturn, get_args

from klaam_pipeline.errors import InputError, suggestion
from klaam_pipeline.options import CorpusOptions
from klaam_pipeline.recipe.settings import DEFAULT_BATCH_SECONDS, Recipe

USER_MISTAKE = 2
INTERRUPTED = 130


def main(argv: Sequence[str] | None = None) -> int:
    words = [_with_underscores(word) for word in (sys.argv[1:] if argv is None else argv)]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # not every locale can write Arabic
    try:
        arguments, flags = _parser().parse_known_args(words)
        if flags and "recipe" not in arguments:
            known = [
                f"--{name}"
                for name in vars(arguments)
                if name not in ("command", "source", "folder", "repo_id")
            ]
            raise InputError(f"{flags[0]}: is not an argument of {words[0]}; {suggestion(flags[0], known)}")
        arguments.flags = flags
        _show_logs()
        arguments.command(arguments)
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


def _demo(arguments: argparse.Namespace) -> None:
    from klaam_pipeline.demo.run import run_demo

    print(run_demo(arguments.output_dir, arguments.flags))


def _prepare(arguments: argparse.Namespace) -> None:
    from klaam_pipeline.clips import build, store, summary

    options = CorpusOptions(**{field.name: getattr(arguments, field.name) for field in fields(CorpusOptions)})
    corpus = build.read_split(arguments.source, options, arguments.split)
    bounds = corpus.usual_bounds.overridden(arguments.min_seconds, arguments.max_seconds)
    folder = build.prepare(corpus, bounds, arguments.output_dir, num_workers=arguments.num_workers)
    print(summary.describe(folder))
    if arguments.strict and store.read_rejections(folder):
        raise InputError(
            f"{folder / store.REJECTED_NAME}: lists rejected rows; mend them, or leave out --strict"
        )


def _push(arguments: argparse.Namespace) -> None:
    from klaam_pipeline.hub.push import push

    print(push(arguments.folder, arguments.repo_id, arguments.public, arguments.license, arguments.dry_run))


def _plan(arguments: argparse.Namespace) -> None:
    from klaam_pipeline.planning.data import load_data
    from klaam_pipeline.planning.plan import make_schedule, summarize
    from klaam_pipeline.planning.selection import select_trainable, wav2vec2_frames
    from klaam_pipeline.recipe.loading import load_recipe

    recipe = load_recipe(arguments.recipe, arguments.flags)
    corpora, _ = select_trainable(load_data(recipe)[0], recipe, wav2vec2_frames)
    batch_seconds = recipe.batch_seconds
    if batch_seconds == "auto":
        batch_seconds = DEFAULT_BATCH_SECONDS
        print(f"Only train can find batch_seconds; this plan assumes {batch_seconds:g}", file=sys.stderr)
    schedule = make_schedule(recipe, corpora, arguments.world_size, batch_seconds)
    plan = summarize(schedule, corpora, arguments.world_size)
    print(json.dumps(asdict(plan), ensure_ascii=False, indent=2) if arguments.json else plan)


def _train(arguments: argparse.Namespace) -> None:
    from klaam_pipeline.recipe.loading import load_recipe

    recipe = load_recipe(arguments.recipe, arguments.flags)  # a typo is reported before torch loads
    from klaam_pipeline.training.run import run

    run(recipe)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")


def _parser() -> _Parser:
    parser = _Parser(
        prog="klaam-pipeline", description="Fine-tune wav2vec2 on long, timestamped Arabic recordings."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(command: object, name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        subparser = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=epilog,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        subparser.set_defaults(command=command)
        return subparser

    demo = add(
        _demo, "demo", "run the whole job on a small synthetic corpus", "It also takes the flags of train."
    )
    demo.add_argument("--output_dir", type=Path, default=Path("runs/demo"), help="default: %(default)s")
    demo.set_defaults(recipe=None)

    prepare = add(_prepare, "prepare", "cut a corpus into 16 kHz clips")
    prepare.add_argument("source", help="a corpus's folder, one transcript file, or a Hub id")
    prepare.add_argument("--output_dir", required=True, help="a new or empty folder, or one prepared before")
    prepare.add_argument("--split", help="the one split to prepare; by default all")
    prepare.add_argument("--min_seconds", type=float, help="default: 0.3")
    prepare.add_argument("--max_seconds", type=float, help="default: 20")
    prepare.add_argument("--num_workers", type=int, help="default: one a core")
    prepare.add_argument("--strict", action="store_true", help="exit with 2 if any row is rejected")

    for field in fields(CorpusOptions):
        kind = (get_args(field.type) or [field.type])[0]
        prepare.add_argument(
            f"--{field.name}", type=kind, default=field.default, metavar="X", help=field.metadata["help"]
        )

    plan = add(_plan, "plan", "show what training would see", "It also takes the flags of train.")
    train = add(_train, "train", "fine-tune a model", _describe_keys())
    for subparser in (plan, train):
        subparser.add_argument("--recipe", help="a YAML or JSON file of settings, which flags override")
    plan.add_argument("--world_size", type=int, default=1, help="the number of GPUs; default: %(default)s")
    plan.add_argument("--json", action="store_true", help="print JSON, with shares as fractions")

    push = add(_push, "push", "upload a prepared dataset or a trained model to the Hub")
    push.add_argument("folder", type=Path, help="what prepare or train wrote")
    push.add_argument("repo_id", help="owner/name")
    push.add_argument(
        "--public", action="store_true", help="private by default: most corpora may not be shared"
    )
    push.add_argument("--license", help="the Hub's name for it, such as cc-by-4.0")
    push.add_argument("--dry_run", action="store_true", help="show what would be sent, and send nothing")
    return parser


def _describe_keys() -> str:
    lines = ["recipe keys:"]
    for field in fields(Recipe):
        if field.metadata:
            default = "" if field.default is None else f" (default: {field.default})"
            lines.append(f"  --{field.name:27}{field.metadata['help']}{default}")
    lines.append(
        "\nEvery field of transformers.TrainingArguments is a key too: --output_dir, --max_steps, ..."
    )
    return "\n".join(lines)


def _with_underscores(word: str) -> str:
    name, equals, value = word.partition("=")
    return f"--{name[2:].replace('-', '_')}{equals}{value}" if word.startswith("--") else word


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from klaam_pipeline.terminal import printable

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(printable(prefix + record.getMessage()), file=sys.stderr)


def _show_logs() -> None:
    logger = logging.getLogger("klaam_pipeline")
    logger.handlers = [_LogHandler()]
    # Every rank reads the same data, so the first speaks for all.
    logger.setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)
