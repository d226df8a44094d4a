from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline.text import to_arabic, to_buckwalter
from klaam_pipeline.text.buckwalter import is_buckwalter, is_buckwalter_file

ARABIC = "ءآأؤإئابةتثجحخدذرزسشصضطظعغـفقكلمنهوىي\u064b\u064c\u064d\u064e\u064f\u0650\u0651\u0652\u0670ٱپچڤگ"
BUCKWALTER = "'|>&<}AbptvjHxd*rzs$SDTZEg_fqklmnhwYyFNKaui~o`{PJVG"


@pytest.mark.parametrize(
    ("buckwalter", "arabic"), [("Hb hb $ms Al|n", "حب هب شمس الآن"), (BUCKWALTER, ARABIC)]
)
def test_buckwalter_in_both_directions(buckwalter, arabic):
    assert to_arabic(buckwalter) == arabic
    assert to_buckwalter(arabic) == buckwalter


@given(st.text(ARABIC + " 12،؟"))
def test_arabic_survives_a_round_trip(text):
    assert to_arabic(to_buckwalter(text)) == text


def test_tags_and_latin_words_are_not_converted():
    text = "<UNK> <yh @@LATpowder @@LAT(foundation) @@LAT@@ok UNK facebook ^m"
    assert to_arabic(text) == "<UNK> إيه @@LATpowder @@LAT(foundation) @@LAT@@ok UNK facebook ثم"


def test_a_latin_word_does_not_come_back_as_arabic():
    assert to_arabic(to_buckwalter("في hall")) == "في @@LAThall"


@pytest.mark.parametrize(
    "text",
    [
        "stop now",
        "THAT'S A FAST SHAH",
        "hmm shh",
        "my dad got $5 on Friday",
        "I use my iPhone",
        "<UNK> go",
        "مرحبا",
        "",
    ],
)
def test_other_text_is_not_taken_for_buckwalter(text):
    assert not is_buckwalter([text])


@pytest.mark.parametrize(
    "text", ["mrHbA bkm", "$ms", "sbEp vmAnyp @@LATnice @@LATcream", "Alo>anohaAri qado"]
)
def test_buckwalter_is_recognised(text):
    assert is_buckwalter([text])


@pytest.mark.parametrize(
    ("name", "script", "expected", "is_converted"),
    [
        ("text", "auto", None, False),
        ("text.bw", "auto", None, True),
        ("BW/a.xml", "auto", None, True),
        ("text", "auto", True, True),
        ("text.bw", "auto", False, False),
        ("text", "buckwalter", None, True),
        ("text.bw", "native", True, False),
    ],
)
def test_an_ambiguous_file_is_buckwalter_by_its_name_or_the_script_option(
    name, script, expected, is_converted
):
    assert is_buckwalter_file(Path(name), ["fy"], script, expected=expected) == is_converted


def test_real_transcripts(real_data):
    for file in (real_data / "mgb3-dev").glob("text_noverlap.*"):
        texts = [line.partition(" ")[2] for line in file.read_text(encoding="utf-8").splitlines()]
        assert is_buckwalter(texts)
        assert sum(to_buckwalter(to_arabic(text)) != text for text in texts) == 0
    english = (real_data / "english/ljspeech/metadata.csv").read_text().splitlines()
    assert not any(is_buckwalter([line.split("|")[1]]) for line in english)
