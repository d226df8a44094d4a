import json
import re
from itertools import groupby, product
from unittest import mock

import numpy as np
import pytest
import torch
from datasets import load_from_disk
from hypothesis import given, settings
from hypothesis import strategies as st
from torchaudio.functional import forced_align

from klaam_pipeline import InputError, Recognizer, build_dataset
from klaam_pipeline.inference.alignment import forced_alignment, viterbi
from klaam_pipeline.inference.alphabet import Alphabet
from klaam_pipeline.text import to_buckwalter
from tests.inference.speech import emissions_of, programme, share_inside, text_of
from tests.making import read_rows, recording, spelling_corpus, write, write_rows


@pytest.fixture(scope="module")
def recognizer(speller):
    return Recognizer(speller)


def test_a_long_recording_with_untranscribed_stretches_and_strange_words(recognizer, monkeypatch):
    sizes, best_path = [], forced_alignment.best_path
    monkeypatch.setattr(
        forced_alignment,
        "best_path",
        lambda own, *more, **how: sizes.append(len(own)) or best_path(own, *more, **how),
    )
    samples, spans = programme(2000)
    untranscribed = [*spans[:60], *spans[700:900], *spans[-40:]]
    spans = [span for span in spans if span not in set(untranscribed)]
    strange = {100: "2024", 300: "(BBC)", 500: "<UNK>", 900: f"«{spans[900][2]}» —"}
    written = [strange.get(number, word) for number, (*_, word) in enumerate(spans)]
    alignment = recognizer.align(samples, " ".join(written), max_seconds=10)

    assert [word.text for word in alignment.words] == written
    assert share_inside(alignment.words, spans) == 1
    assert share_inside([alignment.words[n] for n in strange], [spans[n] for n in strange]) == 1
    assert max(sizes) < len(samples) / 320 / 5
    assert " ".join(utterance.text for utterance in alignment.utterances) == " ".join(written)
    assert all(0 < utterance.end - utterance.start <= 10 for utterance in alignment.utterances)
    middles = np.array([(start + end) / 2 for start, end, _ in untranscribed])
    assert sum(((u.start < middles) & (middles < u.end)).sum() for u in alignment.utterances) == 0


@settings(max_examples=60)
@given(
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=25),
    st.text("ab_|", max_size=120),
    st.data(),
)
def test_any_text_that_fits_gets_ordered_spans_however_it_is_cut(words, heard, data):
    alphabet = Alphabet({"<pad>": 0, "|": 1, "a": 2, "b": 3}, 4, 0.02)
    spellings = [alphabet.spell(word) for word in words]
    frames = data.draw(st.sampled_from([heard, heard + "|".join(map("_".join, words))]))
    emissions = emissions_of(frames.ljust(forced_alignment.frames_needed(spellings), "_"), alphabet)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"_PIECE_FRAMES": 10, "_MAX_CELLS": 300, "_SURE_LABELS": 1}.items():
            patch.setattr(forced_alignment, name, value)
        spans = forced_alignment.forced_align(emissions, spellings, alphabet)
    edges = [0, *(edge for span in spans for edge in (span.first, span.last)), len(emissions)]
    assert edges == sorted(edges)
    assert all(span.last - span.first >= len(word) for span, word in zip(spans, words, strict=True))


@pytest.mark.parametrize("seed", range(5))
def test_no_path_is_likelier_than_the_one_found(seed, monkeypatch):
    monkeypatch.setattr(viterbi, "_BLANK_IN_WORD", 0)
    alphabet = Alphabet({"<pad>": 0, "a": 1, "b": 2}, 3, 0.02)
    emissions = np.log(np.random.default_rng(seed).dirichlet([1, 1, 1], 8)).astype(np.float32)
    spelling = [
        path
        for path in product(range(3), repeat=8)
        if path[0] == path[-1] == 0 and [token for token, _ in groupby(path) if token] == [1, 1, 2]
    ]
    _, scores = viterbi.best_path(emissions, np.array([-1, 1, 1, 2, -1]), alphabet, all_transcribed=True)
    assert scores.sum() == pytest.approx(emissions[np.arange(8), spelling].sum(axis=1).max())


@settings(max_examples=40)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=20), st.integers(0, 60), st.integers(0, 999))
def test_the_path_is_the_one_that_torchaudio_finds(labels, spare_frames, seed):
    alphabet = Alphabet({"<pad>": 0, "a": 1, "b": 2, "c": 3, "d": 4}, 5, 0.02)
    frames = 2 * len(labels) + spare_frames
    emissions = np.log(np.random.default_rng(seed).dirichlet([1] * 5, frames + 2)).astype(np.float32)
    # Ours begins and ends with a frame outside the word.
    expected, scores = forced_align(torch.from_numpy(emissions[None, 1:-1]), torch.tensor([labels]))
    with mock.patch.object(viterbi, "_BLANK_IN_WORD", 0):
        places, ours = viterbi.best_path(
            emissions, np.array([-1, *labels, -1]), alphabet, all_transcribed=True
        )
    assert np.array([0, *labels, 0, 0])[places[1:-1]].tolist() == expected[0].tolist()
    np.testing.assert_allclose(ours[1:-1], scores[0], atol=1e-5)


def test_a_text_fits_what_says_it_and_nothing_else():
    alphabet = Alphabet({"<pad>": 0, "|": 1, "a": 2, "b": 3}, 4, 0.02)
    emissions, spellings = emissions_of("____ab_|___ba__", alphabet), [[2, 3], [3, 2]]
    assert [
        (span.first, span.last) for span in forced_alignment.forced_align(emissions, spellings, alphabet)
    ] == [
        (4, 6),
        (11, 13),
    ]
    assert forced_alignment.alignment_score(emissions, spellings, alphabet) == 1
    assert forced_alignment.alignment_score(emissions, spellings[::-1], alphabet) < 0.1


@pytest.mark.parametrize(
    ("text", "message"), [("", "no word"), ("hello", "no word"), ("اب " * 99, "cannot be said")]
)
def test_a_text_that_cannot_be_aligned(recognizer, text, message):
    with pytest.raises(InputError, match=message):
        recognizer.align(programme(3)[0], text)


def test_a_recording_without_times_becomes_clips_that_say_their_text(speller, recognizer, tmp_path, cli):
    samples, spans = programme(80)
    file = recording(tmp_path / "my talk.wav", samples)
    text = write(tmp_path / "talk.bw", to_buckwalter(f"{text_of(spans[:5])}\n{text_of(spans[5:])}"))
    code, out, _ = cli("align", file, text, "--model", speller, "--max_seconds", 8)
    assert (code, json.loads(out.splitlines()[0])["text"]) == (0, text_of(spans[:5]))
    clips = build_dataset(write(tmp_path / "c/talk.jsonl", out), tmp_path / "clips", max_seconds=8)["train"]
    assert " ".join(clips["text"][:]) == text_of(spans)
    cli("evaluate", tmp_path / "clips", "--model", speller, "--output_dir", tmp_path / "scored")
    assert json.loads((tmp_path / "scored/metrics.json").read_text())["cer"] < 0.03


def srt(spans, retime):
    def clock(seconds):
        return f"00:{int(retime(seconds) // 60):02d}:{retime(seconds) % 60:06.3f}"

    cues = [spans[first : first + 4] for first in range(0, len(spans), 4)]
    return "".join(f"{clock(own[0][0])} --> {clock(own[-1][1])}\n{text_of(own)}\n\n" for own in cues)


def test_shifted_and_stretched_subtitles_are_found_and_restored(speller, tmp_path, cli):
    samples, spans = programme(120)
    for name, retime in {"right": float, "late": lambda t: t + 2, "slow": lambda t: t * 1.0427}.items():
        recording(tmp_path / f"c/{name}.wav", np.pad(samples, (0, 80_000), "wrap"))
        write(tmp_path / f"c/{name}.srt", srt(spans, retime))
    prepare = ["prepare", tmp_path / "c", "--output_dir", tmp_path / "clips", "--align_model", speller]
    assert "most clips fit badly: late, slow." in cli(*prepare)[1]

    for name in ("late", "slow"):
        out = cli(
            "align",
            tmp_path / f"c/{name}.wav",
            tmp_path / f"c/{name}.srt",
            "--model",
            speller,
            "--format=srt",
        )[1]
        write(tmp_path / f"c/{name}.srt", out)
    code, out, _ = cli(*prepare, "--min_align_score", 0.5, "--strict")
    assert (code, "fit badly" in out) == (0, False)
    clips = load_from_disk(tmp_path / "clips")["train"].filter(
        lambda name: name == "right", input_columns="recording"
    )
    assert clips["start"][:] == pytest.approx([span[0] for span in spans[::4]], abs=1e-3)


def test_prepare_splits_long_segments_and_filters_wrong_transcripts(speller, tmp_path, cli):
    rows = read_rows(spelling_corpus(tmp_path / "c", {"train": 100}, seed=3) / "train.jsonl")
    swapped = rows[10::20]
    for row, text in zip(swapped, np.roll([row["text"] for row in swapped], 1), strict=True):
        row["text"] = str(text)
    samples, spans = programme(70)
    recording(tmp_path / "c/long.wav", samples)
    long = [
        {"id": "long", "start": 0, "end": spans[-1][1], "text": text_of(spans)},
        {"id": "latin", "start": 0, "end": 30, "text": "no"},
    ]
    write_rows(tmp_path / "c/train.jsonl", [*rows, *(row | {"audio": "long.wav"} for row in long)])
    prepare = [
        "prepare",
        tmp_path / "c",
        "--output_dir",
        tmp_path / "clips",
        "--align_model",
        speller,
        "--max_seconds=9",
    ]
    assert "Long segments split by alignment: 1, into" in cli(*prepare)[1]
    clips = load_from_disk(tmp_path / "clips")["train"]
    assert {row["id"] for row in swapped} <= set(clips.sort("align_score")["id"][:10])
    pieces = [clip for clip in clips if clip["id"].startswith("long_part")]
    assert " ".join(piece["text"] for piece in pieces) == text_of(spans)
    assert all(piece["seconds"] <= 9 and piece["align_score"] > 0.5 for piece in pieces)

    plan = json.loads(cli("plan", "--dataset_name", tmp_path / "clips", "--min_align_score=0.3", "--json")[1])
    cli(*prepare, "--min_align_score=0.3")
    rejected = {row["id"]: row["reason"] for row in read_rows(tmp_path / "clips/rejected.jsonl")}
    assert rejected == dict.fromkeys(["latin", *(row["id"] for row in swapped)], "misaligned")
    assert plan["corpora"][0]["clips"] == len(clips) - len(swapped)


def test_real_words_have_their_middle_inside_the_true_span(real_data):
    grid = (real_data / "english/textgrid/acoustic_corpus.TextGrid").read_text().split('"IntervalTier"')[1]
    spans = [
        (float(a), float(b), word) for a, b, word in re.findall(r'([\d.]+)\s+([\d.]+)\s+"([^"\s]+)"', grid)
    ]
    recognizer = Recognizer("facebook/wav2vec2-base-960h")
    alignment = recognizer.align(real_data / "english/textgrid/acoustic_corpus.wav", text_of(spans))
    print(f"{share_inside(alignment.words, spans):.1%} of {len(spans)} words")
    assert len(spans) > 50
    assert share_inside(alignment.words, spans) >= 0.95
