"""Pair audio files with the transcripts beside them, one file for each recording."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from klaam_pipeline.corpora.audio_index import is_audio
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import AudioRef, Origin, Reason, Rejection, Row, RowError

_LANGUAGE = re.compile(r"\.([a-z]{2,3})(?:[-_]\w+)?$", re.IGNORECASE)  # episode.ar-EG.vtt

FileReader = Callable[[Source, Path, str], Iterator[Row]]  # the last argument names the recording


def read_pairs(source: Source, files: list[Path], read_file: FileReader, suffix: str) -> Iterator[Row]:
    """Read one transcript for each recording, and reject the files that have no partner.

    `suffix` is the one that the message suggests for a missing transcript.
    """
    transcripts_of: dict[Path, list[Path]] = defaultdict(list)
    for file in files:
        try:
            transcripts_of[audio_beside(source, file).path].append(file)
        except RowError:
            # Read it anyway, so that each of its rows is rejected for the missing audio.
            yield from read_file(source, file, _recording_name(source, file, file.stem))
    for audio, transcripts in transcripts_of.items():
        chosen, *others = sorted(transcripts, key=lambda file: _preference(file, audio))
        yield from read_file(source, chosen, _recording_name(source, chosen, audio.stem))
        for file in others:
            message = f"{audio.name} takes its text from {chosen.name}; remove one of the two"
            yield Origin(source.relative(file)).reject("", Reason.DUPLICATE, message)
    transcribed = {audio.with_suffix("") for audio in transcripts_of}
    for file in source.files:
        if is_audio(file.name) and file.with_suffix("") not in transcribed:
            message = f"has no transcript; put {file.stem}{suffix} beside it"
            yield Origin(source.relative(file)).reject("", Reason.NO_TEXT, message)


def audio_beside(source: Source, file: Path) -> AudioRef:
    """Return the audio with the transcript's name, with or without a language code such as `.ar`."""
    return source.audio.named(file.stem, file, otherwise=_LANGUAGE.sub("", file.stem))


def reject_unreadable(source: Source, file: Path, error: InputError) -> Rejection:
    """Return the rejection of a file, from an error whose message may begin with `<file>:<line>:`."""
    message = str(error).removeprefix(f"{file}:").strip()
    line = 0
    numbered = re.match(r"(\d+): ", message)
    if numbered:
        line = int(numbered[1])
        message = message[numbered.end() :]
    return Origin(source.relative(file), line).reject("", Reason.MALFORMED, message)


def _recording_name(source: Source, file: Path, stem: str) -> str:
    return Path(source.relative(file)).with_name(stem).as_posix()


def _preference(file: Path, audio: Path) -> tuple[bool, bool]:
    """Return a sort key that puts a file beside the audio first, and then Arabic before other languages."""
    language = _LANGUAGE.search(file.stem[len(audio.stem) :])
    is_elsewhere = file.parent != audio.parent
    is_other_language = language is not None and language[1].lower() not in ("ar", "ara")
    return is_elsewhere, is_other_language
