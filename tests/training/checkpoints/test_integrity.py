import shutil
import sys

import pytest
import torch
import yaml

from klaam_pipeline import InputError
from klaam_pipeline.storage import outputs
from tests.making import run_process
from tests.training.running import SendSigterm, run_recipe, weights

FLAGS = ["--use_cpu", "--save_steps=1", "--save_total_limit=3"]


def zero_the_middle(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 20_000] = bytes(20_000)
    file.write_bytes(content)


@pytest.fixture(scope="module")
def runs(tiny_recipe, tmp_path_factory):
    root = tmp_path_factory.mktemp("integrity")
    run_recipe(tiny_recipe, root / "whole", *FLAGS)
    run_recipe(tiny_recipe, root / "stopped", *FLAGS, callbacks=[SendSigterm(2)])
    return root


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", zero_the_middle),
        ("optimizer.pt", zero_the_middle),
        ("trainer_state.json", lambda file: file.write_text("{")),
        ("config.json", lambda file: file.unlink()),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(
    runs, tiny_recipe, tmp_path, caplog, name, damage
):
    folder = shutil.copytree(runs / "stopped", tmp_path / "run")
    damage(max(folder.glob("checkpoint-*")) / name)
    run_recipe(tiny_recipe, folder, *FLAGS)
    assert name in caplog.text
    torch.testing.assert_close(weights(folder), weights(runs / "whole"), rtol=0, atol=0)


def test_a_run_without_a_sound_checkpoint_is_refused(runs, tiny_recipe, tmp_path):
    folder = shutil.copytree(runs / "stopped", tmp_path / "run")
    for file in folder.glob("checkpoint-*/model.safetensors"):
        zero_the_middle(file)
    with pytest.raises(InputError, match="no earlier checkpoint is sound"):
        run_recipe(tiny_recipe, folder, *FLAGS)


def test_weights_are_as_readable_as_the_other_files(runs):
    modes = {file.stat().st_mode for file in (runs / "whole").rglob("*.safetensors")}
    assert modes == {(runs / "whole/config.json").stat().st_mode}


def test_overwriting_leaves_no_adapter_and_no_relative_path(runs, tiny_recipe, tmp_path, monkeypatch):
    shutil.copytree(runs / "whole", tmp_path / "run")
    adapter = tmp_path / "run/adapter.ara.safetensors"
    outputs.write_text(adapter, "old")
    monkeypatch.chdir(tmp_path)
    run_recipe(tiny_recipe, "run", *FLAGS, "--overwrite_output_dir")
    assert not adapter.exists()
    assert yaml.safe_load((tmp_path / "run/recipe.yaml").read_text())["output_dir"] == str(tmp_path / "run")


def test_a_full_disk_gets_one_message(runs, tiny_recipe, tmp_path):
    script = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000)); "
        "from klaam_pipeline.cli import main; sys.exit(main())"
    )
    result = run_process(
        sys.executable, "-c", script, "train", "--recipe", tiny_recipe, "--output_dir", tmp_path, *FLAGS
    )
    assert result.returncode == 2
    assert "make room" in result.stderr
    assert "Traceback" not in result.stderr
