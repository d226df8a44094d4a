import json

import pytest

from klaam_pipeline import score
from tests.making import write, write_rows
from tests.training.running import run_recipe, stored

WORDS = ["نعم لا", "ربما غدا", "هذا كتاب", "ذلك قلم"]


@pytest.fixture
def files(tmp_path):
    rows = [
        {"id": f"u{n}", "text": text, "dialect": ["EGY", "LAV"][n % 2]} for n, text in enumerate(WORDS * 5)
    ]
    write_rows(tmp_path / "references.jsonl", rows)
    for name, wrong in {"good": 2, "bad": 10, "worse": 16}.items():
        write(
            tmp_path / name,
            "".join(f"u{n} {'خطأ' if n < wrong else row['text']}\n" for n, row in enumerate(rows)),
        )
    return tmp_path


def test_files_side_by_side_agree_with_score(cli, files):
    systems = [files / name for name in ("good", "bad", "worse")]
    flags = ["--reference", files / "references.jsonl", "--group_by", "dialect"]
    results = json.loads(cli("compare", *systems, *flags, "--json")[1])
    assert [system["rate"] for system in results["groups"]["all"]["wer"]] == [0.1, 0.5, 0.8]
    assert list(results["groups"]) == ["all", "dialect/EGY", "dialect/LAV"]
    paired = score(hypotheses=systems[0], compare=systems[1], references=files / "references.jsonl")[
        "comparison"
    ]["wer"]
    for key in ("difference", "interval", "p_value"):
        assert results["groups"]["all"]["wer"][1][key] == pytest.approx(paired[key])
    assert "+40.00 (+" in cli("compare", *systems, *flags)[1]


def test_mistakes(cli, files):
    assert "only one system" in cli("compare", files / "good")[2]
    assert "give them with --reference" in cli("compare", files / "good", files / "bad")[2]
    assert "holds no evaluation" in cli("compare", files, files)[2]


def test_runs_and_their_page(cli, finished, tiny_recipe, tmp_path):
    run_recipe(tiny_recipe, tmp_path / "short", "--normalization=folded", "--max_eval_samples=15")
    code, printed, logged = cli("compare", tmp_path / "short", finished, "--output_dir", tmp_path / "page")
    assert code == 0, logged
    results = stored(tmp_path / "page/comparison.json")
    assert list(results["groups"]) == ["all", "large", "small"]
    assert (
        results["groups"]["small"]["cer"][1]["rate"]
        == stored(finished / "all_results.json")["eval_small_cer"]
    )
    assert results["groups"]["all"]["cer"][1]["interval"][1] < 0
    assert results["settings"]["max_steps"] == [4, 300]
    assert "batch_seconds" not in results["settings"]
    assert "not scored: 7" in printed
    page = (tmp_path / "page/report.html").read_text()
    assert "Training loss" in page
    assert 'id="differing"' in page
    assert (
        "has a report of its own" in cli("compare", tmp_path / "short", finished, "--output_dir", finished)[2]
    )
