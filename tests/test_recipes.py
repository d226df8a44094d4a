import json
import os

import jiwer
import numpy as np
import pytest
import soundfile

from klaam_pipeline.config.load import load_recipe, recipe_names
from tests import miniatures
from tests.making import (
    ROOT,
    TALK,
    read_rows,
    recording,
    run_process,
    sentence,
    spelling_corpus,
    tiny_model,
    tiny_whisper,
    tone,
    write,
)

LAYOUTS = {**miniatures.CORPORA, "dialects": miniatures.dialects}
CLASSIFIERS = {"adi5": miniatures.adi5, "adi17": miniatures.adi17}
# A random head that has learnt nothing still writes letters, and so can label.
BARELY_TRAINING = ["--max_steps=2", "--learning_rate=1e-6", "--preprocessing_num_workers=1"]


def test_every_recipe_is_tested():
    assert set(recipe_names()) == {*LAYOUTS, *CLASSIFIERS, "commands", "open_vocabulary", "self_training"}
    for name in [*LAYOUTS, *CLASSIFIERS]:
        script = ROOT / "recipes" / name / "run.sh"
        assert script.read_text().replace(name, "mgb3") == (ROOT / "recipes/mgb3/run.sh").read_text()
        assert os.access(script, os.X_OK)


@pytest.mark.parametrize("name", [*LAYOUTS, *CLASSIFIERS, "commands"])
def test_a_corpus_recipe_leaves_neither_its_model_nor_its_schedule_to_the_defaults(name):
    schedule = {"max_steps", "batch_seconds", "gradient_accumulation_steps", "learning_rate"}
    assert {"model_name_or_path", "eval", *schedule} <= load_recipe(name).given


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_recipe_prepares_trains_and_evaluates(name, tiny_model, tmp_path, cli, monkeypatch):
    LAYOUTS[name](tmp_path / "my corpus")
    flags = [
        f"--model_name_or_path={tiny_model}",
        "--max_steps=2",
        "--cache_dir=cache",
        "--preprocessing_num_workers=1",
    ]
    if name == "mgb3":  # the scripts are alike, and each takes 20 s to start
        result = run_process(ROOT / "recipes" / name / "run.sh", "my corpus", "my run", *flags, cwd=tmp_path)
        code, err = result.returncode, result.stderr
    else:
        monkeypatch.chdir(tmp_path)
        code, _, err = cli("train", "--recipe", name, "--data_root=my corpus", "--output_dir=my run", *flags)
    assert code == 0, err
    results, plan = (
        json.loads((tmp_path / "my run" / file).read_text()) for file in ("all_results.json", "plan.json")
    )
    assert {corpus["clips"] for corpus in plan["corpora"]} == {4}
    assert results["eval_samples"] == 4 * len(plan["corpora"])
    scored = read_rows(tmp_path / "my run/hypotheses.jsonl")
    references = [row["references"][0] for row in scored]
    assert results["eval_cer"] == pytest.approx(jiwer.cer(references, [row["text"] for row in scored]))
    assert (name in ("mgb3", "dialects")) == any(key.endswith("mr_wer") for key in results)
    assert (tmp_path / "my run/report.html").exists()


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_a_classifiers_recipe_prepares_trains_and_evaluates(name, tmp_path, cli):
    CLASSIFIERS[name](tmp_path / "corpus")
    flags = [f"--recipe={ROOT}/recipes/{name}/recipe.yaml", f"--model={tiny_whisper(tmp_path / 'model')}"]
    flags += [
        f"--data_root={tmp_path}/corpus",
        f"--cache_dir={tmp_path}/cache",
        f"--output_dir={tmp_path}/run",
    ]
    code, _, err = cli("train", *flags, "--max_steps=2", "--freeze_layers=1", "--preprocessing_num_workers=1")
    assert code == 0, err
    assert json.loads((tmp_path / "run/metrics.json").read_text())["utterances"] == 4


@pytest.mark.parametrize("name", ["mgb3", "open_vocabulary", "self_training"])
@pytest.mark.parametrize("words", [[], ["corpus"], ["corpus", "--max_steps=2"]])
def test_a_recipe_without_its_folders_prints_its_usage(name, words):
    result = run_process(ROOT / "recipes" / name / "run.sh", *words)
    assert result.returncode == 2
    assert f"{name}/run.sh CORPUS_DIR" in result.stderr


def test_the_open_vocabulary_recipe_is_the_default_command():
    recipe = load_recipe("open_vocabulary")
    assert recipe.given == {"train"}
    assert recipe == load_recipe(
        None, ["--dataset_name", "commonlanguage/train.tsv", "read/ahmed", "read/abubakr"]
    )


def test_a_round_of_self_training_by_the_guides_commands(cli, tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    spelling_corpus(tmp_path / "corpora/mgb5", {"train": 8, "dev": 3}, seed=0)
    recording(tmp_path / "archive/talk.wav", *soundfile.read(TALK, frames=400_000))
    write(tmp_path / "moroccan.txt", "سلم باب\n")
    page = (ROOT / "docs/guides/labelling.md").read_text(encoding="utf-8")
    section = page.partition("## Learn from untranscribed audio")[2]
    commands = section.split("```")[1].removeprefix("sh\n").replace("\\\n", "").splitlines()
    for command in commands:
        words = command.split()[1:]
        if words[0] == "train":
            words += [f"--model={tiny_model}", "--cache_dir=cache", *BARELY_TRAINING]
        code, _, logged = cli(*words)
        assert code == 0, logged
    transcribed, labelled = json.loads((tmp_path / "runs/student/plan.json").read_text())["corpora"]
    assert transcribed["planned_share"] == pytest.approx(0.4)
    assert labelled["teachers"] == ["teacher"]
    assert [row["corpus"] for row in read_rows(tmp_path / "runs/student/hypotheses.jsonl")] == 3 * ["mgb5"]


@pytest.mark.slow
def test_self_training_runs_its_rounds_and_repeats_nothing(tmp_path):
    corpora = ROOT / "klaam_pipeline/demo/corpora"
    model = tiny_model(tmp_path / "model", "w2v-bert", head=False)
    command = [
        ROOT / "recipes/self_training/run.sh",
        corpora / "programmes",
        corpora / "programmes",
        "my runs",
    ]
    command += [f"--model={model}", *BARELY_TRAINING, "--min_confidence=0.001"]
    runs = tmp_path / "my runs"
    written = set()
    for rounds in (1, 2):
        result = run_process(*command, "--rounds", rounds, cwd=tmp_path, HF_HOME=str(tmp_path / "home"))
        assert result.returncode == 0, result.stderr
        written.add((runs / "round-1/model.safetensors").stat().st_mtime_ns)
    assert len(written) == 1
    assert "programmes evaluates on them: 1" in result.stdout
    assert "labels-2: where keeps" in result.stderr
    assert json.loads((runs / "labels-2/klaam_labels.json").read_text())["dev_clips"]
    assert json.loads((runs / "round-2/plan.json").read_text())["corpora"][1]["teachers"] == ["round-1"]
    table = json.loads((runs / "comparison/comparison.json").read_text())
    assert table["systems"] == ["round-0", "round-1", "round-2"]


@pytest.mark.slow
def test_self_training_holds_dev_out_of_a_corpus_that_has_none(tiny_model, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(32):  # over the five minutes under which nothing is held out
        recording(tmp_path / f"corpus/{number}.wav", tone(10, 300 + 10 * number))
        write(tmp_path / f"corpus/{number}.txt", sentence(rng, 6))
    recording(tmp_path / "archive/talk.wav", *soundfile.read(TALK, frames=400_000))
    command = [ROOT / "recipes/self_training/run.sh", "corpus", "archive", "runs", f"--model={tiny_model}"]
    result = run_process(*command, *BARELY_TRAINING, cwd=tmp_path, HF_HOME=str(tmp_path / "home"))
    assert result.returncode == 0, result.stderr
    teacher, student = (read_rows(tmp_path / f"runs/round-{round}/hypotheses.jsonl") for round in (0, 1))
    assert [row["id"] for row in student] == [row["id"] for row in teacher]
    assert {row["corpus"] for row in student} == {"transcribed"}
    # The teacher has been trained on most of the corpus, so its errors there would suggest a wrong threshold.
    assert not json.loads((tmp_path / "runs/labels-1/klaam_labels.json").read_text())["dev_clips"]


@pytest.mark.slow
def test_the_commands_recipe(real_data, tiny_model, tmp_path):
    flags = [
        "--model_name_or_path",
        tiny_model,
        "--max_steps",
        3,
        "--num_hidden_layers",
        2,
        "--cache_dir",
        tmp_path,
    ]
    result = run_process(
        ROOT / "recipes/commands/run.sh", real_data / "commands", "my run", *flags, cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "my run/all_results.json").read_text())["eval_samples"] == 57
    assert [
        corpus["clips"] for corpus in json.loads((tmp_path / "my run/plan.json").read_text())["corpora"]
    ] == [332, 160]
