from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, reject
from hypothesis import strategies as st

from klaam_pipeline import InputError, build_dataset
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.data.load import load_data
from klaam_pipeline.prepare.holdout import hold_out
from klaam_pipeline.segment import AudioRef, Origin, Segment
from tests.making import noise, recording, write, write_rows

SHARES = {"dev": 0.1, "test": 0.2}


def segments(recordings_and_speakers):
    return [
        Segment(
            id=str(number),
            origin=Origin("rows.jsonl"),
            split="train",
            recording=str(name),
            audio=AudioRef(Path(str(name))),
            start=0,
            end=2,
            references=("x",),
            speaker=speaker,
        )
        for number, (name, speaker) in enumerate(recordings_and_speakers)
    ]


@given(
    st.lists(st.tuples(st.integers(0, 20), st.sampled_from(["", "", "", *"abcdef"])), min_size=6, max_size=40)
)
def test_no_recording_or_speaker_is_divided(rows):
    try:
        divided = hold_out(segments(rows), SHARES, "c")
    except InputError:
        reject()
    assert {segment.split for segment in divided} == {"train", "dev", "test"}
    for link in ("recording", "speaker"):
        pairs = {(getattr(segment, link), segment.split) for segment in divided if getattr(segment, link)}
        assert len(pairs) == len({name for name, _ in pairs})
    assert hold_out(segments(rows)[::-1], SHARES, "c") == divided[::-1]


def test_held_out_shares_are_met():
    divided = hold_out(segments((number // 5, "") for number in range(1000)), SHARES, "c")
    assert Counter(segment.split for segment in divided) == {"train": 700, "dev": 100, "test": 200}


def test_one_speaker_cannot_be_split():
    with pytest.raises(InputError, match="only 1 separate group"):
        hold_out(segments((number, "sara") for number in range(9)), {"dev": 0.1}, "c")


def test_a_recipe_sets_the_same_clips_apart_for_training_and_evaluation(tmp_path, caplog):
    for number in range(5):
        recording(tmp_path / f"c/{number}.wav", noise(2, number))
        write(tmp_path / f"c/{number}.txt", "نعم")
    text = "train: [{path: c, dev_share: 0.2}]\neval: [{path: c, dev_share: 0.2}]"
    recipe = load_recipe(
        write(tmp_path / "r.yaml", text), [f"--data_root={tmp_path}", f"--cache_dir={tmp_path}"]
    )
    (train,), (dev,) = load_data(recipe)
    assert len(train.targets) == 4
    assert sorted(train.clips["id"][:] + dev.clips["id"][:]) == list("01234")
    assert "in both" not in caplog.text


def test_a_recording_in_train_and_dev_is_reported(tmp_path, caplog):
    recording(tmp_path / "c/episode.wav")
    for start, split in enumerate(["train", "dev"]):
        write_rows(
            tmp_path / f"c/{split}.jsonl",
            [{"audio": "episode.wav", "start": start, "end": start + 1, "text": "لا"}],
        )
    build_dataset(tmp_path / "c", tmp_path / "out")
    assert "in both train and dev or test: 1 (episode); training skips clips that overlap" in caplog.text
