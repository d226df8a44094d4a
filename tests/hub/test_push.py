"""Each command runs in a process of its own, whose Hub is the loopback server from its first import."""

import io
import json
import sys
from threading import Thread

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from klaam_pipeline import build_dataset
from klaam_pipeline.clips import prepared_folder
from tests.hub.server import TOKEN, Hub, Repo
from tests.making import recording, run_process, spelling_corpus, tone

CLI = """
import sys
from klaam_pipeline import cli
from klaam_pipeline.hub import dataset_upload
dataset_upload.SHARD_BYTES = 100_000
sys.exit(cli.main(sys.argv[1:]))
"""
RECOGNISE = """
import numpy, transformers
transformers.pipeline("automatic-speech-recognition", "me/tiny")(numpy.ones(999))
"""
LOAD = """
import datasets, json
datasets.config.USE_PARQUET_EXPORT = False
splits = datasets.load_dataset("me/clips")
audio = splits["train"].features["audio"]
print(json.dumps([splits.num_rows, type(audio).__name__, audio.decode, audio.sampling_rate]))
"""


@pytest.fixture
def hub(tmp_path):
    with Hub() as server:
        Thread(target=server.serve_forever, daemon=True).start()

        def run(*words, script=CLI, token=TOKEN):
            settings = {"HF_ENDPOINT": server.url, "HF_TOKEN": token, "HF_HOME": str(tmp_path / "home")}
            settings |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "0"}
            return run_process(sys.executable, "-c", script, *words, cwd=tmp_path, **settings)

        server.run = run
        yield server
        server.shutdown()


@pytest.fixture
def prepared(tmp_path):
    corpus = spelling_corpus(tmp_path / "<b>tones", {"train": 20, "dev": 3}, seed=0)
    build_dataset(corpus, tmp_path / "clips", min_seconds=0.1, max_seconds=25)
    return tmp_path / "clips"


def succeeded(result):
    assert result.returncode == 0, result.stderr
    return result.stdout


def refused(result):
    assert (result.returncode, "Traceback" in result.stderr) == (2, False), result.stderr
    return result.stderr


def test_push_load_train_and_push_the_model(hub, prepared, tiny_model, tmp_path):
    assert "which is private" in succeeded(hub.run("push", prepared, "clips", "--license", "cc-by-4.0"))
    repo = hub.repos["dataset", "me/clips"]
    card = repo.files["README.md"].decode()
    assert repo.private
    assert all(
        text in card
        for text in ("license: cc-by-4.0", "| train | 20 |", "█", "from 0.1 to 25 s", "# \\<b\\>tones")
    )
    assert json.loads(succeeded(hub.run(script=LOAD))) == [{"train": 20, "dev": 3}, "Audio", True, 16_000]

    succeeded(hub.run("prepare", "me/clips", "--output_dir", "again"))
    assert prepared_folder.read_manifest(tmp_path / "again").max_seconds == 25
    for split, clips in prepared_folder.load(prepared).items():
        again = prepared_folder.load(tmp_path / "again")[split]
        assert again.remove_columns(["corpus", "end"])[:] == clips.remove_columns(["corpus", "end"])[:]
        assert again["end"][:] == pytest.approx(clips["end"][:])

    flags = [
        f"--model_name_or_path={tiny_model}",
        f"--output_dir={tmp_path}/tiny",
        f"--cache_dir={tmp_path}",
        "--max_steps=2",
    ]
    succeeded(hub.run("train", "--dataset_name=me/clips", *flags, "--push_to_hub", f"--hub_token={TOKEN}"))
    model = hub.repos["model", "me/tiny"]
    results = json.loads(model.files["all_results.json"])
    assert (model.private, results["eval_samples"]) == (True, 3)
    assert f"| clips | {results['eval_wer']:.2%} |" in model.files["README.md"].decode()
    assert b"dataset_name: me/clips" in model.files["recipe.yaml"]
    assert not {"training_args.bin", "hypotheses.jsonl"} & model.files.keys()
    for secret in (tmp_path.parent, TOKEN):
        assert [
            name for name, content in (repo.files | model.files).items() if str(secret).encode() in content
        ] == []
    succeeded(hub.run(script=RECOGNISE))


def test_an_interrupted_push_sends_only_what_is_missing_and_a_new_version_replaces_the_old(
    hub, prepared, tmp_path
):
    hub.failing_upload = 3
    assert "run the same push again" in refused(hub.run("push", prepared, "me/clips"))
    assert "Unable to find" in hub.run(script=LOAD).stderr
    succeeded(hub.run("push", prepared, "me/clips"))
    files = hub.repos["dataset", "me/clips"].files
    old = files.keys() - {"README.md"}
    assert hub.uploads == len(old) + 1 >= 5

    files["data/notes.parquet"] = b"someone else's"
    shorter = build_dataset(tmp_path / "<b>tones", prepared, max_seconds=1.2).num_rows
    succeeded(hub.run("push", prepared, "me/clips"))
    assert old.isdisjoint(files)
    assert "data/notes.parquet" in files
    assert json.loads(succeeded(hub.run(script=LOAD)))[0] == shorter


def test_a_public_repository_needs_consent(hub, prepared):
    repo = hub.repos["dataset", "me/clips"] = Repo(private=False)
    assert "--public" in refused(hub.run("push", prepared, "me/clips"))
    assert not repo.files
    assert "which is public" in succeeded(hub.run("push", prepared, "me/clips", "--public"))


def test_without_a_valid_token_nothing_is_done_but_a_dry_run(hub, prepared, tiny_recipe, tmp_path):
    assert "hf auth login" in refused(hub.run("push", prepared, "me/clips", token=""))
    assert "your token" in refused(hub.run("push", prepared, "me/clips", token="hf_wrong"))
    assert "hf auth login" in refused(
        hub.run("train", "--recipe", tiny_recipe, "--output_dir=run", "--push_to_hub", token="")
    )
    shown = succeeded(hub.run("push", prepared, "me/clips", "--dry_run", token=""))
    assert all(text in shown for text in ("private dataset me/clips", "data/dev-00000-of-00001", "## Splits"))
    assert (hub.repos, (tmp_path / "run").exists()) == ({}, False)


def test_someone_elses_dataset_by_config_and_split(hub, tmp_path):
    repo = hub.repos["dataset", "them/dialects"] = Repo(private=False)
    wav = recording(tmp_path / "a.wav", tone(2)).read_bytes()
    configs = [{"config_name": name, "data_dir": name} for name in ("Egypt", "Yemen")]
    repo.files["README.md"] = f"---\nconfigs: {json.dumps(configs)}\n---\n".encode()
    for name in ("Egypt/validation", "Egypt/test", "Yemen/validation"):
        table = pa.table(
            {"audio": [{"bytes": wav, "path": "a.wav"}], "seg_id": [name], "transcription": ["نعم"]}
        )
        pq.write_table(table, buffer := io.BytesIO())
        repo.files[f"{name}-00000-of-00001.parquet"] = buffer.getvalue()
    assert "Yemen" in refused(hub.run("prepare", "them/dialects", "--output_dir=out"))
    succeeded(hub.run("prepare", "them/dialects", "--output_dir=out", "--config=Egypt", "--split=validation"))
    assert prepared_folder.load(tmp_path / "out")["dev"]["id"][:] == ["Egypt/validation"]
    assert {name for name in hub.downloads if "parquet" in name} == {
        "Egypt/validation-00000-of-00001.parquet"
    }
    assert "cannot be loaded from the Hub" in refused(hub.run("prepare", "them/none", "--output_dir=out"))


def test_an_audio_folder_on_the_hub(hub, tmp_path):
    wav = recording(tmp_path / "a.wav", tone(2)).read_bytes()
    files = {"train/a.wav": wav, "train/metadata.csv": "file_name,transcription\na.wav,نعم\n".encode()}
    hub.repos["dataset", "them/folder"] = Repo(False, files)
    succeeded(hub.run("prepare", "them/folder", "--output_dir=out"))
    assert [(row["seconds"], row["text"]) for row in prepared_folder.load(tmp_path / "out")["train"]] == [
        (2, "نعم")
    ]
