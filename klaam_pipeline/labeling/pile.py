"""Finding and naming the recordings to label, without those that a model is evaluated on."""

import hashlib
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from klaam_pipeline import audio
from klaam_pipeline.clips import corpus, prepared_folder
from klaam_pipeline.clips.holdout import DISTINCTIVE_NAME_LENGTH
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.errors import InputError


def find_recordings(paths: Sequence[Path]) -> dict[Path, str]:
    """Return each audio file's absolute path and name. That is its path in its folder, unless it recurs."""
    names = {}
    for path in paths:
        if not os.path.lexists(path):
            raise InputError(f"{path}: no such file or folder; check the path")
        for file in audio.files_in(path):
            relative = file.relative_to(path) if path.is_dir() else Path(file.name)
            names[Path(os.path.abspath(file))] = relative.with_suffix("").as_posix()  # noqa: PTH100, links keep their names
    counts = Counter(names.values())
    root = os.path.commonpath([file.parent for file in names])
    return {
        file: name if counts[name] == 1 else file.relative_to(root).as_posix() for file, name in names.items()
    }


def find_held_out(files: Sequence[Path], location: str) -> list[Path]:
    """Return the files that a corpus evaluates on: by their content, or by a name too long to be chance."""
    names, audio_files = _held_out_recordings(location)
    distinctive = {name for name in names if len(name) >= DISTINCTIVE_NAME_LENGTH}
    by_size = defaultdict(list)
    for file in audio_files:
        by_size[_size(file)].append(file)

    def is_copy(file: Path) -> bool:
        alike = by_size.get(_size(file), ()) if file.is_file() else ()
        return any(file.samefile(other) or _digest(file) == _digest(other) for other in alike)

    return [file for file in files if file.stem in distinctive or is_copy(file)]


def _held_out_recordings(location: str) -> tuple[set[str], set[Path]]:
    """Return the names and any files of a corpus's dev and test recordings, or of all if it has one split."""
    folder = Path(location).expanduser()
    if prepared_folder.is_prepared(folder):
        splits = prepared_folder.load(folder)
        held_out = [clips for split, clips in splits.items() if split != "train" or len(splits) == 1]
        return {PurePosixPath(name).name for clips in held_out for name in clips["recording"][:]}, set()
    whole = corpus.read(location, CorpusOptions())
    has_one_split = len(whole.splits) == 1
    segments = [segment for segment in whole.segments if segment.split != "train" or has_one_split]
    names = {PurePosixPath(segment.recording).name for segment in segments}
    return names, {segment.audio.file for segment in segments if not segment.audio.member}


def _size(file: Path) -> int:
    return file.stat().st_size if file.is_file() else -1


def _digest(file: Path) -> bytes:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").digest()
