"""Transcripts that lie beside their audio, one file for each recording."""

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
    """Read one transcript for each recording, and account for the files that have no partner."""
    transcripts_of: dict[Path, list[Path]] = defaultdict(list)
    for file in files:
        try:
            transcripts_of[audio_beside(source, file).path].append(file)
        except RowError:
            yield from read_file(source, file, _name(source, file, file.stem))
    for audio, transcripts in transcripts_of.items():
        chosen, *others = sorted(transcripts, key=lambda file: _preference(file, audio))
        yield from read_file(source, chosen, _name(source, chosen, audio.stem))
        for file in others:
            message = f"{audio.name} takes its text from {chosen.name}; remove one of the two"
            yield Origin(source.relative(file)).reject("", Reason.DUPLICATE, message)
    covered = {audio.with_suffix("") for audio in transcripts_of}
    for file in source.files:
        if is_audio(file.name) and file.with_suffix("") not in covered:
            message = f"has no transcript; put {file.stem}{suffix} beside it"
            yield Origin(source.relative(file)).reject("", Reason.NO_TEXT, message)


def audio_beside(source: Source, file: Path) -> AudioRef:
    return source.audio.named(file.stem, file, otherwise=_LANGUAGE.sub("", file.stem))


def unreadable(source: Source, file: Path, error: InputError) -> Rejection:
    message = str(error).removeprefix(f"{file}:").strip()
    line = re.match(r"(\d+): ", message)
    origin = Origin(source.relative(file), int(line[1]) if line else 0)
    return origin.reject("", Reason.MALFORMED, message[line.end() :] if line else message)


def _name(source: Source, file: Path, stem: str) -> str:
    return Path(source.relative(file)).with_name(stem).as_posix()


def _preference(file: Path, audio: Path) -> tuple[bool, bool]:
    """Sorts the nearest file first, and Arabic before other languages."""
    language = _LANGUAGE.search(file.stem[len(audio.stem) :])
    return file.parent != audio.parent, language is not None and language[1].lower() not in ("ar", "ara")
