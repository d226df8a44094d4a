import pytest

from klaam_pipeline import InputError
from klaam_pipeline.scoring.metric import ErrorRates
from klaam_pipeline.scoring.protocols import ScoringRules


def rates(predictions, references):
    corpora = [""] * len(predictions)
    return ErrorRates().compute(
        predictions=predictions, references=references, rules=ScoringRules(), corpora=corpora
    )


def test_errors_are_summed_over_the_corpus():
    assert rates(["a b", "x"], [["a b"], [""]]) == {"wer": 0.5, "cer": pytest.approx(1 / 3)}


def test_a_word_is_right_if_any_annotator_wrote_it():
    found = rates(["a b", "c"], [["a x", "y b"], ["z"]])
    assert (found["wer"], found["av_wer"], found["mr_wer"]) == (2 / 3, 0.5, 0)


def test_no_words_is_an_error_and_not_a_perfect_score():
    with pytest.raises(InputError, match="no words"):
        rates([""], [[""]])
