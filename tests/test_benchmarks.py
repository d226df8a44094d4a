"""Each benchmark at a tiny size. What they measure is not judged here."""

import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModel, Wav2Vec2Model

from benchmarks.bucketing import read_lengths
from benchmarks.common.corpora import draw_lengths
from benchmarks.common.models import SHAPES, training_flops
from tests.making import LETTERS, ROOT, spelling_corpus, tiny_model


def benchmark(name, *flags):
    command = [sys.executable, "-m", f"benchmarks.{name}", *flags]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def figures(printed, label):
    (line,) = (line for line in printed.splitlines() if line.startswith(label))
    return [float(figure.replace(",", "")) for figure in re.findall(r"(?<=\s\s)\d[\d,.]*", line)]


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads memory from /proc")


@linux_only
@pytest.mark.slow
def test_training_gives_each_peer_about_our_audio_per_step():
    printed = benchmark(
        "training", "--model=tiny", "--clips=200", "--rounds=1", "--steps=8", "--warm_steps=1"
    )
    ours = figures(printed, "ours")
    for peer in ("baseline", "klaam", "lhotse"):
        speed, ratio, _, audio_per_step, *_ = figures(printed, peer)
        assert ratio == pytest.approx(ours[0] / speed, abs=0.01)
        assert audio_per_step == pytest.approx(ours[3], rel=0.25)


@linux_only
@pytest.mark.parametrize(
    ("name", "flags", "last_line"),
    [
        ("planning", ["--clips=10000"], r"BucketBatchSampler +\d"),
        ("prepare", ["--minutes=0.5", "--formats=mp3"], r"lhotse \(default\) +\d"),
        pytest.param("metadata", ["--clips=50"], r"with where.* +\d", marks=pytest.mark.slow),
        pytest.param(
            "classifier", ["--model=tiny", "--clips=40"], "transformers, so", marks=pytest.mark.slow
        ),
        pytest.param("loader", ["--clips=300", "--batches=3"], "After 300 rows", marks=pytest.mark.slow),
        pytest.param("start", ["--clips=10"], r"Memory then.* \d+ MiB", marks=pytest.mark.slow),
    ],
)
def test_the_others_run_to_their_end(name, flags, last_line):
    assert re.match(last_line, benchmark(name, "--rounds=1", *flags).splitlines()[-1])


@linux_only
@pytest.mark.slow
def test_many_files():
    seconds, milliseconds_a_file, peak_mebibytes = figures(benchmark("many_files", "--files", "300"), "300")
    assert milliseconds_a_file == pytest.approx(1000 * seconds / 300, abs=0.2)
    assert 50 < peak_mebibytes < 2000


@pytest.mark.slow
def test_transcribing_scores_both(speller, tiny_recipe):
    printed = benchmark(
        "transcribe", speller, tiny_recipe.with_name("large"), "--minutes=1", "--recordings=1"
    )
    assert figures(printed, "ours")[-1] == pytest.approx(figures(printed, "pipeline")[-1], abs=3)


@pytest.mark.slow
def test_convergence_of_a_model_that_has_learnt_already(finished, tiny_recipe):
    flags = [f"--recipe={tiny_recipe}", f"--model_name_or_path={finished}", "--seeds=1"]
    printed = benchmark("convergence", tiny_recipe.parent, *flags)
    assert re.fullmatch(r".*ours: reached.*\n.*stock: reached.*\nstock / ours: [\d.]+\n", printed)


def test_streamed_parquet_is_even_in_every_order(real_data):
    printed = benchmark(
        "streaming.evenness", real_data / "durations", "--hours=100", "--seeds=1", "--no_lhotse"
    )
    rows = [re.findall(r"([\d.]+)%", line) for line in printed.splitlines() if "Parquet" in line]
    assert len(rows) == 3
    for padding, fill, drift in np.array(rows, float):
        assert padding <= 3
        assert fill >= 93
        assert drift <= 15


def test_the_built_in_lengths_are_like_the_real_ones(real_data):
    real, drawn = read_lengths(real_data / "durations"), draw_lengths(10_000)
    for power in (1, 2):
        assert np.mean(drawn**power) == pytest.approx(np.mean(real[real <= 20] ** power), rel=0.02)


def test_the_count_of_flops_agrees_with_torchs():
    # torch counts the backward pass of a grouped convolution as if it had one group.
    plain = {"layerdrop": 0.0, "mask_time_prob": 0.0, "num_conv_pos_embedding_groups": 1}
    config = SHAPES["xls-r"](**plain)
    with torch.device("meta"):
        model = Wav2Vec2Model(config).train()
    model.freeze_feature_encoder()
    with FlopCounterMode(display=False) as counter:
        model(torch.empty(1, 160_000, device="meta")).last_hidden_state.sum().backward()
    assert training_flops(config, 10) == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_the_count_of_w2v_berts_flops_agrees_with_torchs():
    config = SHAPES["w2v-bert"](layerdrop=0.0, mask_time_prob=0.0, conv_depthwise_kernel_size=1)
    with torch.device("meta"):
        model = AutoModel.from_config(config).train()
    with FlopCounterMode(display=False) as counter:
        model(torch.empty(1, 500, 160, device="meta")).last_hidden_state.sum().backward()
    assert training_flops(config, 10) == pytest.approx(counter.get_total_flops(), rel=0.06)


@linux_only
@pytest.mark.slow
def test_exported_runs_every_contender_and_hotwords_each_draw(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    model = tiny_model(tmp_path / "model", "w2v-bert", tokens=["<pad>", "<unk>", "|", *LETTERS])
    corpus = tmp_path / "corpus"
    spelling_corpus(corpus, {"dev": 3}, seed=0)
    printed = benchmark("exported", model, corpus, tmp_path / "exports", "--clips=2", "--rounds=1")
    assert figures(printed, "export, float32")[-1] == figures(printed, "ours, float32")[-1]
    assert figures(printed, "plain OpenVINO")[0] > 0
    printed = benchmark("hotwords", tmp_path / "exports/int8", corpus, corpus, "--words=2", "--seeds=1")
    assert 0 <= figures(printed, "no LM, seed 0")[0] <= 2
