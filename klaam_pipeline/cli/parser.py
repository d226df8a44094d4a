"""The commands and their flags."""

from argparse import SUPPRESS, ArgumentParser
from collections.abc import Collection, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from klaam_pipeline.cli import commands
from klaam_pipeline.cli.help import PROGRAM, Parser, PrintVersion, add_setting_flags
from klaam_pipeline.config.options import (
    AUDIO_TRACK_HELP,
    DTYPES,
    ENCODING_HELP,
    MIN_SPOKEN_SCORE,
    SCRIPTS,
    CorpusOptions,
    DecodingOptions,
)
from klaam_pipeline.config.recipe import (
    GROUP_BY_HELP,
    NORMALIZATIONS,
    OVERWRITE_HELP,
    PROTOCOLS,
    TASKS,
    WHERE_HELP,
)

if TYPE_CHECKING:
    from argparse import _ArgumentGroup, _SubParsersAction

Subparsers: TypeAlias = "_SubParsersAction[Parser]"
Group: TypeAlias = "_ArgumentGroup"

_DEFAULT = "(default: %(default)s)"
_TRAIN_FLAGS = f"It also takes every flag of train; see {PROGRAM} train --help."
_CORPUS = "a corpus folder, one transcript file, a prepared folder, or a Hub dataset id"
_INPUT_AND_OUTPUT = "input and output"
_LM_WEIGHTS = ("lm_weight", "word_bonus", "unknown_penalty")
_NORMALIZATIONS = (*NORMALIZATIONS, "none")


def make_parser() -> ArgumentParser:
    """Return the parser of all commands. It leaves the recipe keys of train, plan and demo unparsed."""
    parser = Parser(
        prog=PROGRAM,
        description="Fine-tune wav2vec2 on long, timestamped Arabic recordings.",
        epilog=f"{PROGRAM} COMMAND --help describes a command and its flags.",
        examples=[
            "demo",
            "train --dataset_name corpora/mgb3 --output_dir runs/mgb3",
            "transcribe episode.mp3 --model runs/mgb3 --format srt",
        ],
    )
    parser.add_argument(
        "--version", action=PrintVersion, nargs=0, default=SUPPRESS, help="show the version and exit"
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True, prog=PROGRAM)
    _add_demo(subparsers)
    _add_prepare(subparsers)
    _add_plan(subparsers)
    _add_train(subparsers)
    _add_evaluate(subparsers)
    _add_score(subparsers)
    _add_compare(subparsers)
    _add_transcribe(subparsers)
    _add_label(subparsers)
    _add_classify(subparsers)
    _add_align(subparsers)
    _add_lm(subparsers)
    _add_tune(subparsers)
    _add_push(subparsers)
    _add_report(subparsers)
    _add_cache(subparsers)
    return parser


def _add_command(
    subparsers: Subparsers,
    name: str,
    summary: str,
    *,
    usage: str,
    examples: Sequence[str],
    epilog: str | None = None,
) -> ArgumentParser:
    """Add a command that runs the function of the same name in `commands`, and return its parser."""
    parser = subparsers.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        usage=f"%(prog)s {usage}",
        examples=[f"{name} {example}" for example in examples],
        lists_recipe_keys=name == "train",
        epilog=epilog,
        allow_abbrev=False,
    )
    parser.set_defaults(command=getattr(commands, name), parser=parser)
    return parser


def _add_demo(subparsers: Subparsers) -> None:
    parser = _add_command(
        subparsers,
        "demo",
        "fine-tune a model on a small synthetic corpus, and show it before and after",
        usage="[options]",
        examples=["--output_dir runs/demo"],
        epilog=_TRAIN_FLAGS,
    )
    parser.add_argument_group("output").add_argument(
        "--output_dir",
        type=Path,
        default=Path("runs/demo"),
        metavar="DIR",
        help=f"the folder for the model and its report {_DEFAULT}",
    )
    parser.set_defaults(takes_recipe_keys=True)


def _add_prepare(subparsers: Subparsers) -> None:
    parser = _add_command(
        subparsers,
        "prepare",
        "cut a corpus into a dataset of 16 kHz clips",
        usage="source --output_dir DIR [options]",
        examples=[
            "corpora/mgb3 --output_dir prepared/mgb3",
            "clips.csv --text_column sentence --dev_share 0.1 --output_dir prepared/clips",
        ],
    )
    files = parser.add_argument_group(_INPUT_AND_OUTPUT)
    files.add_argument("source", help="a corpus folder, one transcript file, or a Hub dataset id")
    files.add_argument("--output_dir", required=True, metavar="DIR", help="the folder for the clips")
    files.add_argument("--split", metavar="NAME", help="prepare only this split; by default all")
    _add_overwrite_flag(files, ", and clips whose audio the corpus now lacks")
    _add_group_by_flag(files, "the columns to show the hours of; by default those that hold categories")

    cutting = parser.add_argument_group("cutting clips")
    cutting.add_argument(
        "--min_seconds",
        type=float,
        metavar="NUMBER",
        help="the minimum duration of a training clip (default: 0.3)",
    )
    cutting.add_argument(
        "--max_seconds",
        type=float,
        metavar="NUMBER",
        help="the maximum duration of a training clip (default: 20)",
    )
    cutting.add_argument(
        "--num_workers",
        type=int,
        metavar="N",
        help="the number of processes; by default one for each CPU core",
    )
    cutting.add_argument("--strict", action="store_true", help="exit with code 2 if any row is rejected")

    alignment = parser.add_argument_group("forced alignment")
    alignment.add_argument(
        "--align_model",
        metavar="MODEL",
        help="a CTC model that splits long segments between words, and gives every clip an alignment score",
    )
    alignment.add_argument(
        "--min_align_score",
        type=float,
        default=0.0,
        metavar="NUMBER",
        help="reject clips with a lower alignment score, from 0 to 1",
    )
    alignment.add_argument(
        "--dtype", choices=DTYPES, help="the precision of --align_model (default: float32)"
    )
    add_setting_flags(parser, fields(CorpusOptions))


def _add_plan(subparsers: Subparsers) -> None:
    parser = _add_command(
        subparsers,
        "plan",
        "show the corpus shares, batches and steps of a run, without training",
        usage="(--recipe FILE | --dataset_name PATH) [options]",
        examples=["--recipe recipe.yaml --world_size 8"],
        epilog=_TRAIN_FLAGS,
    )
    _add_recipe_flag(parser)
    planning = parser.add_argument_group("planning")
    planning.add_argument(
        "--world_size", type=int, default=1, metavar="N", help=f"the number of GPUs to plan for {_DEFAULT}"
    )
    planning.add_argument("--json", action="store_true", help="print JSON, with shares as fractions")


def _add_train(subparsers: Subparsers) -> None:
    parser = _add_command(
        subparsers,
        "train",
        "fine-tune a speech recognition model, or a dialect classifier",
        usage="(--recipe FILE | --dataset_name PATH) --output_dir DIR [options]",
        examples=[
            "--dataset_name corpora/mgb3 --output_dir runs/mgb3 --max_steps 5000",
            "--dataset_name clips.csv --dev_share 0.1 --model facebook/mms-1b-all --output_dir runs/clips",
            "--task classification --dataset_name corpora/adi5 --output_dir runs/adi5",
            "--recipe recipe.yaml --learning_rate 1e-4",
        ],
    )
    _add_recipe_flag(parser)


def _add_evaluate(subparsers: Subparsers) -> None:
    parser = _add_command(
        subparsers,
        "evaluate",
        "measure a model's word and character error rates (WER, CER), or a classifier's accuracy",
        usage="(source --model MODEL | --recipe FILE) --output_dir DIR [options]",
        examples=[
            "corpora/mgb3 --model runs/mgb3 --split dev --output_dir scores",
            "--recipe runs/sada/recipe.yaml --group_by dialect gender --output_dir scores",
        ],
    )
    files = parser.add_argument_group(_INPUT_AND_OUTPUT)
    files.add_argument(
        "--output_dir",
        type=Path,
        required=True,
        metavar="DIR",
        help="the folder for the metrics, hypotheses and report",
    )
    files.add_argument("source", nargs="?", help=_CORPUS)
    files.add_argument("--model", help="a CTC model, Whisper or a classifier, as a folder or a Hub id")
    files.add_argument(
        "--recipe",
        metavar="FILE",
        help="a recipe or a run whose evaluation to repeat, by default of its model",
    )
    files.add_argument(
        "--data_root", metavar="DIR", help="the folder that the recipe's corpus paths start from"
    )
    _add_group_by_flag(files, GROUP_BY_HELP)
    _add_no_lm_flag(files)
    _add_evaluation_flags(parser, files, without=())


def _add_score(subparsers: Subparsers) -> None:
    parser = _add_command(
        subparsers,
        "score",
        "compute WER and CER, or a classifier's accuracy, from files of hypotheses and references",
        usage="--hypothesis FILE --reference FILE [FILE ...] [options]",
        examples=[
            "--hypothesis system.txt --reference dev.txt",
            "--hypothesis old.ctm --compare new.ctm --reference dev.stm",
            "--task classification --hypothesis scores.csv --labels classes.txt --reference utt2lang",
        ],
    )
    files = parser.add_argument_group(_INPUT_AND_OUTPUT)
    files.add_argument(
        "--hypothesis",
        type=Path,
        required=True,
        metavar="FILE",
        help="the system's transcripts: Kaldi text, JSON lines, CSV, trn, CTM, subtitles or bare sentences",
    )
    files.add_argument(
        "--reference",
        type=Path,
        required=True,
        nargs="+",
        action="extend",
        metavar="FILE",
        help="the correct transcripts, in one file for each annotator, or a corpus",
    )
    files.add_argument(
        "--compare",
        type=Path,
        metavar="FILE",
        help="a second system's hypotheses, for a paired significance test",
    )
    files.add_argument(
        "--hypothesis_column", metavar="NAME", help="the column of hypotheses; by default pred_text, or text"
    )
    files.add_argument("--reference_column", metavar="NAME", help="the column of references; by default text")
    files.add_argument(
        "--split", metavar="NAME", help="the split of a corpus; by default dev, or the only one"
    )
    files.add_argument("--json", action="store_true", help="print JSON, with rates as fractions")
    _add_group_by_flag(files, GROUP_BY_HELP)
    labels = parser.add_argument_group("classification")
    labels.add_argument(
        "--task", choices=TASKS, default=TASKS[0], help=f"whether the files hold text or labels {_DEFAULT}"
    )
    labels.add_argument(
        "--labels", type=Path, metavar="FILE", help="the classes of a hypothesis's scores, one on each line"
    )
    _add_scoring_flags(parser, default_normalization="default")
    _add_text_flags(parser)


def _add_compare(subparsers: Subparsers) -> None:
    parser = _add_command(
        subparsers,
        "compare",
        "show two or more systems side by side, with paired intervals against the first",
        usage="system system [system ...] [options]",
        examples=[
            "runs/a runs/b --group_by dialect --output_dir comparison",
            "old.txt new.txt --reference dev.txt",
        ],
    )
    files = parser.add_argument_group(_INPUT_AND_OUTPUT)
    files.add_argument(
        "systems", type=Path, nargs="+", help="runs, output folders of evaluate, or files of hypotheses"
    )
    files.add_argument(
        "--reference", type=Path, metavar="FILE", help="the references, for files that lack them"
    )
    files.add_argument("--json", action="store_true", help="print JSON, with rates as fractions")
    files.add_argument(
        "--output_dir", type=Path, metavar="DIR", help="write that JSON and a report.html here"
    )
    _add_overwrite_flag(files)
    _add_group_by_flag(files, GROUP_BY_HELP)
    _add_scoring_flags(parser, default_normalization="the one that the folders were scored with")


def _add_transcribe(subparsers: Subparsers) -> None:
    parser = _add_command(
        subparsers,
        "transcribe",
        "turn audio of any length into text or subtitles",
        usage="audio [audio ...] --model MODEL [options]",
        examples=[
            "episode.mp3 --model runs/mgb3",
            "archive/ --model runs/mgb3 --format srt --output_dir subtitles",
        ],
    )
    files = parser.add_argument_group(_INPUT_AND_OUTPUT)
    files.add_argument("audio", type=Path, nargs="+", help="audio files, or folders of them")
    _add_model_flag(files)
    _add_no_lm_flag(files)
    _add_output_flags(files, formats=["txt", "srt", "vtt", "ctm", "json"])
    _add_decoding_flags(parser, without=())


def _add_label(subparsers: Subparsers) -> None:
    parser = _add_command(
        subparsers,
        "label",
        "turn untranscribed audio into a corpus of model-labelled clips (pseudo-labels)",
        usage="audio [audio ...] --model MODEL --output_dir DIR [options]",
        examples=[
            "archive/ --model runs/mgb5 --lm arabic.arpa.gz --dev corpora/mgb5 --output_dir corpora/archive",
            "archive/ --model openai/whisper-large-v3-turbo --check_model runs/mgb5 --output_dir labels",
        ],
    )
    files = parser.add_argument_group(_INPUT_AND_OUTPUT)
    files.add_argument("audio", type=Path, nargs="+", help="audio files, or folders of them")
    files.add_argument(
        "--model", required=True, help="the teacher: a CTC model or Whisper, as a folder or a Hub id"
    )
    files.add_argument(
        "--output_dir",
        type=Path,
        required=True,
        metavar="DIR",
        help="a new folder, or an earlier one to complete",
    )
    _add_no_lm_flag(files)
    _add_overwrite_flag(files, ", and labels that have other settings")
    files.add_argument("--strict", action="store_true", help="exit with code 2 if a recording is corrupt")
    files.add_argument("--audio_track", type=int, metavar="N", help=AUDIO_TRACK_HELP)

    clips = parser.add_argument_group("clips")
    clips.add_argument(
        "--min_seconds", type=float, default=0.3, metavar="NUMBER", help=f"the shortest {_DEFAULT}"
    )
    clips.add_argument(
        "--max_seconds", type=float, default=20.0, metavar="NUMBER", help=f"the longest {_DEFAULT}"
    )
    clips.add_argument(
        "--check_model", metavar="MODEL", help="a second model, whose CER from the teacher is kept"
    )
    clips.add_argument(
        "--dev",
        metavar="CORPUS",
        help="a transcribed corpus, whose dev split suggests a threshold; it is excluded",
    )
    clips.add_argument(
        "--exclude", action="append", metavar="CORPUS", help="leave out this corpus's dev and test recordings"
    )
    clips.add_argument(
        "--cache_dir", metavar="DIR", help="the folder for --dev's clips; by default under HF_HOME"
    )
    _add_decoding_flags(parser, without=("vad",))


def _add_classify(subparsers: Subparsers) -> None:
    parser = _add_command(
        subparsers,
        "classify",
        "identify the dialect of audio of any length, or give it any other classifier's label",
        usage="audio [audio ...] --model MODEL [options]",
        examples=["episode.mp3 --model runs/adi5", "archive/ --model runs/adi5 --output dialects.jsonl"],
    )
    files = parser.add_argument_group(_INPUT_AND_OUTPUT)
    files.add_argument(
        "audio", type=Path, nargs="+", help="audio files, folders of them, or prepared folders"
    )
    files.add_argument("--model", required=True, help="an audio classifier: a folder or a Hub id")
    files.add_argument("--json", action="store_true", help="print JSON lines, with each class's probability")
    files.add_argument(
        "--output",
        type=Path,
        metavar="FILE",
        help="write those JSON lines here, for --metadata_file or score",
    )
    _add_overwrite_flag(files)
    files.add_argument("--audio_track", type=int, metavar="N", help=AUDIO_TRACK_HELP)
    files.add_argument(
        "--window_seconds",
        type=float,
        metavar="NUMBER",
        help="the length of the windows that long audio is scored in; by default the model's crop_seconds",
    )
    _add_decoding_flags(
        parser, without=("lm", "beam_size", "target_lang", "window_seconds", "vad", *_LM_WEIGHTS)
    )


def _add_align(subparsers: Subparsers) -> None:
    parser = _add_command(
        subparsers,
        "align",
        "find word timestamps for a known transcript (forced alignment)",
        usage="audio text --model MODEL [options]",
        examples=["lecture.mp3 lecture.txt --model runs/mgb3 --output_dir corpora/lectures"],
    )
    files = parser.add_argument_group(_INPUT_AND_OUTPUT)
    files.add_argument("audio", type=Path, help="one recording")
    files.add_argument(
        "text", type=Path, help="its transcript: plain text, or subtitles whose times are ignored"
    )
    _add_model_flag(files)
    _add_output_flags(files, formats=["jsonl", "ctm", "srt", "vtt"])
    files.add_argument(
        "--max_seconds",
        type=float,
        default=20.0,
        metavar="NUMBER",
        help=f"the maximum duration of one utterance in the output {_DEFAULT}",
    )
    files.add_argument(
        "--min_align_score",
        type=float,
        default=MIN_SPOKEN_SCORE,
        metavar="NUMBER",
        help=f"mark an utterance with a lower score as never spoken, so that it is no clip {_DEFAULT}",
    )
    _add_text_flags(parser)
    _add_decoding_flags(parser, without=("lm", "beam_size", "vad", *_LM_WEIGHTS))
    parser.set_defaults(lm=False)  # aligning needs no language model, so the model's own is not loaded


def _add_lm(subparsers: Subparsers) -> None:
    parser = _add_command(
        subparsers,
        "lm",
        "build an n-gram language model in ARPA format",
        usage="sources [sources ...] --output FILE [options]",
        examples=["corpora/mgb3 news.txt --output arabic.arpa.gz"],
    )
    files = parser.add_argument_group(_INPUT_AND_OUTPUT)
    files.add_argument(
        "sources", nargs="+", help=f"each is a text file with one sentence on each line, a run, {_CORPUS}"
    )
    files.add_argument(
        "--output", type=Path, required=True, metavar="FILE", help="the .arpa or .arpa.gz file to write"
    )
    _add_overwrite_flag(files)
    files.add_argument(
        "--split", default="train", metavar="NAME", help=f"the split of each corpus {_DEFAULT}"
    )
    _add_where_flag(files)

    model = parser.add_argument_group("language model")
    model.add_argument(
        "--order", type=int, default=4, metavar="N", help=f"the n-gram order, 2 to 6 {_DEFAULT}"
    )
    model.add_argument(
        "--normalization",
        choices=_NORMALIZATIONS,
        help="the text normalisation, which must be the speech model's; by default that of a run among the "
        "sources, or else spoken",
    )
    model.add_argument(
        "--no_prune",
        action="store_false",
        dest="prune",
        help="keep the long n-grams that occur once, which makes the file about three times as large",
    )
    add_setting_flags(parser, fields(CorpusOptions))


def _add_tune(subparsers: Subparsers) -> None:
    parser = _add_command(
        subparsers,
        "tune",
        "find the best language model weights on a dev split, and save them with the model",
        usage="source --model MODEL [options]",
        examples=["corpora/mgb3 --model runs/mgb3 --lm arabic.arpa.gz"],
    )
    files = parser.add_argument_group("input")
    files.add_argument("--lm", metavar="FILE", help="an ARPA language model; by default the model's own")
    files.add_argument("source", help=_CORPUS)
    _add_model_flag(files)
    _add_evaluation_flags(parser, files, without=("lm", *_LM_WEIGHTS))
    parser.set_defaults(beam_size=25)


def _add_push(subparsers: Subparsers) -> None:
    parser = _add_command(
        subparsers,
        "push",
        "upload a prepared dataset or a trained model to the Hugging Face Hub",
        usage="folder repo_id [options]",
        examples=[
            "runs/mgb3 me/xls-r-egyptian --license apache-2.0",
            "prepared/mgb3 me/mgb3-clips --dry_run",
        ],
    )
    upload = parser.add_argument_group("upload")
    upload.add_argument("folder", type=Path, help="the output folder of prepare or train")
    upload.add_argument("repo_id", help="the repository, as owner/name")
    upload.add_argument(
        "--repo_type", choices=("model", "dataset"), help="what to push, from a folder that holds both"
    )
    upload.add_argument(
        "--public",
        action="store_true",
        help="make the repository public; it is private by default, as most corpora may not be shared",
    )
    upload.add_argument(
        "--with_lm",
        action="store_true",
        help="let a public repository hold the model's language model, whose n-grams are the corpus's text",
    )
    upload.add_argument("--license", metavar="NAME", help="the Hub's name for the licence, such as cc-by-4.0")
    upload.add_argument(
        "--hub_revision",
        "--revision",
        metavar="BRANCH",
        help="the branch to push to, which is created if need be; by default main",
    )
    upload.add_argument(
        "--dry_run", action="store_true", help="show what would be uploaded, and upload nothing"
    )


def _add_cache(subparsers: Subparsers) -> None:
    parser = _add_command(
        subparsers,
        "cache",
        "list the cached folders with their size and last use, and remove some",
        usage="[options]",
        examples=["--json", "--remove mgb3-0123456789abcdef", "--unused_days 30"],
    )
    listing = parser.add_argument_group("listing")
    listing.add_argument("--cache_dir", metavar="DIR", help="the cache; by default under HF_HOME")
    listing.add_argument("--json", action="store_true", help="print JSON instead of a table")
    removal = parser.add_argument_group("removal (a folder that is in use always stays)")
    removal.add_argument("--remove", nargs="+", metavar="NAME", help="remove these folders")
    removal.add_argument(
        "--unused_days", type=float, metavar="N", help="remove the folders not used for N days"
    )
    removal.add_argument("--remove_all", action="store_true", help="remove every folder")


def _add_report(subparsers: Subparsers) -> None:
    parser = _add_command(
        subparsers, "report", "rebuild a folder's report.html", usage="folder", examples=["runs/mgb3"]
    )
    files = parser.add_argument_group("input")
    files.add_argument("folder", type=Path, help="the output folder of prepare, label, train or evaluate")
    _add_overwrite_flag(files)


def _add_recipe_flag(parser: ArgumentParser) -> None:
    parser.add_argument_group("recipe").add_argument(
        "--recipe", metavar="FILE", help="a YAML or JSON file of settings; flags override it"
    )
    parser.set_defaults(takes_recipe_keys=True)


def _add_evaluation_flags(parser: ArgumentParser, files: Group, without: Collection[str]) -> None:
    """Add the flags for running a model over a corpus and scoring it."""
    _add_where_flag(files)
    _add_overwrite_flag(files)
    files.add_argument("--split", metavar="NAME", help="the split to score; by default dev, or the only one")
    files.add_argument(
        "--include_trained", action="store_true", help="also use the clips that the model was trained on"
    )
    files.add_argument(
        "--cache_dir", metavar="DIR", help="the folder for prepared clips; by default under HF_HOME"
    )
    _add_scoring_flags(parser, default_normalization="the one that the model was trained with")
    _add_decoding_flags(parser, without=("window_seconds", "vad", *without))
    parser.set_defaults(dtype="float32")  # so that a score depends neither on the hardware nor on batching
    add_setting_flags(parser, fields(CorpusOptions))


def _add_overwrite_flag(group: Group, more: str = "") -> None:
    group.add_argument("--overwrite", action="store_true", help=OVERWRITE_HELP + more)


def _add_where_flag(group: Group) -> None:
    group.add_argument("--where", action="append", metavar="CONDITION", help=WHERE_HELP)


def _add_group_by_flag(group: Group, description: str) -> None:
    group.add_argument("--group_by", nargs="+", action="extend", metavar="COLUMN", help=description)


def _add_model_flag(group: Group) -> None:
    group.add_argument(
        "--model",
        required=True,
        help="a fine-tuned CTC model, or to transcribe also Whisper: a folder or a Hub id",
    )


def _add_no_lm_flag(group: Group) -> None:
    group.add_argument(
        "--no_lm",
        action="store_const",
        const=False,
        dest="lm",
        help="decode greedily, though the model has a language model of its own",
    )


def _add_decoding_flags(parser: ArgumentParser, without: Collection[str]) -> None:
    add_setting_flags(parser, [field for field in fields(DecodingOptions) if field.name not in without])


def _add_output_flags(group: Group, formats: list[str]) -> None:
    group.add_argument("--audio_track", type=int, metavar="N", help=AUDIO_TRACK_HELP)
    group.add_argument("--format", choices=formats, default=formats[0], help=f"the output format {_DEFAULT}")
    group.add_argument(
        "--output_dir",
        type=Path,
        metavar="DIR",
        help="write one file for each recording here; by default print to standard output",
    )
    _add_overwrite_flag(group)
    group.add_argument(
        "--ctm_channel",
        choices=("0", "1", "2", "A", "B"),
        help="the channel field of CTM output, as sclite finds it in the STM; MGB-2's is 0 (default: 1)",
    )


def _add_scoring_flags(parser: ArgumentParser, default_normalization: str) -> None:
    either = parser.add_argument_group("scoring rules (give at most one)").add_mutually_exclusive_group()
    either.add_argument("--protocol", choices=PROTOCOLS, help="score by a challenge's official rules")
    either.add_argument(
        "--normalization",
        choices=_NORMALIZATIONS,
        help=f"the text normalisation applied before scoring (default: {default_normalization})",
    )


def _add_text_flags(parser: ArgumentParser) -> None:
    text = parser.add_argument_group("reading transcripts")
    text.add_argument(
        "--script",
        choices=SCRIPTS,
        default="auto",
        help=f"whether transcripts are Buckwalter transliteration; auto decides for each file {_DEFAULT}",
    )
    text.add_argument("--encoding", metavar="NAME", help=ENCODING_HELP)
