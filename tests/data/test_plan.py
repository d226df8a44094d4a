import json
import sys

import pytest

from klaam_pipeline import build_dataset
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.data.filters import select_trainable
from klaam_pipeline.data.load import load_data
from klaam_pipeline.frames import wav2vec2_frames
from tests.making import noise, recording, run_process, write, write_rows


def corpus(folder, rows, split="train"):
    recording(folder / f"{split}.wav", noise(40, len(split)))
    write_rows(
        folder / f"{split}.jsonl",
        [
            {"id": f"{split}{number}", "audio": f"{split}.wav", "start": 0, "end": end, "text": text}
            for number, (end, text) in enumerate(rows)
        ],
    )
    return folder


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    root = tmp_path_factory.mktemp("plan")
    corpus(root / "short", [(2, "نعم")] * 90)
    corpus(root / "long", [(18, "لا")] * 20)
    lists = "train:\n- {path: short, probability: 0.5}\n- {path: long, probability: 0.5}"
    lists += "\neval: []\njoin_share: 0"
    return write(
        root / "r.yaml", f"{lists}\ndata_root: {root}\ncache_dir: {root}\nbatch_seconds: 36\nmax_steps: 500"
    )


@pytest.mark.parametrize(("mix_by", "clips", "audio"), [("clips", 0.5, 0.1), ("seconds", 0.9, 0.5)])
def test_shares_of_clips_and_of_audio(recipe, cli, mix_by, clips, audio):
    code, out, _ = cli("plan", "--recipe", recipe, "--world_size", 2, "--json", "--mix_by", mix_by)
    plan = json.loads(out)
    assert code == 0
    assert plan["steps"] == 500
    assert plan["padding"] == 0
    assert plan["hours"] == 10
    assert plan["share_drift"] < 0.02
    assert plan["corpora"][0] == {
        "name": "short",
        "clips": 90,
        "hours": 0.05,
        "planned_share": 0.5,
        "clip_share": pytest.approx(clips),
        "audio_share": pytest.approx(audio),
        "repeats": pytest.approx(audio * 10 / 0.05),
        "teachers": [],
        "is_streamed": False,
        "sampled_clips": None,
    }


def test_plan_prints_per_cent_without_loading_torch(recipe):
    result = run_process(
        sys.executable, "-X", "importtime", "-m", "klaam_pipeline", "plan", "--recipe", recipe
    )
    for text in ("50.0%", "10.0%", "90.0%", "repeats", "500 steps", "padding"):
        assert text in result.stdout
    assert " datasets\n" in result.stderr
    assert " torch\n" not in result.stderr


def test_clips_that_cannot_be_learnt_are_left_out_by_name(tmp_path, caplog):
    # Half a second has 24 frames.
    corpus(tmp_path / "c", [(0.5, "اب" * 12), (0.5, "اب" * 11 + "سس"), (1, "(موسيقى) ...")])
    recipe = load_recipe(None, [f"--dataset_name={tmp_path}/c", f"--cache_dir={tmp_path}"])
    (kept,), left_out = select_trainable(load_data(recipe)[0], recipe, wav2vec2_frames)
    assert kept.clips["id"][:] == ["train0"]
    assert [clip.id for clip in left_out] == ["train1", "train2"]
    assert [clip.reason for clip in left_out] == ["unalignable", "no_text"]
    assert "train1 has 24 frames, and CTC needs 25" in caplog.text


def test_long_clips_are_kept_for_evaluation(tmp_path):
    for split in ("train", "dev"):
        corpus(tmp_path / "c", [(2, "نعم"), (35, "لا")], split)
    (train,), (dev,) = load_data(
        load_recipe(None, [f"--dataset_name={tmp_path}/c", f"--cache_dir={tmp_path}"])
    )
    assert train.seconds.tolist() == [2]
    assert dev.seconds.tolist() == [2, 35]


@pytest.mark.parametrize(("flags", "seconds"), [([], [2, 35]), (["--max_seconds=10"], [2])])
def test_a_prepared_folder_keeps_its_bounds_unless_told_otherwise(tmp_path, flags, seconds):
    build_dataset(corpus(tmp_path / "c", [(2, "نعم"), (35, "لا")]), tmp_path / "out", max_seconds=40)
    recipe = load_recipe(None, [f"--dataset_name={tmp_path}/out", *flags])
    (kept,), _ = select_trainable(load_data(recipe)[0], recipe, wav2vec2_frames)
    assert kept.seconds.tolist() == seconds
