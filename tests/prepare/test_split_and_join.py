from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline import audio, build_dataset
from klaam_pipeline.prepare import prepared_folder
from klaam_pipeline.prepare.slicing import Bounds
from klaam_pipeline.prepare.split_and_join import join_neighbours, split_at_pauses
from klaam_pipeline.segment import AudioRef, Origin, Segment, Word
from tests.making import recording, tone, write, write_rows


def segment(start, end, text, speaker="", words=()):
    return Segment(
        id=text,
        origin=Origin("f"),
        split="train",
        recording="r",
        audio=AudioRef(Path("r")),
        start=start,
        end=end,
        references=(text,),
        speaker=speaker,
        words=tuple(words),
    )


@given(st.lists(st.tuples(st.sampled_from([0, 0.05, 0.3, 7]), st.floats(0.1, 2)), min_size=2, max_size=80))
def test_pieces_fit_and_keep_every_word_with_its_audio(timing):
    words = []
    time = 0
    for number, (pause, length) in enumerate(timing):
        start = time + pause
        time = start + length
        words.append(Word(f"w{number}", start, time))
    pieces = split_at_pauses(
        segment(0, time, " ".join(word.text for word in words), words=words), Bounds(0.3, 5)
    )
    assert " ".join(piece.references[0] for piece in pieces).split() == [word.text for word in words]
    assert all(piece.end - piece.start <= 5 for piece in pieces)
    assert all(piece.start - 1e-6 <= piece.words[0].start for piece in pieces)
    assert all(piece.words[-1].end <= piece.end + 1e-6 for piece in pieces)
    assert all(before.end <= after.start + 1e-6 for before, after in pairwise(pieces))


@pytest.mark.parametrize(("text", "expected"), [("أ، ب ج. د", ["أ، ب ج.", "د"]), ("أ ب ج", [])])
def test_a_long_row_is_split_at_its_longest_pause_if_its_word_times_fit_its_text(tmp_path, text, expected):
    recording(tmp_path / "c/a.wav", tone(45))
    write(tmp_path / "c/a.stm", f"a 1 s 0 40 {text}\na 1 s 41 42 نعم")
    write(tmp_path / "c/a.ctm", "a 1 1 4 أ\na 1 5.5 4 ب\na 1 10 4 ج\na 1 30 9 د")
    clips = build_dataset(tmp_path / "c", tmp_path / "out", max_seconds=15)["train"]
    assert clips["text"][:] == [*expected, "نعم"]
    assert len(prepared_folder.read_rejections(tmp_path / "out")) == (0 if expected else 1)
    notes = prepared_folder.read_manifest(tmp_path / "out").notes
    assert notes == (["Long segments split between words: 1, into 2"] if expected else [])


def test_real_word_times_leave_no_word_out(real_data, tmp_path):
    source = real_data / "commands/mgb3"
    whole = build_dataset(source, tmp_path / "a")
    pieces = build_dataset(source, tmp_path / "b", max_seconds=3, word_times="../words.ctm")
    for split in whole:
        assert " ".join(pieces[split]["text"][:]) == " ".join(whole[split]["text"][:])
    assert max(pieces["train"]["seconds"][:]) <= 3
    assert pieces["dev"]["seconds"][:] == whole["dev"]["seconds"][:]


def test_only_close_neighbours_of_one_speaker_are_joined():
    rows = [
        (2.2, 3, "b"),
        (0, 2, "a"),
        (3, 4.5, "c"),
        (4.5, 6, "d"),
        (7, 8, "e"),
        (8, 9, "f", "omar"),
        (9, 10, "g"),
    ]
    joined = join_neighbours([segment(*row) for row in rows], 5)
    assert [piece.id for piece in joined] == ["a..c", "d", "e", "f", "g"]
    assert [piece.start for piece in joined[:2]] == [0, 4.5]
    assert [piece.end for piece in joined[:2]] == [4.5, 6]
    assert [piece.references for piece in joined[:2]] == [("a b c",), ("d",)]


def test_joining_and_choosing_a_channel(tmp_path):
    recording(tmp_path / "c/a.wav", np.stack([tone(4, 300), tone(4, 900)], axis=1))
    write_rows(
        tmp_path / "c/a.jsonl",
        [{"audio": "a.wav", "start": start, "end": start + 1, "text": "نعم"} for start in (0, 1.25)],
    )
    (row,) = build_dataset(tmp_path / "c", tmp_path / "out", join_seconds=8, channel=2)["train"]
    assert row["text"] == "نعم نعم"
    assert np.allclose(audio.from_flac(row["audio"]["bytes"]), tone(2.25, 900), atol=1e-4)
