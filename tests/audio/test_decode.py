import io
import struct
from pathlib import Path

import av
import numpy as np
import pytest

from klaam_pipeline import audio
from tests.making import encode, pitch, recording, tone, write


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
def test_an_mp3_that_changes_its_rate_or_channels_is_read_whole(tmp_path, channels, rate):
    first = recording(tmp_path / "a.mp3", np.stack([tone(2, 400, 44_100)] * 2, axis=1), 44_100)
    second = recording(tmp_path / "b.mp3", np.stack([tone(2, 800, rate)] * channels, axis=1), rate)
    samples = decode(write(first, first.read_bytes() + second.read_bytes()))
    assert len(samples) / 16_000 == pytest.approx(4, abs=0.15)
    assert [pitch(samples[8_000:24_000]), pitch(samples[40_000:56_000])] == [400, 800]


def test_joined_mp3_files_with_tags_between_them_are_read_whole(tmp_path):
    parts = [encode(tmp_path / f"{hertz}.mp3", tone(2, hertz), 16_000, "libmp3lame") for hertz in (400, 800)]
    samples = decode(write(tmp_path / "a.mp3", b"".join(map(Path.read_bytes, parts))))
    assert len(samples) / 16_000 == pytest.approx(4, abs=0.25)
    assert pitch(samples[40_000:56_000]) == 800


@pytest.mark.parametrize("rates", [(48_000, 48_000), (16_000, 44_100)])
def test_a_chained_ogg_is_read_whole(tmp_path, rates):
    first = encode(tmp_path / "a.opus", tone(3, 400, rates[0]), rates[0], "libopus")
    second = recording(tmp_path / "b.ogg", tone(3, 800, rates[1]), rates[1])
    chain = write(tmp_path / "chain.ogg", first.read_bytes() + second.read_bytes() + first.read_bytes())
    for file in (chain, io.BytesIO(chain.read_bytes())):
        assert [pitch(part) for part in np.array_split(decode(file), 3)] == [400, 800, 400]
        assert audio.count_seconds(file) == pytest.approx(9, abs=0.05)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.wma", "wmav2"),
        ("a.avi", "libmp3lame"),
        ("a.mpg", "mp2"),
        ("a.ts", "aac"),
        ("a.flv", "aac"),
        ("a.wv", "wavpack"),
        ("a.ac3", "ac3"),
    ],
)
def test_whatever_ffmpeg_decodes_is_audio(tmp_path, name, codec):
    samples = np.concatenate([tone(2, hertz, 44_100) for hertz in (400, 800)])
    with av.open(str(tmp_path / name), "w") as container:
        track = container.add_stream(codec, rate=44_100, layout="mono")
        track.bit_rate = 64_000
        frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
        frame.rate, frame.pts = 44_100, 0
        container.mux([*track.encode(frame), *track.encode(None)])
    decoded = decode(tmp_path / name)
    assert len(decoded) / 16_000 == pytest.approx(4, abs=0.1)
    assert [pitch(decoded[:30_000]), pitch(decoded[34_000:])] == [400, 800]
    assert audio.files_in(tmp_path) == [tmp_path / name]


def test_a_phones_amr_is_audio_and_random_bytes_are_not(tmp_path):
    rng = np.random.default_rng(0)
    frames = b"".join(b"\x3c" + rng.bytes(31) for _ in range(150))
    assert len(decode(write(tmp_path / "call.amr", b"#!AMR\n" + frames))) == 48_000
    for content in (rng.bytes(200_000), bytes(200_000), b"<" * 200_000):
        with pytest.raises(audio.AudioError):
            decode(write(tmp_path / "a.wav", content))


def test_a_playlist_asks_no_server_and_opens_no_file(tmp_path, loopback_hub):
    asked = []
    loopback_hub.fault = lambda *request: asked.append(request)
    for target in (f"{loopback_hub.url}/a.ts", encode(tmp_path / "b.aac", tone(1), 16_000, "aac")):
        playlist = f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{target}\n#EXT-X-ENDLIST\n"
        with pytest.raises(audio.AudioError):
            decode(write(tmp_path / "a.m3u8", playlist))
    assert not asked


def test_a_folder_gives_its_recordings_by_content_and_names_the_other_files(tmp_path, caplog):
    folder = tmp_path / "in"
    recordings = [recording(folder / name, format="WAV") for name in ("a.wav", "b.rec", "no suffix")]
    (folder / "linked").symlink_to(recording(tmp_path / "elsewhere/c.wav").parent)
    write(folder / "call.dss", b"\x02dss")
    write(folder / "a.srt", "1")
    assert set(audio.files_in(folder)) == {*recordings, folder / "linked/c.wav"}
    assert "passing over 1 file(s) that are hidden, or in which no audio is found: call.dss" in caplog.text
