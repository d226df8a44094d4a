from itertools import product

import pytest

from klaam_pipeline import InputError
from klaam_pipeline.lm import arpa
from klaam_pipeline.lm.kneser_ney import estimate
from klaam_pipeline.lm.profile import require_same_spelling
from tests.making import write

TOKENS = list("ابسلمةى\u064e")


@pytest.fixture
def build(cli, tmp_path):
    def run(*flags, text="ذَهَبَ إِلَى المَدْرَسَةِ"):
        lm = tmp_path / "lm.arpa"
        assert cli("lm", write(tmp_path / "text.txt", text), "--output", lm, *flags)[0] == 0
        return lm

    return run


@pytest.mark.parametrize(("built", "model"), list(product(["spoken", "folded", "diacritized"], repeat=2)))
def test_language_model_of_another_profile_is_refused_by_name(build, built, model):
    lm = build("--normalization", built)
    if built == model:
        require_same_spelling(lm, model, TOKENS)
        return
    with pytest.raises(InputError, match=f"built from {built} text, and the model writes {model} text"):
        require_same_spelling(lm, model, TOKENS)


def test_lm_of_plain_text_suits_a_spoken_model_and_a_default_one(build):
    lm = build(text="إلى 3 [موسيقى]")
    assert set(arpa.read_words(lm)) == {"إلى", "ثلاثة"}
    require_same_spelling(lm, "default", TOKENS)


def test_language_model_without_a_record_is_judged_by_its_words(build):
    lm = build("--normalization", "folded")
    arpa.write(estimate(["ذهب إلى المدرسة"], 2), lm)  # the record is now another file's
    require_same_spelling(lm, "spoken", TOKENS)
    with pytest.raises(InputError, match="built from unfolded"):
        require_same_spelling(lm, "folded", TOKENS)

    arpa.write(estimate(map("".join, product("ابسلمه", repeat=3)), 2), lm)
    require_same_spelling(lm, "spoken", list("ابسلمه"))
    with pytest.raises(InputError, match="built from folded"):
        require_same_spelling(lm, "spoken", TOKENS)


def test_no_prune_keeps_the_ngrams_that_occur_once(build, monkeypatch):
    monkeypatch.setattr("klaam_pipeline.lm.kneser_ney.UNPRUNED_WORDS", 0)
    assert "ذهب إلى المدرسة" not in build().read_text("utf-8")
    assert "ذهب إلى المدرسة" in build("--no_prune").read_text("utf-8")
