import os
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import transformers

from klaam_pipeline import InputError, audio
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.data.load import load_data
from klaam_pipeline.errors import OutOfMemoryError
from klaam_pipeline.sampling.schedule import PlannedBatch
from klaam_pipeline.training.checkpoints import folders
from klaam_pipeline.training.loader import layer_cache
from tests.making import ENCODERS, read_rows, recording, tiny_model, tiny_omniasr, tone
from tests.training.running import Job, launcher, logs, stored, train, trainer_for, weights

CACHED = ["--freeze_layers=1", "--cache_frozen_layers", "--adapter_steps=0", "--join_share=0", "--use_cpu"]


@pytest.fixture
def recipe(tiny_recipe, tmp_path):
    """The tiny recipe, with a cache and a small corpus that no other test shares."""
    shutil.copytree(tiny_recipe.with_name("small"), tmp_path / "small")
    text = tiny_recipe.read_text().replace(f"{tiny_recipe.parent}/cache", f"{tmp_path}/cache")
    (tmp_path / "recipe.yaml").write_text(text.replace("path: small", f"path: {tmp_path}/small"))
    return tmp_path / "recipe.yaml"


@pytest.fixture
def computed(monkeypatch):
    """The number of clips in each shard that is computed. Shards are small here."""
    counts = []
    write = layer_cache.LayerCache._write

    def write_and_count(cache, shard, outputs):
        write(cache, shard, outputs)
        counts.append(len(shard.rows))

    monkeypatch.setattr(layer_cache, "_MEAN_SHARD_CLIPS", 4)
    monkeypatch.setattr(layer_cache.LayerCache, "_write", write_and_count)
    return counts


def shards(tmp_path):
    return sorted(tmp_path.glob("cache/*/layers-*/*.safetensors"))


@pytest.mark.parametrize("path", [[], ["--no_fast_path"]])
@pytest.mark.parametrize("encoder", [*ENCODERS, "omniasr"])
def test_cached_frames_give_the_logits_and_gradients_of_audio(tiny_recipe, tmp_path, encoder, path):
    if encoder == "omniasr" and not hasattr(transformers, "OmniASRForCTC"):
        pytest.skip("transformers is too old")
    folder = tiny_omniasr(tmp_path / "m") if encoder == "omniasr" else tiny_model(tmp_path / "m", encoder)
    trainer = trainer_for(tiny_recipe, tmp_path / "run", f"--model_name_or_path={folder}", *CACHED, *path)
    model = trainer.model.eval()
    batches = trainer.train_dataset
    planned = PlannedBatch.as_recorded([0, 40, 41, 53])  # both ends of both corpora
    cached = batches[planned]
    batches._cache = None
    from_audio = batches[planned]
    assert cached["first_layer"] == 1
    assert cached["features"].dtype == torch.float16
    assert cached["frames"] == from_audio["frames"]

    def run(batch):
        padded = model(batch["features"], batch["lengths"], first_layer=batch["first_layer"])
        # An adapter's last frame reads the padding.
        logits = torch.cat([clip[: frames - 1] for clip, frames in zip(padded, batch["frames"], strict=True)])
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(logits.square().mean(), trained)
        return logits, torch.cat([gradient.flatten() for gradient in gradients])

    tolerance = (
        0.02 if encoder.startswith("w2v-bert") else 0.002
    )  # the adapter's attention spreads that frame
    for ours, expected in zip(run(cached), run(from_audio), strict=True):
        assert (ours - expected).norm() < tolerance * expected.norm()


def test_a_cached_run_learns_and_a_plain_pipeline_gives_its_transcripts(tiny_recipe, tmp_path):
    model = tiny_model(tmp_path / "model", "w2v-bert", head=False)
    folder = tmp_path / "run"
    flags = [
        f"--model_name_or_path={model}",
        *CACHED,
        "--freeze_layers=2",
        "--add_adapter",
        "--max_steps=120",
        "--output_hidden_size=48",
        "--learning_rate=1e-2",
        "--mask_time_prob=0.05",
        "--mask_time_length=2",
    ]
    from_cache, from_audio = train(tiny_recipe, folder, *flags, "--eval_strategy=steps", "--eval_steps=120")
    assert from_audio.metrics["cer"] < 0.2
    assert from_cache.metrics["cer"] == pytest.approx(from_audio.metrics["cer"], abs=0.02)
    recognise = transformers.pipeline("automatic-speech-recognition", model=str(folder), device="cpu")
    _, eval_corpora = load_data(load_recipe(tiny_recipe))
    clips = [row["audio"]["bytes"] for corpus in eval_corpora for row in corpus.clips]
    texts = [" ".join(recognise(audio.from_flac(clip))["text"].split()) for clip in clips]
    assert texts == [row["text"] for row in read_rows(folder / "hypotheses.jsonl")]


def test_caching_in_bfloat16_leaves_the_frozen_weights_exact(recipe, tmp_path):
    cached = trainer_for(recipe, tmp_path / "cached", *CACHED, "--bf16").model.state_dict()
    assert shards(tmp_path)
    plain = trainer_for(recipe, tmp_path / "plain", *CACHED, "--bf16", "--no_cache_frozen_layers")
    torch.testing.assert_close(cached, plain.model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("key", ["mask_time_prob", "mask_feature_prob"])
def test_masks_act_on_the_cached_frames(tiny_recipe, tmp_path, key):
    trainer = trainer_for(tiny_recipe, tmp_path, *CACHED, f"--{key}=0.3", "--mask_feature_length=2")
    batch = trainer.train_dataset[PlannedBatch.as_recorded([0])]
    inputs = []
    trainer.model.base_model.encoder.layers[1].register_forward_pre_hook(
        lambda _, args: inputs.append(args[0])
    )
    trainer.model.train()
    trainer.compute_loss(trainer.model, batch, num_items_in_batch=1)
    (masked,) = inputs
    hidden = (masked == 0).all(2 if key == "mask_time_prob" else 1)
    assert 0.1 < hidden.float().mean() < 0.4
    assert torch.equal(masked[masked != 0], batch["features"].float()[masked != 0])


def test_only_what_is_missing_or_stale_is_computed(recipe, tmp_path, computed, caplog):
    def clips_computed(*flags):
        computed.clear()
        trainer_for(recipe, tmp_path / "run", *CACHED, *flags)
        return sum(computed)

    caplog.set_level("INFO", "klaam_pipeline")
    assert clips_computed() == 54
    megabytes = sum(file.stat().st_size for file in shards(tmp_path)) / 2**20
    assert f"needs {megabytes:.1f} MiB of disk in {tmp_path}/cache" in caplog.text
    assert clips_computed("--learning_rate=1", "--seed=3", "--hidden_dropout=0.5", "--batch_seconds=9") == 0
    assert clips_computed("--eval_strategy=steps") == 27
    assert 0 < clips_computed("--max_train_samples=30") < 15

    for file in shards(tmp_path):
        os.truncate(file, file.stat().st_size - 1)
    assert clips_computed() == 54
    recording(tmp_path / "small/train.wav", tone(60) * np.linspace(0.1, 1, 960_000))
    assert clips_computed() == 13
    other = tiny_model(tmp_path / "other", initializer_range=0.2)
    for flag in (f"--model_name_or_path={other}", "--freeze_layers=2", "--bf16"):
        assert clips_computed(flag) == 54


def test_an_interrupted_cache_resumes_and_gives_the_same_bits(recipe, tmp_path, computed, monkeypatch):
    train(recipe, tmp_path / "unbroken", *CACHED)
    shutil.rmtree(shards(tmp_path)[0].parent)
    computed.clear()
    save = folders.save_file

    def interrupt_the_fourth(*arguments, **keywords):
        save(*arguments, **keywords)
        if len(computed) == 3:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(folders, "save_file", interrupt_the_fourth)
        train(recipe, tmp_path / "run", *CACHED)
    assert len(shards(tmp_path)) == 3
    train(recipe, tmp_path / "run", *CACHED)
    assert sum(computed) == 54
    torch.testing.assert_close(weights(tmp_path / "run"), weights(tmp_path / "unbroken"), atol=0, rtol=0)


@pytest.mark.slow
def test_two_ranks_share_a_cache_and_average_as_one_does(recipe, tmp_path):
    flags = [*CACHED, "--logging_steps=1", "--mask_time_prob=0.1", "--dataloader_num_workers=1"]
    flags += [
        "--average_checkpoints=2",
        "--eval_strategy=steps",
        "--eval_steps=1",
        "--metric_for_best_model=loss",
    ]
    with Job(
        [*launcher(2), f"--recipe={recipe}", f"--output_dir={tmp_path}/two", *flags], tmp_path / "log"
    ) as job:
        job.finish()
    written = {file: file.stat().st_mtime_ns for file in shards(tmp_path)}
    train(recipe, tmp_path / "one", *flags, "--gradient_accumulation_steps=2")
    assert {file: file.stat().st_mtime_ns for file in shards(tmp_path)} == written
    one_rank_losses = [entry["loss"] for entry in logs(tmp_path / "one")]
    two_rank_losses = [entry["loss"] for entry in logs(tmp_path / "two")]
    assert two_rank_losses == pytest.approx(one_rank_losses, rel=1e-5)
    one_rank_average = stored(tmp_path / "one/all_results.json")["average_loss"]
    two_rank_average = stored(tmp_path / "two/all_results.json")["average_loss"]
    assert two_rank_average == pytest.approx(one_rank_average, rel=1e-5)


def test_too_little_disk_is_refused_before_any_work(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: SimpleNamespace(free=1000 if "layers-" in path.name else 1e9)
    )
    with pytest.raises(
        InputError, match=r"has 0.0 MiB free, and caching the output of the lowest 1 layers .* needs 0.2"
    ):
        train(recipe, tmp_path / "run", *CACHED)
    assert not shards(tmp_path)


def test_layer_cache_names_running_out_of_memory(recipe, tmp_path, monkeypatch):
    monkeypatch.setattr(layer_cache, "lower_layers_output", Mock(side_effect=torch.OutOfMemoryError()))
    with pytest.raises(OutOfMemoryError, match="ran out of memory while caching"):
        trainer_for(recipe, tmp_path / "run", *CACHED)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--freeze_layers=0", "set freeze_layers too"),
        ("--speed_perturbation=1.1", "speed_perturbation changes the waveform"),
        ("--noise_dir=noise", "noise_dir changes the waveform"),
        ("--reverb_dir=rooms", "reverb_dir changes the waveform"),
        ("--gain_db=3", "gain_db changes the waveform"),
        ("--telephone_prob=0.2", "telephone_prob changes the waveform"),
    ],
)
def test_what_a_cache_cannot_honour_is_refused(tiny_recipe, flag, message):
    with pytest.raises(InputError, match=message):
        load_recipe(tiny_recipe, [*CACHED, flag])
