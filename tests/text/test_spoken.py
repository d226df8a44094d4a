import gzip
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline.text import normalize
from klaam_pipeline.text.marks import has_unclear_speech


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("@@@موسيقى أهلا ###غير_واضح", "أهلا"),
        ("[SPEAKER_00]: نعم (ضحك) [ موسيقى ] غيرواضح", "نعم"),
        ("<male> (%HESITATION) { نعم / أجل / @ }", "نعم"),
        ("زار (تونس) [وقال ربكم]", "زار تونس وقال ربكم"),
        ("كلامه غير واضح", "كلامه غير واضح"),
        ("٧", "سبعة"),
        ("و21", "وواحد وعشرون"),
        ("50%", "خمسون بالمائة"),
        ("٪٢٠٠", "مئتان بالمائة"),
        ("3.5", "ثلاثة فاصلة خمسة"),
        ("1,000", "ألف"),
        ("007", "صفر صفر سبعة"),
        ("عبد اﷲ", "عبد الله"),
        ("محمدﷺ", "محمد صلى الله عليه وسلم"),
        ("ٱلصَّـٰبِرِينَ ٱلصَّلَوٰةَ ذَٰلِكَ ٱلرَّحْمَـٰنِ", "الصابرين الصلاة ذلك الرحمن"),
    ],
)
def test_spoken_is_what_was_said(written, spoken):
    assert normalize(written, "spoken") == spoken


PIECES = [
    "نعم",
    " ",
    "[",
    "]",
    "(",
    ")",
    "موسيقى",
    "@@@",
    "7",
    "٣",
    "0",
    ".",
    ",",
    "%",
    "ٰ",
    "آ",
    "ء",
    "ﷲ",
    "ا",
    "a",
    "½",
]


@given(st.lists(st.sampled_from(PIECES)).map("".join) | st.text())
def test_spoken_leaves_no_digit_and_nothing_more_to_do(text):
    spoken = normalize(text, "spoken")
    assert not any(character.isdecimal() for character in spoken)
    assert normalize(spoken, "spoken") == spoken


def test_spoken_changes_only_the_real_captions_that_have_a_reason(real_data):
    with gzip.open(real_data / "arabic/captions.txt.gz", "rt", encoding="utf-8") as file:
        captions = list(islice(file, 20_000))
    changed = [text for text in captions if normalize(text, "spoken") != normalize(text)]
    assert 0.01 < len(changed) / len(captions) < 0.1
    assert not any(character.isdecimal() for text in changed for character in normalize(text, "spoken"))


@pytest.mark.parametrize("text", ["نعم [غير واضح]", "نعم غيرواضح", "<UNK> نعم", "نعم UNK", "(( ))"])
def test_marks_for_unclear_speech_are_recognised(text):
    assert has_unclear_speech(text)
    assert not has_unclear_speech("كلامه غير واضح [موسيقى]")
