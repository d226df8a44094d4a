"""Videos and recorded streams: their timestamps, and their several audio tracks."""

from fractions import Fraction

import av
import numpy as np
import pytest

from klaam_pipeline import audio, build_dataset
from klaam_pipeline.audio import AudioError
from klaam_pipeline.prepare import prepared_folder
from tests.making import encode, pitch, recording, tone, write, write_rows

RATE = 16_000


def video(path, *tracks, codec="aac"):
    """Write a picture at 0 s, and tracks that are each a language and pieces of (start, seconds, hertz)."""
    with av.open(str(path), "w") as container:
        picture = container.add_stream("mpeg4", rate=1, width=16, height=16)
        streams = [container.add_stream(codec, rate=RATE, layout="mono") for _ in tracks]
        for stream, (language, _) in zip(streams, tracks, strict=True):
            stream.metadata["language"] = language
        container.mux([*picture.encode(av.VideoFrame(16, 16, "yuv420p")), *picture.encode(None)])
        for stream, (_, pieces) in zip(streams, tracks, strict=True):
            for start, seconds, hertz in pieces:
                frame = av.AudioFrame.from_ndarray(tone(seconds, hertz)[None], format="fltp", layout="mono")
                frame.rate = RATE
                frame.time_base = Fraction(1, RATE)
                frame.pts = start * RATE
                container.mux(stream.encode(frame))
            container.mux(stream.encode(None))
    return path


def pitches(path, **options):
    """Return the pitch in the middle of each second, or 0 where it is silent."""
    samples = np.concatenate(list(audio.stream(path, **options)))
    return [pitch(samples[first + 4_000 : first + 12_000]) for first in range(0, len(samples) - 12_000, RATE)]


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4", "a.mov"])
def test_a_track_that_starts_late_keeps_its_place(tmp_path, name):
    assert pitches(video(tmp_path / name, ("ara", [(2, 2, 400)]))) == [0, 0, 400, 400]


def test_a_hole_in_a_stream_does_not_shift_what_follows(tmp_path):
    path = video(tmp_path / "a.mkv", ("ara", [(0, 1, 400), (3, 1, 900)]), codec="pcm_s16le")
    assert pitches(path) == [400, 0, 0, 900]


def test_a_hole_of_days_is_refused(tmp_path):
    path = video(tmp_path / "a.mkv", ("ara", [(0, 1, 400), (100_000, 1, 900)]), codec="pcm_s16le")
    with pytest.raises(AudioError, match="jump by over 6 hours"):
        pitches(path)


@pytest.mark.parametrize(("track", "hertz"), [("", 900), ("a:0", 400), ("1", 400), ("m:language:fre", 1400)])
def test_the_arabic_track_is_read_unless_another_is_named(tmp_path, track, hertz):
    tracks = [("eng", [(0, 1, 400)]), ("ara", [(0, 1, 900)]), ("fre", [(0, 1, 1400)])]
    assert pitches(video(tmp_path / "a.mkv", *tracks), track=track) == [hertz]


def test_prepare_refuses_to_guess_a_track_and_names_the_one_it_reads(cli, tmp_path):
    write(tmp_path / "c/a.txt", "نعم")
    video(tmp_path / "c/a.mkv", ("eng", [(0, 1, 400)]), ("und", [(0, 1, 900)]))
    code, _, logged = cli("prepare", tmp_path / "c", "--output_dir", tmp_path / "out")
    assert code == 2
    assert "--audio_track" in logged
    _, printed, _ = cli("prepare", tmp_path / "c", "--output_dir", tmp_path / "out", "--audio_track", 2)
    assert "track 2" in printed
    (row,) = prepared_folder.load(tmp_path / "out")["train"]
    assert pitch(audio.from_flac(row["audio"]["bytes"])[4_000:12_000]) == 900


def test_digital_silence_is_rejected_and_quiet_speech_is_not(tmp_path):
    recording(tmp_path / "c/cancelling.wav", np.stack([tone(1), -tone(1)], axis=1))
    recording(tmp_path / "c/offset.wav", np.full(RATE, 0.1))
    recording(tmp_path / "c/quiet.wav", tone(1) / 500)
    encode(tmp_path / "c/lossy.m4a", np.zeros(RATE, np.float32), RATE, "aac")
    names = ["cancelling.wav", "offset.wav", "lossy.m4a", "quiet.wav"]
    write_rows(tmp_path / "c/rows.jsonl", [{"audio": name, "text": "نعم"} for name in names])
    assert build_dataset(tmp_path / "c", tmp_path / "out", num_workers=1)["train"]["id"][:] == ["quiet"]
    assert [row.reason for row in prepared_folder.read_rejections(tmp_path / "out")] == ["silent"] * 3


def test_shortened_mu_law_names_its_converter(tmp_path):
    header = b"NIST_1A\n   1024\nsample_coding -s27 ulaw,embedded-shorten-v2.00\nend_head\n"
    with pytest.raises(AudioError) as raised:
        pitches(write(tmp_path / "a.sph", header.ljust(2048)))
    assert "sph2pipe" in raised.value.advice
