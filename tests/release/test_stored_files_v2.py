"""What the second release stored still opens. `make_fixtures.py` wrote `v2/`, which must never be edited."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from klaam_pipeline import Recognizer, build_dataset
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.text.normalization import RULES_VERSION
from klaam_pipeline.training.checkpoints.folders import find_checkpoints, find_damage, step_of
from klaam_pipeline.training.checkpoints.run_record import FORMAT_VERSION, RunRecord
from klaam_pipeline.training.run import run
from tests.making import read_rows, write
from tests.release.test_stored_files import with_keys_of
from tests.training.running import SendSigterm

FIXTURES = Path(__file__).with_name("v2")
MADE_IN = "/tmp/v2"
COMMANDS = json.loads((FIXTURES / "commands.json").read_bytes())
FINISHED = ["averaged", "classifier", "cached"]
CORRECTED = ["spoken", "spoken_streamed"]
NOTICE = "rules that have since been corrected"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    """A copy of the fixtures, as the working folder, with the paths that a user would edit after a move."""
    folder = shutil.copytree(FIXTURES, tmp_path / "v2")
    for file in [*folder.rglob("recipe.yaml"), folder / "labelled/train.jsonl"]:
        write(file, file.read_text(encoding="utf-8").replace(MADE_IN, str(folder)))
    monkeypatch.chdir(folder)
    return folder


def read_json(path):
    return json.loads(Path(path).read_bytes())


def original_command(name, state="interrupted"):
    cache = [] if name == "cached" else ["--cache_dir=cache"]
    return [*COMMANDS[name], *cache, f"--output_dir={state}/{name}"]


def own_recipe_command(name, state="interrupted"):
    return ["train", f"--recipe={state}/{name}/recipe.yaml", "--cache_dir=cache"]


def stop_at(step, command):
    recipes = [word for word in command if word.startswith("--recipe=")]
    file = recipes[0].removeprefix("--recipe=") if recipes else None
    result = run(
        load_recipe(file, [word for word in command[1:] if word not in recipes]), [SendSigterm(step)]
    )
    assert not result.finished
    assert result.step == step


def assert_has_released_weights(folder, name):
    file = f"finished/{name}/model.safetensors" if name in FINISHED else f"final_weights/{name}.safetensors"
    # The gradient of an attention key's bias is rounding noise, which Adam scales up.
    expected = {
        key: weight for key, weight in load_file(file).items() if not key.endswith(("k_proj.bias", "_k.bias"))
    }
    weights = load_file(Path(folder, "model.safetensors"))
    torch.testing.assert_close({key: weights[key] for key in expected}, expected, rtol=0, atol=2e-5)

    (checkpoint,) = find_checkpoints(FIXTURES / "interrupted" / name)
    at_checkpoint = load_file(checkpoint / "model.safetensors")
    assert max((at_checkpoint[key] - weight).abs().max() for key, weight in expected.items()) > 1e-4


def assert_has_released_settings(name):
    (checkpoint,) = find_checkpoints(FIXTURES / "interrupted" / name)
    released = read_json(checkpoint / "klaam_run.json")
    rewritten = read_json(f"interrupted/{name}/klaam_run.json")
    assert rewritten["format_version"] == FORMAT_VERSION
    assert rewritten["batch_seconds"] == released["batch_seconds"]
    assert rewritten["settings"]["vocabulary"] == released["settings"]["vocabulary"]
    for key in ("learning_rate", "max_steps", "normalization", "drop_unclear", "eval_strategy", "dtype"):
        assert rewritten["settings"]["values"][key] == released["settings"]["values"][key]


@pytest.mark.parametrize("name", COMMANDS)
def test_checkpoint_passes_its_checksums(name):
    (checkpoint,) = find_checkpoints(Path("interrupted", name))
    assert find_damage(checkpoint) is None
    assert RunRecord.read(checkpoint).step == step_of(checkpoint)
    write(checkpoint / "config.json", "{}")
    assert "checksum has changed" in find_damage(checkpoint)


@pytest.mark.parametrize("command", [original_command, own_recipe_command])
@pytest.mark.parametrize("name", [name for name in COMMANDS if name not in CORRECTED])
def test_interrupted_run_resumes_to_the_released_weights(cli, name, command):
    code, _, logged = cli(*command(name))
    assert code == 0, logged
    assert "Going on from" in logged
    assert NOTICE not in logged
    assert_has_released_weights(f"interrupted/{name}", name)
    assert_has_released_settings(name)
    if name in FINISHED:
        results = read_json(f"interrupted/{name}/all_results.json")
        earlier = read_json(f"finished/{name}/all_results.json")
        assert earlier.keys() <= results.keys()
        assert results["eval_loss"] == pytest.approx(earlier["eval_loss"], rel=1e-4)
        assert results.get("average_steps") == earlier.get("average_steps")
    if name == "cached":
        assert "layers is cached in" in logged


@pytest.mark.parametrize("first_command", [original_command])
def test_old_defaults_outlast_the_rewritten_record(cli, first_command):
    stop_at(2, first_command("defaults"))
    assert read_json("interrupted/defaults/checkpoint-2/klaam_run.json")["format_version"] == FORMAT_VERSION
    code, _, logged = cli(*original_command("defaults"))
    assert code == 0, logged
    assert_has_released_weights("interrupted/defaults", "defaults")
    assert "has finished" in cli(*original_command("defaults"))[2]


@pytest.mark.parametrize("top", ["stale", "lost"])
def test_checkpoint_decides_where_the_top_record_is_stale_or_lost(cli, top):
    folder = Path("interrupted/defaults")
    if top == "stale":
        shutil.copy("interrupted/classifier/klaam_run.json", folder)
    else:
        for file in folder.glob("*.*"):
            file.unlink()
    code, _, logged = cli(*original_command("defaults"))
    assert code == 0, logged
    assert_has_released_weights(folder, "defaults")


@pytest.mark.parametrize(
    "flags",
    [
        ["--resume_from_checkpoint=interrupted/defaults/checkpoint-1", "--output_dir=elsewhere"],
        ["--resume_from_checkpoint=last", "--overwrite_output_dir", "--output_dir=interrupted/defaults"],
    ],
)
def test_named_checkpoint_brings_its_defaults(cli, flags):
    code, _, logged = cli(*COMMANDS["defaults"], *flags)
    assert code == 0, logged
    assert_has_released_weights(flags[-1].removeprefix("--output_dir="), "defaults")


@pytest.mark.parametrize(
    ("name", "flag", "message"),
    [
        ("defaults", "--normalization=spoken", "normalization was default and is spoken"),
        ("defaults", "--join_share=0.5", "join_share was 0 and is 0.5"),
        ("defaults", "--max_train_samples=4", "max_train_samples was not set and is 4"),
        ("defaults", "--vocabulary_file=letters.txt", "the vocabulary gains ظ and loses nothing"),
        ("spoken", "--task=classification", "task was recognition and is classification"),
    ],
)
def test_interrupted_run_refuses_a_change(cli, name, flag, message):
    write(Path("letters.txt"), "ب ظ")
    code, _, logged = cli(*original_command(name), flag)
    assert code == 2
    assert message in logged


@pytest.mark.parametrize("command", [original_command, own_recipe_command])
@pytest.mark.parametrize("name", CORRECTED)
def test_run_goes_on_under_corrected_rules_and_says_so_once(cli, caplog, capsys, name, command):
    folder = Path("interrupted", name)
    (released,) = find_checkpoints(FIXTURES / folder)
    assert "train-0" in (folder / "left_out.jsonl").read_text(encoding="utf-8")

    stop_at(step_of(released) + 1, command(name))
    assert NOTICE in caplog.text
    assert "has other clips and transcripts" in caplog.text
    assert read_rows(folder / "left_out.jsonl") == []  # its corrected text fits it
    checkpoint = find_checkpoints(folder)[-1]
    record = RunRecord.read(checkpoint)
    assert record.settings.rules_version == RULES_VERSION
    assert record.sums.run["steps"] == step_of(released) + 1
    # One step of Adam moves a weight by about the learning rate at most.
    weights = load_file(checkpoint / "model.safetensors")
    torch.testing.assert_close(weights, load_file(released / "model.safetensors"), rtol=0, atol=6e-4)

    capsys.readouterr()
    code, _, logged = cli(*command(name))
    assert code == 0, logged
    assert NOTICE not in logged
    assert read_json(FIXTURES / folder / "plan.json")["steps"] == 12
    assert read_json(folder / "all_results.json")["train_steps"] == 15  # the ninth clip makes a fifth batch
    vocabulary = read_json(folder / "vocab.json")
    assert vocabulary == read_json(released / "vocab.json")
    assert "ص" in vocabulary  # of صفر, which only the old rules wrote
    assert "7" not in vocabulary  # of sba7, which only the corrected rules keep
    assert_has_released_settings(name)
    assert "has finished" in cli(*command(name))[2]


def test_corrected_run_refuses_other_clips_once_it_has_resumed(cli):
    stop_at(3, original_command("spoken"))
    code, _, logged = cli(*original_command("spoken"), "--max_train_samples=4")
    assert code == 2
    assert "train corpus prepared has other clips" in logged


@pytest.mark.parametrize(("name", "clips"), [("spoken", 1), ("spoken_streamed", 2)])
def test_corrected_run_that_is_past_its_new_length_ends(cli, name, clips):
    (released,) = find_checkpoints(FIXTURES / "interrupted" / name)
    flags = [f"--max_train_samples={clips}", "--num_train_epochs=1", "--resume_from_checkpoint=last"]
    code, _, logged = cli(*original_command(name), *flags)
    assert code == 0, logged
    assert read_json(f"interrupted/{name}/all_results.json")["train_steps"] == step_of(released)


@pytest.mark.parametrize("command", [original_command, own_recipe_command])
@pytest.mark.parametrize("name", FINISHED)
def test_finished_run_is_not_trained_again(cli, name, command):
    code, _, logged = cli(*command(name, "finished"))
    assert code == 0, logged
    assert "has finished" in logged
    for file in ("model.safetensors", "klaam_run.json"):
        assert Path("finished", name, file).read_bytes() == (FIXTURES / "finished" / name / file).read_bytes()


@pytest.mark.parametrize("name", ["averaged", "cached"])
def test_finished_model_transcribes_as_it_did(name):
    transcript = Recognizer(f"finished/{name}", dtype="float32").transcribe("archive/talk.ogg")
    assert transcript.text == Path(f"transcripts/{name}.txt").read_text(encoding="utf-8").strip()


def test_classifier_gives_the_stored_probabilities(cli):
    flags = ["--model=finished/classifier", "--dtype=float32", "--output=again.jsonl"]
    assert cli("classify", "prepared", *flags)[0] == 0
    for row, earlier in zip(read_rows(Path("again.jsonl")), read_rows(Path("classes.jsonl")), strict=True):
        assert row["id"] == earlier["id"]
        assert row["probabilities"] == pytest.approx(earlier["probabilities"], abs=1e-4)


def test_model_labelled_corpus_keeps_its_text_confidence_and_teacher(cli):
    (earlier,) = read_rows(Path("labelled/train.jsonl"))
    (clip,) = build_dataset("labelled", "clips")["train"]
    assert clip["text"] == earlier["text"]
    assert clip["confidence"] == pytest.approx(earlier["confidence"])
    assert clip["teacher"] == "averaged"

    assert cli("report", "labelled")[0] == 0
    assert "model-labelled" in Path("labelled/report.html").read_text(encoding="utf-8").lower()


def test_tuned_weights_are_still_used(cli):
    pytest.importorskip("flashlight.lib.text")
    flags = ["--model=finished/averaged", "--lm=lm.arpa", "--output_dir=again"]
    assert cli("evaluate", "prepared", *flags)[0] == 0
    metrics, earlier = read_json("again/metrics.json"), read_json("evaluation/metrics.json")
    assert earlier.keys() <= metrics.keys()
    assert earlier["lm"].items() <= metrics["lm"].items()
    assert earlier["greedy"].items() <= metrics["greedy"].items()


def test_stored_runs_compare_as_they_did(cli):
    assert cli("compare", "finished/averaged", "finished/cached", "--output_dir=again")[0] == 0
    earlier = Path("comparison/comparison.json").read_text(encoding="utf-8").replace(MADE_IN, str(Path.cwd()))
    assert with_keys_of(json.loads(earlier), read_json("again/comparison.json")) == json.loads(earlier)


@pytest.mark.parametrize(
    ("folder", "metric"),
    [("finished/averaged", "cer"), ("finished/classifier", "accuracy"), ("evaluation", "cer")],
)
def test_metrics_are_reported(cli, folder, metric):
    assert cli("report", folder)[0] == 0
    rate = read_json(f"{folder}/metrics.json")[metric]
    assert f"{rate:.2%}" in Path(folder, "report.html").read_text(encoding="utf-8")
