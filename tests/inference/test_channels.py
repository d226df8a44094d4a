import json

import numpy as np
import pytest

import klaam_pipeline as kp
from klaam_pipeline.audio.channels import channels_to_hear
from tests.making import demo_speech, noise, read_rows, recording, spoken, tone, write

SIDES = ["باب سلم مال", "لا سال بل"]


def stereo(left, right):
    length = max(len(left), len(right))
    return np.stack([np.pad(side, (0, length - len(side))) for side in (left, right)]).astype(np.float32)


def across_a_room(samples, seed):
    echoes = noise(0.2, seed) * np.exp(-np.arange(3_200) / 600)
    return np.convolve(samples, echoes / np.linalg.norm(echoes))[: len(samples)]


def tune(*pitches):
    return np.concatenate([tone(0.5, hertz) for hertz in pitches * 4])[:96_000] / 10


FIRST, SECOND = demo_speech(0, 6), demo_speech(6, 6)
IN_TURN = stereo(FIRST, np.concatenate([0 * FIRST, SECOND]))
LAYOUTS = {
    "a call, at once": (lambda: stereo(FIRST, SECOND), [1, 2]),
    "a call, in turn": (lambda: IN_TURN, [1, 2]),
    "dual mono": (lambda: stereo(FIRST, FIRST), [None]),
    "one silent channel": (lambda: stereo(0 * FIRST, FIRST), [None]),
    "panned music": (lambda: stereo(FIRST + tune(300, 450, 380), FIRST + tune(520, 260, 700)), [None]),
    "microphones that hear each other": (
        lambda: IN_TURN + 0.2 * np.stack([across_a_room(IN_TURN[1], 1), across_a_room(IN_TURN[0], 2)]),
        [None],
    ),
    "a little speech in much hiss": (
        lambda: stereo(*(np.pad(FIRST, 432_000) + FIRST.std() * noise(60, seed) for seed in (1, 2))),
        [None],
    ),
    "hiss on one side": (lambda: stereo(FIRST, FIRST.std() * noise(6, 1)), [None]),
    "opposite phase": (lambda: stereo(-0.9 * FIRST, FIRST), [2]),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_only_channels_with_different_speech_are_heard_apart(name):
    make, expected = LAYOUTS[name]
    blocks = np.array_split(make(), 7, axis=1)
    assert channels_to_hear((block, 16_000) for block in blocks) == expected


@pytest.fixture
def call():
    rng = np.random.default_rng(0)
    left, right = (spoken(text, rng) for text in SIDES)
    return stereo(left, np.pad(right, (4_000, 0)))


def test_each_side_of_a_call_keeps_its_words(call, recognizer, speller, tmp_path):
    recording(tmp_path / "a.wav", call.T)
    recording(tmp_path / "b.wav", call[0])
    recording(tmp_path / "c.wav", stereo(call[1], -call[1]).T)
    recording(tmp_path / "d.wav", stereo(call[0], call[0]).T)
    results = [result for _, result in recognizer.transcribe_all(tmp_path)]
    assert [result.text for result in results] == [" ".join(SIDES), *SIDES, SIDES[0]]
    assert {number: side.text for number, side in results[0].channels.items()} == dict(enumerate(SIDES, 1))
    assert recognizer.transcribe(call).text == " ".join(SIDES)
    assert kp.Recognizer(speller, channel=2).transcribe(call).text == SIDES[1]


def test_the_json_of_a_call_is_a_corpus_of_its_sides(call, speller, recognizer, cli, tmp_path):
    file = recording(tmp_path / "calls/a.wav", call.T)
    _, rows, _ = cli("transcribe", file, "--model", speller, "--format", "json")
    assert [(row["id"], row["channel"]) for row in map(json.loads, rows.splitlines())] == [
        ("a_ch1", 1),
        ("a_ch2", 2),
    ]
    write(tmp_path / "calls/train.jsonl", rows)
    clips = kp.build_dataset(tmp_path / "calls", tmp_path / "clips", num_workers=1)["train"]
    assert [recognizer.transcribe(clip["audio"]).text for clip in clips] == clips["text"][:] == SIDES
    _, ctm, _ = cli("transcribe", file, "--model", speller, "--format", "ctm")
    assert [line.split()[1] for line in ctm.splitlines()] == list("111222")
    _, ctm, _ = cli("transcribe", file, "--model", speller, "--format", "ctm", "--ctm_channel", "A")
    assert [line.split()[1] for line in ctm.splitlines()] == list("AAABBB")


def test_label_stores_the_channel_of_each_clip(tiny_model, tmp_path):
    file = recording(tmp_path / "a.wav", IN_TURN.T)
    kp.label(file, model=tiny_model, output_dir=tmp_path / "both")
    rows = read_rows(tmp_path / "both/train.jsonl")
    assert {(row["channel"], row["start"] > 5.5) for row in rows} == {(1, False), (2, True)}
    kp.label(file, model=tiny_model, output_dir=tmp_path / "one", channel=2)
    assert read_rows(tmp_path / "one/train.jsonl") == [row for row in rows if row["channel"] == 2]
    with pytest.raises(kp.InputError, match="another channel"):
        kp.label(file, model=tiny_model, output_dir=tmp_path / "one")


def test_label_keeps_both_sides_of_a_call_up_to_its_damage(tiny_model, tmp_path):
    file = recording(tmp_path / "a.wav", np.pad(IN_TURN, ((0, 0), (0, 64_000))).T)
    file.write_bytes(file.read_bytes()[:-40_000])
    assert kp.label(file, model=tiny_model, output_dir=tmp_path / "out").rejected["corrupt_audio"] == 1
    assert {row["channel"] for row in read_rows(tmp_path / "out/train.jsonl")} == {1, 2}
