import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline import Recognizer, audio
from klaam_pipeline.audio import AudioError
from klaam_pipeline.inference import chunking, speech
from klaam_pipeline.inference.read_ahead import read_ahead
from tests import making
from tests.making import TALK, tone


@pytest.fixture(scope="module")
def talk():
    return np.concatenate(list(audio.stream(TALK)))


def runs_of(samples):
    stretches = speech.find_speech(np.array_split(samples, 50))
    return [
        (stretch.first_sample / 16_000 + run.start, run.end - run.start)
        for stretch in stretches
        for run in stretch.runs
    ]


def test_speech_is_found_at_any_volume_and_not_in_silence_or_music(talk):
    threads = torch.get_num_threads()
    loud, quiet = (sum(seconds for _, seconds in runs_of(talk * gain)) for gain in (1, 0.01))
    assert loud > 0.6 * len(talk) / 16_000
    assert quiet == pytest.approx(loud, rel=0.1)
    chords = [
        tone(0.5, 220 * 2 ** (step / 12)) + tone(0.5, 330 * 2 ** (step / 12)) for step in (0, 4, 7, 2) * 5
    ]
    assert runs_of(np.concatenate([np.zeros(80_000, np.float32), *chords]) / 2) == []
    assert torch.get_num_threads() == threads


def test_stretches_hold_every_sample_and_end_in_pauses(talk):
    long = np.tile(talk, 500 * 16_000 // len(talk) + 1)
    stretches = list(speech.find_speech([long]))
    assert len(stretches) > 2
    assert np.array_equal(np.concatenate([stretch.samples for stretch in stretches]), long)
    assert all(stretch.runs[-1].end < stretch.seconds for stretch in stretches[:-1])


@given(st.lists(st.tuples(st.floats(0.1, 3), st.floats(0.1, 12)), min_size=1, max_size=30), st.floats(2, 30))
def test_groups_keep_every_run_and_fit(timing, max_seconds):
    edges = np.cumsum(timing).reshape(-1, 2).tolist()
    runs = [speech.Run("", start, end) for start, end in edges]
    groups = speech.pack(speech.group_utterances(runs, max_seconds), max_seconds, 2)
    assert [run for group in groups for run in group] == runs
    assert all(len(group) == 1 or group[-1].end - group[0].start <= max_seconds for group in groups)
    times = [time for span in speech.with_margins(groups, runs[-1].end, 0.25) for time in span]
    assert times == sorted(times)


def test_cutting_at_pauses_gives_the_model_all_the_audio_and_keeps_the_times(tiny_model, talk, monkeypatch):
    recognizer = Recognizer(tiny_model, dtype="float32")
    model = recognizer._decoder.model
    samples = np.concatenate([talk[:400_000], np.zeros(100_000, np.float32), talk[400_000:800_000]])
    heard = []
    prepare = model._prepare
    monkeypatch.setattr(model, "_prepare", lambda clips: heard.extend(clips) or prepare(clips))
    stream = next(chunking.stream_each(model, [[samples]], 20, vad=True))
    assert len(np.concatenate(list(stream))) == pytest.approx(len(samples) / 320, abs=2)
    assert len(heard) > 8
    assert np.array_equal(np.concatenate(heard), samples)

    heard.clear()
    recognizer.transcribe(talk[:300_000])  # it fits a window, and so is not cut
    assert len(heard) == 1


def test_read_ahead_keeps_the_order_and_each_streams_error():
    def stream(number):
        yield from range(5)
        if number == 1:
            raise AudioError("damaged")

    results = []
    for items in read_ahead(map(stream, range(4)), threads=3, depth=2):
        try:
            results.append(list(items))
        except AudioError as error:
            results.append(str(error))
    assert results == [[0, 1, 2, 3, 4], "damaged", [0, 1, 2, 3, 4], [0, 1, 2, 3, 4]]


@given(st.lists(st.tuples(st.sampled_from([0.1, 0.35, 0.4, 0.5, 0.9]), st.integers(1, 6)), max_size=20))
def test_runs_are_those_that_silero_finds(stretches):
    threads = torch.get_num_threads()
    from silero_vad import get_speech_timestamps_from_probs

    torch.set_num_threads(threads)  # importing it leaves torch with one
    probabilities = [probability for probability, frames in stretches for _ in range(frames)]
    expected = get_speech_timestamps_from_probs(probabilities, min_speech_duration_ms=100, speech_pad_ms=0)
    runs = speech.runs_of(probabilities, 512 * len(probabilities))
    assert [{"start": round(run.start * 16_000), "end": round(run.end * 16_000)} for run in runs] == expected


def test_onnxruntime_keeps_no_telemetry(tmp_path, monkeypatch):
    for name in ("ORT_DISABLE_TELEMETRY", "XDG_CACHE_HOME", "CI"):
        monkeypatch.delenv(name, raising=False)
    script = "from klaam_pipeline.inference import speech; speech._load_silero()"
    assert making.run_process(sys.executable, "-c", script, HOME=str(tmp_path)).returncode == 0
    assert not list(tmp_path.rglob("*onnxruntime*"))
