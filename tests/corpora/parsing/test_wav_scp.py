import pytest

from klaam_pipeline.corpora.parsing.wav_scp import read_pipe
from klaam_pipeline.segment import RowError


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("sox /d/a.wav -r 16000 -c 1 -t wav - |", ("/d/a.wav", None)),
        ("/usr/bin/sox -t mp3 'حلقة 1.mp3' -t wav - remix 2|", ("حلقة 1.mp3", 2)),
        ("ffmpeg -v 8 -i a.m4a -ac 1 -ar 16000 -f wav pipe:1 |", ("a.m4a", None)),
        ('ffmpeg -i a.webm -af "pan=mono|c0=c1" -f wav - |', ("a.webm", 2)),
        ("ffmpeg -i a.mp4 -map_channel 0.0.0 -f wav - |", ("a.mp4", 1)),
        ("flac -c -d -s D:\\d\\a.flac | sox -t wav - -r 16k -t wav - |", ("D:\\d\\a.flac", None)),
        ("tools/sph2pipe -f wav -p -c 2 a.sph |", ("a.sph", 2)),
    ],
)
def test_wav_scp_gives_the_file_and_channel_that_a_command_names(command, expected):
    pipe = read_pipe(command)
    assert (pipe.path, pipe.channel) == expected


@pytest.mark.parametrize("track", ["a:1", "2", "m:language:ara"])
def test_wav_scp_gives_the_track_that_map_names(track):
    assert read_pipe(f"ffmpeg -i a.mkv -map 0:{track} -f wav - |").track == track


@pytest.mark.parametrize(
    "command",
    [
        "sox a.wav -t wav - speed 0.9 |",
        "ffmpeg -ss 10 -i a.mp3 -f wav - |",
        "ffmpeg -i a.mp3 -af atempo=2 -f wav - |",
        "sph2pipe -t 1:2 a.sph |",
        "sox -m a.wav b.wav -t wav - |",
        "cat a.wav | wav-reverberate - - |",
        "sox 'a.wav |",
        "|",
    ],
)
def test_a_command_that_does_more_than_decode_is_refused(command):
    with pytest.raises(RowError, match="not understood"):
        read_pipe(command)
