import csv
import json

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import klaam_pipeline as kp
from klaam_pipeline import InputError
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.corpora.corrections import Corrections, as_cell
from klaam_pipeline.data.load import load_data
from klaam_pipeline.prepare import prepared_folder
from klaam_pipeline.prepare.sharding import worker
from tests.data.streaming.shards import LAYOUTS, make_clips, write_shards
from tests.data.streaming.test_streaming import first_pass, load
from tests.making import demo_speech, read_rows, recording, small_corpus, spelling_corpus, write, write_rows
from tests.training.running import trainer_for

HEADER = ["id", "text", "correction", "split"]
ROWS = [
    ["train0", "باب", "باب سلم", "train"],
    ["train1", "سلم", "drop", "train"],
    ["train2", "بل", "", "train"],
    ["train3", "???", "لام", "train"],
    ["dev0", "مال", "مل", "dev"],
    ["dev1", "سال", "DROP", "dev"],
]
CORRECTED = {"train": ["باب سلم", "بل", "لام"], "dev": ["مل", "بال"]}


def table(file, rows=ROWS, **dialect):
    if file.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for row in [HEADER, *rows]:
            book.active.append(row)
        book.save(file)
    else:
        with file.open("w", encoding=dialect.pop("encoding", "utf-8-sig"), newline="") as output:
            csv.writer(output, **dialect).writerows([HEADER, *rows])
    return file


@pytest.fixture
def corpus(tmp_path):
    return small_corpus(tmp_path / "talks", train=["باب", "سلم", "بل", "???"], dev=["مال", "سال", "بال"])


@pytest.fixture
def cut_ids(monkeypatch):
    ids = []
    cut = worker.cut
    monkeypatch.setattr(
        worker, "cut", lambda segments, *rest: ids.extend(row.id for row in segments) or cut(segments, *rest)
    )
    return ids


def loaded(tmp_path, *flags):
    return load_data(
        load_recipe(
            None, [f"--cache_dir={tmp_path / 'cache'}", "--preprocessing_num_workers=1", *map(str, flags)]
        )
    )


@pytest.mark.parametrize(
    ("name", "dialect"),
    [
        ("a.csv", {}),
        ("a.xlsx", {}),
        ("a.csv", {"delimiter": ";"}),
        ("a.txt", {"delimiter": "\t", "encoding": "utf-16"}),
    ],
)
def test_a_run_takes_corrections_and_cuts_no_other_clip_again(
    corpus, cut_ids, tmp_path, name, dialect, caplog
):
    files = {file: file.read_bytes() for file in corpus.iterdir()}
    loaded(tmp_path, "--dataset_name", corpus)
    cut_ids.clear()
    caplog.clear()
    (train,), (dev,) = loaded(
        tmp_path, "--dataset_name", corpus, "--corrections", table(tmp_path / name, **dialect)
    )
    assert {"train": train.targets, "dev": dev.targets} == CORRECTED
    assert cut_ids == ["train3"]
    assert "not applied" not in caplog.text
    assert {file: file.read_bytes() for file in corpus.iterdir()} == files


def test_prepare_builds_on_its_folder_and_follows_every_edit(corpus, cut_ids, tmp_path, caplog):
    def prepare(rows):
        cut_ids.clear()
        corrections = rows and table(tmp_path / "a.csv", rows)
        splits = kp.build_dataset(corpus, tmp_path / "out", num_workers=1, corrections=corrections)
        return {name: clips["text"][:] for name, clips in splits.items()}

    first = prepare(None)
    assert prepare(ROWS[:2])["train"] == ["باب سلم", "بل"]
    assert not cut_ids
    assert prepare(ROWS) == CORRECTED
    assert cut_ids == ["train3"]
    assert prepare([["train0", "باب", "بب", ""], *ROWS[1:]])["train"] == ["بب", "بل", "لام"]
    assert not cut_ids
    rejected = prepared_folder.read_rejections(tmp_path / "out")
    assert [(row.file, row.line, row.reason) for row in rejected] == [
        ("dev.jsonl", 2, "dropped"),
        ("train.jsonl", 2, "dropped"),
    ]
    assert prepare(ROWS[:1])["train"] == ["باب سلم", "سلم", "بل"]
    assert prepare(None) == first
    assert "not applied" not in caplog.text


def test_only_corrected_clips_are_scored_again(speller, tmp_path, cli, monkeypatch):
    from klaam_pipeline.inference.aligner import Aligner

    corpus = spelling_corpus(tmp_path / "tones", {"train": 6}, seed=0)
    rows = read_rows(corpus / "train.jsonl")
    write_rows(corpus / "train.jsonl", [rows[0] | {"text": "مممم لللل"}, *rows[1:]])
    command = [
        "prepare",
        corpus,
        "--output_dir",
        tmp_path / "out",
        "--align_model",
        speller,
        "--min_align_score=0.5",
    ]
    assert "misaligned: 1" in cli(*command)[1]
    scored = []
    score = Aligner.score
    monkeypatch.setattr(
        Aligner, "score", lambda self, clips, texts: scored.extend(texts) or score(self, clips, texts)
    )
    corrections = table(tmp_path / "a.csv", [[rows[0]["id"], "", rows[0]["text"], ""]])
    assert "Rejected rows: none" in cli(*command, "--corrections", corrections)[1]
    assert scored == [rows[0]["text"]]
    assert min(prepared_folder.load(tmp_path / "out")["train"]["align_score"][:]) > 0.9


@pytest.mark.parametrize("way", ["corpus", "prepared", "prepared with them", "in memory", "pushed"])
def test_every_score_says_what_was_corrected_and_dropped(way, corpus, speller, tmp_path, cli, loopback_hub):
    corrections = table(tmp_path / "a.csv")
    source = corpus
    if way != "corpus":
        before = None if way == "prepared" else corrections
        splits = kp.build_dataset(corpus, tmp_path / "out", num_workers=1, corrections=before)
        source = splits["dev"] if way == "in memory" else tmp_path / "out"
        corrections = None if before else corrections
    if way == "pushed":
        assert cli("push", source, "me/clips")[0] == 0
        source = "me/clips"
        footers = [content[-20_000:] for content in loopback_hub.repos["dataset", source].files.values()]
        assert not any(json.dumps("سال").encode() in footer for footer in footers)
    metrics = kp.evaluate(
        source, model=speller, cache_dir=tmp_path, output_dir=tmp_path / "scores", corrections=corrections
    )
    assert (metrics["utterances"], metrics["corrected_rows"], metrics["dropped_rows"]) == (
        2,
        ["dev0"],
        ["dev1"],
    )
    assert not metrics["missing_audio_rows"]
    assert "1 clip(s) corrected, and 1 dropped" in (tmp_path / "scores/report.html").read_text()


def test_a_runs_score_says_so_too(corpus, one_step, tmp_path):
    code, printed, logged = one_step(corpus, f"--corrections={table(tmp_path / 'a.csv')}", "--no_build_lm")
    assert code == 0
    assert "1 clip(s) corrected, and 1 dropped" in printed + logged
    assert json.loads((tmp_path / "run/metrics.json").read_bytes())["dropped_rows"] == ["dev1"]


def test_a_held_out_dev_stays_the_same_and_counts_its_dropped_clips(tmp_path):
    corpus = spelling_corpus(tmp_path / "tones", {"train": 400}, seed=0)
    _, (dev,) = loaded(tmp_path, "--dataset_name", corpus)
    first, *others = dev.column("id")
    corrections = table(tmp_path / "a.csv", [[first, "", "DROP", "train"]])
    _, (dev,) = loaded(tmp_path, "--dataset_name", corpus, "--corrections", corrections)
    assert dev.column("id") == others
    assert [row["id"] for row in dev.dropped] == [first]


def test_score_and_lm_take_corrections(corpus, tmp_path):
    corrections = table(tmp_path / "a.csv")
    hypotheses = write(tmp_path / "h.txt", "dev0 مل\ndev1 لا\ndev2 بال\n")
    metrics = kp.score(references=corpus, hypotheses=hypotheses, corrections=corrections)
    assert (metrics["wer"], metrics["corrected_rows"], metrics["dropped_rows"]) == (0, ["dev0"], ["dev1"])
    assert kp.build_lm(corpus, tmp_path / "lm.arpa", order=2, corrections=corrections).words == 4


def test_a_score_against_a_corrected_folder_says_so(corpus, tmp_path):
    kp.build_dataset(corpus, tmp_path / "clips", corrections=table(tmp_path / "a.csv"), num_workers=1)
    hypotheses = write(tmp_path / "h.txt", "dev0 مل\ndev1 لا\ndev2 بال\n")
    metrics = kp.score(references=tmp_path / "clips", hypotheses=hypotheses)
    assert (metrics["wer"], metrics["corrected_rows"], metrics["dropped_rows"]) == (0, ["dev0"], ["dev1"])


@pytest.fixture
def numbered(corpus):
    for split in ("train", "dev"):
        rows = read_rows(corpus / f"{split}.jsonl")[:3]
        write_rows(corpus / f"{split}.jsonl", [row | {"id": str(id)} for id, row in enumerate(rows, start=1)])
    return corpus


def test_an_added_row_goes_to_its_own_split_where_ids_recur(numbered, tmp_path):
    rows = [["1", "", "لام", "train"], ["2", "", "DROP", "train"], ["1", "", "مل", "dev"]]
    corrections = table(tmp_path / "a.csv", rows)
    expected = {"train": ["لام", "بل"], "dev": ["مل", "سال", "بال"]}
    splits = kp.build_dataset(numbered, tmp_path / "clips", corrections=corrections, num_workers=1)
    assert {split: clips["text"][:] for split, clips in splits.items()} == expected
    (train,), (dev,) = loaded(tmp_path, "--dataset_name", numbered, "--corrections", corrections)
    assert {"train": train.column("text"), "dev": dev.column("text")} == expected


def test_an_added_row_that_fits_two_clips_is_refused(numbered, tmp_path):
    corrections = table(tmp_path / "a.csv", [["2", "", "DROP", ""]])
    with pytest.raises(InputError, match=r"a.csv:2: several clips have the id 2; fill in the split"):
        loaded(tmp_path, "--dataset_name", numbered, "--corrections", corrections)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_stream_takes_corrections(layout, tiny_model, tmp_path):
    clips = make_clips(16)
    corrections = table(
        tmp_path / "a.csv", [["clip000", clips[0]["text"], "لا", ""], ["clip001", "", "DROP", ""]]
    )
    flags = [
        f"--model={tiny_model}",
        "--streaming",
        "--batch_seconds=4",
        "--max_steps=12",
        f"--cache_dir={tmp_path}",
    ]
    flags += [
        f"--dataset_name={write_shards(tmp_path / 'shards', layout, clips)}",
        f"--corrections={corrections}",
    ]
    heard = {id: text for id, text, _ in first_pass(load(trainer_for(None, tmp_path / "run", *flags)), None)}
    assert heard == {clip["id"]: clip["text"] for clip in clips[2:]} | {"clip000": "لا"}


def test_unknown_ids_and_changed_texts_are_named_and_not_applied(corpus, tmp_path, caplog):
    other = small_corpus(tmp_path / "other", 1, train=["مم", "لل"])
    rows = [
        ["train0", "مم", "مال", "train"],
        ["train2", "قديم", "DROP", "train"],
        ["lost", "", "DROP", "train"],
    ]
    train, _ = loaded(
        tmp_path, "--dataset_name", corpus, other, "--corrections", table(tmp_path / "a.csv", rows)
    )
    assert [clips.targets for clips in train] == [["باب", "سلم", "بل"], ["مال", "لل"]]
    changed, unknown = (message for message in caplog.messages if "not applied" in message)
    assert "text has changed" in changed
    assert changed.endswith(": train2 (line 3)")
    assert unknown.endswith(": lost (line 4)")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([["a", "????", "?? ???", ""]], "a.csv:2: .* not saved as Unicode"),
        ([["a", "نعم", "ok", ""]], "a.csv:2: .* like a remark"),
        ([["a", "نعم", "حذف", ""]], "a.csv:2: .* like a remark"),
        ([["a", "", "DROP", "trian"]], "a.csv:2: its split is 'trian'"),
        ([["a", "", "DORP", ""]], "a.csv:2: .* like a remark"),
        ([["a", "????", "drop it", ""]], "a.csv:2: .* like a remark"),
        ([["a", "نعم", "#NAME?", ""]], "a.csv:2: .* formula or error"),
        ([["", "نعم", "لا", ""]], "a.csv:2: has a correction and no id"),
        ([["a", "نعم", "لا", ""], ["a", "نعم", "DROP", ""]], "a.csv:3: a has another correction on line 2"),
    ],
)
def test_a_doubtful_correction_is_refused_by_its_line(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        Corrections(table(tmp_path / "a.csv", rows))


@given(id=st.text("a0'=-+@.e1 \",أ", min_size=1).filter(str.strip), text=st.text("نعم '\"=+-@,;\n\t07"))
def test_any_id_and_text_come_back_from_the_table(tmp_path_factory, id, text):
    cells = [as_cell(id), as_cell(text), "DROP", ""]
    assert not any(cell.startswith(tuple("=+-@\t")) for cell in cells)
    corrections = Corrections(table(tmp_path_factory.getbasetemp() / "round.csv", [cells]))
    assert corrections.find(id, text)


def test_a_streamed_dev_follows_the_corrections(tmp_path):
    flags = [
        "--dataset_name",
        write_shards(tmp_path / "shards", "parquet", make_clips(400), 100),
        "--streaming",
    ]
    _, (dev,) = loaded(tmp_path, *flags)
    first, second, *others = dev.column("id")
    corrections = table(tmp_path / "a.csv", [[first, "", "لا", ""], [second, "", "DROP", ""]])
    _, (corrected,) = loaded(tmp_path, *flags, "--corrections", corrections)
    assert corrected.column("id") == [first, *others]
    assert corrected.targets[0] == "لا"
    assert loaded(tmp_path, *flags)[1][0].targets == dev.targets


def test_a_correction_is_for_its_own_recording_where_ids_recur(tmp_path):
    corrections = Corrections(
        write(tmp_path / "a.csv", "id,text,correction,recording\n5,نعم,DROP,data/reader1\n")
    )
    assert corrections.find("5", "نعم", recording="reader1")
    assert not corrections.find("5", "نعم", recording="data/reader2")


def test_a_corrected_clip_is_found_to_be_a_copy_of_dev(tmp_path):
    text = "هذا هو النص الصحيح"
    for split, gain, own_text in (("train", 0.5, "كلام آخر تماما"), ("dev", 1, text)):
        recording(tmp_path / f"talks/{split}.wav", gain * demo_speech(0, 4))
        write_rows(tmp_path / f"talks/{split}.jsonl", [{"audio": f"{split}.wav", "text": own_text}])
    corrections = table(tmp_path / "a.csv", [["train", "", text, ""]])
    (train,), _ = loaded(tmp_path, "--dataset_name", tmp_path / "talks", "--corrections", corrections)
    assert train.overlapping == [("train", "dev")]


def test_the_cache_keeps_the_clips_for_every_edit(corpus, cut_ids, tmp_path):
    for rows in (ROWS[:2], ROWS[:1]):
        cut_ids.clear()
        kp.build_dataset(
            corpus, cache_dir=tmp_path, num_workers=1, corrections=table(tmp_path / "a.csv", rows)
        )
    assert not cut_ids
