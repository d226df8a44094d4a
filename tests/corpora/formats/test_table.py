import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline import InputError
from tests.corpora.reading import read
from tests.making import write

CLEAN = "audio,start,end,text\nصوت/حلقة 1.wav,1.5,62.25,أهلا بكم\n"


@pytest.fixture
def read_table(tmp_path):
    def run(content, name="list.csv", **options):
        write(tmp_path / "صوت/حلقة 1.wav", "")
        write(tmp_path / "صوت/._حلقة 1.wav", "")
        write(tmp_path / name, content)
        segments, rejected = read(tmp_path, **options)
        return [
            (segment.recording, segment.start, segment.end, *segment.references) for segment in segments
        ], [row[1:] for row in rejected]

    return run


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("cp1256"),
        "sep=;\n" + CLEAN.replace(",", ";").replace("1.5", "1,5").replace("62.25", "62,25"),
        CLEAN.replace("1.5", "00:00:01.500").replace("62.25", '"0:01:02,25"'),
        CLEAN.replace("1.5", "١٫٥").replace("62.25", "٦٢٫٢٥"),
        "My corpus, 2024,,\n\n" + CLEAN.replace("\n", "\n,,,\n\n"),
        CLEAN.replace("audio,start,end,text", "File Name, Start (s), END_TIME, Transcript"),
        CLEAN.replace("audio,start,end,text", "الملف,البداية,النهاية,النص"),
        CLEAN.replace("start,end", "start_ms,duration[ms]").replace("1.5,62.25", "1500,60750"),
        CLEAN.replace("صوت/حلقة 1.wav", "D:\\old\\صوت\\حلقة 1.WAV"),
        CLEAN.replace("صوت/حلقة 1.wav", "حلقة 1"),
        CLEAN.replace("أهلا بكم", ">hlA bkm"),
        CLEAN + CLEAN.partition("\n")[0],
    ],
)
def test_a_table_as_people_save_it(read_table, content):
    segments, rejected = read_table(content, "LIST.CSV")
    assert segments == [("صوت/حلقة 1", 1.5, 62.25, "أهلا بكم")]
    assert rejected == []


def test_flags_name_other_columns(read_table):
    content = CLEAN.replace("audio,start,end,text", "clip,from,to,said")
    with pytest.raises(InputError, match=r"begins with 'clip,from,to,said'.*--audio_column"):
        read_table(content)
    columns = {"audio_column": "clip", "start_column": "from", "end_column": "to", "text_column": "said"}
    assert read_table(content, **columns) == read_table(CLEAN)
    with pytest.raises(InputError, match="has no speaker column"):
        read_table(content, **columns, speaker_column="who")
    numbers = dict(zip(columns, "1234", strict=True))
    assert read_table(content.partition("\n")[2], **numbers) == read_table(CLEAN)


def test_a_bad_row_costs_only_itself(read_table):
    rows = ['حلقة 1,1,2,"قال', "حلقة 1,2,3,نعم, لا", "حلقة 1,3,,نعم", "حلقة 1,,4,نعم", 'حلقة 1,5,6,"لا, نعم"']
    segments, rejected = read_table("\n".join(["audio,start,end,text", *rows]))
    assert [text for *_, text in segments] == ['"قال', "لا, نعم"]
    assert rejected == [(line, "malformed_row") for line in (3, 4, 5)]


def test_a_split_with_another_header_is_not_skipped(read_table, tmp_path):
    write(tmp_path / "dev.csv", "clip,said\nx,y\n")
    with pytest.raises(InputError, match=r"dev\.csv: begins with"):
        read_table(CLEAN, "train.csv")


@given(
    st.lists(st.text('اب ,;"|\t', min_size=1).map(lambda text: f"ا{text}\nب"), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_what_csv_writes_comes_back(tmp_path_factory, texts, delimiter):
    folder = tmp_path_factory.getbasetemp() / "written"
    write(folder / "a.wav", "")
    content = io.StringIO()
    writer = csv.writer(content, delimiter=delimiter)
    writer.writerow(("audio", "start", "end", "text"))
    writer.writerows(("a.wav", number, number + 1, text) for number, text in enumerate(texts))
    segments, rejected = read(write(folder / "a.csv", content.getvalue()))
    assert [segment.references[0] for segment in segments] == texts
    assert rejected == []


@pytest.mark.parametrize("times", ["from,to", "from,duration"])
def test_unrecognised_times_do_not_pair_text_with_the_wrong_audio(read_table, times):
    content = f"id,audio,{times},text\na,حلقة 1,1,2,نعم\nb,حلقة 1,5,3,لا"
    segments, rejected = read_table(content)
    assert segments == []
    assert rejected == [(2, "bad_times"), (3, "bad_times")]


@pytest.mark.parametrize("name", ["1.wav", "wav/1.wav"])
def test_another_splits_file_of_the_same_name_does_not_stand_in_for_a_missing_file(tmp_path, name):
    write(tmp_path / "dev" / name, "")
    for split in ("train", "dev"):
        write(tmp_path / split / "metadata.csv", f"file_name,text\n{name},نعم")
    assert read(tmp_path)[1] == [("train/metadata.csv", 2, "missing_audio")]


@pytest.mark.parametrize(
    ("labels", "channels"),
    [("AB", [1, 2]), ("01", [1, 2]), ("12", [1, 2]), (["MBC", "Jazeera"], [None, None])],
)
def test_a_channel_column_chooses_the_channel(tmp_path, labels, channels):
    write(tmp_path / "a.wav", "")
    rows = [f"a.wav,{start},{start + 1},{label},نعم\n" for start, label in enumerate(labels)]
    segments, _ = read(write(tmp_path / "a.csv", "audio,start,end,channel,text\n" + "".join(rows)))
    assert [segment.audio.channel for segment in segments] == channels
