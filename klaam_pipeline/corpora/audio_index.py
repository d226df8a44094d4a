"""Find the audio that a transcript names, even after the corpus has moved."""

import logging
import os
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import takewhile
from pathlib import Path, PurePosixPath

from klaam_pipeline import audio
from klaam_pipeline.audio.archives import TAR_SUFFIXES, ContainerError, list_tar
from klaam_pipeline.segment import AudioRef, Reason, RowError

logger = logging.getLogger(__name__)


def is_audio(name: str) -> bool:
    return name.lower().endswith(audio.SUFFIXES)


def name_key(name: str) -> str:
    """Return the form in which file names are compared."""
    # macOS stores أ in a file name as two code points, and MGB-2's ids have _ for the - in file names.
    return unicodedata.normalize("NFC", name).casefold().replace("-", "_")


class AudioIndex:
    """A corpus's audio files by name. They are listed only once a written path has failed.

    A lookup raises RowError if the audio is missing or ambiguous. `named_in` is the transcript file that
    refers to the audio; of several files with one name, the nearest to it is chosen.
    """

    def __init__(self, list_files: Callable[[], list[Path]]) -> None:
        self._list_files = list_files

    def at(self, written: str, named_in: Path) -> AudioRef:
        """Return the audio for a path or a bare name, as it is written in the transcript."""
        path = PurePosixPath(written.replace("\\", "/"))
        for folder in [*named_in.parents, Path.cwd()]:
            if os.path.isfile(folder / path):  # noqa: PTH113, Path.is_file raises on overlong names
                return AudioRef(Path(os.path.normpath(folder / path)))
        candidates = self._with_stem(path.stem if is_audio(path.name) else path.name)
        # Numbered files recur in every folder, so the same name in another folder may be other speech.
        if len(path.parts) > 1:
            folder_key = name_key(path.parent.name)
            candidates = [
                ref
                for ref in candidates
                if name_key(ref.path.parent.name) == folder_key or ref.path.parent == named_in.parent
            ]
        same_suffix = [ref for ref in candidates if ref.path.suffix.lower() == path.suffix.lower()]
        return _nearest(same_suffix or candidates, written, named_in)

    def named(self, recording: str, named_in: Path, otherwise: str = "") -> AudioRef:
        """Return the audio file, with any suffix, that is called `recording` or else `otherwise`."""
        stems = [recording, otherwise]
        stems += [Path(name).stem for name in (recording, otherwise) if is_audio(name)]
        candidates: list[AudioRef] = []
        for stem in stems:
            candidates = self._with_stem(stem)
            if candidates:
                break
        return _nearest(candidates, otherwise or recording, named_in)

    def _with_stem(self, stem: str) -> list[AudioRef]:
        similar = self._by_stem.get(name_key(stem), [])
        # YouTube's names may differ by case alone.
        exact = [ref for ref in similar if ref.path.stem == stem]
        return exact or similar

    @cached_property
    def _by_stem(self) -> dict[str, list[AudioRef]]:
        files = sorted(self._list_files())
        refs = [AudioRef(file) for file in files if is_audio(file.name)]
        # Beside loose audio, a tar is the archive that it came from.
        if not refs:
            tars = [file for file in files if file.name.lower().endswith(TAR_SUFFIXES)]
            refs = [ref for file in tars for ref in _audio_in(file)]
        index = defaultdict(list)
        for ref in refs:
            index[name_key(ref.path.stem)].append(ref)
        return index


def _audio_in(tar: Path) -> Iterator[AudioRef]:
    try:
        yield from (AudioRef(tar, member) for member, _ in list_tar(tar) if is_audio(member.name))
    except ContainerError as error:
        logger.warning("%s: cannot be read to its end (%s); download it again", tar, error)


def _nearest(candidates: list[AudioRef], name: str, named_in: Path) -> AudioRef:
    """Return the candidate nearest to the transcript, preferring the earlier of `audio.SUFFIXES`."""
    candidates = [ref for ref in candidates if not _belongs_to_another_transcript(ref.path, named_in)]
    if not candidates:
        message = f"found no audio file for {name}; check its name, and that the download is complete"
        raise RowError(message, Reason.MISSING_AUDIO)
    if len(candidates) > 1:
        shared_length = {ref: len(os.path.commonpath([ref.path.parent, named_in])) for ref in candidates}
        longest = max(shared_length.values())
        candidates = [ref for ref in candidates if shared_length[ref] == longest]
        candidates = [ref for ref in candidates if ref.path.parent == named_in.parent] or candidates
    folders = sorted({ref.path.parent for ref in candidates})
    if len(folders) > 1:
        message = f"{name} is in both {folders[0]} and {folders[1]}; rename or move one"
        raise RowError(message, Reason.MISSING_AUDIO)
    return min(candidates, key=lambda ref: audio.SUFFIXES.index(ref.path.suffix.lower()))


def _belongs_to_another_transcript(audio_path: Path, named_in: Path) -> bool:
    """Return whether the audio is in another split's or speaker's folder, where numbered files recur."""
    unshared_folders = takewhile(lambda folder: not named_in.is_relative_to(folder), audio_path.parents)
    other_folders = {audio_path.parent, *unshared_folders} - {named_in.parent}
    return any((folder / named_in.name).is_file() for folder in other_folders)
