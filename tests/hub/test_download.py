"""Hub datasets as they really are: they change, go offline, are gated, and name their audio in a table."""

import json
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from klaam_pipeline import InputError, build_dataset
from klaam_pipeline.hub import dataset_upload
from klaam_pipeline.prepare import prepared_folder
from klaam_pipeline.storage import disk_space
from tests.data.streaming.shards import LAYOUTS, make_clips, publish, write_shards
from tests.hub.server import Repo
from tests.making import spelling_corpus
from tests.training.running import SendSigterm, run_recipe, stored

CLIPS = make_clips(48)


@pytest.fixture
def hub(loopback_hub):
    return loopback_hub


@pytest.fixture
def repo(hub, tmp_path):
    write_shards(tmp_path / "shards", "parquet", CLIPS[40:], split="validation")
    return publish(hub, write_shards(tmp_path / "shards", "parquet", CLIPS[:40]))


def prepare(tmp_path, **options):
    return build_dataset("them/clips", cache_dir=tmp_path / "cache", num_workers=1, **options)


def audio_downloads(hub):
    return [name for name in hub.downloads if name.endswith((".parquet", ".tar", ".wav"))]


def test_a_commit_to_the_card_cuts_nothing_again_and_revision_chooses_a_commit(hub, repo, tmp_path):
    first_commit = repo.commit
    files = prepare(tmp_path)["train"].cache_files
    downloads = audio_downloads(hub)
    repo.files["README.md"] = b"Now with a card"
    assert prepare(tmp_path)["train"].cache_files == files
    assert audio_downloads(hub) == downloads

    del repo.files["train/0000.parquet"]
    assert len(prepare(tmp_path)["train"]) == 32
    assert len(prepare(tmp_path, revision=first_commit)["train"]) == 40
    with pytest.raises(InputError, match="its revision"):
        prepare(tmp_path, revision="v9")


@pytest.mark.parametrize("streaming", ["false", "true"])
def test_a_run_keeps_its_commit_and_resumes_offline(streaming, hub, repo, tiny_model, monkeypatch, tmp_path):
    commit = repo.commit
    flags = ["--dataset_name=them/clips", f"--model_name_or_path={tiny_model}", "--cache_dir=cache"]
    flags += [
        "--max_steps=6",
        "--batch_seconds=20",
        "--preprocessing_num_workers=1",
        f"--streaming={streaming}",
    ]
    assert not run_recipe(None, "run", *flags, callbacks=[SendSigterm(2)]).finished
    assert stored(tmp_path / "run/klaam_run.json")["settings"]["commits"] == {"them/clips@main": commit}
    assert f"revision: {commit}" in (tmp_path / "run/recipe.yaml").read_text().replace("'", "")

    del repo.files["train/0000.parquet"]
    assert not run_recipe(None, "run", *flags, callbacks=[SendSigterm(4)]).finished

    hub.fault = lambda *request: pytest.fail(f"asked for {request}")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    shutil.rmtree(tmp_path / "home/hub")  # the clips have been cut, so the download is not needed
    assert run_recipe(None, "run", *flags).metrics["eval_samples"] == 8
    assert run_recipe(None, "another", *flags).finished


def test_a_cached_corpus_opens_while_the_hub_is_down(hub, repo, tmp_path, caplog):
    prepare(tmp_path)
    hub.is_down = True
    assert len(prepare(tmp_path)["train"]) == 40
    assert f"using its commit {repo.commit}" in caplog.text


@pytest.mark.parametrize("layout", LAYOUTS)
def test_max_hours_downloads_only_enough_shards(layout, hub, tmp_path):
    publish(hub, write_shards(tmp_path / "shards", layout, CLIPS))
    clips = prepare(tmp_path, max_hours=12 / 3600, output_dir=tmp_path / "out")["train"]
    assert 12 <= sum(clips["seconds"][:]) < 14
    if layout.startswith("parquet"):
        assert len({int(id[-3:]) // 8 for id in clips["id"][:]}) >= 3  # shards
        assert len(list(tmp_path.rglob("*.group*.parquet"))) <= 4
    else:
        assert len(set(audio_downloads(hub))) == 2
    assert not prepared_folder.read_rejections(tmp_path / "out")
    assert set(clips["id"][:]) < set(prepare(tmp_path, max_hours=20 / 3600)["train"]["id"][:])


def test_a_table_gets_the_audio_that_it_names(hub, tmp_path):
    files = {f"wavs/{clip['id']}.wav": clip["audio"] for clip in CLIPS}
    rows = [f"wavs/{clip['id']}.wav,{clip['text']}" for clip in CLIPS[:20]]
    files["train.csv"] = "\n".join(["path,sentence", *rows, "wavs/lost.wav,نعم"]).encode()
    hub.repos["dataset", "them/clips"] = Repo(private=False, files=files)
    sample = prepare(tmp_path, max_hours=4 / 3600)["train"]
    assert len(audio_downloads(hub)) == len(sample) < 8
    clips = prepare(tmp_path, output_dir=tmp_path / "out")["train"]
    assert clips["seconds"][:] == [clip["duration"] for clip in CLIPS[:20]]
    assert len(audio_downloads(hub)) == 20
    assert [row.reason for row in prepared_folder.read_rejections(tmp_path / "out")] == ["missing_audio"]


def test_a_script_a_gate_and_common_voice_are_explained(hub, repo, tmp_path):
    repo.gated = True
    with pytest.raises(InputError, match=f"is gated .*ask for access at {hub.url}/datasets/them/clips"):
        prepare(tmp_path)
    repo.files["clips.py"] = b"open('ran', 'w')"
    with pytest.raises(InputError, match="needs a loading script"):
        prepare(tmp_path)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(InputError, match="Mozilla Data Collective"):
        build_dataset("mozilla-foundation/common_voice_17_0")


def test_a_small_disk_is_refused_before_any_work(hub, repo, tiny_model, monkeypatch, tmp_path, cli):
    monkeypatch.setattr(disk_space, "LARGE_BYTES", 1)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=500_000))
        with pytest.raises(InputError, match=r"0\.5 MiB free, and downloading them/clips needs 1\.\d MiB"):
            prepare(tmp_path)
        assert hub.bytes_sent <= 2**16  # one footer
        with pytest.raises(InputError, match=r"preparing about .* needs"):
            build_dataset(tmp_path / "shards", tmp_path / "out")
        assert not list(tmp_path.rglob("*.arrow"))
        flags = ["--dataset_name=shards", "--streaming", "--cache_dir=cache", "--output_dir=run"]
        assert "lower stream_cache_gb" in cli("train", *flags, f"--model_name_or_path={tiny_model}")[2]
    logged = cli("prepare", "them/clips", "--output_dir=out", "--num_workers=1")[2]
    assert "Downloading them/clips needs" in logged
    assert "Preparing about" in logged


def test_a_push_makes_few_commits_on_its_branch_and_waits_as_it_is_told(hub, cli, monkeypatch, tmp_path):
    monkeypatch.setattr(dataset_upload, "SHARD_BYTES", 50_000)
    monkeypatch.setattr(dataset_upload, "SHARDS_PER_COMMIT", 2)
    build_dataset(
        spelling_corpus(tmp_path / "tones", {"train": 20}, seed=0), tmp_path / "clips", num_workers=1
    )
    limits = iter([(429, {"Retry-After": 120})])
    hub.fault = lambda _method, path: next(limits, None) if "/commit/" in path else None
    assert cli("push", "clips", "me/clips", "--hub_revision=v2")[0] == 0
    repo = hub.repos["dataset", "me/clips"]
    shards = len(repo.revisions["v2"].files) - 1
    assert shards > 2
    assert hub.commits == -(-shards // 2)
    assert hub.uploads == shards
    assert any(120 <= wait <= 121 for wait in hub.waits)
    assert not repo.files
    assert len(build_dataset("me/clips", "again", revision="v2", num_workers=1)["train"]) == 20

    hub.fault = lambda _method, path: (403, {}) if "/commit/" in path else None
    assert "403: Slow down, please" in cli("push", "clips", "me/other")[2]


def test_training_pushes_to_hub_revision(hub, tiny_recipe):
    run_recipe(tiny_recipe, "tiny", "--push_to_hub", "--hub_revision=trial", "--no_do_eval")
    repo = hub.repos["model", "me/tiny"]
    assert json.loads(repo.revisions["trial"].files["all_results.json"])["train_steps"] == 4
    assert not repo.files
