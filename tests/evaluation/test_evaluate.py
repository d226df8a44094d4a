import json

import numpy as np
import pytest

from tests.making import read_rows, recording, spoken, write


def test_evaluate_agrees_with_training_and_with_score(finished, tiny_recipe, tmp_path, cli):
    words = ["evaluate", tiny_recipe.parent / "large", "--model", finished, "--cache_dir", tmp_path]
    code, out, _ = cli(*words, "--output_dir", tmp_path / "out")
    metrics, trained = (
        json.loads((folder / "metrics.json").read_text()) for folder in (tmp_path / "out", finished)
    )
    assert (code, metrics["normalization"], "normalisation: folded" in out) == (0, "folded", True)
    assert metrics["by_corpus"]["large"] == trained["by_corpus"]["large"]
    file = tmp_path / "out/hypotheses.jsonl"
    assert read_rows(file) == read_rows(finished / "hypotheses.jsonl")[:22]
    scored = json.loads(cli("score", "--hypothesis", file, "--reference", file, "--json")[1])
    assert all(scored[key] == metrics[key] for key in ("words", "characters", "cer_interval", "by_length"))
    assert "is a file, a run or a dataset" in cli(*words, "--output_dir", finished)[2]


@pytest.mark.parametrize(("flags", "utterances", "wer"), [([], 2, 1 / 3), (["--protocol=mgb3"], 1, 1 / 2)])
def test_several_annotators_give_mr_wer_and_av_wer(speller, tmp_path, cli, flags, utterances, wer):
    rng = np.random.default_rng(0)
    first, second = spoken("سلم باب", rng), spoken("لم", rng)
    recording(tmp_path / "c/wav/ep.wav", np.concatenate([first, second]))
    middle, end = len(first) / 16_000, (len(first) + len(second)) / 16_000
    ids = f"ep_0.000_{middle:.3f}", f"ep_{middle:.3f}_{end:.3f}"
    write(tmp_path / "c/dev/Alaa/text_noverlap", f"{ids[0]} سلم بال\n{ids[1]} لم\nlost_0.000_1.000 لم")
    write(tmp_path / "c/dev/Omar/text_noverlap", f"{ids[0]} سلب باب")
    out = cli(
        "evaluate",
        tmp_path / "c",
        "--model",
        speller,
        "--output_dir",
        tmp_path / "out",
        "--cache_dir",
        tmp_path,
        *flags,
    )[1]
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert [metrics[key] for key in ("utterances", "wer", "av_wer", "mr_wer")] == [utterances, wer, 0.5, 0]
    assert (metrics["not_in_every_reference"], metrics["rejected_rows"]) == ([ids[1]], ["lost_0.000_1.000"])
    assert "MR-WER" in out
    assert len(read_rows(tmp_path / "out/hypotheses.jsonl")) == 2
