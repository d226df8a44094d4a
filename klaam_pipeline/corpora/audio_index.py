"""Finding the audio that a transcript names, also after a corpus has moved."""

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
    # macOS stores أ in a file name as two code points, and MGB-2's ids have _ for the - in file names.
    return unicodedata.normalize("NFC", name).casefold().replace("-", "_")


class AudioIndex:
    def __init__(self, list_files: Callable[[], list[Path]]) -> None:
        self._list_files = list_files

    def at(self, written: str, named_in: Path) -> AudioRef:
        """The audio behind a path, or a bare name, that the file `named_in` gives."""
        path = PurePosixPath(written.replace("\\", "/"))
        for folder in [*named_in.parents, Path.cwd()]:
            if os.path.isfile(folder / path):  # noqa: PTH113, Path.is_file raises on overlong names
                return AudioRef(Path(os.path.normpath(folder / path)))
        namesakes = self._namesakes(path.stem if is_audio(path.name) else path.name)
        # Numbered files recur in every folder, so a namesake under another folder name may be other speech.
        if len(path.parts) > 1:
            folder_key = name_key(path.parent.name)
            namesakes = [
                ref
                for ref in namesakes
                if name_key(ref.path.parent.name) == folder_key or ref.path.parent == named_in.parent
            ]
        same_type = [ref for ref in namesakes if ref.path.suffix.lower() == path.suffix.lower()]
        return _nearest(same_type or namesakes, written, named_in)

    def named(self, recording: str, named_in: Path, otherwise: str = "") -> AudioRef:
        """The audio, of any type, that has a recording's name, or else the name `otherwise`."""
        stems = [
            recording,
            otherwise,
            *[Path(name).stem for name in (recording, otherwise) if is_audio(name)],
        ]
        return _nearest(next(filter(None, map(self._namesakes, stems)), []), otherwise or recording, named_in)

    def _namesakes(self, stem: str) -> list[AudioRef]:
        alike = self._by_stem.get(name_key(stem), [])
        # YouTube's names may differ by case alone.
        return [ref for ref in alike if ref.path.stem == stem] or alike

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
    candidates = [ref for ref in candidates if not _has_own_transcript(ref.path, named_in)]
    if not candidates:
        message = f"found no audio file for {name}; check its name, and that the download is complete"
        raise RowError(message, Reason.MISSING_AUDIO)
    if len(candidates) > 1:
        shared = {ref: len(os.path.commonpath([ref.path.parent, named_in])) for ref in candidates}
        candidates = [ref for ref in candidates if shared[ref] == max(shared.values())]
        candidates = [ref for ref in candidates if ref.path.parent == named_in.parent] or candidates
    if len(folders := sorted({ref.path.parent for ref in candidates})) > 1:
        raise RowError(
            f"{name} is in both {folders[0]} and {folders[1]}; rename or move one", Reason.MISSING_AUDIO
        )
    return min(candidates, key=lambda ref: audio.SUFFIXES.index(ref.path.suffix.lower()))


def _has_own_transcript(audio_path: Path, named_in: Path) -> bool:
    """Whether the audio lies in another split's or speaker's folder, where numbered files recur."""
    below_shared = takewhile(lambda folder: not named_in.is_relative_to(folder), audio_path.parents)
    elsewhere = {audio_path.parent, *below_shared} - {named_in.parent}
    return any((folder / named_in.name).is_file() for folder in elsewhere)
