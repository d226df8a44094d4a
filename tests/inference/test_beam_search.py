import gzip
import json
import shutil

import pytest

from klaam_pipeline import InputError, Recognizer
from klaam_pipeline.inference.alphabet import Alphabet
from klaam_pipeline.inference.beam_search import BeamSearch
from klaam_pipeline.inference.lm_weights import LMWeights, search
from klaam_pipeline.lm import arpa
from klaam_pipeline.lm.kneser_ney import estimate
from tests.inference.speech import emissions_of, programme, share_inside, text_of
from tests.making import write

pytest.importorskip("flashlight.lib.text")

ALPHABET = Alphabet({token: row for row, token in enumerate(["<pad>", "<unk>", "|", *"ABCDEHOT"])}, 11, 0.02)


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    file = tmp_path_factory.mktemp("lm") / "lm.arpa"
    arpa.write(estimate(["a cat", "the bat", "a boot", "zebra"] * 5, 3), file)
    return file


def decode(beam, frames, **weights):
    emissions = emissions_of(frames, ALPHABET)
    return " ".join(word.text for word in ALPHABET.words(beam(emissions, LMWeights(**weights)), emissions))


def test_the_words_before_decide_a_doubtful_letter_even_in_the_last_word(lm):
    beam, doubtful = BeamSearch(lm, ALPHABET, 100), {"B": 0.55, "C": 0.45}
    assert decode(beam, [*"_A_|", doubtful, *"AAT"]) == "A CAT"
    assert decode(beam, [*"_A_|", doubtful, *"AAT"], lm_weight=0) == "A BAT"
    assert decode(beam, [*"THE|", {"B": 0.45, "C": 0.55}, *"AT"]) == "THE BAT"
    assert decode(beam, "A|BOO_OT") == "A BOOT"
    assert decode(beam, "") == decode(beam, "___") == ""


def test_a_clear_word_that_the_model_lacks_survives_and_leaves_no_trace(lm):
    beam = BeamSearch(lm, ALPHABET, 100)
    near = [*"A|", {"D": 0.6, "C": 0.4}, *"AT"]
    assert decode(beam, near) == "A CAT"
    assert decode(beam, "A|DDEE_CCOODDEE|CAT") == "A DECODE CAT"
    assert decode(beam, near) == "A CAT"
    assert beam._trie.search([ALPHABET.rows["D"]]) is None


def test_files_as_people_keep_them(lm, tmp_path):
    forms = {
        "a.gz": gzip.compress(lm.read_bytes()),
        "b": b"\xef\xbb\xbf" + lm.read_bytes().replace(b"\n", b"\r\n"),
    }
    for name, content in forms.items():
        beam = BeamSearch(write(tmp_path / name, content), ALPHABET, 100)
        assert decode(beam, [*"A|", {"B": 0.55, "C": 0.45}, *"AT"]) == "A CAT"
    faults = {
        b"mmap lm http://": "no ARPA file",
        lm.read_bytes()[:-60]: "KenLM",
        forms["a.gz"][:60]: "cannot be read",
    }
    for content, message in faults.items():
        with pytest.raises(InputError, match=message):
            BeamSearch(write(tmp_path / "bad", content), ALPHABET, 100)


def test_the_search_finds_the_middle_of_the_best_weights():
    def count_errors(weights):
        return (not 0.75 <= weights.lm_weight <= 1.5) + (weights.word_bonus != 5) + (
            weights.unknown_penalty > 0
        ), 0

    assert search(count_errors) == LMWeights(1.0, 5.0, 0.0)


def test_tuned_weights_are_saved_with_the_model_and_used(speller, tiny_recipe, tmp_path, cli):
    model, corpus = shutil.copytree(speller, tmp_path / "model"), tiny_recipe.parent / "large"
    samples, spans = programme(70)
    lm = tmp_path / "lm.arpa"
    assert cli("lm", corpus, write(tmp_path / "more.txt", text_of(spans)), "--output", lm)[0] == 0
    common = ["--model", model, "--lm", lm, "--cache_dir", tmp_path, "--beam_size", 10]
    code, out, err = cli("tune", corpus, *common)
    assert code == 0, err
    saved = json.loads((model / "lm_weights.json").read_text())
    assert f"--lm_weight {saved['lm_weight']:g}" in out

    for source, seen in ((corpus, True), (tiny_recipe.parent / "small", False)):
        cli("evaluate", source, *common, "--output_dir", tmp_path / "scored", "--word_bonus", 0.25)
        used = json.loads((tmp_path / "scored/metrics.json").read_text())["lm"]
        assert (used["lm_weight"], used["word_bonus"], used["tuned_on_these_clips"]) == (
            saved["lm_weight"],
            0.25,
            seen,
        )

    transcript = Recognizer(model, lm=lm, lm_weight=0.5, word_bonus=1, unknown_penalty=6).transcribe(samples)
    assert (transcript.text, share_inside(transcript.words, spans)) == (text_of(spans), 1)
    cli("lm", corpus, "--output", lm)
    assert (
        "tuned for another language model"
        in cli("evaluate", corpus, *common, "--output_dir", tmp_path / "o")[2]
    )
