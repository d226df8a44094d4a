"""The file behind a decoding command, as wav.scp and lhotse manifests give them. No command is run."""

import re
import shlex
from itertools import groupby, pairwise
from pathlib import PurePosixPath

from klaam_pipeline.corpora.audio_index import is_audio
from klaam_pipeline.segment import Reason, RowError

# For each program, the words that mean more than decoding, resampling and choosing a channel.
_CHANGES_TIMES = {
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
_PAN = re.compile(r"pan=(?:mono|1c)\|c0=c(\d+)")


def read_pipe(command: str) -> tuple[str, int | None]:
    """The path that `command` decodes, and the channel that it keeps, from 1."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars="|")
    lexer.whitespace_split, lexer.escape, lexer.commenters = True, "", ""
    try:
        words = list(lexer)
    except ValueError:
        raise _not_understood("a quote is not closed") from None
    stages = [list(stage) for is_bar, stage in groupby(words, "|".__eq__) if not is_bar]
    paths: list[str] = []
    channels: list[int] = []
    for program, *arguments in stages:
        program = PurePosixPath(program.replace("\\", "/")).stem
        if program not in _CHANGES_TIMES:
            raise _not_understood(f"{program} is not one of {', '.join(_CHANGES_TIMES)}")
        if changes := sorted(
            _CHANGES_TIMES[program] & {argument.partition("=")[0] for argument in arguments}
        ):
            raise _not_understood(f"{changes[0]} changes the audio")
        paths += _inputs(program, arguments)
        channels += filter(None, (_channel(program, *pair) for pair in pairwise(arguments)))
    if len(paths) != 1:
        raise _not_understood(f"it names {len(paths)} audio files")
    return paths[0], channels[0] if channels else None


def _inputs(program: str, arguments: list[str]) -> list[str]:
    if program == "ffmpeg":
        return [
            value
            for flag, value in pairwise(arguments)
            if flag == "-i" and not value.startswith(("-", "pipe:"))
        ]
    return [
        argument
        for argument in arguments
        if is_audio(argument) or argument.lower().endswith((".wv1", ".wv2"))
    ]


def _channel(program: str, flag: str, value: str) -> int | None:
    if (program, flag) in (("sph2pipe", "-c"), ("sox", "remix")) and value.isdecimal():
        return int(value)
    if (program, flag) == ("ffmpeg", "-map_channel") and (number := value.rpartition(".")[2]).isdecimal():
        return int(number) + 1
    if program == "ffmpeg" and flag in ("-af", "-filter:a"):
        if pan := _PAN.fullmatch(value):
            return int(pan[1]) + 1
        if not re.fullmatch(r"aresample=\d+", value):
            raise _not_understood(f"{value} changes the audio")
    return None


def _not_understood(why: str) -> RowError:
    message = f"its audio is a command that is not understood ({why}), and none is run; give a file's path"
    return RowError(message, Reason.MISSING_AUDIO)
