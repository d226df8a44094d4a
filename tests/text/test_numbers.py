import pytest
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline.text import normalize
from klaam_pipeline.text.numbers import cardinal

LARGE = {
    "101000": "مائة ألف وألف",
    "105000": "مائة وخمسة آلاف",
    "200000": "مئتا ألف",
    "21500": "واحد وعشرون ألفا وخمسمائة",
    "2000000": "مليونان",
    "3002000": "ثلاثة ملايين وألفان",
    "1000000000000": "تريليون",
}
TIMES_AND_DATES = {
    "الساعة 7:00": "الساعة السابعة",
    "الساعة 7.30": "الساعة السابعة والنصف",
    "١٩:٠٥": "التاسعة عشرة وخمسة",
    "1:22 ظهرا": "الواحدة واثنان وعشرون ظهرا",
    "من 7:00-9:15": "من السابعة إلى التاسعة والربع",
    "للـ7:00": "للسابعة",
    "البقرة 2:38": "البقرة اثنان ثمانية وثلاثون",
    "04/09/2018": "أربعة تسعة ألفان وثمانية عشر",
    "من 04-09-2018": "من أربعة تسعة ألفان وثمانية عشر",
    "2018-09-04": "ألفان وثمانية عشر تسعة أربعة",
    "14.6.2015": "أربعة عشر ستة ألفان وخمسة عشر",
}
SEPARATED = {
    "1.000.000": "مليون",
    "1 000 000": "مليون",
    "1.500 و1،500": "ألف وخمسمائة وألف وخمسمائة",
    "2,000.25": "ألفان فاصلة خمسة وعشرون",
    "2.000,5": "ألفان فاصلة خمسة",
    "1.250%": "واحد فاصلة مئتان وخمسون بالمائة",
    "١٫٢٥٠": "واحد فاصلة مئتان وخمسون",
    "0.05": "صفر فاصلة صفر خمسة",
    "$5.00": "خمسة دولار",
    "الإصدار 2.0.1": "الإصدار اثنان صفر واحد",
    "050-123-45": "صفر خمسة صفر واحد اثنان ثلاثة أربعة خمسة",
    "+20 123 456": "اثنان صفر واحد اثنان ثلاثة أربعة خمسة ستة",
    "بين 10%-20%": "بين عشرة بالمائة وعشرون بالمائة",
    "فاز 3-0": "فاز ثلاثة صفر",
    "1/2 كوب": "نصف كوب",
}
OTHER_LANGUAGES = {
    "sba7 lkhir 3lik": "sba7 lkhir 3lik",
    "Sa77a ب 20 درهم يا 3ammi": "sa77a ب عشرون درهم يا 3ammi",
    "فيتامين B12 بعد 5km": "فيتامين b اثنا عشر بعد خمسة km",
    "I paid $20, or 5%": "i paid $20 or 5%",
    "I paid 20 dollars for شاورما": "i paid 20 dollars for شاورما",
    "عندي 2 iPhone Pro Max": "عندي اثنان iphone pro max",
    "(موسيقى) in 1990": "in 1990",
}


@pytest.mark.parametrize(("written", "spoken"), (LARGE | TIMES_AND_DATES | SEPARATED).items())
def test_spoken_reads_a_number_by_its_kind(written, spoken):
    assert normalize(written, "spoken") == spoken


@pytest.mark.parametrize(("written", "spoken"), OTHER_LANGUAGES.items())
def test_spoken_keeps_the_digits_of_arabizi_and_english(written, spoken):
    assert normalize(written, "spoken") == spoken


def read_back(words):
    """Return the value of spelt words, as a listener would add them up."""
    small = {
        cardinal(number): number for number in [*range(1, 11), *range(20, 100, 10), *range(100, 1000, 100)]
    }
    small |= {"أحد": 1, "اثنا": 2, "عشر": 10, "مئتا": 200}
    scales = {"ألف": 10**3, "آلاف": 10**3, "مليون": 10**6, "ملايين": 10**6, "مليار": 10**9}
    total = count = 0
    for word in words.split():
        word = word if word == "واحد" else word.removeprefix("و")
        if word in small:
            count += small[word]
            continue
        scale = next(size for stem, size in scales.items() if word.startswith(stem))
        total += scale * (count or (2 if word.endswith("ان") else 1))
        count = 0
    return total + count


GROUPS = st.integers(0, 999) | st.sampled_from([0, 1, 2, 101, 102, 200, 201, 910])


@given(st.lists(GROUPS, min_size=1, max_size=4).filter(any), st.sampled_from(["", ",", ".", "٬"]))
def test_a_spelt_number_reads_back_as_itself(groups, separator):
    number = sum(group * 1000**place for place, group in enumerate(groups))
    assert read_back(normalize(f"{number:,}".replace(",", separator), "spoken")) == number
