import shutil
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers

import klaam_pipeline as kp
from klaam_pipeline import audio
from klaam_pipeline.inference.inventions import without_loops
from klaam_pipeline.inference.whisper import WhisperModel, WhisperOutput, count_fitting_windows
from klaam_pipeline.inference.whisper_times import first_frames, keep_within_speech
from klaam_pipeline.segment import Word
from tests.making import TALK, demo_speech, noise, read_rows, recording, spelling_corpus, tiny_whisper, write


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return tiny_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.mark.slow
def test_the_real_whisper_writes_what_generate_does(real_data):
    files = sorted(real_data.glob("commonvoice-ar/**/*.mp3"))[:4]
    recognizer = kp.Recognizer("openai/whisper-tiny", dtype="float32", vad=False)
    pipeline = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    for file, transcript in recognizer.transcribe_all(files):
        samples = np.concatenate(list(audio.stream(file)))
        expected = pipeline(samples, generate_kwargs={"language": "ar", "task": "transcribe", "num_beams": 1})
        assert transcript.text == expected["text"].strip()
        assert 0.1 < transcript.words[0].confidence < 1


def test_long_short_silent_and_broken_files_share_batches(whisper, tmp_path):
    recording(tmp_path / "a.wav", np.concatenate(list(audio.stream(TALK)))[: 13 * 16_000])
    write(tmp_path / "b.wav", "no audio")
    recording(tmp_path / "c.wav", np.zeros(16_000))
    recording(tmp_path / "d.wav", demo_speech(0, 2))
    recognizer = kp.Recognizer(whisper, window_seconds=6, dtype="float32")
    long, broken, silent, short = (result for _, result in recognizer.transcribe_all(tmp_path))
    assert len(long.outputs) > 1
    times = [time for word in long.words for time in (word.start, word.end)]
    assert times == sorted(times)
    assert 11 < times[-1] <= long.seconds == 13
    assert "b.wav: cannot be decoded" in str(broken)
    assert silent.text == ""
    assert short.text == recognizer.transcribe(tmp_path / "d.wav").text != ""


def test_a_short_file_has_words_only_where_someone_speaks(whisper):
    recognizer = kp.Recognizer(whisper, dtype="float32")
    room = noise(10, seed=0) / 100
    assert recognizer.transcribe(room).text == ""
    words = recognizer.transcribe(np.concatenate([room, demo_speech(0, 3), room])).words
    assert 9.5 < words[0].start < words[-1].end < 13.5


@pytest.mark.parametrize(
    ("text", "is_complete", "expected"),
    [
        ("وصل " + "في المحطة " * 20 + "في المح", False, "وصل في المحطة"),
        ("وصل " + "في المحطة، " * 8 + "ثم ذهب", True, "وصل في المحطة، ثم ذهب"),
        ("الله أكبر " * 4, True, "الله أكبر الله أكبر الله أكبر الله أكبر"),
        ("الرقم 0 5 5 5 5 5 5 5 1", True, "الرقم 0 5 5 5 5 5 5 5 1"),
        ("قال " + "لا،" * 40, False, "قال لا،"),
        ("لا لا لا لا أريد", False, "لا لا لا لا أريد"),
    ],
)
def test_a_loop_is_cut_and_a_recitation_is_not(text, is_complete, expected):
    assert without_loops(text, is_complete=is_complete) == expected


def test_a_loop_is_written_once_with_a_warning(whisper, monkeypatch, caplog):
    loop = WhisperOutput(
        text=" ".join(["في المحطة"] * 30), confidence=1, language_probability=1, is_complete=False
    )
    monkeypatch.setattr(WhisperModel, "_transcribe", lambda _, clips, __: [loop] * len(clips))
    assert kp.Recognizer(whisper).transcribe(demo_speech(0, 2)).text == "في المحطة"
    assert "Whisper repeats itself after 1 s" in caplog.text


def test_a_missing_tokenizer_is_named(whisper, tmp_path):
    shutil.copytree(whisper, tmp_path / "bare", ignore=shutil.ignore_patterns("*token*", "vocab*", "merges*"))
    with pytest.raises(kp.InputError, match="tokenizer"):
        kp.Recognizer(tmp_path / "bare")


def test_evaluate_takes_whisper(whisper, tmp_path):
    corpus = spelling_corpus(tmp_path / "tones", {"dev": 3}, seed=0)
    metrics = kp.evaluate(corpus, model=whisper, output_dir=tmp_path / "out", cache_dir=tmp_path / "cache")
    assert metrics["utterances"] == len(read_rows(tmp_path / "out/hypotheses.jsonl")) == 3
    assert metrics["cer"] > 0.9


def test_what_needs_ctc_says_so(whisper, tiny_recipe, cli, tmp_path):
    file = recording(tmp_path / "a.wav")
    text = write(tmp_path / "a.txt", "نعم")
    for command in (
        ["transcribe", file, "--lm", text],
        ["align", file, text],
        ["train", "--recipe", tiny_recipe, "--output_dir", tmp_path / "run", "--lm_text", text],
        ["tune", tiny_recipe.with_name("small"), "--lm", text, "--cache_dir", tmp_path / "cache"],
    ):
        code, _, logged = cli(*command, "--model", whisper)
        assert code == 2
        assert "CTC" in logged.splitlines()[-1]
        assert "Whisper" in logged.splitlines()[-1]


def test_hotwords_are_the_prompt_and_leave_room_for_the_text(whisper, tmp_path):
    recognizer = kp.Recognizer(whisper, dtype="float32", hotwords=write(tmp_path / "names.txt", "قطر\nBBC"))
    decoder = recognizer._decoder
    seen = []
    decoder.model.module.get_decoder().register_forward_pre_hook(
        lambda _module, _args, keywords: seen.append(keywords["input_ids"]), with_kwargs=True
    )
    assert recognizer.transcribe(demo_speech(0, 2)).text
    prompt = transformers.AutoTokenizer.from_pretrained(whisper).decode(seen[0][0])
    assert prompt.startswith("<|startofprev|> قطر، BBC.<|startoftranscript|><|ar|>")
    assert decoder.window_seconds == pytest.approx(30 * (448 - 15) / 448)
    many = write(tmp_path / "many.txt", "\n".join(map(str, range(100))))
    with pytest.raises(kp.InputError, match="prompt holds 223"):
        kp.Recognizer(whisper, hotwords=many)


def test_tokens_begin_where_their_attention_does():
    starts = [0, 4, 5, 17]
    attention = np.random.default_rng(0).uniform(0, 0.1, (2, 4, 20)).astype(np.float32)
    for token, (start, end) in enumerate(pairwise([*starts, 20])):
        attention[:, token, start:end] += 1
    attention[:, :, 10] += 5  # a frame that every token attends to
    assert first_frames(attention).tolist() == starts


@pytest.mark.slow
def test_the_real_whisper_times_its_words_as_transformers_does(real_data):
    samples = np.concatenate(list(audio.stream(next(real_data.glob("english/ljspeech/**/LJ001-0001.*")))))
    words = (
        kp.Recognizer("openai/whisper-tiny", dtype="float32", target_lang="en", vad=False)
        .transcribe(samples)
        .words
    )
    pipeline = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny", device="cpu")
    settings = {"language": "en", "task": "transcribe", "num_beams": 1}
    chunks = pipeline(samples, return_timestamps="word", generate_kwargs=settings)["chunks"]
    distances = [abs(word.start - chunk["timestamp"][0]) for word, chunk in zip(words, chunks, strict=True)]
    assert len(words) > 20
    assert np.median(distances) <= 0.04


def test_a_gpu_batch_follows_the_free_memory():
    large = transformers.WhisperConfig(d_model=1280, decoder_layers=32, encoder_ffn_dim=5120)
    assert count_fitting_windows(large, torch.float16, 12 * 10**9) == 16
    assert count_fitting_windows(large, torch.float32, 10**8) == 1
    assert count_fitting_windows(large, torch.float16, 80 * 10**9) == 64


def test_a_word_is_trimmed_to_its_own_run_and_not_to_a_filler_after_it():
    runs = [Word("", 0, 2), Word("", 3, 4)]
    assert keep_within_speech([(1.5, 3.8), (1.9, 3.4)], runs) == [(1.5, 2), (3, 3.4)]
