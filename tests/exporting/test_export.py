import json
import shutil
import sys
from dataclasses import replace

import numpy as np
import pytest
import transformers

import klaam_pipeline as kp
from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.exporting import run
from klaam_pipeline.inference.decoder import load_acoustic_model
from klaam_pipeline.run_layout import LM_NAME, TRAINED_CLIPS_NAME
from tests import making
from tests.inference.speech import programme, share_inside, text_of
from tests.making import ENCODERS, LETTERS, demo_speech, recording, tiny_model, write

ARABIC = ["<pad>", "<unk>", "|", *LETTERS]
WITHOUT_TORCH = """
import sys
from klaam_pipeline.cli import main

for command in sys.argv[1:]:
    assert main(command.split()) == 0, command
    assert not {"torch", "transformers"} & set(sys.modules), command
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory, speller):
    """The speller, with a language model of its own."""
    folder = shutil.copytree(speller, tmp_path_factory.mktemp("source") / "model")
    kp.build_lm(write(folder.with_name("text.txt"), "باب سلم\nسلم بلسم"), folder / LM_NAME)
    config = json.loads((folder / "config.json").read_text())
    config["klaam_pipeline"] = {"format_version": 1, "has_language_model": True, "normalization": "folded"}
    write(folder / "config.json", json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def exported(tmp_path_factory, source):
    return kp.export(source, tmp_path_factory.mktemp("exported")).folder


@pytest.fixture(scope="module")
def conformer(tmp_path_factory):
    """A w2v-BERT with the default run's kind of adapter, and its export."""
    folder = tmp_path_factory.mktemp("conformer")
    model = tiny_model(folder / "model", "w2v-bert-strided", tokens=ARABIC, output_hidden_size=16)
    return model, kp.export(model, folder / "onnx").folder


def emit(model, clips):
    loaded = load_acoustic_model(str(model), DecodingOptions(dtype="float32", device="cpu"))
    return [emissions for _, emissions in loaded.emit_each(clips, lambda clip: clip)]


def assert_same_emissions(model, folder):
    lengths = [0, 100, 559, 560, 721, 1_040, 1_700, 16_000, 16_160, 16_320, 16_480, 100_001]
    clips = [demo_speech(1, 7)[:length] for length in lengths]
    for expected, found in zip(emit(model, clips), emit(folder, clips), strict=True):
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, atol=2e-3)


def test_the_default_family_gives_the_same_emissions_at_every_length(conformer):
    assert_same_emissions(*conformer)


@pytest.mark.slow
@pytest.mark.parametrize("encoder", sorted({*ENCODERS, "omniasr"} - {"w2v-bert-strided"}))
def test_every_other_family_gives_the_same_emissions(encoder, tmp_path):
    if encoder != "omniasr":
        tiny_model(tmp_path / "model", encoder, tokens=ARABIC)
    elif "omniasr_ctc" in transformers.CONFIG_MAPPING:
        making.tiny_omniasr(tmp_path / "model")
    else:
        pytest.skip("this transformers has no omniASR")
    assert_same_emissions(tmp_path / "model", kp.export(tmp_path / "model", tmp_path / "onnx").folder)


def test_sherpa_onnx_writes_the_same_text_alone_and_in_a_batch(conformer):
    sherpa_onnx = pytest.importorskip("sherpa_onnx")
    model, folder = conformer
    sherpa = sherpa_onnx.OfflineRecognizer.from_w2v_bert_ctc(
        str(folder / "model.onnx"), str(folder / "tokens.txt")
    )
    clips = [demo_speech(1, 2.005), demo_speech(4, 3.005)]
    recognizer = kp.Recognizer(model, dtype="float32")
    expected = [recognizer.transcribe(clip).text for clip in clips]
    assert all(expected)
    for count in (1, 2):
        streams = [sherpa.create_stream() for _ in range(count)]
        for stream, clip in zip(streams, clips, strict=False):
            stream.accept_waveform(16_000, clip)
        sherpa.decode_streams(streams)
        texts = [" ".join(stream.result.text.replace("<unk>", "").split()) for stream in streams]
        assert texts == expected[:count]


def test_int8_replaces_an_earlier_export_and_its_language_model(conformer, exported, tmp_path, cli):
    model, exact = conformer
    folder = shutil.copytree(exported, tmp_path / "onnx")
    code, printed, _ = cli("export", model, "--output_dir", folder, "--dtype", "int8")
    assert code == 0
    assert "in int8" in printed
    assert (folder / "model.weights").stat().st_size < 0.6 * (exact / "model.weights").stat().st_size
    assert {file.name for file in folder.iterdir()} == {file.name for file in exact.iterdir()}
    (found,), (expected,) = (emit(name, [demo_speech(1, 3)]) for name in (folder, exact))
    assert 0 < np.abs(np.exp(found) - np.exp(expected)).mean() < 0.01


def test_long_audio_has_the_sources_words_and_times_with_its_language_model(source, exported):
    samples, spans = programme(60)
    recognizer = kp.Recognizer(exported, window_seconds=6)
    transcript = recognizer.transcribe(samples)
    expected = kp.Recognizer(source, window_seconds=6, dtype="float32").transcribe(samples)
    assert recognizer._decoder.lm == exported / LM_NAME
    assert recognizer._decoder.rules.normalization == "folded"
    assert [replace(word, confidence=1) for word in transcript.words] == [
        replace(word, confidence=1) for word in expected.words
    ]
    assert share_inside(recognizer.align(samples, text_of(spans)).words, spans) == 1


def test_no_command_imports_torch_for_an_export(exported, tmp_path):
    making.spelling_corpus(tmp_path / "corpus", {"dev": 3}, seed=0)
    samples, spans = programme(40)
    recording(tmp_path / "long.wav", samples)
    recording(tmp_path / "talk.wav", demo_speech(0, 8))
    write(tmp_path / "long.txt", text_of(spans))
    commands = [
        "transcribe long.wav --window_seconds 6 --output_dir out",
        "align long.wav long.txt --output_dir out",
        "evaluate corpus --output_dir scores --cache_dir cache",
        "label talk.wav --output_dir labels",
    ]
    commands = [f"{command} --model {exported}" for command in commands]
    result = making.run_process(
        sys.executable, "-c", WITHOUT_TORCH, *commands, cwd=tmp_path, PYTHONPATH=str(making.ROOT)
    )
    assert result.returncode == 0, result.stderr
    assert json.loads((tmp_path / "scores/metrics.json").read_text())["greedy"]["wer"] == 0
    assert (tmp_path / "out/long.txt").read_text().strip()


def test_an_export_of_a_run_is_not_scored_on_its_training_clips(finished, tiny_recipe, tmp_path):
    folder = kp.export(finished, tmp_path / "onnx").folder
    assert (folder / TRAINED_CLIPS_NAME).is_file()
    with pytest.raises(kp.InputError, match="was trained on all"):
        kp.evaluate(tiny_recipe.parent / "small", split="train", model=folder, cache_dir=tmp_path / "cache")


def test_an_export_holds_no_path_of_this_machine(exported, source):
    for file in exported.iterdir():
        for path in (sys.prefix, making.ROOT, source):
            assert str(path).encode() not in file.read_bytes(), file


def test_an_export_that_disagrees_is_refused_and_the_earlier_one_stays(
    source, exported, tmp_path, monkeypatch
):
    class Reversed(run.WaveformGraph):
        def forward(self, input_values):
            return super().forward(input_values).flip(-1)

    monkeypatch.setattr(run, "WaveformGraph", Reversed)
    folder = shutil.copytree(exported, tmp_path / "onnx")
    with pytest.raises(kp.InputError, match=r"differs from it by .* nothing is written"):
        kp.export(source, folder)
    assert {file.name: file.read_bytes() for file in folder.iterdir()} == {
        file.name: file.read_bytes() for file in exported.iterdir()
    }


def test_what_cannot_be_exported_or_replaced_is_refused(source, exported, tmp_path):
    write(tmp_path / "mine/tokens.txt", "mine")
    cases = [
        (making.tiny_whisper(tmp_path / "whisper"), tmp_path / "new", "ct2-transformers-converter"),
        (exported, tmp_path / "new", "is an export"),
        (source, source, "a folder of its own"),
        (source, tmp_path / "mine", "tokens.txt: is a file that klaam-pipeline did not write"),
    ]
    for model, folder, message in cases:
        with pytest.raises(kp.InputError, match=message):
            kp.export(model, folder)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", ["model.onnx", "model.weights", "klaam_export.json"])
def test_a_file_that_is_cut_short_or_missing_is_named(exported, tmp_path, name):
    folder = shutil.copytree(exported, tmp_path / "onnx")
    write(folder / name, (folder / name).read_bytes()[:100])
    with pytest.raises(kp.InputError, match="copy the whole folder again"):
        kp.Recognizer(folder)
    (folder / name).unlink()
    with pytest.raises(kp.InputError, match=r"copy (the whole|all that)"):
        kp.Recognizer(folder)


@pytest.mark.parametrize("keywords", [{"device": "cuda"}, {"dtype": "bfloat16"}, {"target_lang": "eng"}])
def test_an_option_that_an_export_cannot_honour_is_refused(exported, keywords):
    with pytest.raises(kp.InputError, match="is an export"):
        kp.Recognizer(exported, **keywords)


@pytest.mark.slow
def test_a_real_model_from_the_hub_writes_the_same_words(real_data, tmp_path):
    name = "facebook/wav2vec2-base-960h"
    file = next(real_data.glob("english/ljspeech/**/LJ001-0001.*"))
    found = kp.Recognizer(kp.export(name, tmp_path).folder).transcribe(file).text
    assert found == kp.Recognizer(name, dtype="float32").transcribe(file).text
    assert found.startswith("PRINTING IN THE ONLY SENSE")
