import json
import tracemalloc
from itertools import pairwise
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soxr
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline import InputError, Recognizer, audio, build_dataset
from klaam_pipeline.corpora.parsing.srt_vtt import parse_cues
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds
from klaam_pipeline.inference.transcript import Transcript
from klaam_pipeline.inference.writers import render
from klaam_pipeline.segment import Word
from klaam_pipeline.text import normalize
from tests import making
from tests.inference.speech import programme, share_inside, text_of
from tests.making import encode, recording, write


@pytest.fixture(scope="module")
def recognizer(speller):
    return Recognizer(speller)


def test_an_hour_has_each_word_once_at_its_time_in_bounded_memory(recognizer, tmp_path):
    minute, spans = programme(85)
    silence = 60 * 16_000 - len(minute)
    minute = np.pad(minute, (silence, 0))  # the last word ends at 59.8 s
    late = [60 * number + silence / 16_000 for number in range(60)]
    spans = [(start + shift, end + shift, word) for shift in late for start, end, word in spans]
    file = recording(tmp_path / "hour.wav", np.tile((minute * 2**15).astype(np.int16), 60))
    tracemalloc.start()
    hour = recognizer.transcribe(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < file.stat().st_size / 4
    assert hour.seconds == 3600
    assert (hour.text, share_inside(hour.words, spans)) == (text_of(spans), 1)


@pytest.mark.parametrize("window_seconds", [4, 5.3, 120])
def test_words_across_seams_come_once_with_times_and_confidence(speller, window_seconds):
    samples, spans = programme(150)
    transcript = Recognizer(speller, window_seconds=window_seconds).transcribe(samples)
    assert transcript.text == text_of(spans)
    assert share_inside(transcript.words, spans) == 1
    assert all(0.2 < word.confidence <= 1 for word in transcript.words)


def test_arrays_and_files_of_any_kind_agree(recognizer, tmp_path):
    samples, _ = programme(12)
    expected, high = recognizer.transcribe(samples).text, soxr.resample(samples, 16_000, 44_100)
    stereo = np.stack([high, high])
    arrays = [stereo, stereo.T, (high * 2**15).astype(np.int16), torch.from_numpy(high), high.tolist()]
    assert {recognizer.transcribe(array, 44_100).text for array in arrays} == {expected}
    assert recognizer.transcribe(str(recording(tmp_path / "a.flac", stereo.T, 44_100))).text == expected
    assert (
        jiwer.cer(expected, recognizer.transcribe(encode(tmp_path / "a.m4a", high, 44_100, "aac")).text)
        < 0.15
    )


@pytest.mark.parametrize("samples", [0, 160])
def test_next_to_no_audio_gives_no_words(recognizer, samples):
    transcript = recognizer.transcribe(making.tone(1)[:samples])
    assert (transcript.text, transcript.seconds) == ("", samples / 16_000)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.full(999, np.nan), "NaN"),
        (np.zeros((2, 2, 9)), "shape"),
        (".", "is a folder"),
        ("no.wav", "no.wav"),
    ],
)
def test_what_is_no_audio(recognizer, source, message):
    with pytest.raises(InputError, match=message):
        recognizer.transcribe(source)


def test_one_bad_file_does_not_stop_the_rest(speller, recognizer, tmp_path, cli):
    texts = {}
    for seed, name in enumerate(["a.wav", "a.flac", "deep/حلقة 1.wav", "z.wav"]):
        texts[name] = recognizer.transcribe(
            recording(tmp_path / "in" / name, programme(3 + seed, seed)[0])
        ).text
    write(tmp_path / "in/b.wav", b"")
    write(tmp_path / "in/c.wav", recording(tmp_path / "whole.wav", programme(40)[0]).read_bytes()[:500_000])
    code, _, err = cli("transcribe", tmp_path / "in", "--model", speller, "--output_dir", tmp_path / "out")
    assert (code, "b.wav: cannot be decoded" in err, "2 of 6 recordings" in err) == (2, True, True)
    written = {
        f.relative_to(tmp_path / "out").as_posix(): f.read_text("utf-8")
        for f in tmp_path.glob("out/**/*.txt")
    }
    names = ["a.wav.txt", "a.flac.txt", "deep/حلقة 1.txt", "z.txt"]
    assert written == {name: f"{text}\n" for name, text in zip(names, texts.values(), strict=True)}
    _, out, _ = cli(
        "transcribe", tmp_path / "in/a.wav", tmp_path / "none.wav", tmp_path / "in/z.wav", "--model", speller
    )
    assert out == "".join(f"{tmp_path}/in/{name}\t{texts[name]}\n" for name in ("a.wav", "z.wav"))


@pytest.mark.parametrize("format", ["srt", "vtt", "ctm", "json"])
def test_every_timed_format_is_a_corpus(speller, recognizer, tmp_path, cli, format):
    file = recording(tmp_path / "c/ep.wav", programme(60)[0])
    words = ["transcribe", file, "--model", speller, "--format", format, "--output_dir", file.parent]
    assert cli(*words)[0] == 0
    clips = build_dataset(file.parent, tmp_path / "clips")["train"]
    assert " ".join(clips["text"][:]) == recognizer.transcribe(file).text
    assert len(clips) > 1
    assert "own transcript" in cli(*words)[2]


@given(
    st.lists(
        st.tuples(st.text("ab<&", min_size=1, max_size=12), st.floats(0, 1.5), st.floats(0.02, 1)),
        max_size=60,
    )
)
def test_subtitles_can_be_read_and_keep_every_word(spoken):
    words, now = [], 0
    for text, pause, seconds in spoken:
        words.append(Word(text, round(now + pause, 2), now := round(now + pause + seconds, 2), 1))
    cues = list(parse_cues(render(Transcript(tuple(words), now + 1), "vtt", Path("a")).splitlines()))
    assert " ".join(line for cue in cues for line in cue.lines).split() == [word.text for word in words]
    times = [parse_seconds(time) for cue in cues for time in cue.times]
    assert times == sorted(times)
    remaining = iter(words)
    for cue, start, end in zip(cues, times[::2], times[1::2], strict=True):
        own = [next(remaining) for line in cue.lines for _ in line.split()]
        assert (len(cue.lines) <= 2, max(map(len, cue.lines)) <= 42, end - start <= 7.001) == (
            True,
            True,
            True,
        )
        assert start <= own[0].start < own[-1].end <= end
        assert all(after.start - before.end < 0.8 for before, after in pairwise(own))


def foreign_model(folder, kind):
    if kind in making.ENCODERS:
        return making.tiny_model(folder, kind)
    making.tiny_model(folder)
    if kind == "data2vec":
        shape = json.loads((folder / "config.json").read_text())
        del shape["model_type"], shape["architectures"]
        config = transformers.Data2VecAudioConfig(**shape | {"num_conv_pos_embeddings": 2})
    else:
        config = transformers.SEWConfig(
            hidden_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=32,
            initializer_range=0.1,
        )
    transformers.AutoModelForCTC.from_config(config).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", ["wav2vec2", "wavlm", "strided", "w2v-bert", "data2vec", "sew"])
def test_a_checkpoint_of_any_kind_writes_what_it_writes_in_transformers(tmp_path, kind):
    folder, (samples, _) = foreign_model(tmp_path, kind), programme(40)
    short = samples[:48_240] + np.random.default_rng(0).normal(0, 0.1, 48_240).astype(np.float32)
    inputs = transformers.AutoFeatureExtractor.from_pretrained(folder)(
        short, sampling_rate=16_000, return_tensors="pt"
    )
    path = transformers.AutoModelForCTC.from_pretrained(folder)(**inputs).logits[0].argmax(-1)
    stock = transformers.AutoTokenizer.from_pretrained(folder).decode(path)
    for special in ("<s>", "</s>", "<unk>"):
        stock = stock.replace(special, "")
    recognizer = Recognizer(folder, window_seconds=6, dtype="float32")
    assert recognizer.transcribe(short).text == " ".join(stock.split()) != ""
    assert recognizer.transcribe(samples).words[-1].end == pytest.approx(len(samples) / 16_000, abs=0.5)


def test_an_encoder_without_a_head_is_refused(tmp_path):
    with pytest.raises(InputError, match="no trained CTC head"):
        Recognizer(making.tiny_model(tmp_path, head=False))


def test_real_clips_joined_into_one_recording_lose_under_two_points(real_data):
    folder, recognizer = real_data / "english/ljspeech", Recognizer("facebook/wav2vec2-base-960h")
    reference = normalize(
        " ".join(line.split("|")[2] for line in (folder / "metadata.csv").read_text().splitlines())
    )
    files, singly = zip(*recognizer.transcribe_all(folder / "wavs"), strict=True)
    joined = recognizer.transcribe(np.concatenate([block for file in files for block in audio.stream(file)]))
    apart, together = (
        jiwer.wer(reference, normalize(text)) for text in (" ".join(t.text for t in singly), joined.text)
    )
    print(f"WER {apart:.1%} clip by clip, {together:.1%} joined")
    assert together <= apart + 0.02 < 0.15
