"""Tables, workbooks, subtitles and tars, as people really publish them."""

import datetime
import json
import unicodedata
import zipfile

import openpyxl
import pytest

import klaam_pipeline as kp
from klaam_pipeline import InputError, audio, build_dataset
from klaam_pipeline.prepare import prepared_folder
from tests.corpora.reading import read, read_all
from tests.data.streaming.shards import encoded
from tests.making import pitch, recording, tone, write, write_rows, write_tar

TEXTS = ["صباح الخير", "مساء النور"]


def workbook(file, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(file)
    return file


@pytest.fixture
def corpus(tmp_path):
    for name, hertz in {"a": 400, "b": 600}.items():
        recording(tmp_path / f"corpus/{name}.wav", tone(3, hertz))
    return tmp_path / "corpus"


@pytest.fixture
def prepare(tmp_path):
    def clips(source, **options):
        rows = build_dataset(source, tmp_path / "out", num_workers=1, **options)["train"]
        return [row | {"hertz": pitch(audio.from_flac(row["audio"]["bytes"]))} for row in rows]

    return clips


def test_a_workbook_is_a_table(corpus, prepare, caplog):
    rows = [
        ["Transcripts of May"],
        [],
        ["File name", "Transcription", "SPEAKER_ID", "start", "end"],
        ["a.wav", TEXTS[0], 7, 0.5, datetime.time(0, 0, 2, 500_000)],
        ["b.wav", f"{TEXTS[1]}_x000D_\n", 8.0, 0, 1],
    ]
    workbook(corpus / "all audios.xlsx", notes=[["Typed in May"]], Sheet1=rows)
    clips = prepare(corpus)
    assert [(row["text"], row["speaker"], row["seconds"], row["hertz"]) for row in clips] == [
        (TEXTS[0], "7", 2, 400),
        (TEXTS[1], "8", 1, 600),
    ]
    assert "'notes' is hidden or lacks the header" in caplog.text


def test_a_percentage_reads_as_it_is_shown(corpus):
    book = openpyxl.Workbook()
    for row in (["audio", "text"], ["a.wav", 0.5]):
        book.active.append(row)
    book.active["B2"].number_format = "0%"
    book.save(corpus / "all.xlsx")
    assert [row.text for row in read_all(corpus)] == ["50%"]


@pytest.mark.parametrize("titles", [("Train", "dev"), ("تدريب", "التحقق")])
def test_sheets_that_are_named_for_splits_stay_apart(corpus, titles):
    header = ["audio", "text"]
    sheets = [[header, ["a.wav", TEXTS[0]]], [header[::-1], [TEXTS[1], "b.wav"]]]
    workbook(corpus / "all.xlsx", **dict(zip(titles, sheets, strict=True)))
    assert [(row.split, row.text) for row in read_all(corpus)] == list(
        zip(["train", "dev"], TEXTS, strict=True)
    )


@pytest.mark.parametrize("cell", ["#NAME?", "=A1&B1"])
def test_a_formula_without_a_value_is_no_transcript(corpus, cell):
    workbook(corpus / "a.xlsx", a=[["audio", "text"], ["a.wav", TEXTS[0]], ["b.wav", cell]])
    assert read(corpus)[1] == [("a.xlsx", 3, "malformed_row")]


def test_a_workbook_that_understates_its_rows_is_read_whole(corpus, tmp_path):
    whole = workbook(tmp_path / "a.xlsx", a=[["audio", "text"], ["a.wav", TEXTS[0]], ["b.wav", TEXTS[1]]])
    with zipfile.ZipFile(whole) as old, zipfile.ZipFile(corpus / "a.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b'ref="A1:B3"', b'ref="A1:A1"'))
    assert [row.text for row in read_all(corpus)] == TEXTS


def test_a_damaged_workbook_is_named_and_an_exported_table_is_read_once(corpus, caplog):
    write(corpus / "rows.xlsx", b"PK\x03\x04")
    with pytest.raises(InputError, match=r"rows\.xlsx: is not a whole \.xlsx workbook"):
        read_all(corpus)
    workbook(corpus / "rows.xlsx", a=[["audio", "text"], ["a.wav", TEXTS[0]]])
    write(corpus / "rows.csv", f"audio,text\na.wav,{TEXTS[1]}\n")
    assert [row.text for row in read_all(corpus)] == [TEXTS[1]]
    assert "is read, and not rows.xlsx" in caplog.text


def test_workbooks_serve_for_scores_metadata_and_language_models(corpus, prepare, tmp_path):
    references = workbook(
        tmp_path / "r.xlsx", a=[["id", "text", "city"], ["a", TEXTS[0], "x"], ["b", TEXTS[1], "y"]]
    )
    hypotheses = workbook(tmp_path / "h.xlsx", a=[["utt1", TEXTS[0]], ["utt2", "مساء"]])
    same_ids = workbook(tmp_path / "s.xlsx", a=[["id", "text"], ["utt1", TEXTS[0]], ["utt2", TEXTS[1]]])
    assert kp.score(references=same_ids, hypotheses=hypotheses)["wer"] == 0.25
    assert kp.build_lm(references, tmp_path / "lm.arpa", order=2).words == 4
    write(corpus / "rows.csv", "audio,text\na.wav,نعم\nb.wav,لا\n")
    cities = workbook(tmp_path / "c.xlsx", a=[["id", "city"], ["a", "x"], ["b", "y"]])
    assert [row["city"] for row in prepare(corpus, metadata_file=str(cities))] == ["x", "y"]


def test_a_table_of_labels_is_not_one_of_transcripts(corpus, prepare):
    write(corpus / "metadata.csv", "file_name,label\na.wav,EGY\nb.wav,GLF\n")
    assert [(row["label"], row["text"]) for row in prepare(corpus)] == [("EGY", ""), ("GLF", "")]
    write(corpus / "metadata.csv", "file_name,accent\na.wav,EGY\nb.wav,GLF\n")
    with pytest.raises(InputError, match="--label_column"):
        prepare(corpus)


def test_codes_that_are_equal_as_numbers_stay_apart(corpus, prepare):
    write(corpus / "train.csv", "audio,text,dialect,score\na.wav,نعم,1.1,1\nb.wav,لا,1.10,1.0\n")
    assert [(row["dialect"], row["score"]) for row in prepare(corpus)] == [("1.1", 1), ("1.10", 1)]


def test_labels_that_differ_in_case_or_spaces_are_one_class_or_are_refused(corpus, prepare, cli, tmp_path):
    recording(corpus / "c.wav", tone(1))
    labels = {"a": "egy ", "b": "EGY", "c": "EGY"}
    write_rows(
        corpus / "train.jsonl", [{"audio": f"{name}.wav", "dialect": label} for name, label in labels.items()]
    )
    assert {row["dialect"] for row in prepare(corpus)} == {"EGY"}
    other = write_rows(tmp_path / "other.jsonl", [{"audio": "corpus/a.wav", "dialect": "Egy"}])
    flags = ["--task=classification", f"--cache_dir={tmp_path / 'cache'}", "--preprocessing_num_workers=1"]
    assert "the labels 'EGY' and 'Egy' differ only" in cli("plan", "--dataset_name", corpus, other, *flags)[2]
    with pytest.raises(InputError, match="'EGY' and 'egy'"):
        kp.score(references=["EGY", "GLF"], hypotheses=["egy", "GLF"], task="classification")


def test_rows_whose_letters_excel_has_lost_are_rejected(corpus, prepare, tmp_path):
    write(corpus / "rows.csv", "file,text\na.wav,???? ?? TV\nb.wav,لماذا????\n")
    assert [row["text"] for row in prepare(corpus)] == ["لماذا????"]
    assert [row.reason for row in prepared_folder.read_rejections(tmp_path / "out")] == ["lost_letters"]
    write(corpus / "rows.csv", "file,text\na.wav,???? ??\n")
    with pytest.raises(InputError, match="question marks"):
        prepare(corpus)


@pytest.mark.parametrize(("on_disk", "written"), [("NFD NFD", "NFC"), ("NFC NFC", "NFD"), ("NFD NFC", "NFC")])
def test_paths_match_in_nfc_and_nfd(tmp_path, prepare, on_disk, written):
    paths = ["أخبار/آن/wav/1.wav", "إعلانات/آن/wav/1.wav"]
    for path, hertz in zip(paths, (400, 600), strict=True):
        parts = map(unicodedata.normalize, on_disk.split(), path.split("/", 1))
        recording(tmp_path.joinpath("corpus", *parts), tone(1, hertz))
    write(
        tmp_path / "corpus/rows.csv",
        unicodedata.normalize(written, f"file,text\n{paths[0]},نعم\n{paths[1]},لا\n"),
    )
    assert [(row["text"], row["hertz"]) for row in prepare(tmp_path / "corpus")] == [
        ("نعم", 400),
        ("لا", 600),
    ]


def test_ids_pair_in_nfc_and_nfd_and_with_spaces(tmp_path):
    references = write(tmp_path / "r.csv", "id,text\nأخبار_1,نعم\n")
    hypotheses = write_rows(
        tmp_path / "h.jsonl", [{"id": unicodedata.normalize("NFD", "أخبار 1"), "text": "لا"}]
    )
    assert kp.score(references=references, hypotheses=hypotheses)["missing_in_hypothesis"] == []


@pytest.mark.parametrize("name", ["a.Arabic.srt", "a (Arabic).srt", "a_arabic.srt", "a.العربية.srt"])
def test_subtitles_may_name_their_language_in_full(tmp_path, name):
    recording(tmp_path / "a.dat", format="WAV")
    write(tmp_path / name, f"1\n00:00:01,000 --> 00:00:03,000\n{TEXTS[0]}\n")
    write(tmp_path / "a.English.srt", "1\n00:00:01,000 --> 00:00:03,000\nGood morning\n")
    assert [row.text for row in read(tmp_path)[0]] == [TEXTS[0]]


def test_files_that_are_already_cut_are_read_whole_and_cut_short_ones_are_not(corpus, prepare):
    header = "filename,dialect,duration_sec,start_time_ms,end_time_ms\n"
    write(corpus / "metadata.csv", f"{header}a.wav,Iraqi,3.0,84200,87350\nb.wav,Syrian,3.0,190000,193400\n")
    clips = prepare(corpus)
    assert [(row["dialect"], row["start"], row["seconds"]) for row in clips] == [
        ("Iraqi", 84.2, 3),
        ("Syrian", 190, 3),
    ]
    write(corpus / "metadata.csv", f"{header}a.wav,Iraqi,9.0,84200,93200\nb.wav,Syrian,1.0,190000,191000\n")
    with pytest.raises(InputError, match="past_end"):
        prepare(corpus)


def test_a_webdataset_class_is_in_its_cls_member(tmp_path, prepare):
    members = {"0.wav": encoded(tone(1, 400)), "0.cls": b"0", "1.wav": encoded(tone(1, 600)), "1.cls": b"1\n"}
    corpus = write_tar(tmp_path / "corpus/train-0.tar", members).parent
    for options in ({}, {"label_column": "cls"}):
        assert [(row["cls"], row["hertz"]) for row in prepare(corpus, **options)] == [(0, 400), (1, 600)]
    with pytest.raises(InputError, match="has no text and no column accent"):
        prepare(corpus, label_column="accent")


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["{}.speech.wav", "{}.transcript.txt", "{}.meta.json"], {}),
        (["talk_{}.000_8.190.wav", "talk_{}.000_8.190.txt"], {}),
        (["talk.part{}.wav", "talk.part{}.txt"], {}),
        (
            ["{}.clean.wav", "{}.ar.txt", "{}.noisy.flac", "{}.en.lab"],
            {"audio_column": "clean.wav", "text_column": "ar.txt"},
        ),
    ],
)
def test_a_webdataset_key_ends_at_its_first_dot(tmp_path, prepare, names, options):
    members = {}
    for number, text in enumerate(TEXTS):
        contents = {
            "wav": encoded(tone(1, 400 + 200 * number)),
            "txt": text.encode(),
            "json": json.dumps({"a": 1}).encode(),
        }
        members |= {name.format(number): contents.get(name.rpartition(".")[2], b"other") for name in names}
    corpus = write_tar(tmp_path / "corpus/train-0.tar", members).parent
    assert [(row["text"], row["hertz"]) for row in prepare(corpus, **options)] == [
        (TEXTS[0], 400),
        (TEXTS[1], 600),
    ]
    if options:
        assert {reason for *_, reason in read(corpus)[1]} == {"malformed_row"}
