from itertools import combinations

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline import InputError
from klaam_pipeline.audio import change_speed
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.filters import select_trainable
from klaam_pipeline.data.load import load_data
from klaam_pipeline.data.plan import make_schedule
from klaam_pipeline.frames import wav2vec2_frames
from klaam_pipeline.sampling.schedule import PlannedBatch
from klaam_pipeline.training.loader.augmentation import (
    Augmentation,
    add_noise,
    draw_time_mask,
    through_telephone,
)
from tests.making import recording, tiny_model, tone, write, write_rows
from tests.training.running import every_augmentation, trainer_for

RNG = np.random.default_rng


def augmentation(folder, **settings):
    return Augmentation.of(Recipe(data_root=str(folder), cache_dir=str(folder / "cache"), **settings))


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
def test_loader_workers_change_nothing_and_no_two_augmentations_are_alike(tiny_recipe, tmp_path):
    trainer = trainer_for(tiny_recipe, tmp_path / "run", "--max_steps=12", *every_augmentation(tmp_path))
    runs = []
    for workers in (0, 1, 4):
        trainer.args.dataloader_num_workers = workers
        batches = list(trainer.get_train_dataloader())
        for batch in batches:
            del batch["contents"]
        runs.append(batches)
    torch.testing.assert_close(runs[1:], [runs[0]] * 2, atol=0, rtol=0)
    assert all(batch["features"].numel() <= 4 * 16_000 for batch in runs[0])
    for batch in runs[0]:
        is_padding = torch.arange(batch["time_mask"].shape[1]) >= torch.tensor(batch["frames"])[:, None]
        assert not batch["time_mask"][is_padding].any()
    assert any(batch["time_mask"].any() for batch in runs[0])

    same_clip = [PlannedBatch(number, np.array([0, 0]), np.ones(2)) for number in range(8)]
    draws = [clip for planned in same_clip for clip in trainer.train_dataset[planned]["features"]]
    assert not any(torch.equal(one, other) for one, other in combinations(draws, 2))


@pytest.mark.parametrize(("encoder", "has_effect"), [("xls-r", True), ("wav2vec2", False)])
def test_gain_reaches_the_logits_or_gets_a_warning(tiny_recipe, tmp_path, caplog, encoder, has_effect):
    model = tiny_model(tmp_path / "model", encoder)
    trainer = trainer_for(
        tiny_recipe, tmp_path / "run", "--gain_db=6", f"--model_name_or_path={model}", "--use_cpu"
    )
    batch = trainer.train_dataset[PlannedBatch.as_recorded([0] * 100)]
    levels = 20 * batch["features"].std(-1).log10()
    assert -6.01 < levels.min() < -5 < 5 < levels.max() < 6.01
    logits = trainer.model.eval()(batch["features"], batch["lengths"])
    change = (logits[levels.argmax()] - logits[levels.argmin()]).abs().max()
    assert (change > 1e-3) == has_effect
    assert ("gain_db has no effect" in caplog.text) != has_effect


@pytest.mark.parametrize("frames", [5, 24, 49, 1000])
def test_specaugment_hides_the_same_share_of_short_and_long_clips(frames):
    shares = [draw_time_mask(frames, 0.05, 10, RNG(seed)).mean() for seed in range(1000)]
    assert np.mean(shares) == pytest.approx(0.05, abs=0.008)
    assert max(shares) <= 0.2


@given(st.integers(0, 300), st.floats(0, 1), st.integers(1, 64), st.integers(0, 9))
def test_specaugment_takes_any_clip(frames, share, length, seed):
    mask = draw_time_mask(frames, share, length, RNG(seed))
    assert len(mask) == frames
    assert mask.sum() <= share * frames + max(frames // 5, 1)


@pytest.mark.parametrize("speed", [0.9, 0.937, 1.1])
def test_speed_changes_length_and_pitch(speed):
    played = change_speed(tone(1, 1000), speed)
    assert len(played) == int(16_000 / speed)
    assert np.abs(np.fft.rfft(played, 16_000)).argmax() == round(1000 * speed)


def test_a_clip_is_not_sped_up_past_what_ctc_can_align(tmp_path):
    recording(tmp_path / "c/a.wav")
    rows = [
        {"audio": "a.wav", "start": 0, "end": 0.5, "text": "اب" * 12},
        {"audio": "a.wav", "start": 1, "end": 1.5, "text": "اب" * 2},
    ]
    write_rows(tmp_path / "c/train.jsonl", rows)
    flags = [f"--dataset_name={tmp_path}/c", f"--cache_dir={tmp_path}", "--speed_perturbation=1.1"]
    recipe = load_recipe(None, flags)
    corpora, _ = select_trainable(load_data(recipe)[0], recipe, wav2vec2_frames)
    played = set()
    for batch in make_schedule(recipe, corpora, 1, 9):
        played.update(zip(batch.rows, batch.speeds, strict=True))
    assert played == {(0, 1.0), (1, 1.1)}


def test_noise_comes_at_the_ratio_and_the_rate_asked_for(tmp_path):
    recording(tmp_path / "noise/deep/hum.wav", np.stack([tone(0.25, 3000, 44_100)] * 2, 1), 44_100)
    write(tmp_path / "noise/._hum.wav", b"not audio")
    augment = augmentation(tmp_path, noise_dir="noise", noise_min_snr_db=10, noise_max_snr_db=10)
    differences = [augment(tone(1), 1, RNG(seed)) - tone(1) for seed in range(200)]
    added = [difference for difference in differences if difference.any()]
    assert 80 < len(added) < 120
    assert 20 * np.log10(tone(1).std() / added[0].std()) == pytest.approx(10, abs=0.01)
    assert np.abs(np.fft.rfft(added[0])).argmax() == 3000


def test_a_silent_stretch_of_noise_changes_nothing():
    assert np.array_equal(add_noise(tone(1), np.zeros(16_000, np.float32), 10.0), tone(1))


@pytest.mark.parametrize("level", [1.9, 1e-3])
def test_a_telephone_keeps_its_band_and_the_length_at_any_level(tmp_path, level):
    clip = level * (tone(1, 50) + tone(1, 1000) + tone(1, 6000))[:15_999] / 3
    augment = augmentation(tmp_path, telephone_prob=0.25)
    outputs = [augment(clip, 1, RNG(seed)) for seed in range(80)]
    calls = [output for output in outputs if output is not clip]
    assert 10 < len(calls) < 30
    assert calls[0].shape == clip.shape
    before, after = (np.abs(np.fft.rfft(samples, 16_000)) for samples in (clip, calls[0]))
    assert after[1000] / before[1000] == pytest.approx(1, abs=0.05)
    assert after[50] / before[50] < 0.05
    assert after[4500:].max() / before[6000] < 0.01
    distortion = np.sqrt(np.sum(after[1100:3400] ** 2)) / after[1000]
    assert 0.003 < distortion < 0.05  # mu-law's, at about 38 dB


def test_a_telephone_leaves_silence_silent():
    assert not through_telephone(np.zeros(800, np.float32)).any()


def test_reverberation_keeps_the_timing_and_the_power(tmp_path):
    response = np.zeros(3000)
    response[[500, 2100]] = [0.8, 0.6]
    click = np.zeros(8000, np.float32)
    click[4000] = 0.5
    recording(tmp_path / "rooms/echo.wav", response)
    wet = augmentation(tmp_path, reverb_dir="rooms", reverb_prob=1)(click, 1, RNG(0))
    expected = np.zeros(8000)
    expected[[4000, 5600]] = [0.4, 0.3]
    np.testing.assert_allclose(wet, expected, atol=1e-3)


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (None, "folder not found"),
        (b"RIFF", "cannot be decoded"),
        ([0.0] * 99, "is silent"),
        ([np.nan], "NaN"),
    ],
)
def test_a_bad_noise_folder_is_named_before_training(tmp_path, samples, message):
    if isinstance(samples, bytes):
        write(tmp_path / "noise/a.wav", samples)
    elif samples:
        recording(tmp_path / "noise/a.wav", np.array(samples), subtype="FLOAT")
    with pytest.raises(InputError, match=f"noise.*{message}"):
        augmentation(tmp_path, noise_dir="noise")
