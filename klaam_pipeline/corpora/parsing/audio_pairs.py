"""Pair audio files with the transcripts beside them, one file for each recording."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from klaam_pipeline.corpora.audio_index import as_path, is_audio
from klaam_pipeline.corpora.parsing.xml_tree import Element, parse_xml
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import AudioRef, Origin, Reason, Rejection, Row, RowError

_ARABIC_NAMES = "arabic|arabe|(?:ال)?عربي[ةه]?"
# As in episode.ar-EG.vtt, episode.ar-orig.vtt, episode.ar-en-US.vtt and "episode (Arabic).srt".
_LANGUAGE = re.compile(
    r"(?:\.(?P<code>[a-z]{2,3})(?:[-_](?P<variant>[\w-]+))?"
    rf"|[-._ (\[]+(?P<name>{_ARABIC_NAMES}|english|french)[])]?)$",
    re.IGNORECASE,
)
_ARAB_COUNTRIES = "ar|ae|bh|dz|eg|iq|jo|kw|lb|ly|ma|om|ps|qa|sa|sd|sy|tn|ye"
_TRANSLATED_FROM = re.compile(rf"(?!(?:{_ARAB_COUNTRIES})\b)[a-z]{{2,3}}(-[\w-]+)?")

FileReader = Callable[[Source, Path, str], Iterator[Row]]  # the last argument names the recording
AudioFinder = Callable[[Source, Path], AudioRef]


def read_pairs(
    source: Source,
    files: list[Path],
    read_file: FileReader,
    suffix: str,
    find_audio: AudioFinder | None = None,
) -> Iterator[Row]:
    """Read one transcript for each recording, and reject the files that have no partner.

    `suffix` is the one that the message suggests for a missing transcript. Of equally good transcripts,
    the first in `files` is read.
    """
    find_audio = find_audio or audio_beside
    transcripts_of: dict[Path, list[Path]] = defaultdict(list)
    for file in files:
        try:
            transcripts_of[find_audio(source, file).path].append(file)
        except RowError:
            # Read it anyway, so that each of its rows is rejected for the missing audio.
            yield from read_file(source, file, _recording_name(source, file, file.stem))
    for audio, transcripts in transcripts_of.items():
        chosen, *others = _best_first(transcripts, audio)
        yield from read_file(source, chosen, _recording_name(source, chosen, audio.stem))
        for file in others:
            message = f"{audio.name} takes its text from {chosen.name}; remove one of the two"
            yield Origin(source.relative(file)).reject("", Reason.DUPLICATE, message)
    transcribed = {audio.with_suffix("") for audio in transcripts_of}
    for file in source.files:
        if source.needs_audio and is_audio(file.name) and file.with_suffix("") not in transcribed:
            message = f"has no transcript; put {file.stem}{suffix} beside it"
            yield Origin(source.relative(file)).reject("", Reason.NO_TEXT, message)


def audio_beside(source: Source, file: Path) -> AudioRef:
    """Return the audio with the transcript's name, with or without a language code such as `.ar`."""
    return source.audio.named(file.stem, file, otherwise=_LANGUAGE.sub("", file.stem))


def audio_beside_or_named(source: Source, file: Path, read_names: Callable[[Element], list[str]]) -> AudioRef:
    """Return the audio with an XML transcript's name, or else the first that `read_names` finds in it."""
    try:
        return audio_beside(source, file)
    except RowError:
        with suppress(InputError):  # the file's reader reports a broken one
            for name in read_names(parse_xml(file, source.encoding)):
                with suppress(RowError):
                    return source.audio.named(as_path(name).name, file)
        raise


def reject_unreadable(source: Source, file: Path, error: InputError) -> Rejection:
    """Return the rejection of a file, from an error whose message may begin with `<file>:<line>:`."""
    message = str(error).removeprefix(f"{file}:").strip()
    line = 0
    numbered = re.match(r"(\d+): ", message)
    if numbered:
        line = int(numbered[1])
        message = message[numbered.end() :]
    return Origin(source.relative(file), line).reject("", Reason.MALFORMED, message)


def _best_first(transcripts: list[Path], audio: Path) -> list[Path]:
    if len(transcripts) == 1:
        return transcripts
    return sorted(
        transcripts, key=lambda file: (file.parent != audio.parent, language_rank(file, audio.stem))
    )


def _recording_name(source: Source, file: Path, stem: str) -> str:
    return Path(source.relative(file)).with_name(stem).as_posix()


def translated_from(file: Path) -> str | None:
    """Return the language that Arabic captions were translated from, if yt-dlp's name for them says so."""
    language = _LANGUAGE.search(file.stem)
    if language and language["code"] == "ar" and _TRANSLATED_FROM.fullmatch(language["variant"] or ""):
        return language["variant"]
    return None


def language_rank(file: Path, recording: str) -> int:
    """Return a sort key that puts the original captions first, then Arabic ones, and translations last."""
    language = _LANGUAGE.search(file.stem[len(recording) :])
    if language and language["variant"] == "orig":
        return 0
    if language is None or re.fullmatch(f"ara?|{_ARABIC_NAMES}", language["code"] or language["name"], re.I):
        return 3 if translated_from(file) else 1
    return 2
