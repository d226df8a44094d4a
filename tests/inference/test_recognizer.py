"""The keywords of Recognizer, the forms of audio that it takes, and the errors that it raises."""

import inspect
import io
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import datasets
import jiwer
import numpy as np
import pytest
import soxr
import torch

from klaam_pipeline import InputError, Recognizer, build_dataset
from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.errors import OutOfMemoryError
from klaam_pipeline.inference import recognizer as recognizer_module
from tests import making
from tests.inference.speech import programme, text_of
from tests.making import encode, recording, spelling_corpus, spoken

ACCEPTED_FORMS = '"array": ..., "sampling_rate": ...} or {"bytes": ..., "path": ...'


def test_recognizer_has_a_documented_keyword_and_the_default_of_each_decoding_option():
    parameters = inspect.signature(Recognizer).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items() if name != "model"}
    assert defaults == asdict(DecodingOptions()) | {"audio_track": None, "channel": None}
    for name in parameters:
        assert f" {name}: " in Recognizer.__doc__


def test_recognizer_passes_each_keyword_on(monkeypatch, tmp_path):
    keywords = {
        "lm_weight": 0.25,
        "word_bonus": 2.0,
        "unknown_penalty": 3.0,
        "hotwords": "names.txt",
        "beam_size": 7,
        "device": "cpu",
        "dtype": "bfloat16",
        "batch_seconds": 11.0,
        "window_seconds": 5.0,
        "vad": False,
        "target_lang": "ary",
        "fast_path": False,
    }
    received = []
    monkeypatch.setattr(
        recognizer_module, "load_decoder", lambda model, options: received.append(asdict(options))
    )
    Recognizer("model", lm=tmp_path / "lm.arpa", **keywords)
    assert received == [keywords | {"lm": str(tmp_path / "lm.arpa")}]


def test_arrays_and_files_of_any_kind_agree(recognizer, tmp_path):
    samples, _ = programme(12)
    expected = recognizer.transcribe(samples).text
    mono = soxr.resample(samples, 16_000, 44_100)
    stereo = np.stack([mono, mono])
    for array in [stereo, stereo.T, (mono * 2**15).astype(np.int16), torch.from_numpy(mono), mono.tolist()]:
        assert recognizer.transcribe(array, 44_100).text == expected
    flac = recording(tmp_path / "a.flac", stereo.T, 44_100)
    assert recognizer.transcribe(str(flac)).text == expected
    m4a = encode(tmp_path / "a.m4a", mono, 44_100, "aac")
    assert jiwer.cer(expected, recognizer.transcribe(m4a).text) < 0.15


def test_a_prepared_rows_audio_is_transcribed_and_aligned(recognizer, tmp_path):
    corpus = spelling_corpus(tmp_path / "corpus", {"train": 2}, seed=0)
    row = build_dataset(corpus, tmp_path / "clips", num_workers=1)["train"][0]
    assert recognizer.transcribe(row["audio"]).text == row["text"]
    alignment = recognizer.align(row["audio"], row["text"])
    assert alignment.seconds == pytest.approx(row["seconds"])
    assert alignment.utterances[0].score > 0.5


@pytest.mark.parametrize("name", ["a.wav", "a.ogg", "a.mp3", "a.m4a"])
def test_a_rows_bytes_or_path_give_what_the_file_gives(recognizer, tmp_path, name):
    samples = soxr.resample(programme(4)[0], 16_000, 44_100)
    if name == "a.m4a":
        file = encode(tmp_path / name, samples, 44_100, "aac")
    else:
        file = recording(tmp_path / name, samples, 44_100)
    expected = recognizer.transcribe(file)
    assert expected.words
    assert recognizer.transcribe({"bytes": file.read_bytes(), "path": "elsewhere.flac"}) == expected
    assert recognizer.transcribe({"bytes": None, "path": str(file)}) == expected
    assert recognizer.transcribe({"path": file}) == expected


@pytest.mark.parametrize("format", [None, "numpy", "torch"])
def test_a_rows_array_is_read_at_its_sampling_rate(recognizer, format):
    samples, spans = programme(4)
    audio = {"array": soxr.resample(samples, 16_000, 22_050), "sampling_rate": 22_050, "path": "gone.wav"}
    row = datasets.Dataset.from_list([{"audio": audio}]).with_format(format)[0]
    assert recognizer.transcribe(row["audio"]).text == text_of(spans)
    assert recognizer.align(row["audio"], text_of(spans)).seconds == pytest.approx(
        len(samples) / 16_000, 0.01
    )


@pytest.mark.parametrize(
    ("audio", "found"),
    [
        (None, "of type NoneType"),
        (7, "of type int"),
        (["a.wav", "b.wav"], "of type list"),
        ([[0.0], [0.0, 0.0]], "NumPy cannot read it"),
        ({"array": [0.0]}, "no sampling_rate"),
        ({"bytes": None, "path": None}, "'bytes': NoneType"),
        ({"audio": {}, "text": "a whole row"}, "'audio': dict, 'text': str"),
    ],
)
def test_an_unsupported_form_of_audio_gets_the_list_of_forms(recognizer, audio, found):
    for call in (recognizer.transcribe, lambda audio: recognizer.align(audio, "باب")):
        with pytest.raises(InputError, match=found) as raised:
            call(audio)
        assert ACCEPTED_FORMS in str(raised.value)


@pytest.mark.parametrize(
    ("audio", "message"),
    [
        (np.full(999, np.nan), "the array: .*NaN"),
        (np.zeros((2, 2, 9)), "shape"),
        (".", "is a folder"),
        ("no.wav", "no.wav: file not found"),
        ({"bytes": b"no audio", "path": "a.flac"}, "a.flac: cannot be decoded"),
        ({"bytes": b""}, "the audio bytes: cannot be decoded"),
        ({"array": [0.0], "sampling_rate": "fast"}, "sampling_rate is 'fast'"),
    ],
)
def test_unreadable_audio_is_named(recognizer, audio, message):
    with pytest.raises(InputError, match=message):
        recognizer.transcribe(audio)
    with pytest.raises(InputError, match=message):
        recognizer.align(audio, "باب")


def test_out_of_memory_in_a_batch_is_told_from_bad_input(recognizer, tmp_path):
    forward_passes = []

    def fail_after_two_windows(module, _inputs):
        if hasattr(module, "lm_head"):
            forward_passes.append(module)
        if len(forward_passes) > 2:
            raise torch.OutOfMemoryError

    file = recording(tmp_path / "a.wav", np.zeros(90 * 16_000))
    calls = [
        recognizer.transcribe,
        lambda file: recognizer.align(file, "باب"),
        lambda file: list(recognizer.transcribe_all(file)),
    ]
    with torch.nn.modules.module.register_module_forward_pre_hook(fail_after_two_windows):
        for call in calls:
            forward_passes.clear()
            with pytest.raises(OutOfMemoryError, match="lower batch_seconds"):
                call(file)


def test_out_of_memory_while_moving_the_model_says_so(speller, monkeypatch):
    def fail(*_arguments):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(torch.nn.Module, "to", fail)
    with pytest.raises(OutOfMemoryError, match="the model does not fit"):
        Recognizer(speller)


def test_an_encoder_without_a_head_is_refused(tmp_path):
    with pytest.raises(InputError, match="no trained CTC head"):
        Recognizer(making.tiny_model(tmp_path, head=False))


def test_a_weight_without_a_language_model_is_refused(speller):
    with pytest.raises(InputError, match="lm_weight is given, but no language model"):
        Recognizer(speller, lm_weight=1)


def test_bytes_and_binary_files_are_taken_from_several_threads(recognizer, tmp_path):
    texts = ["باب سلم", "مال", "لا سال بل"] * 2
    rng = np.random.default_rng(0)
    files = [recording(tmp_path / f"{number}.wav", spoken(text, rng)) for number, text in enumerate(texts)]
    with files[0].open("rb") as opened, ThreadPoolExecutor(3) as pool:
        uploads = [opened, io.BytesIO(files[1].read_bytes()), *(file.read_bytes() for file in files[2:])]
        assert [transcript.text for transcript in pool.map(recognizer.transcribe, uploads)] == texts
    with files[0].open(errors="replace") as as_text, pytest.raises(InputError, match="binary mode"):
        recognizer.transcribe(as_text)
