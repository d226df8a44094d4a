import pytest
import torch
from torch._dynamo.utils import counters
from transformers import AutoModelForCTC

from tests.training.running import logs, stored, train, trainer_for, weights

FLAGS = [
    "--max_steps=12",
    "--logging_steps=2",
    "--mask_time_prob=0.1",
    "--freeze_encoder_steps=2",
    "--use_cpu",
]


def losses(folder):
    return [entry["loss"] for entry in logs(folder)]


@pytest.fixture(scope="module")
def stock_run(tiny_recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    train(tiny_recipe, folder, *FLAGS, "--no_fast_path")
    return folder


def test_one_flag_turns_it_off(tiny_recipe, tmp_path):
    assert trainer_for(tiny_recipe, tmp_path).model.forward_path == "fast"
    assert trainer_for(tiny_recipe, tmp_path, "--no_fast_path").model.forward_path == "transformers"


def test_a_run_has_the_same_losses_and_saves_the_same_plain_model(tiny_recipe, tmp_path, stock_run):
    train(tiny_recipe, tmp_path, *FLAGS)
    assert losses(tmp_path) == pytest.approx(losses(stock_run), rel=1e-4)
    assert stored(tmp_path / "config.json") == stored(stock_run / "config.json")
    assert weights(tmp_path).keys() == weights(stock_run).keys()
    assert AutoModelForCTC.from_pretrained(tmp_path).config._attn_implementation == "sdpa"
    paths = [stored(run / "all_results.json")["forward_path"] for run in (tmp_path, stock_run)]
    assert paths == ["fast", "transformers"]


def test_compiled_layers_are_not_compiled_again_for_new_shapes(tiny_recipe, tmp_path, stock_run):
    """The backend traces both passes as inductor does, and needs no C++ compiler."""
    torch.compiler.reset()
    graphs = []
    trainer = trainer_for(tiny_recipe, tmp_path, *FLAGS, "--torch_compile_backend=aot_eager")
    before = counters["stats"]["unique_graphs"]
    trainer.model.register_forward_hook(lambda *_: graphs.append(counters["stats"]["unique_graphs"]))
    trainer.fit()
    assert before < graphs[2] == graphs[-1]
    own = [entry["loss"] for entry in trainer.state.log_history]
    assert own == pytest.approx(losses(stock_run), rel=1e-4)


@pytest.mark.parametrize("flag", ["--fast_path", "--no_fast_path"])
def test_transcribing_takes_the_flag(cli, speller, tmp_path, monkeypatch, flag):
    from klaam_pipeline.modeling.fast import encoder
    from tests.inference.speech import programme, text_of
    from tests.making import recording

    calls, encode = [], encoder.embed
    monkeypatch.setattr(encoder, "embed", lambda *arguments: calls.append(1) or encode(*arguments))
    samples, spans = programme(30)
    code, out, _ = cli("transcribe", recording(tmp_path / "a.wav", samples), "--model", speller, flag)
    assert (code, " ".join(out.split()), bool(calls)) == (0, text_of(spans), flag == "--fast_path")
