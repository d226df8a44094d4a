import tracemalloc

import numpy as np
import pytest

from klaam_pipeline.inference import chunking, speech
from klaam_pipeline.inference.speaker_changes import find_changes
from tests.making import noise


def turns(*seconds):
    """Return noise of one level, which is by turns bright and dull."""
    pieces = [noise(length, seed) for seed, length in enumerate(seconds)]
    pieces[1::2] = [np.convolve(piece, np.ones(4, np.float32) / 2, "same") for piece in pieces[1::2]]
    return np.concatenate(pieces)


@pytest.mark.parametrize("seconds", [(3, 4), (19.6, 15), (25, 31, 12)])
def test_each_speaker_change_is_found_once(seconds):
    assert find_changes(turns(*seconds)) == pytest.approx(np.cumsum(seconds)[:-1], abs=0.15)


def test_a_speaker_change_moves_to_a_quiet_moment_nearby():
    samples = turns(3, 3)
    samples[48_800:49_600] *= 0.3
    assert find_changes(samples) == pytest.approx([3.075], abs=0.02)


@pytest.mark.parametrize("seconds", [0, 0.01, 1.4, 45])
def test_steady_sound_has_no_speaker_change(seconds):
    for samples in (noise(seconds, 0), np.zeros(round(seconds * 16_000), np.float32)):
        assert find_changes(samples) == []


def test_the_search_for_speaker_changes_takes_bounded_memory():
    samples = noise(240, 0)
    tracemalloc.start()
    find_changes(samples)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 25 * 2**20


def test_speech_is_cut_at_speaker_changes_as_well_as_pauses():
    runs = [speech.Run("", 0.5, 8), speech.Run("", 9, 16)]
    stretch = speech.Stretch(first_sample=0, samples=turns(4, 8.5, 3.5), runs=runs)
    assert chunking._choose_cuts(stretch, 20) == pytest.approx([4, 8.5, 12.5], abs=0.15)
