import gzip

import pytest

from klaam_pipeline import InputError
from klaam_pipeline.inference.alphabet import Alphabet
from klaam_pipeline.inference.beam_search import BeamSearch
from klaam_pipeline.inference.lm_weights import LMWeights
from klaam_pipeline.inference.transcript import join_words
from klaam_pipeline.lm import arpa
from klaam_pipeline.lm.kneser_ney import estimate
from tests.inference.speech import emissions_of
from tests.making import write

pytest.importorskip("flashlight.lib.text")

TOKENS = ["<pad>", "<unk>", "|", *"ABCDEHOT"]
ALPHABET = Alphabet({token: token_id for token_id, token in enumerate(TOKENS)}, len(TOKENS), 0.02)
RATHER_B = {"B": 0.55, "C": 0.45}
RATHER_C = {"B": 0.45, "C": 0.55}


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    file = tmp_path_factory.mktemp("lm") / "lm.arpa"
    arpa.write(estimate(["a cat", "the bat", "a boot", "zebra"] * 5, 3), file)
    return file


def decode(beam_search, frames, **weights):
    emissions = emissions_of(frames, ALPHABET)
    path = beam_search(emissions, LMWeights(**weights))
    return join_words(ALPHABET.words(path, emissions))


def test_beam_search_decides_a_doubtful_letter_by_the_words_before_even_in_the_last_word(lm):
    beam_search = BeamSearch(lm, ALPHABET, 100)
    assert decode(beam_search, [*"_A_|", RATHER_B, *"AAT"]) == "A CAT"
    assert decode(beam_search, [*"_A_|", RATHER_B, *"AAT"], lm_weight=0) == "A BAT"
    assert decode(beam_search, [*"THE|", RATHER_C, *"AT"]) == "THE BAT"
    assert decode(beam_search, "A|BOO_OT") == "A BOOT"
    assert decode(beam_search, "") == ""
    assert decode(beam_search, "___") == ""


def test_beam_search_keeps_a_clear_unknown_word_and_then_forgets_it(lm):
    beam_search = BeamSearch(lm, ALPHABET, 100)
    nearly_cat = [*"A|", {"D": 0.6, "C": 0.4}, *"AT"]
    assert decode(beam_search, nearly_cat) == "A CAT"
    assert decode(beam_search, "A|DDEE_CCOODDEE|CAT") == "A DECODE CAT"
    assert decode(beam_search, nearly_cat) == "A CAT"
    assert beam_search._trie.search([ALPHABET.token_to_id["D"]]) is None


def test_arpa_files_may_be_gzipped_or_saved_on_windows(lm, tmp_path):
    contents = {
        "gzipped.gz": gzip.compress(lm.read_bytes()),
        "windows": b"\xef\xbb\xbf" + lm.read_bytes().replace(b"\n", b"\r\n"),
    }
    for name, content in contents.items():
        beam_search = BeamSearch(write(tmp_path / name, content), ALPHABET, 100)
        assert decode(beam_search, [*"A|", RATHER_B, *"AT"]) == "A CAT"


def test_binary_and_truncated_arpa_files_are_refused(lm, tmp_path):
    messages = {
        b"mmap lm http://": "no ARPA file",
        lm.read_bytes()[:-60]: "KenLM",
        gzip.compress(lm.read_bytes())[:60]: "cannot be read",
    }
    for content, message in messages.items():
        with pytest.raises(InputError, match=message):
            BeamSearch(write(tmp_path / "bad", content), ALPHABET, 100)
