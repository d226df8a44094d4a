"""Each command runs in a process of its own, whose Hub is the loopback server from its first import."""

import io
import json
import sys
from threading import Thread

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from klaam_pipeline import build_dataset
from klaam_pipeline.prepare import prepared_folder
from tests.hub.server import TOKEN, Hub, Repo
from tests.making import recording, run_process, spelling_corpus, tone, write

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
loaded = {"rows": splits.num_rows, "feature": type(audio).__name__}
print(json.dumps(loaded | {"decode": audio.decode, "sampling_rate": audio.sampling_rate}))
"""


@pytest.fixture
def hub(tmp_path):
    """The loopback server, with a `run` that starts a command or a script against it."""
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
    assert result.returncode == 2, result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr


def test_metadata_survives_a_push_and_a_pull(hub, tmp_path):
    recording(tmp_path / "talks/a.wav")
    rows = "audio,start,end,dialect,age,align_score\na.wav,0,1,<b>Najdi,30,0.5\na.wav,1,2,Hijazi,,"
    pushed = build_dataset(write(tmp_path / "talks/rows.csv", rows), tmp_path / "clips")["train"]
    succeeded(hub.run("push", tmp_path / "clips", "clips"))
    assert "| age | int64 | 1 |" in hub.repos["dataset", "me/clips"].files["README.md"].decode()
    succeeded(hub.run("prepare", "me/clips", "--output_dir", "pulled"))
    pulled = prepared_folder.load(tmp_path / "pulled")["train"]
    assert pulled[:] == pushed[:]
    assert pulled.features == pushed.features


@pytest.mark.slow
def test_push_load_train_and_push_the_model(hub, prepared, tiny_model, tmp_path):
    assert "which is private" in succeeded(hub.run("push", prepared, "clips", "--license", "cc-by-4.0"))
    repo = hub.repos["dataset", "me/clips"]
    card = repo.files["README.md"].decode()
    assert repo.private
    for text in ("license: cc-by-4.0", "| train | 20 |", "█", "from 0.1 to 25 s", "# \\<b\\>tones"):
        assert text in card
    loaded = json.loads(succeeded(hub.run(script=LOAD)))
    assert loaded["rows"] == {"train": 20, "dev": 3}
    assert loaded["feature"] == "Audio"
    assert loaded["decode"] is True
    assert loaded["sampling_rate"] == 16_000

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
    assert model.private
    assert results["eval_samples"] == 3
    assert f"| clips | {results['eval_wer']:.2%} |" in model.files["README.md"].decode()
    assert b"dataset_name: me/clips" in model.files["recipe.yaml"]
    assert not {"training_args.bin", "hypotheses.jsonl"} & model.files.keys()
    for name, content in [*repo.files.items(), *model.files.items()]:
        assert str(tmp_path.parent).encode() not in content, name
        assert TOKEN.encode() not in content, name
    succeeded(hub.run(script=RECOGNISE))


def test_push_resumes_with_the_missing_shards_and_a_new_version_replaces_the_old(hub, prepared, tmp_path):
    hub.failing_upload = 3
    assert "run the same push again" in refused(hub.run("push", prepared, "me/clips"))
    assert "Unable to find" in hub.run(script=LOAD).stderr
    succeeded(hub.run("push", prepared, "me/clips"))
    files = hub.repos["dataset", "me/clips"].files
    old_shards = files.keys() - {"README.md"}
    assert len(old_shards) >= 4
    assert hub.uploads == len(old_shards) + 1

    files["data/notes.parquet"] = b"someone else's"
    shorter_rows = build_dataset(tmp_path / "<b>tones", prepared, max_seconds=1.2).num_rows
    succeeded(hub.run("push", prepared, "me/clips"))
    assert old_shards.isdisjoint(files)
    assert "data/notes.parquet" in files
    assert json.loads(succeeded(hub.run(script=LOAD)))["rows"] == shorter_rows


def test_push_to_a_public_repository_needs_consent(hub, prepared):
    repo = hub.repos["dataset", "me/clips"] = Repo(private=False)
    assert "--public" in refused(hub.run("push", prepared, "me/clips"))
    assert not repo.files
    assert "which is public" in succeeded(hub.run("push", prepared, "me/clips", "--public"))


def test_push_needs_a_valid_token_except_for_a_dry_run(hub, prepared, tiny_recipe, tmp_path):
    assert "hf auth login" in refused(hub.run("push", prepared, "me/clips", token=""))
    assert "your token" in refused(hub.run("push", prepared, "me/clips", token="hf_wrong"))
    assert "hf auth login" in refused(
        hub.run("train", "--recipe", tiny_recipe, "--output_dir=run", "--push_to_hub", token="")
    )
    printed = succeeded(hub.run("push", prepared, "me/clips", "--dry_run", token=""))
    for text in ("private dataset me/clips", "data/dev-00000-of-00001", "## Splits"):
        assert text in printed
    assert hub.repos == {}
    assert not (tmp_path / "run").exists()


def test_prepare_downloads_one_config_and_split_of_a_hub_dataset(hub, tmp_path):
    repo = hub.repos["dataset", "them/dialects"] = Repo(private=False)
    wav = recording(tmp_path / "a.wav", tone(2)).read_bytes()
    configs = [{"config_name": name, "data_dir": name} for name in ("Egypt", "Yemen")]
    repo.files["README.md"] = f"---\nconfigs: {json.dumps(configs)}\n---\n".encode()
    for name in ("Egypt/validation", "Egypt/test", "Yemen/validation"):
        table = pa.table(
            {"audio": [{"bytes": wav, "path": "a.wav"}], "seg_id": [name], "transcription": ["نعم"]}
        )
        buffer = io.BytesIO()
        pq.write_table(table, buffer)
        repo.files[f"{name}-00000-of-00001.parquet"] = buffer.getvalue()
    assert "Yemen" in refused(hub.run("prepare", "them/dialects", "--output_dir=out"))
    succeeded(hub.run("prepare", "them/dialects", "--output_dir=out", "--config=Egypt", "--split=validation"))
    assert prepared_folder.load(tmp_path / "out")["dev"]["id"][:] == ["Egypt/validation"]
    assert {name for name in hub.downloads if "parquet" in name} == {
        "Egypt/validation-00000-of-00001.parquet"
    }
    assert "cannot be loaded from the Hub" in refused(hub.run("prepare", "them/none", "--output_dir=out"))


def test_prepare_reads_an_audio_folder_on_the_hub(hub, tmp_path):
    wav = recording(tmp_path / "a.wav", tone(2)).read_bytes()
    files = {"train/a.wav": wav, "train/metadata.csv": "file_name,transcription\na.wav,نعم\n".encode()}
    hub.repos["dataset", "them/folder"] = Repo(private=False, files=files)
    succeeded(hub.run("prepare", "them/folder", "--output_dir=out"))
    (clip,) = prepared_folder.load(tmp_path / "out")["train"]
    assert clip["seconds"] == 2
    assert clip["text"] == "نعم"
