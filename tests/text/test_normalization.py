import doctest

import pytest
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline import InputError
from klaam_pipeline.text import normalization, normalize
from klaam_pipeline.text.normalization import PROFILES


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("كَتَبَ الوَلَدُ", "كتب الولد"),
        ("مُحَمَّدْ", "محمد"),
        ("\ufefb", "لا"),
        ("ا\u0654", "أ"),
        ("\u200fك\u202bتـ\ufeffاب", "كتاب"),
        ("کتاب", "كتاب"),
        ("٢٠٢٤ ۲۰۲۴", "2024 2024"),
        ("على علي و مدرسة إلى", "على علي و مدرسة إلى"),
        ("الله", "الله"),
        ("نعم،لا؟ ... مدر# | ♪", "نعم لا مدر"),
        ("<UNK> في @@LAT(Foundation) UNK @@LAT@@ok ### [موسيقى]", "في foundation ok"),
        ("Don't pay ٣٫٥٪, or $2.", "don't pay 3.5% or $2"),
    ],
)
def test_normalize_with_the_default_profile(text, expected):
    assert normalize(text) == expected


def test_normalize_docstring_examples():
    failed, attempted = doctest.testmod(normalization)
    assert attempted > 0
    assert failed == 0


def test_normalize_with_the_diacritized_profile():
    assert normalize("كَتَبَ الوَلَدُ.", "diacritized") == "كَتَبَ الوَلَدُ"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("كَتَبَ الوَلَدُ ، ثم نام .", "كتب الولد، ثم نام."),
        ("نعم،لا؟ربما", "نعم، لا؟ ربما"),
        ("في ٢٠٢٤ زاد ٣٫٥٪ أو 1,000 $ الساعة 10:30", "في 2024 زاد 3.5% أو 1,000 $ الساعة 10:30"),
        ("- [موسيقى] ♪ قال: “مرحبا” (تصفيق) #غير_واضح ...", 'قال: "مرحبا"...'),
        ("المتحدث 1: يعمل في @@LATGoogle منذ COVID-19", "يعمل في Google منذ COVID-19"),
        ("قال « نعم » ( في مصر )", "قال «نعم» (في مصر)"),
        ("عام 300 ق.م و -5 درجات", "عام 300 ق.م و -5 درجات"),
        ("Don’t — stop", "Don't stop"),
        ("... ؟ [موسيقى]", ""),
        (".لن يذهب", "لن يذهب."),
        ("! أنت ملاك", "أنت ملاك!"),
        ("...ثم ذهب", "ثم ذهب"),
        ("½ كوب عند 20° في a@b.com", "1/2 كوب عند 20° في a@b.com"),
        ("%اه قال @@LAT(ok) زاد %50", "اه قال ok زاد %50"),
    ],
)
def test_the_written_profile_keeps_punctuation_and_digits_and_drops_marks(text, expected):
    assert normalize(text, "written") == expected


@given(st.lists(st.sampled_from(["كَتب", "إلى", "Web", "12", "[موسيقى]", "،", ".", "؟", "-", "«", "»", "♪"])))
def test_the_written_profile_loses_no_word_that_is_said(pieces):
    text = " ".join(["نعم", *pieces])
    assert normalize(normalize(text, "written")) == normalize(text)


@pytest.mark.parametrize(
    ("text", "profile", "expected"),
    [
        ("10³ متر", "default", "10 3 متر"),
        ("10³ متر", "written", "10 3 متر"),
        ("١٠³ متر", "spoken", "عشرة ثلاثة متر"),
        ("10\u200f¹²", "written", "10 12"),
        ("1½ كوب", "default", "1 1 2 كوب"),
        ("2⅛ و 1¹⁄₂", "written", "2 1/8 و 1 1/2"),
        ("①5 و ½¼", "written", "1 5 و 1/2 1/4"),
        ("H₂O في 5 م²", "written", "H2O في 5 م2"),
    ],
)
def test_a_power_or_a_fraction_does_not_join_the_digits_beside_it(text, profile, expected):
    assert normalize(text, profile) == expected


def test_normalize_with_the_folded_profile():
    assert normalize("أإآ مدرسة على", "folded") == "ااا مدرسه علي"


def test_normalize_refuses_an_unknown_profile_and_names_the_known_ones():
    with pytest.raises(InputError, match="default, diacritized, folded"):
        normalize("a", "mgb")


@pytest.mark.parametrize("profile", PROFILES)
@given(
    st.text() | st.text("اأويیىةہهـ \u064e\u0651\u0653\u0654\u0655\u0670\u200f\ufefb\ufe70.,'|٣1aİΣUNK<>@")
)
def test_normalize_twice_changes_nothing(profile, text):
    once = normalize(text, profile)
    assert normalize(once, profile) == once
    assert "|" not in once


@pytest.mark.parametrize("profile", ["default", "spoken"])
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("مَسۡـ\u064e\u0654لَة", "مسألة"),
        ("مَسْ\u064e\u0654لَة", "مسألة"),
        ("شَيۡـ\u0654\u0657ا", "شيئا"),
        ("أَفۡـ\u0650\u0654دَة", "أفئدة"),
        ("مَسۡـ\u064f\u0654ول", "مسؤول"),
        ("يَسۡتَـ\u0654ۡذِنُ", "يستأذن"),
        ("بِـ\u064e\u0654ايَة", "بآية"),
        ("سَيِّـ\u064e\u0654ات", "سيئات"),
        ("هيـ\u0654ة شاطى\u0654", "هيئة شاطئ"),
        ("ال\u0654اعلى", "الأعلى"),
        ("أذ\u0654هب", "أذهب"),
    ],
)
def test_a_loose_hamza_gets_its_standard_seat(profile, text, expected):
    assert normalize(text, profile) == expected


def test_a_hamza_on_a_tatweel_survives_diacritized_and_folded():
    word = "مَسْـ\u064e\u0654لَة"
    assert normalize(word, "diacritized") == "مَسْأَلَة"
    assert normalize(word, "folded") == "مساله"
