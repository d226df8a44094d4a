"""Naming the columns of hypotheses and references."""

import json

import pytest

from tests.making import write

TABLE = "id,text,first,second,checked\n1,باب,باب سلم,باب,باب سلم\n2,لا,لا,نعم,لا\n"


@pytest.mark.parametrize(
    ("hypothesis", "reference", "wer"),
    [("first", "checked", 0), ("second", "checked", 2 / 3), ("first", "text", 1 / 2)],
)
def test_hypothesis_column_and_reference_column(hypothesis, reference, wer, cli, tmp_path):
    table = write(tmp_path / "both.csv", TABLE)
    columns = [f"--hypothesis_column={hypothesis}", f"--reference_column={reference}"]
    _, printed, _ = cli("score", "--hypothesis", table, "--reference", table, *columns, "--json")
    assert json.loads(printed)["wer"] == pytest.approx(wer)


@pytest.mark.parametrize("flag", ["--hypothesis_column", "--reference_column"])
def test_a_column_that_is_not_there_is_named(flag, cli, tmp_path):
    table = write(tmp_path / "both.csv", TABLE)
    code, _, logged = cli("score", "--hypothesis", table, "--reference", table, flag, "third")
    assert code == 2
    assert "third" in logged
