import json

import pytest

import klaam_pipeline as kp
from klaam_pipeline.report.page import write_report
from klaam_pipeline.scoring import summary
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.utterances import Utterance
from klaam_pipeline.training.validation_results import ValidationResult

REFERENCES = ["إلى قناة", "ذهب الولد"]
HYPOTHESES = ["الي قناه", "ذهب البلد"]


def validate(rules):
    utterances = [
        Utterance(id=corpus, text=text, references=(reference,), corpus=corpus)
        for corpus, text, reference in zip("ab", HYPOTHESES, REFERENCES, strict=True)
    ]
    return ValidationResult.score(1, utterances, rules, {})


def test_a_score_gives_the_wer_as_spelt_and_folded():
    metrics = kp.score(references=REFERENCES, hypotheses=HYPOTHESES, normalization="spoken")
    folded = kp.score(references=REFERENCES, hypotheses=HYPOTHESES, normalization="folded")
    assert metrics["wer"] == 0.75
    assert metrics["folded_wer"] == 0.25
    assert metrics["folded_cer"] == folded["cer"]
    assert metrics["folded_wer_interval"] == folded["wer_interval"]
    assert "folded WER" in summary.describe_error_rates(metrics)


def test_an_evaluation_in_a_run_gives_folded_rates_for_each_corpus():
    result = validate(ScoringRules(normalization="spoken"))
    assert result.metrics["wer"] == 0.75
    assert result.metrics["folded_wer"] == 0.25
    assert result.metrics["a_folded_wer"] == 0
    assert "folded WER" in str(result)
    assert summary.evaluated_names((f"eval_{key}" for key in result.metrics), "cer") == ["a", "b"]


def test_a_protocol_has_only_its_official_score():
    result = validate(ScoringRules(protocol="leaderboard"))
    assert result.metrics["wer"] == 0.75
    assert not any("folded" in key for key in result.metrics)


@pytest.mark.parametrize("is_stored_with_folded", [True, False])
def test_a_report_shows_the_folded_wer_if_its_metrics_have_it(tmp_path, is_stored_with_folded):
    metrics = kp.score(references=REFERENCES, hypotheses=HYPOTHESES)
    stored = {key: value for key, value in metrics.items() if is_stored_with_folded or "folded" not in key}
    (tmp_path / "metrics.json").write_text(json.dumps(stored))
    (tmp_path / "hypotheses.jsonl").touch()
    (tmp_path / "worst_clips.jsonl").touch()
    page = write_report(tmp_path).read_text()
    assert "75.00%" in page
    assert ("folded WER" in page) is is_stored_with_folded
