import json
import shutil
from dataclasses import replace

import pytest

from klaam_pipeline import Recognizer
from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.evaluation.evaluate import evaluate
from klaam_pipeline.evaluation.tune_lm import tune
from klaam_pipeline.inference.decoder import Decoder
from klaam_pipeline.lm import arpa
from klaam_pipeline.lm.kneser_ney import estimate
from tests.inference.speech import programme, share_inside, text_of
from tests.making import LETTERS, tiny_model, write

pytest.importorskip("flashlight.lib.text")


def test_tuned_weights_are_saved_with_the_model_and_used(speller, tiny_recipe, tmp_path, cli):
    model = shutil.copytree(speller, tmp_path / "model")
    corpus = tiny_recipe.parent / "large"
    samples, spans = programme(70)
    lm = tmp_path / "lm.arpa"
    code, _, _ = cli("lm", corpus, write(tmp_path / "more.txt", text_of(spans)), "--output", lm)
    assert code == 0
    flags = ["--model", model, "--lm", lm, "--cache_dir", tmp_path, "--beam_size", 10]
    code, printed, logged = cli("tune", corpus, *flags)
    assert code == 0, logged
    saved = json.loads((model / "lm_weights.json").read_text())
    assert f"--lm_weight {saved['lm_weight']:g}" in printed

    for source in (corpus, tiny_recipe.parent / "small"):
        cli("evaluate", source, *flags, "--output_dir", tmp_path / "scored", "--word_bonus", 0.25)
        used = json.loads((tmp_path / "scored/metrics.json").read_text())["lm"]
        assert used["lm_weight"] == saved["lm_weight"]
        assert used["word_bonus"] == 0.25
        assert used["tuned_on_these_clips"] is (source == corpus)

    transcript = Recognizer(model, lm=lm, lm_weight=0.5, word_bonus=1, unknown_penalty=6).transcribe(samples)
    assert transcript.text == text_of(spans)
    assert share_inside(transcript.words, spans) == 1

    cli("lm", corpus, "--output", lm)
    _, _, logged = cli("evaluate", corpus, *flags, "--output_dir", tmp_path / "another_lm")
    assert "tuned for another language model" in logged


def test_tune_returns_the_error_rates_that_evaluate_gives(five_clips, tmp_path):
    # The model is untrained, so that there are errors to count.
    model = tiny_model(tmp_path / "model", tokens=["<pad>", "<unk>", "|", *LETTERS])
    lm = tmp_path / "lm.arpa"
    arpa.write(estimate(five_clips.clips["text"][:] * 5, 2), lm)
    options = DecodingOptions(lm=str(lm), beam_size=3, dtype="float32")
    decoder = Decoder(str(model), options)
    result = tune(decoder, five_clips, decoder.model.rules)

    tuned_decoder = Decoder(str(model), options)
    metrics = evaluate(tuned_decoder, [five_clips], decoder.model.rules, None)
    assert result.weights == tuned_decoder.weights
    assert result.clips == 5
    assert result.greedy_wer == metrics["greedy"]["wer"]
    assert result.tuned_wer == metrics["wer"]
    assert result.saved_in == model
    assert f"Saved in {model}" in str(result)
    assert "nothing is saved" in str(replace(result, saved_in=None))
