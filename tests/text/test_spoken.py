import gzip
import re
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline.text import normalize
from klaam_pipeline.text.marks import has_unclear_speech
from klaam_pipeline.text.normalization import RULES_VERSION, is_affected


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("@@@موسيقى أهلا ###غير_واضح", "أهلا"),
        ("[SPEAKER_00]: نعم (ضحك) [ موسيقى ] غيرواضح", "نعم"),
        ("<male> (%HESITATION) { نعم / أجل / @ }", "نعم"),
        ("زار (تونس) [وقال ربكم]", "زار تونس وقال ربكم"),
        ("كلامه غير واضح", "كلامه غير واضح"),
        ("<i>نعم</i>&nbsp;{\\an8}*تصفيق* (قال [ضحك] لا) #غير_مفهوم", "نعم قال لا"),
        ("(صوت كاميرا) إذاعة (صوت لبنان) (موسيقى الجاز)", "إذاعة صوت لبنان موسيقى الجاز"),
        ("[ فَرَاغَ إِلَى أَهْلِهِ ] [صَوْتُ الْحَقِّ] [صوت باب يفتح]", "فراغ إلى أهله صوت الحق"),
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
def test_spoken_leaves_nothing_more_to_do(text):
    spoken = normalize(text, "spoken")
    assert normalize(spoken, "spoken") == spoken


@given(st.lists(st.sampled_from([*"0123456789٣.,:/-+%$ ،٫٬½", "000", "الساعة ", "من ", "نعم"])).map("".join))
def test_spoken_leaves_only_arabic_letters_of_arabic_text(text):
    assert re.fullmatch("[ء-ي ]*", normalize(text, "spoken"))


def test_spoken_changes_only_the_real_captions_that_have_a_reason(real_data):
    with gzip.open(real_data / "arabic/captions.txt.gz", "rt", encoding="utf-8") as file:
        captions = list(islice(file, 20_000))
    changed = [text for text in captions if normalize(text, "spoken") != normalize(text)]
    assert 0.01 < len(changed) / len(captions) < 0.1
    with_digits = [text for text in changed if re.search(r"\d", normalize(text, "spoken"))]
    assert all(re.search("[A-Za-z]", text) for text in with_digits)


@pytest.mark.parametrize(
    "text",
    [
        "نعم [غير واضح]",
        "نعم غيرواضح",
        "<UNK> نعم",
        "نعم UNK",
        "(( ))",
        "[\u200fغير واضح]",
        "(كلام غير مفهوم...)",
        "[inaudible 00:12]",
    ],
)
def test_marks_for_unclear_speech_are_recognised(text):
    assert has_unclear_speech(text)
    assert not has_unclear_speech("كلامه غير واضح [موسيقى]")


@pytest.mark.parametrize(
    ("text", "profile", "expected"),
    [
        ("الساعة ٧:٠٠", "spoken", True),
        ("<i>نعم</i>", "spoken", True),
        ("الساعة 7:00", "default", False),
        ("10³", "default", True),
        ("مسـ\u0654لة", "folded", True),
        ("[كلام غير مفهوم]", "default", True),
        ("ذهب الولد.", "spoken", False),
    ],
)
def test_corrections_concern_only_some_transcripts_of_earlier_rules(text, profile, expected):
    assert is_affected(text, profile, 1) is expected
    assert not is_affected(text, profile, RULES_VERSION)
