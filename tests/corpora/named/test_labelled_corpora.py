from collections import Counter

import pytest

from klaam_pipeline import InputError
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.prepare import corpus
from tests import miniatures
from tests.making import recording, tone, write


def read(path, **options):
    return corpus.read(path, CorpusOptions(**options))


def labels(found, column="dialect"):
    return sorted((segment.split, segment.metadata[column]) for segment in found.segments)


@pytest.mark.parametrize(
    "layout", ["{split}/{label}/1.wav", "v1/{split}/wav/{label}/x/1.wav", "{label}/{split}/1.wav"]
)
def test_a_folder_for_each_class(tmp_path, layout):
    expected = [(split, label) for split in ("dev", "train") for label in ("Egyptian", "نجدي")]
    for split, label in expected:
        recording(tmp_path / layout.format(split=split, label=label), tone(1))
    found = read(tmp_path)
    assert found.format == "class_folders"
    assert labels(found) == expected
    assert found.default_bounds.max_seconds == 3600
    assert labels(read(tmp_path, label_column="accent"), "accent") == expected


def test_folders_with_unread_files_are_classes_only_on_request(tmp_path):
    for name in ("a/1.wav", "b/1.wav"):
        recording(tmp_path / name, tone(1))
    write(tmp_path / "a/1.docx", "")
    with pytest.raises(InputError, match=r"found no transcripts.*1 .docx"):
        read(tmp_path)
    assert len(read(tmp_path, label_column="dialect").segments) == 2


def test_a_table_of_labels_needs_no_text(tmp_path):
    recording(tmp_path / "a.wav")
    write(tmp_path / "rows.csv", "path,start,end,dialect,mood\na.wav,0,1,EGY,calm\na.wav,1,2,LAV,calm")
    assert labels(read(tmp_path)) == [("train", "EGY"), ("train", "LAV")]
    assert read(tmp_path, label_column="mood").segments[0].references == ()


def test_adi5(tmp_path):
    miniatures.adi5(tmp_path)
    recording(tmp_path / "test/wav/x.wav", tone(1))
    write(tmp_path / "test/reference", "x 5\ny 1\n")
    found = read(tmp_path)
    assert found.format == "adi5"
    assert Counter(labels(found))["test", "NOR"] == 1
    assert (found.segments[1].recording, found.segments[1].source_start) == ("show-d0", 3.0)
    assert [(row.id, row.reason) for row in found.rejections] == [("y", "missing_audio")]


def test_adi17_with_a_file_for_each_video_or_segment(tmp_path):
    miniatures.adi17(tmp_path)
    found = read(tmp_path)
    assert found.format == "adi17"
    assert labels(found) == [
        (split, label) for split in ("dev", "train") for label in ("ALG", "ALG", "EGY", "EGY")
    ]
    assert (found.segments[0].start, found.segments[0].end) == (0.5, 2.0)
    for segment in found.segments:
        recording(tmp_path / f"clips/{segment.id}.wav", tone(1))
    for file in tmp_path.glob("data/*/segments"):
        file.unlink()
    cut = read(tmp_path)
    assert labels(cut) == labels(found)
    assert (cut.segments[0].source_start, cut.segments[0].end) == (0.5, None)


def test_a_held_out_split_has_each_class_and_divides_no_recording(real_data):
    found = read(real_data / "dialects/adi5", dev_share=0.25)
    recordings = {split: {row.recording for row in found.only(split).segments} for split in ("train", "dev")}
    assert recordings["train"].isdisjoint(recordings["dev"])
    assert {label for split, label in labels(found) if split == "dev"} == {"EGY", "GLF", "LAV", "MSA", "NOR"}
