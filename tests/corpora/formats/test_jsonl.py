import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline import InputError
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds
from tests.corpora.reading import read
from tests.making import write, write_rows


def test_jsonl_common_keys_and_splits(tmp_path):
    write(tmp_path / "wav/a.wav", "")
    write(tmp_path / "wav/b.wav", "")
    write(tmp_path / "about.json", '{"audio": "16 kHz"}')
    rows = [
        {"audio": "wav/a.wav", "text": "أ", "start": "00:01,5", "end": 3, "id": 7, "speaker": "sara"},
        {"audio_filepath": "wav/a.wav", "text": "ب", "offset": 4, "duration": 1.1},
        {"audio": {"path": "wav/b.wav"}, "Sentence": "ج", "end": None, "split": "test"},
    ]
    write_rows(tmp_path / "validation.jsonl", rows)
    segments, rejected = read(tmp_path)
    assert not rejected
    assert [
        (segment.id, segment.split, segment.start, segment.end, segment.references, segment.speaker)
        for segment in segments
    ] == [
        ("7", "dev", 1.5, 3, ("أ",), "sara"),
        ("wav/a_4.000_5.100", "dev", 4, 5.1, ("ب",), ""),
        ("wav/b", "test", 0, None, ("ج",), ""),
    ]


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.integers()
    | st.text()
    | st.sampled_from(["a.wav", "\ud800", "a" * 999]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("path"), inner),
    max_leaves=3,
)
ROWS = st.dictionaries(st.sampled_from(["audio", "text", "start", "end", "duration", "id", "split"]), VALUES)


@given(
    st.lists((ROWS | VALUES).map(json.dumps) | st.sampled_from(["{", "[" * 100_000]), min_size=1, max_size=5)
)
def test_any_line_is_a_segment_or_a_rejection(tmp_path_factory, lines):
    folder = tmp_path_factory.getbasetemp() / "any"
    write(folder / "a.wav", "")
    lines = ["{}", *lines]  # or else the file may begin as one JSON list
    segments, rejected = read(write(folder / "rows.jsonl", "\n".join(lines)))
    numbers = [segment.origin.line for segment in segments] + [line for _, line, _ in rejected]
    assert sorted(numbers) == list(range(1, len(lines) + 1))


@given(st.integers(0, 99), st.integers(0, 59), st.integers(0, 59_999))
def test_clock_times(hours, minutes, milliseconds):
    text = f"{hours:02}:{minutes:02}:{milliseconds // 1000:02},{milliseconds % 1000:03}"
    for digits in ("0123456789", "٠١٢٣٤٥٦٧٨٩"):
        seconds = parse_seconds(text.translate(str.maketrans("0123456789", digits)))
        assert seconds == pytest.approx(hours * 3600 + minutes * 60 + milliseconds / 1000)


def test_a_lost_start_is_not_taken_for_zero(tmp_path):
    write(tmp_path / "a.wav", "")
    write_rows(tmp_path / "a.jsonl", [{"audio": "a.wav", "text": "أ", "start": None, "end": 9}])
    segments, rejected = read(tmp_path)
    assert segments == []
    assert rejected == [("a.jsonl", 1, "malformed_row")]


def test_a_split_with_other_keys_is_not_skipped(tmp_path):
    write_rows(tmp_path / "dev.jsonl", [{"recording_file": "a.wav", "words": "أ"}])
    segments, rejected = read(tmp_path)
    assert segments == []
    assert rejected == [("dev.jsonl", 1, "malformed_row")]


def test_a_mistyped_column_flag_is_refused(tmp_path):
    write_rows(tmp_path / "a.jsonl", [{"audio": "a.wav", "text": "أ", "from": 3}])
    with pytest.raises(InputError, match="has no start column among audio, text, from"):
        read(tmp_path, start_column="form")


def read_one(tmp_path, **row):
    write(tmp_path / "wav/a.wav", "")
    return read(
        write_rows(tmp_path / "rows.jsonl", [{"audio_filepath": "wav/a.wav", "text": "نعم لا"} | row])
    )


@pytest.mark.parametrize(
    ("row", "span"),
    [
        ({"offset": None, "duration": 2}, (0, 2)),
        ({"offset": 1, "duration": None}, (1, None)),
        ({"startMs": 1500, "endMs": 2500}, (1.5, 2.5)),
        ({"audio_filepath": "{data_folder}/wav/a.wav", "_skipme": ""}, (0, None)),
    ],
)
def test_manifests_as_other_tools_write_them(tmp_path, row, span):
    (segment,), _ = read_one(tmp_path, **row)
    assert (segment.start, segment.end) == span


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"_skipme": 1}, "filtered"),
        ({"text": "txt/a.txt"}, "malformed_row"),
        ({"text": "0.00 2.50 نعم"}, "malformed_row"),
        ({"start": None, "end": 2}, "malformed_row"),
        ({"id": "x" * 1001}, "malformed_row"),
    ],
)
def test_a_row_that_would_mislead_is_rejected(tmp_path, row, reason):
    assert read_one(tmp_path, **row) == ([], [("rows.jsonl", 1, reason)])


def test_an_untimed_word_keeps_the_times_of_the_others(tmp_path):
    words = [{"word": "سنة", "start": 0, "end": 1}, {"word": "1950"}, {"word": "تماما", "start": 2, "end": 3}]
    (segment,), _ = read_one(tmp_path, text="سنة 1950 تماما", words=words)
    assert " ".join(word.text for word in segment.words) == "سنة 1950 تماما"
    assert (segment.words[-1].start, segment.words[-1].end) == (2, 3)


def test_a_row_without_times_is_not_a_recording_that_other_rows_divide(tmp_path):
    write(tmp_path / "a.wav", "")
    rows = [{"audio": "a.wav", "text": "نعم", "start": 0, "end": 1}, {"audio": "a.wav", "text": "لا"}]
    assert read(write_rows(tmp_path / "rows.jsonl", rows))[1] == [("rows.jsonl", 2, "bad_times")]
