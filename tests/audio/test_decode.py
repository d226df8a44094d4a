import struct

import numpy as np
import pytest

from klaam_pipeline import audio
from tests.making import encode, recording, tone, write


def decode(path):
    return np.concatenate(list(audio.stream(path)))


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3", "ogg", "opus", "m4a", "mp4", "webm", "sph"])
def test_clicks_stay_at_their_times(tmp_path, suffix):
    rate = 48_000
    times = [0.5, 4.25, 9.0]
    path = tmp_path / f"a.{suffix}"
    samples = np.zeros(10 * rate, np.float32)
    for time in times:
        samples[round(time * rate) - 12 : round(time * rate) + 13] = 0.9 * np.hanning(25)
    codecs = {"opus": "libopus", "webm": "libopus", "m4a": "aac", "mp4": "aac"}
    if suffix in codecs:
        encode(path, samples, rate, codecs[suffix])
    else:
        recording(path, samples, rate, format="NIST" if suffix == "sph" else None)
    decoded = decode(path)
    for time in times:
        around = decoded[round((time - 0.25) * 16_000) : round((time + 0.25) * 16_000)]
        assert abs(around.argmax() - 4_000) <= 16


def test_vbr_mp3_without_a_length_header_is_read_to_its_end(tmp_path):
    # Loud noise first, so that a length guessed from the first frames is far too short.
    samples = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, 44_100), np.zeros(9 * 44_100)])
    path = recording(tmp_path / "a.mp3", samples, 44_100, bitrate_mode="VARIABLE")
    data = path.read_bytes()
    write(path, data[data.index(b"\xff\xfb", data.index(b"Xing")) :])
    assert len(decode(path)) / 16_000 == pytest.approx(10, abs=0.1)


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_wav_with_a_placeholder_size(tmp_path, size):
    data = bytearray(recording(tmp_path / "a.wav").read_bytes())
    data[4:8] = data[40:44] = struct.pack("<I", size)
    assert len(decode(write(tmp_path / "a.wav", bytes(data)))) == 160_000


@pytest.mark.parametrize("suffix", ["wav", "flac", "mp3"])
def test_a_truncated_file_gives_its_start_and_then_an_error(tmp_path, suffix):
    path = recording(tmp_path / f"a.{suffix}", tone(20))
    write(path, path.read_bytes()[: path.stat().st_size // 2])
    blocks = []
    with pytest.raises(audio.AudioError):
        blocks.extend(audio.stream(path))
    assert 6 < sum(map(len, blocks)) / 16_000 <= 10.1


def test_the_content_decides_the_format_not_the_name(tmp_path):
    recording(tmp_path / "a.mp3").rename(tmp_path / "b.wav")
    recording(tmp_path / "c.wav").rename(tmp_path / "d.mp3")
    assert len(decode(tmp_path / "b.wav")) == len(decode(tmp_path / "d.mp3")) == 160_000


def test_a_title_in_windows_1256_does_not_stop_decoding(tmp_path):
    tag = b"TAG" + "حلقة".encode("cp1256").ljust(125, b"\0")
    path = recording(tmp_path / "a.mp3")
    assert len(decode(write(path, path.read_bytes() + tag))) == 160_000


def test_a_playlist_is_not_followed(tmp_path):
    recording(tmp_path / "other.wav")
    with pytest.raises(audio.AudioError):
        decode(write(tmp_path / "a.wav", "ffconcat version 1.0\nfile other.wav\n"))


def test_flac_keeps_16_bit_audio_exactly_and_turns_louder_audio_down():
    samples = np.arange(-(2**15), 2**15, dtype=np.float32) / 2**15
    assert np.array_equal(audio.from_flac(audio.to_flac(samples)), samples)
    assert np.allclose(audio.from_flac(audio.to_flac(3 * samples)), samples, atol=1e-4)


@pytest.mark.parametrize(("channels", "rate"), [(1, 44_100), (2, 48_000)])
def test_an_mp3_that_changes_its_rate_or_channels_is_read_up_to_there(tmp_path, channels, rate):
    first = recording(tmp_path / "a.mp3", np.stack([tone(2, rate=44_100)] * 2, axis=1), 44_100)
    second = recording(tmp_path / "b.mp3", np.stack([tone(2, rate=rate)] * channels, axis=1), rate)
    first.write_bytes(first.read_bytes() + second.read_bytes())
    blocks = []
    with pytest.raises(audio.AudioError, match="sample rate or number of channels changes"):
        blocks.extend(audio.stream(first))
    assert sum(map(len, blocks)) / 16_000 == pytest.approx(2, abs=0.1)
