import json
from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from klaam_pipeline import build_dataset
from klaam_pipeline.corpora.formats.prepared_rows import PreparedSegment
from klaam_pipeline.prepare import cache_key, prepared_folder
from klaam_pipeline.prepare.model_pass import ModelPass
from klaam_pipeline.prepare.schema import SCHEMA
from klaam_pipeline.prepare.slicing import Bounds
from klaam_pipeline.segment import AudioRef, Member, Origin, Reason, Rejection, Word
from tests.making import recording, write, write_rows

MEMBER = Member(group=1, position=2, name="a.wav", column="audio", size=3)
AUDIO = AudioRef(Path("/absent/talks.parquet"), MEMBER, channel=1)
SEGMENT = PreparedSegment(
    id="a1",
    origin=Origin("rows.jsonl", 1),
    split="train",
    recording="a",
    audio=AUDIO,
    start=1.0,
    end=2.5,
    references=("نعم",),
    speaker="sara",
    corpus="talks",
    source_end=2.5,
    seconds=1.5,
    metadata={"align_score": 0.5},
)
REJECTION = Rejection(id="a2", file="rows.jsonl", line=2, reason=Reason.NO_TEXT, message="has no transcript")
CHANGES = {
    "id": ["a3"],
    "origin": [Origin("other.jsonl", 1), Origin("rows.jsonl", 3)],
    "split": ["dev"],
    "recording": ["b"],
    "audio": [
        AUDIO._replace(file=Path("/absent/other.parquet")),
        AUDIO._replace(channel=None),
        *(
            AUDIO._replace(member=MEMBER._replace(**{name: value * 2}))
            for name, value in MEMBER._asdict().items()
        ),
    ],
    "start": [1.001],
    "end": [2.501, None],
    "references": [("لا",), ("نعم", "لا")],
    "speaker": [""],
    "source_start": [7.0],
    "corpus": ["other"],
    "source_end": [3.0],
    "metadata": [{"align_score": 0.6}, {}],
}
# These only choose the pieces of a long segment and the bounds, which the key has.
NO_CHANGES = {"words": (Word("نعم", 1, 2),), "seconds": 2.0}


def key(segment=SEGMENT, rejections=(REJECTION,), bounds=(0.3, 20), aligning=None, corpus="talks"):
    settings = cache_key.settings_key(corpus, Bounds(*bounds), aligning, SCHEMA)
    jobs = [cache_key.job_key([[segment]], settings)]
    return cache_key.corpus_key("/absent", Bounds(*bounds), jobs, rejections)


def test_cache_key_of_a_known_input():
    # If this fails, every user's corpora will be cut again. That is right only with a new CACHE_KEY_VERSION.
    assert cache_key.CACHE_KEY_VERSION == 3
    assert key() == "7e26207a5d5af5ca117ff29c9ccd27622bfcc95398b281a159e5d5029bbbacd4"


def test_cache_key_changes_with_its_version(monkeypatch):
    before = key()
    monkeypatch.setattr(cache_key, "CACHE_KEY_VERSION", cache_key.CACHE_KEY_VERSION + 1)
    assert key() != before


def test_cache_key_has_a_decision_on_every_field_of_a_segment():
    assert {field.name for field in fields(PreparedSegment)} == CHANGES.keys() | NO_CHANGES.keys()
    assert key(replace(SEGMENT, **NO_CHANGES)) == key()
    assert key(replace(SEGMENT, start=1)) == key()


@pytest.mark.parametrize("name", CHANGES)
def test_cache_key_changes_with_a_segments_value(name):
    for value in CHANGES[name]:
        assert key(replace(SEGMENT, **{name: value})) != key()


def test_cache_key_changes_with_the_rejected_rows_and_not_with_their_wording():
    assert key(rejections=[replace(REJECTION, message="its text is empty")]) == key()
    assert key(rejections=[]) != key()
    for change in ({"id": "b"}, {"file": "b"}, {"line": 9}, {"reason": Reason.FILTERED}):
        assert key(rejections=[replace(REJECTION, **change)]) != key()


def test_cache_key_changes_with_the_settings_and_the_aligner(tmp_path):
    def aligned(dtype="float32", min_score=0.0):
        return key(aligning=ModelPass(SimpleNamespace(name=str(tmp_path), dtype=dtype), min_score))

    keys = [key(), key(bounds=(0, 20)), key(bounds=(0.3, 15)), key(corpus="other")]
    keys += [aligned(), aligned(dtype="bfloat16"), aligned(min_score=0.1)]
    write(tmp_path / "model.safetensors", "")
    keys.append(aligned())
    assert len(set(keys)) == len(keys)


def write_corpus(folder, bad_start):
    rows = [{"audio": "a.wav", "start": start, "end": 2, "text": "نعم"} for start in (0, bad_start)]
    write_rows(folder / "rows.jsonl", rows)
    return folder


def test_a_new_message_is_stored_without_cutting_again(tmp_path):
    recording(tmp_path / "talks/a.wav")
    build_dataset(write_corpus(tmp_path / "talks", "soon"), tmp_path / "out")
    (shard,) = tmp_path.glob("out/train/*.arrow")
    written = shard.stat().st_mtime_ns

    build_dataset(write_corpus(tmp_path / "talks", "later"), tmp_path / "out")
    (rejection,) = prepared_folder.read_rejections(tmp_path / "out")
    assert "later" in rejection.message
    assert shard.stat().st_mtime_ns == written


def test_a_folder_with_an_earlier_releases_key_is_cut_again_in_place(tmp_path):
    recording(tmp_path / "talks/a.wav")
    corpus = write_corpus(tmp_path / "talks", 1)
    rows = build_dataset(corpus, tmp_path / "out", num_workers=1)["train"][:]
    file = tmp_path / "out/klaam_dataset.json"
    manifest = json.loads(file.read_bytes())
    write(file, json.dumps(manifest | {"fingerprint": "0" * 64}))

    assert build_dataset(corpus, tmp_path / "out", num_workers=1)["train"][:] == rows
    assert json.loads(file.read_bytes()) == manifest
