from unittest.mock import Mock

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoModelForCTC

from klaam_pipeline.modeling.fast import encoder
from tests.inference.speech import programme, text_of
from tests.making import recording
from tests.training.running import logged_losses, stored, train, trainer_for, weights

FLAGS = [
    "--max_steps=12",
    "--logging_steps=2",
    "--mask_time_prob=0.1",
    "--freeze_encoder_steps=2",
    "--use_cpu",
]


@pytest.fixture(scope="module")
def stock_run(tiny_recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    train(tiny_recipe, folder, *FLAGS, "--no_fast_path")
    return folder


def test_no_fast_path_turns_the_fast_path_off(tiny_recipe, tmp_path):
    assert trainer_for(tiny_recipe, tmp_path).model.forward_path == "fast"
    assert trainer_for(tiny_recipe, tmp_path, "--no_fast_path").model.forward_path == "transformers"


def test_the_fast_path_has_the_same_losses_and_saves_the_same_plain_model(tiny_recipe, tmp_path, stock_run):
    train(tiny_recipe, tmp_path, *FLAGS)
    assert logged_losses(tmp_path) == pytest.approx(logged_losses(stock_run), rel=1e-4)
    assert stored(tmp_path / "config.json") == stored(stock_run / "config.json")
    assert weights(tmp_path).keys() == weights(stock_run).keys()
    assert AutoModelForCTC.from_pretrained(tmp_path).config._attn_implementation == "sdpa"
    assert stored(tmp_path / "all_results.json")["forward_path"] == "fast"
    assert stored(stock_run / "all_results.json")["forward_path"] == "transformers"


@pytest.mark.slow
def test_compiled_layers_are_not_compiled_again_for_new_shapes(tiny_recipe, tmp_path, stock_run):
    """The backend traces both passes as inductor does, and needs no C++ compiler."""
    torch.compiler.reset()
    graphs = []
    trainer = trainer_for(tiny_recipe, tmp_path, *FLAGS, "--torch_compile_backend=aot_eager")
    before = counters["stats"]["unique_graphs"]
    trainer.model.register_forward_hook(lambda *_: graphs.append(counters["stats"]["unique_graphs"]))
    trainer.fit()
    assert graphs[2] > before
    assert graphs[-1] == graphs[2]
    compiled_losses = [entry["loss"] for entry in trainer.state.log_history]
    assert compiled_losses == pytest.approx(logged_losses(stock_run), rel=1e-4)


@pytest.mark.parametrize("flag", ["--fast_path", "--no_fast_path"])
def test_transcribe_takes_the_fast_path_flag(cli, speller, tmp_path, monkeypatch, flag):
    embed = Mock(wraps=encoder.embed)
    monkeypatch.setattr(encoder, "embed", embed)
    samples, spans = programme(30)
    code, out, _ = cli("transcribe", recording(tmp_path / "a.wav", samples), "--model", speller, flag)
    assert code == 0
    assert " ".join(out.split()) == text_of(spans)
    assert embed.called == (flag == "--fast_path")
