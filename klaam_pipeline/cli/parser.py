"""The commands and their flags."""

from argparse import ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Collection
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn, get_args

from klaam_pipeline.cli import commands
from klaam_pipeline.config.options import DTYPES, CorpusOptions, DecodingOptions
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.errors import InputError

_DEFAULT = "default: %(default)s"
_TRAIN_FLAGS = "It also takes the flags of train."
_CORPUS = "a corpus's folder, one transcript file, a prepared folder, or a Hub id"
_WEIGHTS = ("lm_weight", "word_bonus", "unknown_penalty")


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help")


def make_parser() -> ArgumentParser:
    parser = _Parser(
        prog="klaam-pipeline", description="Fine-tune wav2vec2 on long, timestamped Arabic recordings."
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add(command: Callable[[Namespace], None], summary: str, epilog: str | None = None) -> ArgumentParser:
        own = subparsers.add_parser(
            command.__name__,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=epilog,
            allow_abbrev=False,
            formatter_class=RawDescriptionHelpFormatter,
        )
        own.set_defaults(command=command, parser=own)
        return own

    _demo(add(commands.demo, "run the whole job on a small synthetic corpus", _TRAIN_FLAGS))
    _prepare(add(commands.prepare, "cut a corpus into 16 kHz clips"))
    _plan(add(commands.plan, "show what training would see", _TRAIN_FLAGS))
    _recipe(add(commands.train, "fine-tune a model", _describe_keys()))
    _evaluate(add(commands.evaluate, "score a model on a corpus"))
    _score(add(commands.score, "score a file of hypotheses against references"))
    _transcribe(add(commands.transcribe, "turn audio of any length into text or subtitles"))
    _align(add(commands.align, "find the times of a known transcript's words"))
    _lm(add(commands.lm, "build an n-gram language model"))
    _tune(add(commands.tune, "find a language model's weights, and save them with the model"))
    _push(add(commands.push, "upload a prepared dataset or a trained model to the Hub"))
    report = add(commands.report, "write a folder's report.html again")
    report.add_argument("folder", type=Path, help="what prepare, train or evaluate wrote")
    return parser


def _demo(parser: ArgumentParser) -> None:
    parser.add_argument("--output_dir", type=Path, default=Path("runs/demo"), help=_DEFAULT)
    parser.set_defaults(recipe=None)


def _prepare(parser: ArgumentParser) -> None:
    parser.add_argument("source", help="a corpus's folder, one transcript file, or a Hub id")
    parser.add_argument("--output_dir", required=True, help="a new or empty folder, or one prepared before")
    parser.add_argument("--split", help="the one split to prepare; by default all")
    parser.add_argument("--min_seconds", type=float, help="default: 0.3")
    parser.add_argument("--max_seconds", type=float, help="default: 20")
    parser.add_argument("--num_workers", type=int, help="default: one a core")
    parser.add_argument("--strict", action="store_true", help="exit with 2 if any row is rejected")
    parser.add_argument("--align_model", help="a CTC model that splits long segments, and scores every clip")
    parser.add_argument("--min_align_score", type=float, default=0.0, help="reject clips that score less")
    parser.add_argument("--dtype", choices=DTYPES, help="the precision of --align_model; default: float32")
    _add_options(parser, CorpusOptions, "reading the corpus")


def _recipe(parser: ArgumentParser) -> None:
    parser.add_argument("--recipe", help="a YAML or JSON file of settings, which flags override")


def _plan(parser: ArgumentParser) -> None:
    _recipe(parser)
    parser.add_argument("--world_size", type=int, default=1, help=f"the number of GPUs; {_DEFAULT}")
    parser.add_argument("--json", action="store_true", help="print JSON, with shares as fractions")


def _evaluate(parser: ArgumentParser) -> None:
    parser.add_argument("--output_dir", type=Path, required=True, help="for the metrics and the report")
    _model_and_corpus(parser, without=())


def _tune(parser: ArgumentParser) -> None:
    parser.add_argument("--lm", required=True, help="an ARPA file")
    _model_and_corpus(parser, without=("lm", *_WEIGHTS))
    parser.set_defaults(beam_size=25)


def _model_and_corpus(parser: ArgumentParser, without: Collection[str]) -> None:
    parser.add_argument("source", help=_CORPUS)
    parser.add_argument("--split", help="default: dev, or the only one")
    parser.add_argument("--cache_dir", help="where corpus files are prepared; by default below HF_HOME")
    _rules(parser, "the model's own")
    _model(parser, without=("window_seconds", *without))
    parser.set_defaults(dtype="float32")  # so that a score depends neither on the hardware nor on batching
    _add_options(parser, CorpusOptions, "reading the corpus")


def _score(parser: ArgumentParser) -> None:
    parser.add_argument("--hypothesis", type=Path, required=True, help="Kaldi text, JSON lines, CTM or STM")
    parser.add_argument(
        "--reference",
        type=Path,
        required=True,
        nargs="+",
        action="extend",
        help="one file for each annotator",
    )
    parser.add_argument("--compare", type=Path, help="another system's hypotheses, for a paired test")
    _rules(parser, "default")
    _script(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, with rates as fractions")


def _transcribe(parser: ArgumentParser) -> None:
    parser.add_argument("audio", type=Path, nargs="+", help="files, and folders of them")
    _output(parser, ["txt", "srt", "vtt", "ctm", "json"])
    _model(parser, without=())


def _align(parser: ArgumentParser) -> None:
    parser.add_argument("audio", type=Path, help="one recording")
    parser.add_argument("text", type=Path, help="its transcript: plain text, or subtitles with any times")
    _output(parser, ["jsonl", "ctm", "srt", "vtt"])
    parser.add_argument("--max_seconds", type=float, default=20.0, help=f"of one utterance; {_DEFAULT}")
    _script(parser)
    _model(parser, without=("lm", "beam_size", *_WEIGHTS))


def _lm(parser: ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", help=f"each a text file with a sentence a line, a run, {_CORPUS}"
    )
    parser.add_argument("--output", type=Path, required=True, help="an .arpa or .arpa.gz file")
    parser.add_argument("--order", type=int, default=4, help=f"2 to 6; {_DEFAULT}")
    parser.add_argument("--split", default="train", help=f"of each corpus; {_DEFAULT}")
    parser.add_argument("--normalization", default="default", help=f"the model's text profile; {_DEFAULT}")
    _add_options(parser, CorpusOptions, "reading a corpus")


def _push(parser: ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, help="what prepare or train wrote")
    parser.add_argument("repo_id", help="owner/name")
    parser.add_argument(
        "--public", action="store_true", help="private by default: most corpora may not be shared"
    )
    parser.add_argument("--license", help="the Hub's name for it, such as cc-by-4.0")
    parser.add_argument("--dry_run", action="store_true", help="show what would be sent, and send nothing")


def _model(parser: ArgumentParser, without: Collection[str]) -> None:
    parser.add_argument("--model", required=True, help="a CTC model's folder or Hub id")
    _add_options(parser, DecodingOptions, "decoding", without)


def _output(parser: ArgumentParser, formats: list[str]) -> None:
    parser.add_argument("--format", choices=formats, default=formats[0], help=_DEFAULT)
    parser.add_argument("--output_dir", type=Path, help="for a file a recording; by default standard output")


def _rules(parser: ArgumentParser, usual: str) -> None:
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--protocol", choices=["mgb2", "mgb3"], help="a challenge's official rules")
    either.add_argument(
        "--normalization", choices=["default", "diacritized", "folded", "none"], help=f"default: {usual}"
    )


def _script(parser: ArgumentParser) -> None:
    parser.add_argument("--script", choices=["auto", "buckwalter", "native"], default="auto", help=_DEFAULT)


def _add_options(parser: ArgumentParser, options: Any, title: str, without: Collection[str] = ()) -> None:
    group = parser.add_argument_group(title)
    for field in fields(options):
        if field.name in without:
            continue
        flag, kind, help = (
            f"--{field.name}",
            (get_args(field.type) or [field.type])[0],
            field.metadata["help"],
        )
        if kind is bool:
            group.add_argument(flag, action="store_true", default=field.default, help=help)
            group.add_argument(
                f"--no_{field.name}", action="store_false", default=field.default, dest=field.name
            )
        else:
            group.add_argument(flag, type=kind, default=field.default, metavar="X", help=help)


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
