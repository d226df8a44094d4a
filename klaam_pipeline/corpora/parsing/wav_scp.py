"""Find the audio file in a decoding command from wav.scp or a lhotse manifest. No command is run."""

import re
import shlex
from itertools import groupby, pairwise
from pathlib import PurePosixPath
from typing import NamedTuple

from klaam_pipeline.corpora.audio_index import is_audio
from klaam_pipeline.segment import Reason, RowError

# For each program, the arguments that do more than decoding, resampling and choosing a channel.
_ALTERING_ARGUMENTS = {
    "sox": {
        "speed",
        "tempo",
        "stretch",
        "trim",
        "pad",
        "silence",
        "vad",
        "reverse",
        "repeat",
        "delay",
        "swap",
    },
    "ffmpeg": {"-ss", "-sseof", "-t", "-to", "-itsoffset", "-filter_complex"},
    "flac": {"--skip", "--until", "--cue"},
    "sph2pipe": {"-t", "-s"},
    "cat": set(),
}
_MAP = re.compile(r"0(?::a)?\??|0(?::a)?:(?P<language>m:language:\w+)\??|0:(?P<number>(?:a:)?\d+)\??")
_PAN = re.compile(r"pan=(?:mono|1c)\|c0=c(\d+)")


class Pipe(NamedTuple):
    """What a command decodes. `channel` and `track` are as in AudioRef."""

    path: str
    channel: int | None = None
    track: str = ""


def read_pipe(command: str) -> Pipe:
    """Return the file that `command` decodes, with the channel and the track that it keeps."""
    paths: list[str] = []
    channels: list[int] = []
    tracks: list[str] = []
    for executable, *arguments in _split_stages(command):
        program = PurePosixPath(executable.replace("\\", "/")).stem
        _require_plain_decoding(program, arguments)
        paths += _input_paths(program, arguments)
        for flag, value in pairwise(arguments):
            channel = _kept_channel(program, flag, value)
            if channel:
                channels.append(channel)
            if program == "ffmpeg":
                tracks += _kept_tracks(flag, value)
    if len(paths) != 1:
        raise _not_understood(f"it names {len(paths)} audio files")
    if len(tracks) > 1:
        raise _not_understood(f"it maps {len(tracks)} tracks")
    return Pipe(paths[0], channels[0] if channels else None, tracks[0] if tracks else "")


def _split_stages(command: str) -> list[list[str]]:
    """Return the words of each program in a pipeline."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars="|")
    lexer.whitespace_split = True
    lexer.escape = ""  # a backslash is part of a Windows path
    lexer.commenters = ""
    try:
        words = list(lexer)
    except ValueError:
        raise _not_understood("a quote is not closed") from None
    return [list(stage) for is_pipe, stage in groupby(words, lambda word: word == "|") if not is_pipe]


def _require_plain_decoding(program: str, arguments: list[str]) -> None:
    if program not in _ALTERING_ARGUMENTS:
        raise _not_understood(f"{program} is not one of {', '.join(_ALTERING_ARGUMENTS)}")
    altering = _ALTERING_ARGUMENTS[program] & {argument.partition("=")[0] for argument in arguments}
    if altering:
        raise _not_understood(f"{min(altering)} changes the audio")


def _input_paths(program: str, arguments: list[str]) -> list[str]:
    if program == "ffmpeg":
        inputs = [value for flag, value in pairwise(arguments) if flag == "-i"]
        return [path for path in inputs if not path.startswith(("-", "pipe:"))]
    return [path for path in arguments if is_audio(path) or path.lower().endswith((".wv1", ".wv2"))]


def _kept_channel(program: str, flag: str, value: str) -> int | None:
    """Return the channel, from 1, that two consecutive arguments select, if they select one."""
    if (program, flag) in (("sph2pipe", "-c"), ("sox", "remix")) and value.isdecimal():
        return int(value)
    if program == "ffmpeg" and flag == "-map_channel":
        index = value.rpartition(".")[2]
        return int(index) + 1 if index.isdecimal() else None
    if program == "ffmpeg" and flag in ("-af", "-filter:a"):
        pan = _PAN.fullmatch(value)
        if pan:
            return int(pan[1]) + 1
        if not re.fullmatch(r"aresample=\d+", value):
            raise _not_understood(f"{value} changes the audio")
    return None


def _kept_tracks(flag: str, value: str) -> list[str]:
    """Return the stream specifier that two consecutive arguments of ffmpeg select, if they select one."""
    if flag == "-map_channel":  # <file>.<stream>.<channel>
        return value.split(".")[1:-1]
    if flag != "-map":
        return []
    mapped = _MAP.fullmatch(value)
    if mapped is None:
        raise _not_understood(f"-map {value} is no single audio track")
    return [specifier for specifier in mapped.groups() if specifier]


def _not_understood(why: str) -> RowError:
    message = f"its audio is a command that is not understood ({why}), and none is run; give a file's path"
    return RowError(message, Reason.MISSING_AUDIO)
