"""What the first release stored still opens. `make_fixtures.py` wrote `v1/`, which must never be edited."""

import json
import shutil
from pathlib import Path

import datasets
import pytest
import torch
from safetensors.torch import load_file

from klaam_pipeline import Recognizer, build_dataset
from tests.making import read_rows


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of the fixtures, as the working folder, since their recipe has relative paths."""
    folder = shutil.copytree(Path(__file__).with_name("v1"), tmp_path / "v1")
    monkeypatch.chdir(folder)
    return folder


def read_json(path):
    return json.loads(Path(path).read_bytes())


def test_prepared_folder_opens_and_is_planned_and_reported(stored, cli):
    assert datasets.load_from_disk("prepared").num_rows == {"train": 10, "dev": 3}

    code, printed, _ = cli("plan", "--recipe=recipe.yaml", "--json")
    assert code == 0
    planned = json.loads(printed)
    released = read_json("finished/plan.json")
    assert planned["corpora"][0].items() >= released.pop("corpora")[0].items()
    assert planned.items() >= released.items()

    assert cli("report", "prepared")[0] == 0
    assert "bad_times" in Path("prepared/report.html").read_text(encoding="utf-8")


def test_pushed_shard_gives_the_clips_that_were_prepared(stored):
    (pulled,) = build_dataset("pushed", "pulled").values()
    prepared = datasets.load_from_disk("prepared")["dev"]
    for column in ("id", "recording", "start", "end", "text", "references"):
        assert pulled[column][:] == prepared[column][:]
    assert [row["bytes"] for row in pulled["audio"]] == [row["bytes"] for row in prepared["audio"]]
    assert read_json("pulled/klaam_dataset.json")["max_seconds"] == 25


def test_finished_model_transcribes_as_it_did(stored):
    transcript = Recognizer("finished", dtype="float32").transcribe("dev.wav")
    assert transcript.text == Path("dev.txt").read_text(encoding="utf-8").strip()


def test_finished_run_is_not_trained_again(stored, cli):
    weights = Path("finished/model.safetensors").read_bytes()
    code, _, logged = cli("train", "--recipe=recipe.yaml", "--output_dir=finished")
    assert code == 0
    assert "has finished" in logged
    assert Path("finished/model.safetensors").read_bytes() == weights


def test_interrupted_run_resumes_to_the_finished_weights(stored, cli):
    code, _, logged = cli("train", "--recipe=recipe.yaml", "--output_dir=interrupted")
    assert code == 0
    assert "checkpoint-396" in logged

    expected = load_file("finished/model.safetensors")
    at_checkpoint = load_file("interrupted/checkpoint-396/model.safetensors")
    torch.testing.assert_close(load_file("interrupted/model.safetensors"), expected, rtol=0, atol=2e-5)
    assert (at_checkpoint["lm_head.weight"] - expected["lm_head.weight"]).abs().max() > 4e-5

    results, earlier = read_json("interrupted/all_results.json"), read_json("finished/all_results.json")
    assert earlier.keys() <= results.keys()
    assert results["eval_wer"] == earlier["eval_wer"]


def test_interrupted_run_refuses_a_changed_setting(stored, cli):
    code, _, logged = cli("train", "--recipe=recipe.yaml", "--output_dir=interrupted", "--adam_beta2=0.9")
    assert code == 2
    assert "adam_beta2 was 0.98 and is 0.9" in logged


def with_keys_of(earlier, now):
    """Return today's metrics without the keys that a later release added."""
    if not isinstance(earlier, dict):
        return now
    return {key: with_keys_of(value, now[key]) for key, value in earlier.items()}


def test_tuned_weights_give_the_stored_metrics(stored, cli):
    pytest.importorskip("flashlight.lib.text")
    assert cli("evaluate", "prepared", "--model=finished", "--lm=lm.arpa", "--output_dir=again")[0] == 0
    metrics, earlier = read_json("again/metrics.json"), read_json("evaluation/metrics.json")
    assert with_keys_of(earlier, metrics) == earlier
    assert metrics["lm"]["tuned_on_these_clips"]
    rows, earlier_rows = (read_rows(Path(folder, "hypotheses.jsonl")) for folder in ("again", "evaluation"))
    assert [with_keys_of(*pair) for pair in zip(earlier_rows, rows, strict=True)] == earlier_rows


@pytest.mark.parametrize("folder", ["finished", "evaluation"])
def test_metrics_are_reported(stored, cli, folder):
    assert cli("report", folder)[0] == 0
    cer = read_json(f"{folder}/metrics.json")["cer"]
    assert f"{cer:.2%}" in Path(folder, "report.html").read_text(encoding="utf-8")
