import gzip
import json
import os

import pytest

from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.config.named_recipes import recipe_names
from tests import miniatures
from tests.making import ROOT, run_process, spelling_corpus, tiny_model, tiny_whisper, write

LAYOUTS = {**miniatures.CORPORA, "dialects": miniatures.dialects}
CLASSIFIERS = {"adi5": miniatures.adi5, "adi17": miniatures.adi17}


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
    assert results["eval_cer"] > 0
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


def test_a_recipe_without_its_folders_prints_its_usage():
    result = run_process(ROOT / "recipes/mgb3/run.sh", "corpus", "--max_steps=2")
    assert (result.returncode, "CORPUS_DIR OUTPUT_DIR" in result.stderr) == (2, True)


@pytest.mark.slow
def test_the_open_vocabulary_recipe_runs_from_start_to_end(real_data, tmp_path):
    """On the first clips of each corpus, with a tiny model."""
    source, corpora = real_data / "arabic", tmp_path / "my corpora"
    for split in ("train", "dev"):
        rows = (source / f"commonlanguage/{split}.tsv").read_text().splitlines(keepends=True)
        write(corpora / f"commonlanguage/{split}.tsv", "".join(rows[:21]))
    (corpora / "commonlanguage/audio").symlink_to(source / "commonlanguage/audio")
    miniatures.CORPORA["masc"](corpora / "masc")
    for reader in ("ahmed", "abubakr"):
        spelling_corpus(corpora / "read" / reader, {"train": 4, "dev": 2}, seed=0)
    write(corpora / "captions.txt.gz", gzip.compress("ما حكم الدين\nيسأل ويقول\n".encode()))
    model = tiny_model(tmp_path / "model", "w2v-bert", head=False)
    flags = [f"--model_name_or_path={model}", "--num_hidden_layers=2", "--freeze_layers=2", "--max_steps=4"]
    flags += ["--output_hidden_size=16", "--eval_steps=2", "--preprocessing_num_workers=1"]
    script = ROOT / "recipes/open_vocabulary/run.sh"
    result = run_process(script, corpora, "my run", *flags, cwd=tmp_path, HF_HOME=str(tmp_path / "home"))
    assert result.returncode == 0, result.stderr
    run = tmp_path / "my run"
    assert json.loads((run / "all_results.json").read_text())["average_steps"] == [2, 4]
    for corpus in ("commonlanguage", "masc"):
        metrics = json.loads((run / "scores" / corpus / "metrics.json").read_text())
        assert metrics["lm"]["tuned_on_these_clips"] is False
        assert metrics["greedy"]["cer"] > 0


@pytest.mark.slow
def test_self_training_runs_its_rounds_and_repeats_nothing(tmp_path):
    corpora = ROOT / "klaam_pipeline/demo/corpora"
    model = tiny_model(tmp_path / "model", "w2v-bert", head=False)
    flags = [f"--model={model}", "--num_hidden_layers=2", "--freeze_layers=2", "--output_hidden_size=16"]
    flags += ["--max_steps=2", "--learning_rate=1e-6", "--rounds", "2", "--min_confidence=0.001"]
    command = [ROOT / "recipes/self_training/run.sh", corpora / "programmes", corpora, "my runs", *flags]
    weights = tmp_path / "my runs/round-2/model.safetensors"
    written = set()
    for _ in range(2):
        result = run_process(*command, cwd=tmp_path, HF_HOME=str(tmp_path / "home"))
        assert result.returncode == 0, result.stderr
        written.add(weights.stat().st_mtime_ns)
    assert len(written) == 1
    assert "programmes evaluates on them: 1" in result.stdout
    assert json.loads((tmp_path / "my runs/round-2/plan.json").read_text())["corpora"][1]["teachers"] == [
        "round-1"
    ]
    table = json.loads((tmp_path / "my runs/comparison/comparison.json").read_text())
    assert table["systems"] == ["round-0", "round-1", "round-2"]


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
