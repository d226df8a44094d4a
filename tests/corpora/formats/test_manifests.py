"""lhotse, NeMo, WebDataset and Parquet."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from klaam_pipeline import audio, build_dataset
from klaam_pipeline.prepare import prepared_folder
from klaam_pipeline.segment import Word
from tests.corpora.reading import read
from tests.making import recording, tone, write, write_rows, write_tar

RECORDING = {"id": "r", "sources": [{"type": "file", "channels": [0, 1], "source": "/old/wav/r.wav"}]}
SUPERVISION = {
    "id": "s",
    "recording_id": "r",
    "start": 1.5,
    "duration": 2,
    "channel": 1,
    "text": "نعم",
    "speaker": "sara",
}


def summary(segments):
    return [
        (
            segment.id,
            segment.split,
            segment.start,
            segment.end,
            segment.audio.channel,
            segment.speaker,
            *segment.references,
        )
        for segment in segments
    ]


def test_lhotse_recordings_and_supervisions(tmp_path):
    write(tmp_path / "wav/r.wav", "")
    aligned = SUPERVISION | {"alignment": {"word": [["نعم", 1.5, 1, None]]}}
    for kind, rows in (
        ("recordings", [RECORDING]),
        ("supervisions", [aligned, SUPERVISION | {"recording_id": "x"}, {}]),
    ):
        write(tmp_path / f"c_{kind}_dev.jsonl.gz", gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    segments, rejected = read(tmp_path)
    assert summary(segments) == [("s", "dev", 1.5, 3.5, 2, "sara", "نعم")]
    assert segments[0].words == (Word("نعم", 1.5, 2.5),)
    assert [row[1:] for row in rejected] == [(2, "missing_audio"), (3, "malformed_row")]


def test_lhotse_cuts(tmp_path):
    write(tmp_path / "wav/r.wav", "")
    cut = {"id": "c", "start": 10, "duration": 5, "supervisions": [SUPERVISION], "recording": RECORDING}
    faster = cut | {"recording": RECORDING | {"transforms": [{"name": "Speed"}]}}
    write_rows(tmp_path / "cuts_train.jsonl", [cut, faster, {"id": "mixed", "tracks": []}])
    segments, rejected = read(tmp_path)
    assert summary(segments) == [("s", "train", 11.5, 13.5, 2, "sara", "نعم")]
    assert [reason for *_, reason in rejected] == ["filtered", "missing_audio"]


@pytest.fixture
def encoded(tmp_path):
    return lambda seconds, suffix="flac": recording(
        tmp_path / f"scratch.{suffix}", tone(seconds)
    ).read_bytes()


def build(tmp_path, **options):
    """Prepare the corpus, and return each clip's split, seconds and text, and the reasons for rejections."""
    splits = build_dataset(tmp_path / "corpus", tmp_path / "out", num_workers=1, **options)
    rows = [(split, row["seconds"], row["text"]) for split, clips in splits.items() for row in clips]
    return rows, [rejection.reason for rejection in prepared_folder.read_rejections(tmp_path / "out")]


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_webdataset_shards_are_read_in_place(tmp_path, encoded, suffix):
    first = {
        "0.flac": encoded(1),
        "0.txt": "أ".encode(),
        "1.json": b'{"sentence": "b", "start": 50, "end": 52}',
    }
    first |= {
        "1.mp3": encoded(2, "mp3"),
        "../2.wav": b"junk",
        "../2.txt": b"c",
        "3.txt": b"d",
        "._0.flac": b"",
    }
    write_tar(tmp_path / f"corpus/train-000.{suffix}", first)
    write_tar(tmp_path / f"corpus/validation/000.{suffix}", {"0.wav": encoded(3, "wav"), "0.txt": b"e"})
    clips, reasons = build(tmp_path)
    assert clips == [("train", 1, "أ"), ("train", 2, "b"), ("dev", 3, "e")]
    assert reasons == ["corrupt_audio", "missing_audio"]
    assert len(list((tmp_path / "corpus").rglob("*.*"))) == 2


@pytest.mark.parametrize("kept_bytes", [34_000, 50_000])
def test_a_truncated_shard_keeps_its_whole_samples_and_is_named(tmp_path, encoded, kept_bytes):
    members = {
        f"{number}.{suffix}": content
        for number in range(3)
        for suffix, content in (("txt", b"a"), ("wav", encoded(1, "wav")))
    }
    shard = write_tar(tmp_path / "corpus/0.tar", members)
    write(shard, shard.read_bytes()[:kept_bytes])
    clips, reasons = build(tmp_path)
    assert clips == [("train", 1, "a")]
    assert set(reasons) == {"corrupt_audio"}


def test_nemo_tar_shards(tmp_path, encoded):
    write_tar(tmp_path / "corpus/audio_0.tar", {"_d_a.flac": encoded(5), "_d_b.flac": encoded(1)})
    rows = [
        {"audio_filepath": "_d_b.flac", "duration": 1, "text": "أ", "shard_id": 0},
        {"audio_filepath": "_d_a.flac", "offset": 0, "duration": 2, "text": "ب", "shard_id": 0},
        {"audio_filepath": "_d_a-sub1.flac", "offset": 2, "duration": 3, "text": "ج", "shard_id": 0},
    ]
    write_rows(tmp_path / "corpus/tarred_audio_manifest.json", rows)
    write_rows(tmp_path / "corpus/sharded_manifests/manifest_0.json", rows)
    clips, reasons = build(tmp_path)
    assert clips == [("train", 2, "ب"), ("train", 3, "ج"), ("train", 1, "أ")]
    assert reasons == []


def test_parquet_with_the_audio_inside(tmp_path, encoded):
    cells = [{"bytes": encoded(seconds), "path": None} for seconds in (1, 2, 3, 4)] + [None]
    columns = {
        "id": [7] * 5,
        "audio": cells,
        "transcription": ["أ", "", "ج", "د", "ه"],
        "start": [60.0] * 5,
        "end": [61.0] * 5,
    }
    (tmp_path / "corpus").mkdir()
    pq.write_table(pa.table(columns), tmp_path / "corpus/test-00000-of-00002.parquet", row_group_size=3)
    write(tmp_path / "corpus/test-00001-of-00002.parquet", "junk")
    rows, reasons = build(tmp_path)
    assert rows == [("test", 1, "أ"), ("test", 3, "ج"), ("test", 4, "د")]
    assert reasons == ["no_text", "corrupt_audio", "malformed_row"]
    clips = prepared_folder.load(tmp_path / "out")["test"]
    assert len(set(clips["id"][:])) == 3
    assert np.allclose(audio.from_flac(clips[2]["audio"]["bytes"]), tone(4), atol=1e-4)


@pytest.mark.parametrize("cell", ["a.wav", {"bytes": None, "path": "a.wav"}])
def test_parquet_with_paths(tmp_path, cell):
    recording(tmp_path / "corpus/a.wav")
    pq.write_table(
        pa.table({"audio": [cell], "said": ["أ"], "start": [1.0], "end": [3.0]}),
        tmp_path / "corpus/a.parquet",
    )
    clips, reasons = build(tmp_path, text_column="said")
    assert clips == [("train", 2, "أ")]
    assert reasons == []
