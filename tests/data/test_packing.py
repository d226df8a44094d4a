from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.filters import select_trainable
from klaam_pipeline.data.load import load_data
from klaam_pipeline.data.packing import pack_windows
from klaam_pipeline.data.readers import Example
from klaam_pipeline.data.run_size import plan_run
from klaam_pipeline.data.window_layout import WindowLayout
from klaam_pipeline.frames import DecoderWindow, wav2vec2_frames
from tests.making import noise, pitch, recording, tiny_whisper, tone, write_rows

WINDOW = DecoderWindow(seconds=6, samples=96_000, positions=60, count_tokens=len)


@pytest.fixture(scope="module")
def talks(tmp_path_factory):
    """Three recordings of 20 clips, listed out of order. A clip is a tone whose pitch its text names."""
    folder = tmp_path_factory.mktemp("talks")
    rng = np.random.default_rng(0)
    rows = []
    for talk in range(3):
        pieces = []
        for number in range(20):
            hertz = 300 + 100 * (20 * talk + number)
            pieces.append(noise(0.2, hertz))  # speech that no transcript has
            start = sum(map(len, pieces)) / 16_000
            pieces.append(tone(round(rng.uniform(0.5, 2.5), 1), hertz))
            end = sum(map(len, pieces)) / 16_000
            rows.append({"audio": f"{talk}.wav", "start": start, "end": end, "text": f"نغمة {hertz}"})
        recording(folder / f"{talk}.wav", np.concatenate(pieces))
    write_rows(folder / "train.jsonl", [rows[row] for row in rng.permutation(len(rows))])
    return folder


def load(corpus, *flags):
    usual = [
        f"--dataset_name={corpus}",
        f"--cache_dir={corpus}_cache",
        "--normalization=written",
        "--no_eval",
    ]
    recipe = load_recipe(None, [*usual, "--preprocessing_num_workers=1", *flags])
    return load_data(recipe)[0][0], recipe


def read_windows(corpus, *flags):
    clips, recipe = load(corpus, *flags)
    packed = pack_windows(clips, 0, recipe, WINDOW)
    rows = np.arange(len(packed.seconds))
    return list(packed.reader().read(rows, rows, [np.random.default_rng(row) for row in rows]))


def pitches(window):
    return [int(cue.text.split()[1]) for cue in window.target.cues]


def test_every_clip_is_in_one_window_and_sounds_where_its_cue_says(talks):
    windows = read_windows(talks)
    assert sorted(hertz for window in windows for hertz in pitches(window)) == list(range(300, 6300, 100))
    for window in windows:
        assert len(window.samples) <= WINDOW.samples
        for cue, hertz in zip(window.target.cues, pitches(window), strict=True):
            heard = window.samples[round(cue.start * 16_000) : round(cue.end * 16_000)]
            assert pitch(heard) == pytest.approx(hertz, abs=3)
        speech = sum(cue.end - cue.start for cue in window.target.cues)
        assert (len(window.samples) - window.pause_samples) / 16_000 == pytest.approx(speech)


def test_windows_follow_a_recording_and_only_its_own_text_is_a_prompt(talks):
    windows = read_windows(talks, "--prompt_share=1", "--silence_share=0")
    in_order = [hertz for window in windows for hertz in pitches(window)]
    talk_starts = {300, 2300, 4300}
    assert all(after == before + 100 or after in talk_starts for before, after in pairwise(in_order))
    for before, window in pairwise(windows):
        previous_text = " ".join(cue.text for cue in before.target.cues)
        assert window.target.prompt == ("" if pitches(window)[0] in talk_starts else previous_text)


def test_only_the_seed_decides_the_packing(talks):
    first, again, other = (list(map(pitches, read_windows(talks, f"--seed={seed}"))) for seed in (1, 1, 2))
    assert first == again
    assert first != other


def test_the_shares_of_silent_single_and_timed_windows(talks):
    windows = read_windows(talks, "--single_clip_share=1", "--silence_share=0.25", "--timestamp_share=0.25")
    assert Counter(window.clips for window in windows) == {1: 60, 0: 20}
    assert 10 <= sum(window.target.has_times for window in windows) <= 30
    silent = [window for window in windows if not window.clips]
    assert all(not window.target.cues and window.samples.std() < 0.04 for window in silent)


@given(
    st.lists(st.tuples(st.integers(800, 96_000), st.integers(1, 53)), min_size=1, max_size=12),
    st.sampled_from([None, [0.8, 1.0, 1.2]]),
    st.integers(0, 1000),
)
def test_no_window_passes_the_encoders_or_the_decoders_length(shapes, speeds, seed):
    layout = WindowLayout.of(Recipe(speed_perturbation=speeds, silence_share=0.3), WINDOW)
    clips = [Example("id", np.ones(samples, np.float32), "a" * tokens) for samples, tokens in shapes]
    windows = layout.pack_batch(clips, np.random.default_rng(seed))
    assert len(windows) <= len(clips)
    assert [cue.text for window in windows for cue in window.target.cues] == [clip.target for clip in clips]
    for window in windows:
        assert len(window.samples) <= WINDOW.samples
        assert sum(len(cue.text) + 2 for cue in window.target.cues) <= WINDOW.text_tokens


def test_a_clip_that_no_window_can_hold_is_left_out_by_name(tmp_path):
    recording(tmp_path / "corpus/talk.wav", noise(20, 0))
    spans = {"fits": (0, 2, "نعم"), "long": (2, 9, "لا"), "wordy": (9, 14, "نعم " * 14)}
    rows = [
        {"id": id, "audio": "talk.wav", "start": start, "end": end, "text": text}
        for id, (start, end, text) in spans.items()
    ]
    write_rows(tmp_path / "corpus/train.jsonl", rows)
    clips, recipe = load(tmp_path / "corpus")
    (kept,), left_out = select_trainable([clips], recipe, wav2vec2_frames, WINDOW)
    assert kept.column("id") == ["fits"]
    assert {clip.id: clip.reason for clip in left_out} == {"long": "too_long", "wordy": "too_much_text"}


@pytest.mark.parametrize(("mix_by", "share"), [("clips", "clip_share"), ("seconds", "audio_share")])
def test_packed_corpora_keep_their_shares(tiny_recipe, tmp_path, mix_by, share):
    model = tiny_whisper(tmp_path / "model")
    flags = [f"--model={model}", f"--mix_by={mix_by}", "--batch_seconds=30", "--max_steps=400"]
    plan = plan_run(load_recipe(tiny_recipe, flags), world_size=1)
    assert [getattr(corpus, share) for corpus in plan.corpora] == pytest.approx([0.7, 0.3], abs=0.01)
    assert plan.normalization == "written"
    assert plan.clips_per_batch > 3
