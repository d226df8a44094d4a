import doctest

import datasets
import evaluate
import numpy as np
import pytest

from klaam_pipeline import InputError
from klaam_pipeline.scoring import metric
from klaam_pipeline.scoring.metric import ErrorRates
from klaam_pipeline.scoring.protocols import ScoringRules


def test_error_rates_docstring_examples():
    failed, attempted = doctest.testmod(metric)
    assert attempted > 0
    assert failed == 0


@pytest.mark.parametrize(
    "container", [list, np.array, lambda texts: datasets.Dataset.from_dict({"text": texts})["text"]]
)
def test_errors_are_summed_over_the_corpus(container):
    rates = ErrorRates().compute(predictions=container(["a b", "x"]), references=container(["a b", ""]))
    assert rates == {"wer": 0.5, "cer": pytest.approx(1 / 3)}


def test_mr_wer_counts_a_word_as_right_if_any_annotator_wrote_it():
    rates = ErrorRates().compute(predictions=["a b", "c"], references=[["a x", "y b"], "z"])
    assert rates["wer"] == 2 / 3
    assert rates["av_wer"] == 0.5
    assert rates["mr_wer"] == 0


def test_add_batch_and_add_collect_utterances_until_compute():
    error_rates = ErrorRates()
    error_rates.add_batch(predictions=[], references=[])
    error_rates.add_batch(predictions=["a", "x"], references=["a", "b"])
    error_rates.add(prediction="c", reference=["c"])
    assert error_rates.compute(predictions=["d"], references=["d"])["wer"] == 1 / 4
    assert error_rates.compute(predictions=["x"], references=["a"])["wer"] == 1
    with pytest.raises(InputError, match="no utterances"):
        error_rates.compute()


def test_error_rates_work_in_evaluate_combine():
    combined = evaluate.combine([ErrorRates()])
    combined.add(prediction="a", reference="a b")
    combined.add_batch(predictions=["c d"], references=["c d"])
    assert combined.compute()["wer"] == 1 / 4


@pytest.mark.parametrize(
    ("keywords", "wer"),
    [
        ({"normalization": "none"}, 1),
        ({}, 2 / 3),
        ({"normalization": "folded"}, 1 / 3),
        ({"rules": ScoringRules(normalization="folded")}, 1 / 3),
        ({"protocol": "mgb2"}, 0),
    ],
)
def test_normalization_and_protocol_choose_the_rules(keywords, wer):
    rates = ErrorRates().compute(predictions=["نعم الي سءال"], references=["نعم، إلى سؤال"], **keywords)
    assert rates["wer"] == wer


def test_mgb3_protocol_counts_annotators_within_each_corpus():
    utterances = {"predictions": ["a", "x"], "references": [["a", "a"], ["b"]], "protocol": "mgb3"}
    assert ErrorRates().compute(**utterances)["wer"] == 0
    assert ErrorRates().compute(**utterances, corpora=["two annotators", "one"])["wer"] == 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"predictions": [], "references": []}, "no utterances to score"),
        ({"predictions": [""], "references": [""]}, "no words"),
        ({"predictions": ["a", "b"], "references": ["a"]}, "2 predictions and 1 references"),
        ({"predictions": ["a"]}, "references is None"),
        ({"predictions": "ab", "references": "ab"}, "references is 'ab'; give a list"),
        ({"predictions": ["a", [4, 7]], "references": ["a", "b"]}, r"predictions\[1\] is \[4, 7\]"),
        ({"predictions": ["a", "b"], "references": ["a", None]}, r"references\[1\] is None"),
        ({"predictions": ["a"], "references": [[]]}, r"references\[0\] is \[\]"),
        ({"predictions": ["a"], "references": ["a"], "corpora": ["x", "y"]}, "2 names in corpora"),
        ({"predictions": ["a"], "references": ["a"], "protocol": "mgb4"}, "use one of mgb2, mgb3"),
    ],
)
def test_error_rates_refuse_bad_input_and_keep_none_of_it(arguments, message):
    error_rates = ErrorRates()
    with pytest.raises(InputError, match=message):
        error_rates.compute(**arguments)
    assert error_rates.compute(predictions=["a"], references=["a b"])["wer"] == 0.5
