import json
import re
from itertools import groupby, product
from unittest import mock

import numpy as np
import pytest
import torch
import torchaudio.functional
from datasets import load_from_disk
from hypothesis import given, settings
from hypothesis import strategies as st

from klaam_pipeline import InputError, Recognizer, build_dataset
from klaam_pipeline.inference import forced_alignment
from klaam_pipeline.inference.alphabet import Alphabet
from klaam_pipeline.inference.forced_alignment import WORD_BOUNDARY
from klaam_pipeline.text import to_buckwalter
from tests.inference.speech import TrueSpan, emissions_of, programme, share_inside, text_of
from tests.making import read_rows, recording, spelling_corpus, spoken, write, write_rows

TWO_LETTERS = Alphabet({"<pad>": 0, "|": 1, "a": 2, "b": 3}, 4, 0.02)


def test_align_a_long_recording_with_untranscribed_stretches_and_strange_words(recognizer, monkeypatch):
    piece_frames = []
    best_path = forced_alignment.best_path

    def recording_best_path(emissions, *arguments, **keywords):
        piece_frames.append(len(emissions))
        return best_path(emissions, *arguments, **keywords)

    monkeypatch.setattr(forced_alignment, "best_path", recording_best_path)
    samples, all_spans = programme(2000)
    untranscribed = [*all_spans[:60], *all_spans[700:900], *all_spans[-40:]]
    spans = [*all_spans[60:700], *all_spans[900:-40]]
    strange = {100: "2024", 300: "(BBC)", 500: "<UNK>", 900: f"«{spans[900].word}» —"}
    written = [strange.get(index, span.word) for index, span in enumerate(spans)]
    alignment = recognizer.align(samples, " ".join(written), max_seconds=10)

    assert [word.text for word in alignment.words] == written
    assert share_inside(alignment.words, spans) == 1
    strange_words = [alignment.words[index] for index in strange]
    assert share_inside(strange_words, [spans[index] for index in strange]) == 1
    assert max(piece_frames) < len(samples) / 320 / 5
    assert " ".join(utterance.text for utterance in alignment.utterances) == " ".join(written)
    untranscribed_times = np.array([(span.start + span.end) / 2 for span in untranscribed])
    for utterance in alignment.utterances:
        assert 0 < utterance.end - utterance.start <= 10
        assert not np.any((utterance.start < untranscribed_times) & (untranscribed_times < utterance.end))


@settings(max_examples=60)
@given(
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=25),
    st.text("ab_|", max_size=120),
    st.booleans(),
)
def test_forced_align_gives_ordered_spans_to_any_text_however_it_is_cut(words, frames, words_are_spoken):
    tokenized = [TWO_LETTERS.tokenize(word) for word in words]
    if words_are_spoken:
        frames += "|".join("_".join(word) for word in words)
    emissions = emissions_of(frames.ljust(forced_alignment.frames_needed(tokenized), "_"), TWO_LETTERS)
    with mock.patch.multiple(forced_alignment, _PIECE_FRAMES=10, _MAX_CELLS=300, _MIN_ANCHOR_TOKENS=1):
        spans = forced_alignment.forced_align(emissions, tokenized, TWO_LETTERS)

    edges = [0]
    for span, word in zip(spans, words, strict=True):
        assert span.end_frame - span.first_frame >= len(word)
        edges += [span.first_frame, span.end_frame]
    edges.append(len(emissions))
    assert edges == sorted(edges)


def collapse(path):
    return [token_id for token_id, _ in groupby(path) if token_id != 0]


@pytest.mark.parametrize("seed", range(5))
def test_no_path_is_likelier_than_the_viterbi_path(seed, monkeypatch):
    monkeypatch.setattr(forced_alignment, "_BLANK_IN_WORD_COST", 0)
    alphabet = Alphabet({"<pad>": 0, "a": 1, "b": 2}, 3, 0.02)
    emissions = np.log(np.random.default_rng(seed).dirichlet([1, 1, 1], 8)).astype(np.float32)
    all_paths = product(range(3), repeat=8)
    valid_paths = [path for path in all_paths if path[0] == path[-1] == 0 and collapse(path) == [1, 1, 2]]
    labels = np.array([WORD_BOUNDARY, 1, 1, 2, WORD_BOUNDARY])
    _, scores = forced_alignment.best_path(emissions, labels, alphabet, all_transcribed=True)
    assert scores.sum() == pytest.approx(emissions[np.arange(8), valid_paths].sum(axis=1).max())


@settings(max_examples=40)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=20), st.integers(0, 60), st.integers(0, 999))
def test_the_viterbi_path_is_the_one_that_torchaudio_finds(token_ids, spare_frames, seed):
    alphabet = Alphabet({"<pad>": 0, "a": 1, "b": 2, "c": 3, "d": 4}, 5, 0.02)
    frames = 2 * len(token_ids) + spare_frames
    emissions = np.log(np.random.default_rng(seed).dirichlet([1] * 5, frames + 2)).astype(np.float32)
    inner = slice(1, -1)  # our path begins and ends with a frame outside the word
    expected_paths, expected_scores = torchaudio.functional.forced_align(
        torch.from_numpy(emissions[None, inner]), torch.tensor([token_ids])
    )
    labels = np.array([WORD_BOUNDARY, *token_ids, WORD_BOUNDARY])
    with mock.patch.object(forced_alignment, "_BLANK_IN_WORD_COST", 0):
        label_indices, scores = forced_alignment.best_path(emissions, labels, alphabet, all_transcribed=True)
    path = np.array([0, *token_ids, 0])[label_indices]  # -1, for no label, is a blank too
    assert path[inner].tolist() == expected_paths[0].tolist()
    np.testing.assert_allclose(scores[inner], expected_scores[0], atol=1e-5)


def test_alignment_score_is_high_only_for_the_text_that_is_spoken():
    emissions = emissions_of("____ab_|___ba__", TWO_LETTERS)
    tokenized = [[2, 3], [3, 2]]
    spans = forced_alignment.forced_align(emissions, tokenized, TWO_LETTERS)
    assert [span.first_frame for span in spans] == [4, 11]
    assert [span.end_frame for span in spans] == [6, 13]
    assert forced_alignment.alignment_score(emissions, tokenized, TWO_LETTERS) == 1
    assert forced_alignment.alignment_score(emissions, tokenized[::-1], TWO_LETTERS) < 0.1


@pytest.mark.parametrize(
    ("text", "message"),
    [("", "no word"), ("hello", "no word"), ("اب " * 99, "cannot be said")],
    ids=["empty", "latin", "too long"],
)
def test_a_text_that_cannot_be_aligned(recognizer, text, message):
    with pytest.raises(InputError, match=message):
        recognizer.align(programme(3)[0], text)


def test_align_turns_a_recording_without_times_into_clips_that_say_their_text(speller, tmp_path, cli):
    samples, spans = programme(80)
    file = recording(tmp_path / "my talk.wav", samples)
    text = write(tmp_path / "talk.bw", to_buckwalter(f"{text_of(spans[:5])}\n{text_of(spans[5:])}"))
    code, printed, _ = cli("align", file, text, "--model", speller, "--max_seconds", 8)
    assert code == 0
    assert json.loads(printed.splitlines()[0])["text"] == text_of(spans[:5])

    corpus = write(tmp_path / "corpus/talk.jsonl", printed)
    clips = build_dataset(corpus, tmp_path / "clips", max_seconds=8)["train"]
    assert " ".join(clips["text"][:]) == text_of(spans)
    cli("evaluate", tmp_path / "clips", "--model", speller, "--output_dir", tmp_path / "scored")
    assert json.loads((tmp_path / "scored/metrics.json").read_text())["cer"] < 0.03


def subtitles_of(spans, retime):
    """Return cues of four words, with each time passed through `retime`."""

    def timestamp(seconds):
        minutes, seconds = divmod(retime(seconds), 60)
        return f"00:{int(minutes):02d}:{seconds:06.3f}"

    cues = [spans[first : first + 4] for first in range(0, len(spans), 4)]
    return "".join(
        f"{timestamp(cue[0].start)} --> {timestamp(cue[-1].end)}\n{text_of(cue)}\n\n" for cue in cues
    )


def test_align_finds_and_restores_shifted_and_stretched_subtitles(speller, tmp_path, cli):
    samples, spans = programme(120)
    corpus = tmp_path / "corpus"
    retimings = {"right": float, "late": lambda time: time + 2, "slow": lambda time: time * 1.0427}
    for name, retime in retimings.items():
        recording(corpus / f"{name}.wav", np.pad(samples, (0, 80_000), "wrap"))
        write(corpus / f"{name}.srt", subtitles_of(spans, retime))
    prepare = ["prepare", corpus, "--output_dir", tmp_path / "clips", "--align_model", speller]
    _, printed, _ = cli(*prepare)
    assert "most clips fit badly: late, slow." in printed

    for name in ("late", "slow"):
        subtitles = corpus / f"{name}.srt"
        _, restored, _ = cli("align", corpus / f"{name}.wav", subtitles, "--model", speller, "--format=srt")
        write(subtitles, restored)
    code, printed, _ = cli(*prepare, "--min_align_score", 0.5, "--strict")
    assert code == 0
    assert "fit badly" not in printed
    clips = load_from_disk(tmp_path / "clips")["train"]
    untouched = clips.filter(lambda name: name == "right", input_columns="recording")
    assert untouched["start"][:] == pytest.approx([span.start for span in spans[::4]], abs=1e-3)


def test_prepare_splits_long_segments_and_filters_wrong_transcripts(speller, tmp_path, cli):
    corpus = spelling_corpus(tmp_path / "corpus", {"train": 100}, seed=3)
    rows = read_rows(corpus / "train.jsonl")
    swapped = rows[10::20]
    for row, text in zip(swapped, np.roll([row["text"] for row in swapped], 1), strict=True):
        row["text"] = str(text)
    swapped_ids = [row["id"] for row in swapped]
    samples, spans = programme(70)
    recording(corpus / "long.wav", samples)
    rows.append({"id": "long", "audio": "long.wav", "start": 0, "end": spans[-1].end, "text": text_of(spans)})
    rows.append({"id": "latin", "audio": "long.wav", "start": 0, "end": 30, "text": "no"})
    write_rows(corpus / "train.jsonl", rows)

    prepared = tmp_path / "clips"
    prepare = ["prepare", corpus, "--output_dir", prepared, "--align_model", speller, "--max_seconds=9"]
    _, printed, _ = cli(*prepare)
    assert "Long segments split by alignment: 1, into" in printed
    clips = load_from_disk(prepared)["train"]
    assert set(swapped_ids) <= set(clips.sort("align_score")["id"][:10])
    pieces = [clip for clip in clips if clip["id"].startswith("long_part")]
    assert " ".join(piece["text"] for piece in pieces) == text_of(spans)
    assert all(piece["seconds"] <= 9 for piece in pieces)
    assert all(piece["align_score"] > 0.5 for piece in pieces)

    _, printed, _ = cli("plan", "--dataset_name", prepared, "--min_align_score=0.3", "--json")
    assert json.loads(printed)["corpora"][0]["clips"] == len(clips) - len(swapped)
    cli(*prepare, "--min_align_score=0.3")
    rejected = {row["id"]: row["reason"] for row in read_rows(prepared / "rejected.jsonl")}
    assert rejected == dict.fromkeys(["latin", *swapped_ids], "misaligned")


@pytest.mark.slow
def test_real_aligned_words_have_their_middle_inside_the_true_span(real_data):
    folder = real_data / "english/textgrid"
    word_tier = (folder / "acoustic_corpus.TextGrid").read_text().split('"IntervalTier"')[1]
    intervals = re.findall(r'([\d.]+)\s+([\d.]+)\s+"([^"\s]+)"', word_tier)
    spans = [TrueSpan(float(start), float(end), word) for start, end, word in intervals]
    alignment = Recognizer("facebook/wav2vec2-base-960h").align(
        folder / "acoustic_corpus.wav", text_of(spans)
    )
    print(f"{share_inside(alignment.words, spans):.1%} of {len(spans)} words")
    assert len(spans) > 50
    assert share_inside(alignment.words, spans) >= 0.95


def test_a_line_that_was_never_spoken_becomes_no_clip(tmp_path, cli, speller):
    rng = np.random.default_rng(0)
    first, unspoken, last = "اب سل ما بل لم", "مس بس", "لم اب سل مب"
    recording(
        tmp_path / "talk.wav", np.concatenate([spoken(first, rng), np.zeros(48_000), spoken(last, rng)])
    )
    text = write(tmp_path / "talk.txt", f"{first}\n{unspoken}\n{last}\n")
    code, _, logged = cli(
        "align", tmp_path / "talk.wav", text, "--model", speller, "--output_dir", tmp_path / "out"
    )
    assert code == 0
    assert "never to be spoken" in logged
    assert [row["text"] for row in read_rows(tmp_path / "out/talk.jsonl")] == [first, unspoken, last]
    assert build_dataset(tmp_path / "out", cache_dir=tmp_path, num_workers=1)["train"]["text"] == [
        first,
        last,
    ]
