import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline import build_dataset
from klaam_pipeline.config.load import make_recipe
from klaam_pipeline.data.load import load_data
from klaam_pipeline.prepare.max_hours import sample_order, take_hours
from tests.making import noise, recording, write_rows


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Twelve files of two clips each. Three files share a recording's name."""
    folder = tmp_path_factory.mktemp("talks") / "talks"
    for split, count in {"train": 12, "dev": 2}.items():
        rows = []
        for number in range(count):
            name = f"wav/{split}{number}.wav"
            recording(folder / name, noise(2, [number, len(split)]))
            clip = {"audio": name, "recording": f"{split}-video{number // 3}", "text": "نعم"}
            rows += [
                clip | {"id": f"{split}{number}_{start}", "start": start, "end": start + 1}
                for start in (0, 1)
            ]
        write_rows(folder / f"{split}.jsonl", rows)
    return folder


def sampled(corpus, seconds, cache, **keys):
    settings = {"dataset_name": corpus, "max_hours": seconds / 3600, "cache_dir": cache, "eval": []}
    (train,), _ = load_data(make_recipe(None, settings | {"preprocessing_num_workers": 1, **keys}))
    return train


@pytest.mark.parametrize("splits", ["train", "train+dev"])
def test_a_prepared_folder_gives_the_sample_of_its_corpus(corpus, splits, tmp_path):
    build_dataset(corpus, tmp_path / "prepared", num_workers=1)
    for seconds in (1, 7, 15):
        expected = sorted(sampled(corpus, seconds, tmp_path, train_split_name=splits).column("id"))
        assert sum(id.startswith("train") for id in expected) == seconds + 1
        assert (
            sorted(sampled(tmp_path / "prepared", seconds, tmp_path, train_split_name=splits).column("id"))
            == expected
        )


@pytest.mark.parametrize("has_times", [True, False])
def test_rejected_rows_count_in_the_sample_of_a_prepared_folder_too(has_times, tmp_path):
    rows = []
    for number in range(12):
        seconds = 1 if number % 2 else 21  # too long for a clip
        recording(tmp_path / f"talks/{number}.wav", noise(seconds, [number]))
        times = {"start": 0, "end": seconds} if has_times else {}
        rows.append({"id": f"clip{number}", "audio": f"{number}.wav", "text": "نعم", **times})
    write_rows(tmp_path / "talks/train.jsonl", rows)
    build_dataset(tmp_path / "talks", tmp_path / "prepared", num_workers=1)
    expected = sorted(sampled(tmp_path / "talks", 24, tmp_path).column("id"))
    assert 0 < len(expected) < 6
    assert sorted(sampled(tmp_path / "prepared", 24, tmp_path).column("id")) == expected


def test_a_folder_of_an_earlier_release_keeps_its_sample_by_recording(corpus, tmp_path):
    build_dataset(corpus, tmp_path / "prepared", num_workers=1)
    (tmp_path / "prepared/train/klaam_sample_order.f64").unlink()
    manifest = tmp_path / "prepared/klaam_dataset.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"checksums": {}}))
    first_two = sorted((f"train-video{number}" for number in range(4)), key=sample_order)[:2]
    assert set(sampled(tmp_path / "prepared", 7, tmp_path).column("recording")) == set(first_two)


@given(st.lists(st.integers(0, 5_000)), st.floats(0.01, 5))
def test_take_hours_takes_just_enough_and_measures_no_more(lengths, hours):
    remaining = iter(enumerate(lengths))
    taken = list(take_hours(remaining, hours))
    assert taken == list(range(len(taken)))
    assert sum(lengths[: len(taken)][:-1]) < hours * 3600
    assert sum(lengths[: len(taken)]) >= hours * 3600 or len(taken) == len(lengths)
    assert len(list(remaining)) == len(lengths) - len(taken)
