import gzip
import math
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from klaam_pipeline import InputError
from klaam_pipeline.inference.alphabet import Alphabet
from klaam_pipeline.inference.beam_search import BeamSearch, missing_decoder
from klaam_pipeline.inference.lm_weights import LMWeights
from klaam_pipeline.lm import arpa
from klaam_pipeline.lm.kneser_ney import estimate
from klaam_pipeline.pauses import join_words
from tests.inference.speech import emissions_of
from tests.making import ROOT, write

pytest.importorskip("flashlight.lib.text")

TOKENS = ["<pad>", "<unk>", "|", *"ABCDEHOT"]
ALPHABET = Alphabet({token: token_id for token_id, token in enumerate(TOKENS)}, len(TOKENS), 0.02)
RATHER_B = {"B": 0.55, "C": 0.45}
RATHER_C = {"B": 0.45, "C": 0.55}
# As whole sentences, in log10: CAT is -0.75, BAT -3, CAT BAT -4.25, and an unknown word -3.
BY_HAND = """\\data\\
ngram 1=5
ngram 2=1

\\1-grams:
-2\t<unk>
-99\t<s>\t0
-1\t</s>
-0.5\tcat\t-0.75
-2\tbat

\\2-grams:
-0.25\tcat </s>

\\end\\
"""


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


@pytest.mark.parametrize("lm_weight", [0, 0.3, 1])
@pytest.mark.parametrize(
    ("texts", "log10_gain", "other_gain"),
    [
        pytest.param(("BAT", "CAT"), 2.25, 0, id="sentence end"),
        pytest.param(("HAT", "CAT"), 2.25, 2, id="unknown word"),
        pytest.param(("HAT", "BAT"), 0, 2, id="unknown penalty alone"),
    ],
)
def test_weights_are_in_natural_logs(tmp_path, lm_weight, texts, log10_gain, other_gain):
    """The second text wins until the acoustic model prefers the first by exactly the weighted difference."""
    beam_search = BeamSearch(write(tmp_path / "lm.arpa", BY_HAND), ALPHABET, 100)
    gain = lm_weight * math.log(10) * log10_gain + other_gain
    for margin, text in zip((0.01, -0.01), texts, strict=True):
        frames = [{texts[0][0]: math.exp(gain + margin), texts[1][0]: 1}, *"AT"]
        assert decode(beam_search, frames, lm_weight=lm_weight, word_bonus=-1, unknown_penalty=2) == text


def test_word_bonus_is_paid_for_each_word(tmp_path):
    beam_search = BeamSearch(write(tmp_path / "lm.arpa", BY_HAND), ALPHABET, 100)
    frames = [*"CAT|", *({letter: 1, "_": 1} for letter in "BAT")]
    cost = 0.5 * math.log(10) * (4.25 - 0.75)
    assert decode(beam_search, frames, lm_weight=0.5, word_bonus=cost + 0.01) == "CAT BAT"
    assert decode(beam_search, frames, lm_weight=0.5, word_bonus=cost - 0.01) == "CAT"


def test_a_corrected_word_keeps_its_times(lm):
    emissions = emissions_of([*"____A_|___", RATHER_B, *"AAT__"], ALPHABET)
    path = BeamSearch(lm, ALPHABET, 100)(emissions, LMWeights())
    timed = [(word.text, word.start, word.end) for word in ALPHABET.words(path, emissions)]
    assert timed == [("A", 0.08, 0.1), ("CAT", 0.2, 0.28)]


def test_a_missing_decoder_is_explained(lm, monkeypatch):
    assert missing_decoder() is None
    monkeypatch.setitem(sys.modules, "flashlight.lib.text.decoder.kenlm", None)
    assert "ufal.flashlight-text" in missing_decoder()
    with pytest.raises(InputError, match=r"has wheels for Python 3\.11 to 3\.14"):
        BeamSearch(lm, ALPHABET, 100)


@pytest.mark.parametrize(
    ("python", "system", "machine", "has_wheel"),
    [
        ("3.11", "linux", "x86_64", True),
        ("3.14", "linux", "aarch64", True),
        ("3.13", "darwin", "arm64", True),
        ("3.12", "win32", "AMD64", True),
        ("3.15", "linux", "x86_64", False),
        ("3.13", "linux", "ppc64le", False),
        ("3.13", "win32", "ARM64", False),
    ],
)
def test_the_decoder_is_required_where_it_has_a_wheel(python, system, machine, has_wheel):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    requirements = map(Requirement, project["dependencies"])
    (decoder,) = (requirement for requirement in requirements if "flashlight" in requirement.name)
    environment = {"python_version": python, "sys_platform": system, "platform_machine": machine}
    assert decoder.marker.evaluate(environment) is has_wheel


def test_arpa_files_may_be_gzipped_or_saved_on_windows(lm, tmp_path):
    contents = {
        "gzipped.gz": gzip.compress(lm.read_bytes()),
        "spaces.gz": gzip.compress(lm.read_bytes().replace(b"\t", b"  ")),
        "windows": b"\xef\xbb\xbf" + lm.read_bytes().replace(b"\n", b"\r\n"),
    }
    for name, content in contents.items():
        beam_search = BeamSearch(write(tmp_path / name, content), ALPHABET, 100)
        assert decode(beam_search, [*"A|", RATHER_B, *"AT"]) == "A CAT"


def test_other_and_truncated_arpa_files_are_refused(lm, tmp_path):
    messages = {
        b"mmap lm http://": "no ARPA file",
        lm.read_bytes()[:-60]: "KenLM",
        gzip.compress(lm.read_bytes())[:60]: "cannot be read",
    }
    for content, message in messages.items():
        with pytest.raises(InputError, match=message):
            BeamSearch(write(tmp_path / "bad", content), ALPHABET, 100)


@pytest.mark.parametrize("structure", ["probing", "trie"])
def test_a_kenlm_binary_decodes_as_its_arpa_does(tmp_path, structure):
    binary = ROOT / f"tests/lm/binaries/{structure}.bin"  # BY_HAND, through KenLM 0.3's build_binary
    assert set(arpa.read_words(binary)) == {"cat", "bat"}
    frames = [RATHER_B, *"AT"]
    assert decode(BeamSearch(binary, ALPHABET, 100), frames) == "CAT"
    assert decode(BeamSearch(binary, ALPHABET, 100), frames, lm_weight=0) == "BAT"
    for length in (50, 150, -4, -1):
        with pytest.raises(InputError, match="cut short"):
            BeamSearch(write(tmp_path / "cut.bin", binary.read_bytes()[:length]), ALPHABET, 100)
