import json
import tracemalloc

import jiwer
import numpy as np
import pytest
import transformers

from klaam_pipeline import InputError, Recognizer, audio, build_dataset
from klaam_pipeline.inference import chunking
from klaam_pipeline.text import normalize
from tests import making
from tests.inference.speech import TrueSpan, programme, share_inside, text_of
from tests.making import recording, write


@pytest.mark.slow
def test_an_hour_has_each_word_once_at_its_time_in_bounded_memory(recognizer, tmp_path):
    speech, speech_spans = programme(85)
    silent_samples = 60 * 16_000 - len(speech)
    minute = np.pad(speech, (silent_samples, 0))  # the last word ends at 59.8 s
    spans = []
    for number in range(60):
        shift = 60 * number + silent_samples / 16_000
        spans += [TrueSpan(span.start + shift, span.end + shift, span.word) for span in speech_spans]
    file = recording(tmp_path / "hour.wav", np.tile((minute * 2**15).astype(np.int16), 60))

    tracemalloc.start()
    hour = recognizer.transcribe(file)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < file.stat().st_size  # half of what its float32 samples take
    assert hour.seconds == 3600
    assert hour.text == text_of(spans)
    assert share_inside(hour.words, spans) == 1


def test_audio_without_pauses_is_read_ahead_in_short_blocks():
    blocks = list(chunking._mark_pauses([making.tone(60)], window_seconds=20))
    assert sum(map(len, blocks)) == 60 * 16_000
    assert max(map(len, blocks)) <= 5 * 16_000


@pytest.mark.parametrize("window_seconds", [4, 5.3, 120])
def test_words_across_window_seams_come_once_with_times_and_confidence(speller, window_seconds):
    samples, spans = programme(150)
    transcript = Recognizer(speller, window_seconds=window_seconds).transcribe(samples)
    assert transcript.text == text_of(spans)
    assert share_inside(transcript.words, spans) == 1
    assert all(0.2 < word.confidence <= 1 for word in transcript.words)


@pytest.mark.parametrize("samples", [0, 160])
def test_audio_shorter_than_a_frame_gives_no_words(recognizer, samples):
    transcript = recognizer.transcribe(making.tone(1)[:samples])
    assert transcript.text == ""
    assert transcript.seconds == samples / 16_000


def test_one_bad_file_does_not_stop_the_rest(speller, recognizer, tmp_path, cli):
    inputs = tmp_path / "in"
    outputs = tmp_path / "out"
    texts = {}
    for seed, name in enumerate(["a.wav", "a.flac", "deep/حلقة 1.wav", "z.wav"]):
        samples, _ = programme(3 + seed, seed)
        texts[name] = recognizer.transcribe(recording(inputs / name, samples)).text
    write(inputs / "b.wav", b"")
    whole = recording(tmp_path / "whole.wav", programme(40)[0])
    write(inputs / "c.wav", whole.read_bytes()[:500_000])

    code, _, logged = cli("transcribe", inputs, "--model", speller, "--output_dir", outputs)
    assert code == 2
    assert "b.wav: cannot be decoded" in logged
    assert "2 of 6 recordings" in logged
    written = {
        file.relative_to(outputs).as_posix(): file.read_text("utf-8") for file in outputs.rglob("*.txt")
    }
    names = ["a.wav.txt", "a.flac.txt", "deep/حلقة 1.txt", "z.txt"]
    assert written == {name: f"{text}\n" for name, text in zip(names, texts.values(), strict=True)}

    files = [inputs / "a.wav", tmp_path / "none.wav", inputs / "z.wav"]
    _, printed, _ = cli("transcribe", *files, "--model", speller)
    assert printed == "".join(f"{inputs / name}\t{texts[name]}\n" for name in ("a.wav", "z.wav"))


@pytest.mark.parametrize("format", ["srt", "vtt", "ctm", "json"])
def test_every_timed_output_format_is_a_corpus(speller, recognizer, tmp_path, cli, format):
    file = recording(tmp_path / "corpus/ep.wav", programme(60)[0])
    command = ["transcribe", file, "--model", speller, "--format", format, "--output_dir", file.parent]
    code, _, _ = cli(*command)
    assert code == 0
    clips = build_dataset(file.parent, tmp_path / "clips")["train"]
    assert " ".join(clips["text"][:]) == recognizer.transcribe(file).text
    assert len(clips) > 1
    _, _, logged = cli(*command)
    assert "transcripts are up to date: 1" in logged


def tiny_checkpoint(folder, kind):
    """Save a model of a kind that can be trained here, or of one that only transformers knows."""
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


def transcribe_with_transformers(folder, samples):
    extractor = transformers.AutoFeatureExtractor.from_pretrained(folder)
    inputs = extractor(samples, sampling_rate=16_000, return_tensors="pt")
    path = transformers.AutoModelForCTC.from_pretrained(folder)(**inputs).logits[0].argmax(-1)
    text = transformers.AutoTokenizer.from_pretrained(folder).decode(path)
    for special_token in ("<s>", "</s>", "<unk>"):
        text = text.replace(special_token, "")
    return " ".join(text.split())


@pytest.mark.parametrize("kind", ["wav2vec2", "wavlm", "strided", "w2v-bert", "data2vec", "sew"])
def test_a_checkpoint_of_any_kind_transcribes_as_it_does_in_transformers(tmp_path, kind):
    folder = tiny_checkpoint(tmp_path, kind)
    samples, _ = programme(40)
    short = samples[:48_240] + np.random.default_rng(0).normal(0, 0.1, 48_240).astype(np.float32)
    expected = transcribe_with_transformers(folder, short)
    assert expected != ""

    recognizer = Recognizer(folder, window_seconds=6, dtype="float32")
    assert recognizer.transcribe(short).text == expected
    assert recognizer.transcribe(samples).words[-1].end == pytest.approx(len(samples) / 16_000, abs=0.5)


@pytest.mark.slow
def test_real_clips_joined_into_one_recording_lose_under_two_points(real_data):
    folder = real_data / "english/ljspeech"
    lines = (folder / "metadata.csv").read_text().splitlines()
    reference = normalize(" ".join(line.split("|")[2] for line in lines))
    recognizer = Recognizer("facebook/wav2vec2-base-960h")

    transcripts = dict(recognizer.transcribe_all(folder / "wavs"))
    clip_by_clip = " ".join(transcript.text for transcript in transcripts.values())
    joined_samples = np.concatenate([block for file in transcripts for block in audio.stream(file)])
    joined = recognizer.transcribe(joined_samples).text

    clip_wer = jiwer.wer(reference, normalize(clip_by_clip))
    joined_wer = jiwer.wer(reference, normalize(joined))
    print(f"WER {clip_wer:.1%} clip by clip, {joined_wer:.1%} joined")
    assert clip_wer < 0.13
    assert joined_wer <= clip_wer + 0.02


def test_a_newline_in_a_name_breaks_no_line_and_ctm_takes_a_channel(speller, tmp_path, cli):
    for name in ("a\nb.wav", "c.wav"):
        recording(tmp_path / name, making.spoken("سلم", np.random.default_rng(0)))
    assert len(cli("transcribe", tmp_path, "--model", speller)[1].splitlines()) == 2
    _, printed, _ = cli("transcribe", tmp_path, "--model", speller, "--format=ctm", "--ctm_channel=0")
    assert [line.split()[1] for line in printed.splitlines()] == ["0", "0"]


@pytest.mark.parametrize(
    "restyle",
    [
        lambda text: text.replace("\n", " \r\n"),
        lambda text: "Made by Sphinx\n\n" + text.replace("\t", "  "),
        lambda text: "\n" + text.replace("ngram 1=", "ngram  1=   "),
    ],
)
def test_arpa_files_of_other_toolkits_decode_alike(speller, tmp_path, cli, restyle):
    cli(
        "lm",
        write(tmp_path / "lines.txt", "سلم باب\nباب سلم\n"),
        "--order=2",
        "--output",
        tmp_path / "a.arpa",
    )
    restyled = write(tmp_path / "b.arpa", restyle((tmp_path / "a.arpa").read_text()))
    speech = recording(tmp_path / "a.wav", making.spoken("سلم باب", np.random.default_rng(0)))
    assert Recognizer(speller, lm=restyled).transcribe(speech).text == "سلم باب"


def test_no_vad_never_looks_for_speech(speller, cli, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    text = making.sentence(rng, 60)
    file = making.recording(tmp_path / "long.wav", making.spoken(text, rng))
    searches = []
    find_speech = chunking.speech.find_speech
    monkeypatch.setattr(
        chunking.speech, "find_speech", lambda blocks: searches.append(1) or find_speech(blocks)
    )
    assert cli("transcribe", file, "--model", speller, "--no_vad")[1].strip() == text
    assert not searches
    cli("transcribe", file, "--model", speller)
    assert searches


def test_several_formats_come_from_one_decoding_and_a_file_may_follow_them(
    speller, tmp_path, cli, monkeypatch
):
    samples, spans = programme(5)
    file = recording(tmp_path / "a.wav", samples)
    decoded = []
    transcribe_all = Recognizer.transcribe_all
    monkeypatch.setattr(
        Recognizer, "transcribe_all", lambda self, files: decoded.extend(files) or transcribe_all(self, files)
    )
    rest = [file, "--model", speller, "--output_dir", tmp_path / "out"]
    assert cli("transcribe", "--format", "srt", "json", *rest)[0] == 0
    assert decoded == [file]
    assert json.loads((tmp_path / "out/a.json").read_text())["text"] == text_of(spans)
    assert "up to date" in cli("transcribe", "--format=json", *rest)[2]

    write(tmp_path / "out/a.srt", "edited")
    assert cli("transcribe", "--format=srt", "txt", *rest)[0] == 0
    assert (tmp_path / "out/a.srt").read_text() == "edited"
    assert (tmp_path / "out/a.txt").read_text().strip() == text_of(spans)
    assert "give --output_dir" in cli("transcribe", "--format", "srt", "json", *rest[:3])[2]


def test_features_computed_ahead_as_for_a_gpu_give_the_same_words(speller):
    samples, spans = programme(80)
    recognizer = Recognizer(speller, window_seconds=4, batch_seconds=8)
    recognizer._decoder.model.batches_ahead = 2
    assert recognizer.transcribe(samples).text == text_of(spans)


def test_an_overflow_in_float16_is_refused(speller):
    recognizer = Recognizer(speller, dtype="float16")
    recognizer._decoder.model.module.lm_head.weight *= 30_000
    with pytest.raises(InputError, match="overflows in float16"):
        recognizer.transcribe(programme(2)[0])


def test_the_best_tokens_that_the_device_picks_are_those_of_the_emissions(recognizer):
    model = recognizer._decoder.model
    clips = [programme(count)[0] for count in (3, 1)]
    picked = model.best_tokens_of_each(clips, lambda clip: clip)
    for emissions, (_, best) in zip(model.emit(clips), picked, strict=True):
        assert best.tolist() == model.alphabet.best_tokens(emissions).tolist()
