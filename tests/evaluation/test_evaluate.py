import json

import numpy as np
import pytest

from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.evaluation.evaluate import evaluate
from klaam_pipeline.inference.decoder import Decoder
from tests.making import read_rows, recording, spoken, write


def read_metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


def test_evaluate_agrees_with_training_and_with_score(finished, tiny_recipe, tmp_path, cli):
    command = ["evaluate", tiny_recipe.parent / "large", "--model", finished, "--cache_dir", tmp_path]
    code, printed, _ = cli(*command, "--output_dir", tmp_path / "out")
    assert code == 0
    assert "normalisation: folded" in printed
    metrics = read_metrics(tmp_path / "out")
    assert metrics["normalization"] == "folded"
    assert metrics["by_corpus"]["large"] == read_metrics(finished)["by_corpus"]["large"]
    hypotheses = tmp_path / "out/hypotheses.jsonl"
    assert read_rows(hypotheses) == read_rows(finished / "hypotheses.jsonl")[:22]

    _, printed, _ = cli("score", "--hypothesis", hypotheses, "--reference", hypotheses, "--json")
    scored = json.loads(printed)
    for key in ("words", "characters", "cer_interval", "by_length"):
        assert scored[key] == metrics[key]

    _, _, logged = cli(*command, "--output_dir", finished)
    assert "is a file, a run or a dataset" in logged


def test_evaluate_without_a_folder_writes_nothing_and_returns_the_same_metrics(
    speller, five_clips, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    decoder = Decoder(str(speller), DecodingOptions())
    metrics = evaluate(decoder, [five_clips], decoder.model.rules, None)
    assert not list(tmp_path.iterdir())
    assert metrics["utterances"] == 5
    assert evaluate(decoder, [five_clips], decoder.model.rules, tmp_path / "out") == metrics
    assert read_metrics(tmp_path / "out") == metrics


@pytest.mark.parametrize(("flags", "utterances", "wer"), [([], 3, 2 / 4), (["--protocol=mgb3"], 1, 1 / 2)])
def test_several_annotators_give_mr_wer_and_av_wer(speller, tmp_path, cli, flags, utterances, wer):
    rng = np.random.default_rng(0)
    first = spoken("سلم باب", rng)
    second = spoken("لم", rng)
    corpus = tmp_path / "corpus"
    recording(corpus / "wav/ep.wav", np.concatenate([first, second]))
    middle = len(first) / 16_000
    end = (len(first) + len(second)) / 16_000
    first_id = f"ep_0.000_{middle:.3f}"
    second_id = f"ep_{middle:.3f}_{end:.3f}"
    write(corpus / "dev/Alaa/text_noverlap", f"{first_id} سلم بال\n{second_id} لم\nlost_0.000_1.000 لم")
    write(corpus / "dev/Omar/text_noverlap", f"{first_id} سلب باب")

    folders = ["--output_dir", tmp_path / "out", "--cache_dir", tmp_path]
    _, printed, _ = cli("evaluate", corpus, "--model", speller, *folders, *flags)
    metrics = read_metrics(tmp_path / "out")
    assert metrics["utterances"] == utterances
    assert metrics["wer"] == wer
    assert metrics["av_wer"] == 0.5
    assert metrics["mr_wer"] == 0
    assert metrics["not_in_every_reference"] == [second_id, "lost_0.000_1.000"]
    assert metrics["rejected_rows"] == ["lost_0.000_1.000"]
    assert "MR-WER" in printed
    assert len(read_rows(tmp_path / "out/hypotheses.jsonl")) == 3
