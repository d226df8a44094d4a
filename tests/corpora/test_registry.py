import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from klaam_pipeline import InputError
from tests import miniatures
from tests.corpora.reading import read
from tests.making import recording, write


def test_no_transcripts_names_the_files_that_are_there(tmp_path):
    for name in ("a.wav", "b.wav", "a.docx"):
        write(tmp_path / name, "x")
    with pytest.raises(InputError, match=r"2 \.wav, 1 \.docx"):
        read(tmp_path)


def test_an_option_that_the_reader_does_not_use_gets_a_warning(tmp_path, caplog):
    miniatures.sada(tmp_path)
    read(tmp_path, config="Najdi")
    assert "config is Najdi, which has no effect" in caplog.text


@pytest.mark.parametrize(("config", "text"), [(None, "نعم"), ("ar_eg", "نعم"), ("en_us", "yes")])
def test_local_parquet_is_read_in_one_language(tmp_path, config, text):
    flac = recording(tmp_path / "a.flac").read_bytes()
    for language, word in {"ar_eg": "نعم", "en_us": "yes"}.items():
        file = write(tmp_path / f"fleurs/parquet-data/{language}/train-00000.parquet", "")
        pq.write_table(pa.table({"audio": [{"bytes": flac, "path": "a"}], "transcription": [word]}), file)
    assert [segment.references[0] for segment in read(tmp_path / "fleurs", config=config)[0]] == [text]


@pytest.mark.parametrize(
    ("folder", "split"), [("driving test tips", "train"), ("test set", "test"), ("ar_dev", "dev")]
)
def test_a_title_that_mentions_a_split_is_not_one(tmp_path, folder, split):
    write(tmp_path / folder / "a.wav", "")
    write(tmp_path / folder / "a.txt", "نعم")
    assert [segment.split for segment in read(tmp_path)[0]] == [split]


def test_a_file_name_that_recurs_is_found_in_its_own_folder(tmp_path):
    paths = [f"speaker{speaker}/{number}.wav" for speaker in range(3) for number in range(2)]
    for path in paths:
        write(tmp_path / "wav" / path, "")
    write(tmp_path / "rows.csv", "audio,text\n" + "".join(f"/old/disk/{path},نعم\n" for path in paths))
    assert [segment.audio.file for segment in read(tmp_path)[0]] == [
        tmp_path / "wav" / path for path in paths
    ]


def test_an_overlong_line_is_refused(tmp_path):
    write(tmp_path / "a.wav", "")
    write(tmp_path / "rows.csv", "audio,text\na.wav," + "a" * (2**24 + 1))
    with pytest.raises(InputError, match=r"rows\.csv:2: is over the limit"):
        read(tmp_path)
