import ast
from pathlib import Path

import pytest
import transformers
from transformers import Trainer, TrainingArguments

import klaam_pipeline
from klaam_pipeline import InputError
from klaam_pipeline.training import trainer_internals
from klaam_pipeline.training.trainer_internals import REQUIRED_METHODS, use_one_gpu
from tests.training.running import train

INTERNALS_FILE = Path(trainer_internals.__file__)


def private_names_in(file):
    """Return the private attributes that a file uses, and the private functions that it defines."""
    names = set()
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Attribute):
            names.add(node.attr)
        elif isinstance(node, ast.FunctionDef):
            names.add(node.name)
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


@pytest.mark.parametrize("name", REQUIRED_METHODS)
def test_a_missing_trainer_method_stops_training_at_the_start(tiny_recipe, tmp_path, monkeypatch, name):
    monkeypatch.delattr(Trainer, name)
    with pytest.raises(InputError) as refusal:
        train(tiny_recipe, tmp_path / "run")
    assert f"transformers {transformers.__version__}: has no Trainer.{name}," in str(refusal.value)
    assert "versions 5.17 to 5.27 work" in str(refusal.value)
    assert not (tmp_path / "run").exists()


def test_only_trainer_internals_uses_private_names_of_trainer():
    private_to_trainer = private_names_in(Path(transformers.trainer.__file__))
    private_to_trainer |= private_names_in(Path(transformers.training_args.__file__))
    assert private_names_in(INTERNALS_FILE) & private_to_trainer <= {*REQUIRED_METHODS, "_n_gpu"}

    for file in Path(klaam_pipeline.__file__).parent.rglob("*.py"):
        source = file.read_text(encoding="utf-8")
        handles_a_trainer = any(
            name in source for name in ("SpeechTrainer", "TrainerWithHooks", "TrainerCallback")
        )
        if file != INTERNALS_FILE and (handles_a_trainer or file.name == "arguments.py"):
            assert not private_names_in(file) & private_to_trainer, file


def test_use_one_gpu_changes_the_count_that_trainer_reads(tmp_path):
    args = TrainingArguments(tmp_path, use_cpu=True)
    use_one_gpu(args)
    assert args.n_gpu == 1

    del args._n_gpu
    with pytest.raises(InputError, match=r"has no TrainingArguments\._n_gpu"):
        use_one_gpu(args)
