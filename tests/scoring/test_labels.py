import json
from typing import get_type_hints

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as oracle

from klaam_pipeline import ClassificationMetrics, InputError, score
from klaam_pipeline.scoring.accuracy import LabelScores, wilson_interval
from klaam_pipeline.scoring.utterances import Utterance
from tests import miniatures
from tests.making import write

LABELS = st.sampled_from("abcd")
REFERENCES = "u1 EGY\nu2 EGY\nu3 LAV\nu4 NOR\n"


@settings(max_examples=50)
@given(st.lists(st.tuples(LABELS, LABELS), min_size=2, max_size=30))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_metrics_are_scikit_learns(pairs):
    references, labels = zip(*pairs, strict=True)
    ours = score(task="classification", references=references, hypotheses=labels)
    expected = oracle.precision_recall_fscore_support(references, labels, average="macro", zero_division=0)
    assert [ours["precision"], ours["recall"], ours["f1"]] == pytest.approx(expected[:3])
    assert ours["accuracy"] == pytest.approx(oracle.accuracy_score(references, labels))
    assert ours["confusion"] == oracle.confusion_matrix(references, labels).tolist()
    assert "cavg" not in ours


def test_cavg_counts_misses_and_false_alarms():
    rows = [("a", [0.5, 0.4, 0.1]), ("a", [0.2, 0.7, 0.1]), ("b", [0, 1, 0]), ("c", [0, 0, 1])]
    predictions = [
        Utterance(
            id="", text="a", references=(reference,), probabilities=dict(zip("abc", values, strict=True))
        )
        for reference, values in rows
    ]
    # a is missed in half of its clips, and b is a false alarm in all of a's and none of c's.
    assert LabelScores(predictions).rates()["cavg"] == pytest.approx((0.5 + 0.5) / 3)


def test_the_wilson_interval():
    assert wilson_interval(81, 263) == pytest.approx([0.2553, 0.3662], abs=1e-4)  # Newcombe, 1998
    assert wilson_interval(20, 20) == pytest.approx([0.8389, 1], abs=1e-4)


def test_adi17s_published_result(real_data, cli):
    folder = real_data / "dialects/adi17"
    flags = [
        "--hypothesis",
        folder / "result_dev.csv",
        "--labels",
        folder / "data/language_id_initial",
        "--json",
    ]
    for reference in (folder / "data/dev_segments/utt2lang", folder):
        metrics = json.loads(cli("score", "--task=classification", *flags, "--reference", reference)[1])
        assert round(100 * metrics["accuracy"], 2) == 83.03
        assert round(100 * metrics["cavg"], 2) == 11.65
        assert [group["utterances"] for group in metrics["by_length"].values()] == [3242, 4858, 855]
    assert metrics.keys() <= get_type_hints(ClassificationMetrics).keys()


@pytest.fixture
def scored(tmp_path):
    def run(hypotheses, references=REFERENCES, **keywords):
        files = {
            "hypotheses": write(tmp_path / "h", hypotheses),
            "references": write(tmp_path / "r", references),
        }
        return score(task="classification", **files, **keywords)

    return run


@pytest.mark.parametrize(
    "hypotheses",
    [
        "u1 EGY\r\nu2 LAV\r\nu3 LAV\r\nu4 NOR\r\n",
        "u1 1\nu2 3\nu3 3\nu4 5",
        "id;label;prediction\nu1;EGY;EGY\nu2;EGY;LAV\nu3;LAV;LAV\nu4;NOR;NOR",
        "id,EGY,LAV,NOR\nu1,2,1,0\nu2,-1,3,0\nu3,0,1,0\nu4,0.1,0.1,0.8",
        "".join(
            json.dumps({"audio": f"pile/u{number}.wav", "label": label}) + "\n"
            for number, label in enumerate(["EGY", "LAV", "LAV", "NOR"], start=1)
        ),
        "u1,EGY\nu3,LAV\nu4,NOR\nu9,NOR",
    ],
)
def test_the_forms_of_a_hypothesis_file(scored, hypotheses):
    assert scored(hypotheses)["accuracy"] == 0.75


@pytest.mark.parametrize(
    ("hypotheses", "message"),
    [
        ("u1 0.1 0.9\nu2 0.3 0.7", "h:1: has 2 scores, and nothing names their classes"),
        ("u1 EGY\nu1 LAV", "h:2: u1 is also on line 1"),
        ("x1 EGY\nx2 EGY", "shares only 0 of 4 ids"),
        ("u1 egy\nu2 egy\nu3 lav", "name the classes alike"),
        ("id,EGY,LAV\nu1,nan,1", "h:2: has a score that is not finite"),
        ("u1", "h:1: has no label"),
    ],
)
def test_a_doubtful_file_is_refused(scored, hypotheses, message):
    with pytest.raises(InputError, match=message):
        scored(hypotheses)


def test_group_by_and_a_corpus_as_the_reference(scored, tmp_path):
    metrics = scored("u1 EGY\nu2 EGY", "id,dialect,gender\nu1,EGY,f\nu2,LAV,m", group_by=["gender"])
    assert {name: group["accuracy"] for name, group in metrics["by_gender"].items()} == {"f": 1, "m": 0}
    miniatures.adi5(tmp_path / "adi5")
    guesses = write(tmp_path / "h", "".join(f"{file.stem} EGY\n" for file in tmp_path.glob("adi5/dev/*/*")))
    assert score(task="classification", hypotheses=guesses, references=tmp_path / "adi5")["accuracy"] == 0.5
