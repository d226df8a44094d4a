"""Tell which files of a folder are recordings."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from klaam_pipeline.audio.ffmpeg import has_audio_track
from klaam_pipeline.errors import InputError

logger = logging.getLogger(__name__)

# Where a recording comes in several formats, the earliest here is read.
SUFFIXES = (
    ".wav", ".flac", ".mp3", ".ogg", ".opus", ".sph", ".m4a", ".aac", ".mp4", ".webm", ".mkv", ".aiff",
    ".aif", ".oga", ".mka", ".mov", ".m4v", ".3gp", ".w64", ".aifc", ".caf", ".au", ".wv", ".ape", ".m4b",
    ".mp2", ".mpga", ".weba", ".spx", ".ac3", ".eac3", ".wma", ".amr", ".awb", ".3ga", ".3gpp", ".3g2",
    ".avi", ".wmv", ".asf", ".mpg", ".mpeg", ".m2ts", ".mts", ".vob", ".flv", ".ogv", ".mxf", ".rm", ".ra",
)  # fmt: skip
# These are not opened to look for audio.
_DOCUMENT_SUFFIXES = (
    ".txt", ".lab", ".srt", ".vtt", ".ass", ".json", ".jsonl", ".json3", ".csv", ".tsv", ".xlsx", ".xml",
    ".ctm", ".stm", ".textgrid", ".md", ".html", ".pdf", ".jpg", ".jpeg", ".png", ".webp", ".ds_store",
)  # fmt: skip


def holds_audio(file: Path) -> bool:
    """Tell a recording by its suffix, or else by its content."""
    name = file.name.lower()
    if name.endswith(SUFFIXES):
        return True
    return not name.endswith(_DOCUMENT_SUFFIXES) and file.is_file() and has_audio_track(file)


def files_in(path: Path) -> list[Path]:
    """Return a file itself, or the recordings below a folder, sorted. The other files are reported."""
    if not path.is_dir():
        return [path]
    recordings: list[Path] = []
    others: list[Path] = []
    for file in _walk(path):
        is_recording = not file.name.startswith(".") and holds_audio(file)
        (recordings if is_recording else others).append(file)
    if not recordings:
        raise InputError(f"{path}: holds no audio files; give a folder of recordings, such as WAV or MP3")
    report_passed_over(path, others)
    return sorted(recordings)


def report_passed_over(folder: Path, files: Iterable[Path]) -> None:
    """Name the files that may be recordings which cannot be read, and count the documents."""
    documents: Counter[str] = Counter()
    doubtful = []
    for file in files:
        if file.name.lower().endswith(_DOCUMENT_SUFFIXES):
            documents[file.suffix.lower() or file.name] += 1
        elif not file.name.startswith("._"):  # macOS keeps a file's attributes in these
            doubtful.append(file.relative_to(folder).as_posix())
    if documents:
        counts = ", ".join(f"{count:,} {suffix}" for suffix, count in documents.most_common())
        logger.info("%s: passing over the files that are not audio: %s", folder, counts)
    if doubtful:
        message = "%s: passing over %d file(s) that are hidden, or in which no audio is found: %.1000s"
        logger.warning(message, folder, len(doubtful), ", ".join(sorted(doubtful)))


def _walk(root: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}; make it readable, or move it")

    visited = set()
    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        real_path = os.path.realpath(folder)
        if real_path in visited:
            folders.clear()
            continue
        visited.add(real_path)
        folders.sort(key=lambda name: (Path(folder, name).is_symlink(), name))  # a folder before its links
        yield from (Path(folder, name) for name in names)
