"""The whole job in one test: a corpus on disk, the Hub, a mix, two ranks, and a plain transformers model."""

import sys

import pytest
import torch
import transformers

from tests import miniatures
from tests.hub.server import TOKEN
from tests.making import ROOT, read_rows, run_process, spelling_corpus
from tests.training.running import ON_LOOPBACK, logged_losses, stored, weights


def test_mgb3_is_prepared_pushed_mixed_and_fine_tuned_on_two_ranks(cli, loopback_hub, tiny_model, tmp_path):
    miniatures.mgb3(tmp_path / "corpus")
    code, _, logged = cli("prepare", "corpus", "--output_dir=prepared", "--num_workers=1")
    assert code == 0, logged
    code, _, logged = cli("push", "prepared", "me/mgb3")
    assert code == 0, logged
    assert loopback_hub.repos["dataset", "me/mgb3"].private

    spelling_corpus(tmp_path / "tones", {"train": 12, "dev": 3}, seed=0)
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=2"]
    launch += [f"--config_file={ROOT}/configs/multi_gpu.yaml", "-m", "klaam_pipeline", "train"]
    flags = ["--dataset_name", "me/mgb3", "tones", "--probabilities", "0.7", "0.3", "--output_dir=run"]
    flags += [f"--model={tiny_model}", "--max_steps=40", "--learning_rate=3e-3", "--batch_seconds=4"]
    flags += ["--logging_steps=10", "--preprocessing_num_workers=1", "--use_cpu"]
    hub = {"HF_ENDPOINT": loopback_hub.url, "HF_TOKEN": TOKEN, "HF_HOME": str(tmp_path / "ranks")}
    hub |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    result = run_process(*launch, *flags, cwd=tmp_path, PYTHONPATH=str(ROOT), **ON_LOOPBACK, **hub)
    assert result.returncode == 0, result.stderr

    run = tmp_path / "run"
    assert any(name.endswith(".parquet") for name in loopback_hub.downloads)
    plan = stored(run / "plan.json")
    assert plan["world_size"] == 2
    assert {corpus["name"]: corpus["clips"] for corpus in plan["corpora"]} == {"mgb3": 4, "tones": 12}
    assert [corpus["clip_share"] for corpus in plan["corpora"]] == pytest.approx([0.7, 0.3], abs=0.03)
    assert stored(run / "all_results.json")["train_audio_hours"] == pytest.approx(plan["hours"], rel=0.01)

    losses = logged_losses(run)
    assert losses[-1] < 0.75 * losses[0]
    top_layer = "wav2vec2.encoder.layers.1.feed_forward.output_dense.weight"
    assert not torch.equal(weights(run)[top_layer], weights(tiny_model)[top_layer])

    scored = read_rows(run / "hypotheses.jsonl")
    assert sorted(row["corpus"] for row in scored) == 4 * ["mgb3"] + 3 * ["tones"]
    references = {row["references"][0] for row in scored if row["corpus"] == "mgb3"}
    assert references == {text for _, _, text in miniatures.LINES}  # the corpus has them in Buckwalter

    recogniser = transformers.pipeline("automatic-speech-recognition", str(run), device="cpu")
    assert type(recogniser.model) is transformers.Wav2Vec2ForCTC
    assert set("إلىاللقاءمؤمن") <= recogniser.tokenizer.get_vocab().keys()
