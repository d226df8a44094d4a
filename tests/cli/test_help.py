import re
import shlex
from dataclasses import fields
from importlib.metadata import version

import pytest

from klaam_pipeline.cli import main
from klaam_pipeline.cli.parser import make_parser
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.config.recipe import RECIPE_TYPES

COMMANDS = re.findall(r"^    (\w+)", make_parser().format_help(), re.MULTILINE)


@pytest.fixture
def printed_by(capsys):
    """Runs a command line that exits at once, and returns what it printed."""

    def run(*words):
        with pytest.raises(SystemExit) as stopped:
            main(words)
        assert stopped.value.code == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_help_starts_with_examples_that_parse(printed_by, command):
    heading, *examples = printed_by(command, "--help").split("\n\n")[0].splitlines()
    assert heading.startswith("example")
    assert examples
    for example in examples:
        _, *words = shlex.split(example)
        assert words[0] == command
        _, unparsed = make_parser().parse_known_args(words)
        if command == "train":
            corpus = [] if "--dataset_name" in unparsed else ["--dataset_name=x"]
            assert "dataset_name" in load_recipe(None, [*corpus, *unparsed]).given
        else:
            assert not unparsed


def test_the_help_of_train_lists_every_key_once(printed_by):
    listed = re.findall(r"^  --(\w+)", printed_by("train", "--help_all"), re.MULTILINE)
    corpus_options = [field.name for field in fields(CorpusOptions)]
    for key in [*RECIPE_TYPES, *corpus_options, "learning_rate", "max_steps", "output_dir"]:
        assert listed.count(key) == 1, key


def test_the_short_help_of_train_has_twenty_flags(printed_by):
    listed = re.findall(r"^  --(\w+)", printed_by("train", "--help"), re.MULTILINE)
    assert len(set(listed) - {"help_all"}) == 20
    assert {"dataset_name", "output_dir", "probabilities"} <= set(listed)


@pytest.mark.parametrize(
    ("command", "choices"),
    [
        ("train", "--mix_by {clips,seconds}"),
        ("train", "--eval_strategy {no,steps,epoch}"),
        ("prepare", "--script {auto,buckwalter,native}"),
        ("transcribe", "--dtype {auto,float32,bfloat16,float16}"),
        ("lm", "--normalization {default,diacritized,folded,spoken,written,none}"),
    ],
)
def test_help_lists_choices(printed_by, command, choices):
    assert choices in printed_by(command, "--help_all" if command == "train" else "--help")


def test_version(printed_by):
    assert printed_by("--version") == f"klaam-pipeline {version('klaam-pipeline')}\n"


@pytest.mark.parametrize("words", ["score --hypothesis h --reference r", "align a.wav a.txt --model m"])
def test_score_and_align_take_an_encoding(words):
    assert make_parser().parse_args(words.split()).encoding is None
    assert make_parser().parse_args([*words.split(), "--encoding=cp720"]).encoding == "cp720"
