import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from datasets import ClassLabel, Dataset
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline import InputError, build_dataset, interleave
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.prepare import corpus, prepared_folder
from klaam_pipeline.prepare.metadata import add_columns
from klaam_pipeline.prepare.schema import SCHEMA
from klaam_pipeline.segment import Cell
from tests import miniatures
from tests.making import recording, tone, write, write_rows

TABLE = """,audio,start,end,text,dialect,age,snr,code,checked
0,a.wav,0,1,نعم,Najdi,30,1.5,007,True
1,a.wav,1,2,لا,Najdi,30,1.5,007,True
2,a.wav,2,3,ربما,Hijazi,,2,12,false
"""


def other_columns(clips):
    return clips.remove_columns(SCHEMA.names)[:]


def metadata(path, **options):
    return [segment.metadata for segment in corpus.read(path, CorpusOptions(**options)).segments]


@pytest.fixture
def talks(tmp_path):
    recording(tmp_path / "talks/a.wav")
    return write(tmp_path / "talks/rows.csv", TABLE).parent


@pytest.fixture
def build(tmp_path):
    return lambda source, **options: build_dataset(source, cache_dir=tmp_path, num_workers=1, **options)[
        "train"
    ]


def test_a_tables_other_columns_are_kept_and_typed(talks, build):
    clips = build(talks)
    assert other_columns(clips) == {
        "dialect": ["Najdi", "Najdi", "Hijazi"],
        "age": [30, 30, None],
        "snr": [1.5, 1.5, 2.0],
        "code": ["007", "007", "12"],
        "checked": [True, True, False],
    }
    assert [clips.features[name].dtype for name in ("age", "snr")] == ["int64", "float64"]
    assert build(clips)[:] == clips[:]


def test_keep_columns_limits_them(talks, build):
    assert list(other_columns(build(talks, keep_columns=["age"]))) == ["age"]
    assert build(talks, keep_columns=[]).column_names == SCHEMA.names
    with pytest.raises(InputError, match=r"no column dialet to keep.*: dialect, age"):
        build(talks, keep_columns=["dialet"])


def test_an_edited_cell_is_prepared_again(talks, build):
    build(talks)
    write(talks / "rows.csv", TABLE.replace("Hijazi", "Khaliji"))
    assert build(talks)["dialect"][2] == "Khaliji"


def test_joining_never_crosses_different_values(talks, tmp_path):
    clips = build_dataset(talks, tmp_path / "out", join_seconds=5)["train"]
    assert list(zip(clips["text"], clips["dialect"], strict=True)) == [
        ("نعم لا", "Najdi"),
        ("ربما", "Hijazi"),
    ]
    assert "dialect 1" in prepared_folder.read_manifest(tmp_path / "out").notes[-1]


def test_pieces_keep_the_metadata_and_odd_columns_are_named(tmp_path):
    recording(tmp_path / "talks/a.wav")
    words = [{"word": "نعم", "start": 0.2, "end": 2}, {"word": "لا", "start": 4, "end": 6}]
    row = {"audio": "a.wav", "start": 0, "end": 7, "text": "نعم لا", "words": words}
    write_rows(tmp_path / "talks/rows.jsonl", [row | {"year": "2020", "corpus": "x", "tags": ["a"]}])
    clips = build_dataset(tmp_path / "talks", tmp_path / "out", max_seconds=4)["train"]
    assert other_columns(clips) == {"year": ["2020", "2020"], "source_corpus": ["x", "x"]}
    notes = "\n".join(prepared_folder.read_manifest(tmp_path / "out").notes)
    assert "numbers: tags" in notes
    assert "corpus as source_corpus" in notes


def test_interleave_widens_types_and_fills_missing_columns(talks, build, tmp_path):
    recording(tmp_path / "other/a.wav")
    write_rows(tmp_path / "other/rows.jsonl", [{"audio": "a.wav", "text": "لا", "age": "teens", "snr": 3}])
    mix = interleave([build(talks), build(tmp_path / "other")]).sort(["corpus", "start"])
    assert mix["age"][:] == ["teens", "30", "30", None]
    assert mix["snr"][:] == [3.0, 1.5, 1.5, 2.0]
    assert mix["dialect"][:] == [None, "Najdi", "Najdi", "Hijazi"]
    assert sorted(build(mix)["age"], key=str) == ["30", "30", None, "teens"]


def test_parquet_and_datasets_give_a_class_label_its_name(tmp_path, build):
    flac = recording(tmp_path / "a.flac", tone(1)).read_bytes()
    columns = {"audio": [{"bytes": flac, "path": None}] * 2, "text": ["نعم", "لا"], "gender": [1, -1]}
    dataset = Dataset.from_dict(columns).cast_column("gender", ClassLabel(names=["male", "female"]))
    dataset.to_parquet(tmp_path / "hub/train.parquet")
    for source in (dataset, tmp_path / "hub"):
        assert other_columns(build(source)) == {"gender": ["female", None]}
    pq.write_table(pa.table(columns), tmp_path / "hub/train.parquet")
    assert other_columns(build(tmp_path / "hub")) == {"gender": [1, -1]}


def test_webdataset_keeps_a_samples_json(tmp_path):
    members = {
        "1.flac": recording(tmp_path / "a.flac", tone(1)).read_bytes(),
        "1.json": json.dumps({"text": "نعم", "dialect": "EGY"}).encode(),
    }
    (tmp_path / "shards").mkdir()
    with tarfile.open(tmp_path / "shards/0.tar", "w") as tar:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            tar.addfile(header, io.BytesIO(content))
    assert metadata(tmp_path / "shards") == [{"dialect": "EGY"}]


def test_kaldi_gives_dialect_and_gender(tmp_path):
    recording(tmp_path / "a.wav")
    files = {"wav.scp": "a a.wav", "segments": "u1 a 0 1\nu2 a 1 2", "utt2spk": "u1 sara\nu2 ali"}
    files |= {"utt2lang": "u1 EGY\nu2 LAV", "spk2gender": "sara f", "spk2utt": "sara u1", "utt2dur": "u1 1"}
    for name, content in files.items():
        write(tmp_path / name, content)
    expected = [{"gender": "f", "dialect": "EGY"}, {"gender": None, "dialect": "LAV"}]
    assert metadata(tmp_path) == expected  # a corpus of labels alone
    write(tmp_path / "text", "u1 نعم\nu2 لا")
    assert metadata(tmp_path) == expected


def test_lhotse_gives_its_fields(tmp_path):
    recording(tmp_path / "a.wav")
    supervision = {"id": "u", "start": 0, "duration": 1, "text": "نعم", "gender": "f", "custom": {"snr": 9}}
    audio = {"id": "a", "sources": [{"type": "file", "channels": [0], "source": "a.wav"}]}
    write_rows(tmp_path / "cuts.jsonl", [{"supervisions": [supervision], "recording": audio}])
    assert metadata(tmp_path) == [{"snr": 9, "gender": "f"}]


def test_named_corpora_use_the_same_names(tmp_path):
    miniatures.sada(tmp_path / "sada")
    first = metadata(tmp_path / "sada")[0]
    assert [first[name] for name in ("dialect", "gender", "age", "environment")] == [
        "Najdi",
        "Male",
        "Adult",
        "Clean",
    ]

    miniatures.masc(tmp_path / "masc")
    write(tmp_path / "masc/subsets/clean_dev_meta.csv", "video_id,dialect\n-y_T-d0,egyptian")
    write(tmp_path / "masc/subsets/clean_dev.csv", "video_id,start,end,text\n-y_T-d0,0,1,نعم")
    assert metadata(tmp_path / "masc")[0] == {"dialect": "egyptian", "category": None}
    assert metadata(tmp_path / "masc")[-1] == {"dialect": None, "category": "News"}

    recording(tmp_path / "voice/clips/a.wav")
    write(tmp_path / "voice/train.tsv", "client_id\tpath\tsentence\taccents\tvariant\nx\ta.wav\tنعم\tCairo\t")
    assert metadata(tmp_path / "voice")[0]["dialect"] == "Cairo"


def test_sadas_other_transcript_is_joined_with_the_text(tmp_path, build):
    miniatures.sada(tmp_path / "sada")
    table = tmp_path / "sada/train.csv"
    write(table, table.read_text().replace("3.0,4.25", "2.0,4.25"))
    assert (
        build(tmp_path / "sada", join_seconds=9)["GroundTruthText"][0] == "أهلا بكم, x إلى اللقاء يا مؤمن, x"
    )


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"audio": "/elsewhere/talks/a.wav", "region": "west"}', ["west"] * 3),
        ("id,region\na_1.000_2.000,east", [None, "east", None]),
    ],
)
def test_a_metadata_file_adds_columns(talks, build, tmp_path, content, expected):
    file = write(tmp_path / "more.txt", content)
    assert build(talks, metadata_file=str(file))["region"][:] == expected
    with pytest.raises(InputError, match="names none of the clips"):
        build(talks, metadata_file=str(write(file, "id,region\nother,east")))


@given(st.lists(st.none() | st.text("019.-eE+ناtrue", min_size=1, max_size=22), min_size=1, max_size=4))
def test_typing_a_column_never_changes_what_a_cell_says(cells):
    rows = [{"value": cell and Cell(cell)} for cell in cells]
    values = add_columns(pa.table({"id": ["a"] * len(cells)}), rows)["value"].to_pylist()
    for cell, value in zip(cells, values, strict=True):
        if isinstance(value, float):
            assert value == float(cell)
        else:
            assert (value if value is None else str(value).lower()) == (cell and cell.lower())
