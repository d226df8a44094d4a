import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline import audio
from klaam_pipeline.prepare.slicing import Bounds, Clip, cut
from klaam_pipeline.segment import AudioRef, Origin, Segment
from tests.making import recording, tone


def cut_spans(path, spans, bounds=None):
    segments = [
        Segment(
            id=str(number),
            origin=Origin("f", number),
            split="train",
            recording="r",
            audio=AudioRef(path),
            start=start,
            end=end,
            references=("x",),
        )
        for number, (start, end) in enumerate(spans)
    ]
    results = cut(segments, path, bounds or Bounds())
    return sorted(
        results, key=lambda result: result.segment.origin.line if isinstance(result, Clip) else result.line
    )


@pytest.mark.parametrize("channels", [1, 2, 6])
@pytest.mark.parametrize("rate", [8_000, 16_000, 44_100, 48_000])
def test_a_tone_keeps_its_place_and_pitch(tmp_path, rate, channels):
    samples = np.zeros((5 * rate, channels), np.float32)
    samples[2 * rate : 3 * rate, -1] = tone(1, 440, rate)
    (clip,) = cut_spans(recording(tmp_path / "a.wav", samples, rate), [(2.0, 3.0)])
    assert clip.samples.shape == (16_000,)
    assert np.allclose(clip.samples[50:-50], tone(1, 440)[50:-50] / channels, atol=2e-3)


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    path = tmp_path_factory.mktemp("noise") / "a.wav"
    recording(path, np.random.default_rng(0).uniform(-0.5, 0.5, 20 * 22_050), 22_050)
    return path, np.concatenate(list(audio.stream(path)))


@given(st.lists(st.tuples(st.integers(0, 1200), st.integers(30, 800)), min_size=1, max_size=8))
def test_overlapping_and_unordered_spans_match_a_full_decode(noise, centiseconds):
    path, whole = noise
    clips = cut_spans(path, [(start / 100, (start + length) / 100) for start, length in centiseconds])
    for clip, (start, length) in zip(clips, centiseconds, strict=True):
        assert np.array_equal(clip.samples, whole[start * 160 : (start + length) * 160])


def test_the_edges_of_a_recording_and_of_the_bounds(tmp_path):
    spans = [
        (9, 10.02),
        (5, None),
        (0.1, 0.4),
        (9, 14),
        (11, 12),
        (11, None),
        (1, 1.2),
        (9.9, 10.2),
        (0, 7),
        (0, None),
    ]
    clamped, open_ended, shortest, *rejected = cut_spans(recording(tmp_path / "a.wav"), spans, Bounds(0.3, 5))
    assert clamped.end == 10
    assert len(clamped.samples) == 16_000
    assert clamped.clamped
    assert open_ended.end == 10
    assert len(open_ended.samples) == 80_000
    assert not open_ended.clamped
    assert len(shortest.samples) == 4_800
    reasons = [rejection.reason for rejection in rejected]
    assert reasons == ["past_end"] * 3 + ["too_short"] * 2 + ["too_long"] * 2
    assert (
        str(rejected[0]) == "f:3: ends at 14 s, but a.wav lasts 10.00 s; check that the download is complete"
    )


def test_nan_samples_cost_only_their_clip(tmp_path):
    samples = tone(10)
    samples[20_000] = np.nan
    bad, good = cut_spans(recording(tmp_path / "a.wav", samples, subtype="FLOAT"), [(1, 2), (3, 4)])
    assert bad.reason == "corrupt_audio"
    assert np.array_equal(good.samples, samples[48_000:64_000])


def test_audio_between_segments_is_not_held(tmp_path):
    path = recording(tmp_path / "a.flac", np.tile(tone(1), 600))
    tracemalloc.start()
    clips = cut_spans(path, [(0, 1), (599, 600)])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [len(clip.samples) for clip in clips] == [16_000, 16_000]
    assert peak_bytes < 600 * 16_000 * 4 / 10
