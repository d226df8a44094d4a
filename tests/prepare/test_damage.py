"""A prepared folder is not lost to a careless command, and its damage is noticed."""

import pytest

from klaam_pipeline import InputError, build_dataset, evaluate
from klaam_pipeline.prepare import prepared_folder
from tests.making import recording, tone, write, write_rows


@pytest.fixture
def prepare(cli, tmp_path):
    for number in range(3):
        recording(tmp_path / f"c/{number}.wav", tone(2))
    write_rows(tmp_path / "c/rows.jsonl", [{"audio": f"{number}.wav", "text": "نعم"} for number in range(3)])

    def run(*flags):
        code, _, logged = cli(
            "prepare", tmp_path / "c", "--output_dir", tmp_path / "out", "--num_workers=1", *flags
        )
        return code, logged

    run()
    return run


def clip_count(tmp_path):
    return len(prepared_folder.load(tmp_path / "out")["train"])


@pytest.mark.parametrize("lose", [lambda file: file.unlink(), lambda file: file.write_bytes(b"RIFF")])
def test_clips_whose_audio_is_gone_are_kept_without_overwrite(prepare, tmp_path, lose):
    lose(tmp_path / "c/0.wav")
    code, logged = prepare()
    assert code == 2
    assert "--overwrite" in logged
    assert clip_count(tmp_path) == 3
    assert prepare("--overwrite")[0] == 0
    assert clip_count(tmp_path) == 2


def test_a_users_file_inside_a_split_is_kept(prepare, tmp_path):
    notes = write(tmp_path / "out/train/notes.txt", "mine")
    assert prepare("--max_seconds=5")[0] == 0
    assert notes.read_text() == "mine"


@pytest.mark.parametrize(
    "name", ["train/data-00001-*", "train/state.json", "train/dataset_info.json", "dataset_dict.json"]
)
@pytest.mark.parametrize("share_kept", [None, 0.5])
def test_a_missing_or_short_file_is_named_and_repaired(prepare, tmp_path, name, share_kept):
    (file,) = (tmp_path / "out").glob(name)
    content = file.read_bytes()
    file.unlink()
    if share_kept:
        file.write_bytes(content[: int(len(content) * share_kept)])
    with pytest.raises(InputError, match=file.name):
        clip_count(tmp_path)
    assert prepare("--strict")[0] == 0
    assert clip_count(tmp_path) == 3


def test_damaged_audio_in_a_shard_names_its_clip(prepare, cli, tiny_model, tmp_path):
    (shard,) = (tmp_path / "out").glob("train/data-00001-*")
    shard.write_bytes(shard.read_bytes().replace(b"fLaC", b"\0\0\0\0"))
    code, _, logged = cli("evaluate", tmp_path / "out", "--model", tiny_model, "--output_dir", tmp_path / "e")
    assert code == 2
    assert "error: 1: this clip's audio is damaged" in logged


def test_a_long_file_is_kept_if_its_speech_ends_in_time(tmp_path):
    recording(tmp_path / "a.wav", tone(30))
    words = [{"word": "نعم", "start": 1, "end": 2}, {"word": "لا", "start": 14, "end": 15}]
    rows = write_rows(tmp_path / "rows.jsonl", [{"audio": "a.wav", "text": "نعم لا", "words": words}])
    assert build_dataset(rows, tmp_path / "out")["train"]["end"][:] == [15.2]


def test_a_text_too_long_to_be_spoken_is_rejected(tmp_path):
    recording(tmp_path / "a.wav", tone(3))
    with pytest.raises(InputError, match="40,000 characters for 3 s"):
        build_dataset(
            write_rows(tmp_path / "rows.jsonl", [{"audio": "a.wav", "text": "a" * 40_000}]), tmp_path / "out"
        )


def test_a_score_says_how_many_long_clips_its_prepared_folder_lacks(cli, tiny_model, tmp_path):
    recording(tmp_path / "a.wav", tone(30))
    rows = [{"audio": "a.wav", "text": "نعم", "start": 0, "end": end} for end in (2, 25)]
    build_dataset(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out")
    metrics = evaluate(tmp_path / "out", model=tiny_model)
    assert metrics["too_long_rows"] == ["a_0.000_25.000"]
