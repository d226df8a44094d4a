"""A row of a metadata_file goes to its own clips, and replaces their cells."""

import pyarrow as pa
import pytest

import klaam_pipeline as kp
from klaam_pipeline.config.selection import read_where
from klaam_pipeline.corpora.metadata_file import read_metadata
from klaam_pipeline.prepare import where
from tests.making import read_rows, small_corpus, write, write_rows


@pytest.mark.parametrize(
    ("path", "recordings", "matched"),
    [
        ("cairo/001.wav", ["cairo/001", "rabat/001"], ["cairo/001"]),
        ("/data/cairo/001.wav", ["cairo/001", "rabat/001", "001"], ["cairo/001"]),
        ("001.wav", ["cairo/001", "rabat/002"], ["cairo/001"]),
        ("001.wav", ["cairo/001", "001"], ["001"]),
    ],
)
def test_a_row_goes_to_its_own_recording_alone(tmp_path, path, recordings, matched):
    file = write(tmp_path / "dialects.csv", f"audio,dialect\n{path},EGY\n")
    cells = read_metadata(file, recordings, recordings)
    assert [name for name, found in zip(recordings, cells, strict=True) if found] == matched


def test_its_columns_replace_the_corpuss_whatever_their_case(tmp_path):
    corpus = small_corpus(tmp_path / "corpus", train=["باب"] * 6)
    write_rows(
        corpus / "train.jsonl", [row | {"dialect": "Najdi"} for row in read_rows(corpus / "train.jsonl")]
    )
    lines = "".join(f"train{number},Hijazi,{'abc'[number % 3]}\n" for number in range(6))
    file = write(tmp_path / "fixed.csv", f"ID,Dialect,Speaker\n{lines}")
    clips = kp.build_dataset(
        corpus, cache_dir=tmp_path, metadata_file=str(file), dev_share=0.3, num_workers=1
    )
    assert set(clips["train"]["dialect"]) == {"Hijazi"}
    assert len(set(clips["dev"]["speaker"])) == 1
    assert set(clips["train"]["speaker"]).isdisjoint(clips["dev"]["speaker"])


def test_a_where_list_names_each_value_of_its_column_once(monkeypatch):
    calls = []
    monkeypatch.setattr(where, "group_name", lambda value: calls.append(value) or str(value))
    ids = [f"u{number}" for number in range(300)]
    where.require_known_values([pa.table({"id": ids})], read_where({"id": ids[:100]}), "corpus")
    assert len(calls) <= 400
