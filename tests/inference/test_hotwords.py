import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import klaam_pipeline as kp
from klaam_pipeline.inference.beam_search import BeamSearch
from klaam_pipeline.inference.hotwords import BONUS_PER_LETTER, Match, PhraseScorer, read_hotwords
from tests.inference.test_beam_search import ALPHABET, BY_HAND, decode
from tests.making import demo_speech, recording, spelling_corpus, spoken, write

pytest.importorskip("flashlight.lib.text")

DOUBTFUL = [{"C": 0.8, "H": 0.2}, *"AT"]


@pytest.fixture(params=["with lm", "without lm"])
def lm(request, tmp_path):
    return write(tmp_path / "lm.arpa", BY_HAND) if request.param == "with lm" else None


def test_a_hotword_that_the_language_model_lacks_wins_only_where_it_is_nearly_heard(lm):
    frames = [{"C": 0.55, "H": 0.45}, *"AT"]
    search = BeamSearch(lm, ALPHABET, 50, [("hat",)])
    assert decode(BeamSearch(lm, ALPHABET, 50, [("doe",)]), frames) == "CAT"
    assert decode(search, frames, lm_weight=0.3) == "HAT"
    assert decode(search, DOUBTFUL, lm_weight=0) == "HAT"
    assert decode(search, "CAT|BAT|DOE") == "CAT BAT DOE"


def test_a_phrase_is_favoured_only_as_a_whole():
    search = BeamSearch(None, ALPHABET, 50, [("hat", "doe")])
    assert decode(search, [*DOUBTFUL, *"|DOE"]) == "HAT DOE"
    assert decode(search, [*DOUBTFUL, *"|BAT"]) == "CAT BAT"
    assert decode(search, DOUBTFUL) == "CAT"


@given(st.lists(st.integers(0, 3), max_size=12))
def test_a_sentence_keeps_the_bonus_of_its_whole_phrases(word_ids):
    words = ["a", "bb", "ccc", "d"]
    scorer = PhraseScorer([("a", "bb"), ("ccc",)], words)
    match = Match()
    total = 0
    for word_id in word_ids:
        match, bonus = scorer.step(match, word_id)
        total += bonus
    text = " ".join(words[word_id] for word_id in word_ids)
    assert total - match.advance == 3 * BONUS_PER_LETTER * (text.count("a bb") + text.count("ccc"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_may_have_blank_lines_and_windows_endings(tmp_path, encoding):
    file = write(tmp_path / "names.txt", " عبد  الله\r\n\r\nقطر\r\n".encode(encoding))
    assert read_hotwords(str(file)) == {1: "عبد الله", 3: "قطر"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "file not found"),
        ("\n", "is empty"),
        ("باب\nسلم، باب", "names.txt:2: has a comma"),
        ("باب " * 13, "names.txt:1: has over 12 words"),
        ("باب\n" * 10_001, "has over 10,000 lines"),
        ("BBC", "has no name that this model can spell"),
    ],
    ids=range(6),
)
def test_a_bad_file_gets_one_message(speller, tmp_path, content, message):
    if content:
        write(tmp_path / "names.txt", content)
    with pytest.raises(kp.InputError, match=message):
        kp.Recognizer(speller, hotwords=tmp_path / "names.txt")


def test_a_name_that_cannot_be_spelt_is_named_and_new_names_decode_again(speller, tmp_path, cli):
    file = recording(tmp_path / "a.wav", spoken("سلم باب", np.random.default_rng(0)))
    command = ["transcribe", file, "--model", speller, "--output_dir", tmp_path / "out", "--hotwords"]
    _, _, logged = cli(*command, write(tmp_path / "names.txt", "بَاب\nBBC"))
    assert "1 line(s) are not favoured" in logged
    assert "line 2 (BBC)" in logged
    assert (tmp_path / "out/a.txt").read_text() == "سلم باب\n"
    assert "up to date" in cli(*command, tmp_path / "names.txt")[2]
    assert "up to date" not in cli(*command, write(tmp_path / "names.txt", "سلم"))[2]


def test_labels_and_scores_record_their_hotwords(speller, tmp_path):
    names = write(tmp_path / "names.txt", "باب")
    file = recording(tmp_path / "a.wav", demo_speech(0, 4))
    kp.label(file, model=speller, output_dir=tmp_path / "labels", hotwords=names)
    with pytest.raises(kp.InputError, match="another hotwords"):
        kp.label(file, model=speller, output_dir=tmp_path / "labels")
    spelling_corpus(tmp_path / "corpus", {"dev": 2}, seed=0)
    metrics = kp.evaluate(tmp_path / "corpus", model=speller, hotwords=names, cache_dir=tmp_path / "cache")
    assert metrics["hotwords"] == 1


def test_without_a_language_model_the_beam_is_not_filled_with_copies_of_one_text():
    search = BeamSearch(None, ALPHABET, 20, [("hatch",)])
    assert decode(search, [*"BADE|DOCE|ABODE|", {"C": 0.95, "H": 0.05}, *"ATCH"]) == "BADE DOCE ABODE HATCH"
