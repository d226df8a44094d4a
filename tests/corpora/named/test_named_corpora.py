import csv
import shutil
from functools import partial

import pytest

from klaam_pipeline import build_dataset
from klaam_pipeline.prepare import prepared_folder
from tests import miniatures
from tests.corpora.reading import read
from tests.making import write
from tests.miniatures import LINES

LAYOUTS = miniatures.CORPORA | {
    f"mgb5-{name}": partial(miniatures.mgb5, layout=name) for name in ("pieces", "joined")
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_is_detected_and_cut(name, tmp_path, caplog):
    LAYOUTS[name](tmp_path / "المدونة 1")
    splits = build_dataset(tmp_path / "المدونة 1", tmp_path / "out", num_workers=1)
    expected_format = name.replace("qasr", "mgb2").partition("-")[0]
    assert prepared_folder.read_manifest(tmp_path / "out").format == expected_format
    assert list(splits) == ["train", "dev"]
    for clips in splits.values():
        assert [(row["seconds"], row["text"]) for row in clips] == [
            (end - start, text) for start, end, text in LINES
        ] * 2
    assert [record.message for record in caplog.records if record.levelname == "WARNING"] == []


def test_mgb2_buckwalter_xml_wmer_and_speakers(tmp_path):
    miniatures.mgb2(tmp_path)
    shutil.rmtree(tmp_path / "train/xml/utf8")
    write(
        tmp_path / "train/xml/bw/0A1B-2C3D-t1.xml", miniatures.xml("0A1B-2C3D-t1", buckwalter=True, wmer=80.5)
    )
    segments, rejected = read(tmp_path)
    assert [segment.references[0] for segment in segments if segment.split == "train"] == [
        text for *_, text in LINES
    ]
    assert rejected == [("train/xml/bw/0A1B-2C3D-t1.xml", line, "filtered") for line in (5, 6)]
    assert len({segment.speaker for segment in segments}) == 3
    assert read(tmp_path, max_wmer=90)[1] == []


@pytest.mark.parametrize(
    "content",
    ["<transcript><body>", '<!DOCTYPE t [<!ENTITY a SYSTEM "secret.txt">]><transcript>&a;</transcript>', ""],
)
def test_broken_xml_costs_only_its_programme(tmp_path, content):
    miniatures.qasr(tmp_path)
    write(tmp_path / "release/train_20210109/xml/0A1B-2C3D-t0.xml", content)
    segments, rejected = read(tmp_path)
    assert len(segments) == 6
    assert [reason for *_, reason in rejected] == ["malformed_row"]


def test_common_voice_quotes_are_text_and_arabic_is_chosen(tmp_path):
    for language in ("ar", "en"):
        write(tmp_path / language / "clips/a.mp3", "")
        write(tmp_path / language / "clips/b.mp3", "")
        write(
            tmp_path / language / "train.tsv",
            f'client_id\tpath\tsentence\nx\ta.mp3\t"قال {language}\nx\tb.mp3\t"نعم"\n',
        )
    assert [segment.references[0] for segment in read(tmp_path)[0]] == ['"قال ar', '"نعم"']
    assert read(tmp_path, config="en")[0][0].references == ('"قال en',)


@pytest.mark.parametrize("delimiter", ["\t", ";"])
@pytest.mark.parametrize("name", ["common_voice", "fleurs"])
def test_a_table_saved_again_by_a_spreadsheet(tmp_path, name, delimiter):
    LAYOUTS[name](tmp_path)
    before = [(segment.id, segment.references) for segment in read(tmp_path)[0]]
    for file in tmp_path.rglob("*.tsv"):
        rows = [line.split("\t") for line in file.read_text(encoding="utf-8").splitlines()]
        with file.open("w", encoding="utf-16", newline="") as saved:
            csv.writer(saved, delimiter=delimiter, quoting=csv.QUOTE_ALL).writerows([["A title"], [], *rows])
    assert [(segment.id, segment.references) for segment in read(tmp_path)[0]] == before


def test_a_table_with_numbered_rows_is_not_taken_for_fleurs(tmp_path):
    write(tmp_path / "a.wav", "")
    write(tmp_path / "train.tsv", "id\tpath\ttext\tspeaker\n1\ta.wav\tنعم\tsara")
    assert read(tmp_path)[0][0].references == ("نعم",)


def test_common_voice_without_train_keeps_dev_speakers_out_of_it(tmp_path):
    miniatures.common_voice(tmp_path)
    (tmp_path / "cv-corpus/ar/train.tsv").unlink()
    segments, rejected = read(tmp_path)
    assert [segment.split for segment in segments] == ["dev"] * 4 + ["train"] * 4
    assert [reason for *_, reason in rejected] == ["filtered"] * 4


def test_masc_subsets_segment_lists_and_unlisted_videos(tmp_path):
    miniatures.masc(tmp_path)
    write(tmp_path / "subsets/clean_train.csv", "video_id,start,end,text\n-y_T-t0,1,2,نعم\n")
    write(tmp_path / "subsets/noisy_train.csv", "video_id\ngone\n")
    segments, rejected = read(tmp_path)
    assert [(segment.id, segment.references) for segment in segments if segment.split == "train"] == [
        ("-y_T-t0_1.000_2.000", ("نعم",))
    ]
    assert rejected == [
        ("subsets/noisy_train.csv", 2, "no_text"),
        ("subtitles/-y_T-t1.ar.vtt", 0, "filtered"),
    ]
    assert {segment.recording for segment in read(tmp_path, config="clean")[0]} == {"-y_T-t0", "-y_T-d0"}


@pytest.mark.parametrize(
    ("path", "format", "clips", "reasons"),
    [
        ("commonvoice-ar", "common_voice", 100, []),
        ("textgrid-ar", "textgrid", 1, []),
        ("english/ljspeech", "table", 8, []),
        ("english/stm", "stm", 13, []),
        ("english/textgrid", "textgrid", 12, []),
        ("commands/words.ctm", "ctm", 288, []),  # 286 runs of words, two of them over 20 s
    ],
)
def test_real_corpora(real_data, tmp_path, path, format, clips, reasons):
    splits = build_dataset(real_data / path, tmp_path / "out")
    assert prepared_folder.read_manifest(tmp_path / "out").format == format
    assert splits.num_rows == {"train": clips}
    assert [rejection.reason for rejection in prepared_folder.read_rejections(tmp_path / "out")] == reasons
