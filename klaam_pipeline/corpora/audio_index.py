"""Find the audio that a transcript names, even after the corpus has moved."""

import logging
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import chain, takewhile
from pathlib import Path, PurePosixPath

from klaam_pipeline import audio
from klaam_pipeline.audio.archives import TAR_SUFFIXES, ContainerError, list_tar
from klaam_pipeline.segment import AudioRef, Reason, RowError

logger = logging.getLogger(__name__)

# What a published manifest has in place of the user's folder: {data_folder}/, ${ROOT}/, $ROOT/ or <root>/.
_PLACEHOLDER = re.compile(r"(?:\$?\{+[\w .-]*\}+|\$\w+|<[\w -]+>)/")
_SUFFIX_RANKS = {suffix: rank for rank, suffix in enumerate(audio.SUFFIXES)}


def is_audio(name: str) -> bool:
    return name.lower().endswith(audio.SUFFIXES)


def name_key(name: str) -> str:
    """Return the form in which file names are compared."""
    # macOS stores أ in a file name as two code points, and MGB-2's ids have _ for the - in file names.
    return composed(name).casefold().replace("-", "_")


def composed(name: object) -> str:
    """Return a name or a path in Unicode's NFC."""
    return unicodedata.normalize("NFC", str(name))


def as_path(written: str) -> PurePosixPath:
    """Return a path as a transcript writes it, with forward slashes and without a leading placeholder."""
    written = written.replace("\\", "/")
    placeholder = _PLACEHOLDER.match(written)
    return PurePosixPath(written[placeholder.end() :] if placeholder else written)


class AudioIndex:
    """A corpus's audio files by name. They are listed only once a written path has failed.

    A lookup raises RowError if the audio is missing or ambiguous. `named_in` is the transcript file that
    refers to the audio; of several files with one name, the nearest to it is chosen.

    Attributes:
        vacant_paths: Where audio was looked for in vain.
    """

    # Path.is_file would raise on overlong names.
    def __init__(
        self, list_files: Callable[[], list[Path]], is_file: Callable[[Path], bool] = os.path.isfile
    ) -> None:
        self._list_files = list_files
        self._is_file = is_file
        self.vacant_paths: list[Path] = []

    @property
    def has_searched(self) -> bool:
        """Whether any audio was looked for by its name, among all the files."""
        return "_by_stem" in vars(self)

    def at(self, written: str, named_in: Path) -> AudioRef:
        """Return the audio for a path or a bare name, as it is written in the transcript."""
        path = as_path(written)
        folders = [*named_in.parents, Path.cwd()]
        spellings = dict.fromkeys([str(path), composed(path), unicodedata.normalize("NFD", str(path))])
        for folder in folders:
            for spelling in spellings:
                if self._is_file(folder / spelling):
                    return AudioRef(Path(os.path.normpath(folder / spelling)))
        namesakes = self._with_stem(path.stem if is_audio(path.name) else path.name)
        if not namesakes.refs:
            namesakes = self._of_unknown_kind(path.stem).preferring(path.suffix)
        for folder in folders:  # each part of a path may be spelt in another form
            if same_path := namesakes.at(folder / path).refs:
                return same_path[0]
        # Numbered files recur in every folder, so the same name in another folder may be other speech.
        if len(path.parts) > 1:
            beside = namesakes.inside(named_in.parent)
            namesakes = beside if beside.refs else namesakes.in_folder_called(path.parent.name)
        try:
            return namesakes.preferring(path.suffix).nearest(written, named_in)
        except RowError:
            self.vacant_paths += {folder / path for folder in folders}
            raise

    def named(self, recording: str, named_in: Path, otherwise: str = "") -> AudioRef:
        """Return the audio file, with any suffix, that is called `recording` or else `otherwise`."""
        stems = [recording, otherwise]
        stems += [Path(name).stem for name in (recording, otherwise) if is_audio(name)]
        candidates = chain(map(self._with_stem, stems), map(self._of_unknown_kind, stems))
        found = (namesakes for namesakes in candidates if namesakes.refs)
        return next(found, _Namesakes([])).nearest(otherwise or recording, named_in)

    def _with_stem(self, stem: str) -> "_Namesakes":
        # YouTube's names may differ by case alone.
        return self._by_stem.get((True, stem)) or self._by_stem.get((False, name_key(stem))) or _Namesakes([])

    def _of_unknown_kind(self, stem: str) -> "_Namesakes":
        """Return the files of this stem that hold audio under a suffix that is not known."""
        files = self._others_by_stem.get(name_key(stem), ())
        return _Namesakes([AudioRef(file) for file in files if audio.holds_audio(file)])

    @cached_property
    def _files(self) -> list[Path]:
        return sorted(self._list_files())

    @cached_property
    def _others_by_stem(self) -> dict[str, list[Path]]:
        others = defaultdict(list)
        for file in self._files:
            if not is_audio(file.name):
                others[name_key(file.stem)].append(file)
        return others

    @cached_property
    def _by_stem(self) -> dict[tuple[bool, str], "_Namesakes"]:
        """The files by whether the key is their exact stem, and by that stem or its `name_key`."""
        files = self._files
        refs = [AudioRef(file) for file in files if is_audio(file.name)]
        # Beside loose audio, a tar is the archive that it came from.
        if not refs:
            tars = [file for file in files if file.name.lower().endswith(TAR_SUFFIXES)]
            refs = [ref for file in tars for ref in audio_in(file)]
        index = defaultdict(list)
        for ref in refs:
            stem = ref.path.stem
            index[True, stem].append(ref)
            index[False, name_key(stem)].append(ref)
        return {key: _Namesakes(namesakes) for key, namesakes in index.items()}


class AssumedAudio(AudioIndex):
    """Takes every recording to be where its transcript says, for those who need only the text."""

    def __init__(self) -> None:
        super().__init__(list)

    def at(self, written: str, named_in: Path) -> AudioRef:
        return AudioRef(Path(os.path.normpath(named_in.parent / as_path(written))))

    def named(self, recording: str, named_in: Path, otherwise: str = "") -> AudioRef:
        return AudioRef(named_in.parent / f"{otherwise or recording}.wav")


def audio_in(tar: Path) -> Iterator[AudioRef]:
    """Yield the audio files in a tar, and warn if it is damaged."""
    try:
        yield from (AudioRef(tar, member) for member, _ in list_tar(tar) if is_audio(member.name))
    except ContainerError as error:
        logger.warning("%s: cannot be read to its end (%s); download it again", tar, error)


class _Namesakes:
    """Audio files of one name. There may be one in each of many folders, so no lookup goes through all."""

    def __init__(self, refs: list[AudioRef]) -> None:
        self.refs = refs
        self._groupings: dict[str, dict[object, _Namesakes]] = {}
        self._unclaimed: dict[tuple[Path, str], list[AudioRef]] = {}

    def at(self, path: Path) -> "_Namesakes":
        return self._select("path", composed(os.path.normpath(path)), lambda path: [composed(path)])

    def inside(self, folder: Path) -> "_Namesakes":
        return self._select("folder", folder, lambda path: [path.parent])

    def below(self, folder: Path) -> "_Namesakes":
        return self._select("ancestor", folder, lambda path: list(path.parents))

    def in_folder_called(self, name: str) -> "_Namesakes":
        return self._select("folder name", name_key(name), lambda path: [name_key(path.parent.name)])

    def preferring(self, suffix: str) -> "_Namesakes":
        with_suffix = self._select("suffix", suffix.lower(), lambda path: [path.suffix.lower()])
        return with_suffix if with_suffix.refs else self

    def nearest(self, name: str, named_in: Path) -> AudioRef:
        """Return the file nearest to the transcript, preferring the earlier of `audio.SUFFIXES`."""
        refs = self._nearest_refs(named_in)
        if not refs:
            message = f"found no audio file for {name}; check its name, and that the download is complete"
            raise RowError(message, Reason.MISSING_AUDIO)
        first_folder = refs[0].path.parent
        other_folder = next((ref.path.parent for ref in refs if ref.path.parent != first_folder), None)
        if other_folder:
            message = f"{name} is in both {first_folder} and {other_folder}; rename or move one"
            raise RowError(message, Reason.MISSING_AUDIO)
        return min(refs, key=lambda ref: _SUFFIX_RANKS.get(ref.path.suffix.lower(), len(_SUFFIX_RANKS)))

    def _nearest_refs(self, named_in: Path) -> list[AudioRef]:
        if len(self.refs) == 1:  # the usual case, which needs no index
            return [ref for ref in self.refs if not _belongs_to_another_transcript(ref.path, named_in)]
        if beside := self.inside(named_in.parent).refs:
            return beside
        for ancestor in named_in.parents:
            below = self.below(ancestor)
            refs = below._without_transcript(ancestor, named_in)
            if len(refs) > 1:
                # Two trees may mirror each other, as txt/speaker7 does wav/speaker7.
                mirrored = below.in_folder_called(named_in.parent.name)
                refs = mirrored._without_transcript(ancestor, named_in) or refs
            if refs:
                return refs
        return []

    def _without_transcript(self, ancestor: Path, named_in: Path) -> list[AudioRef]:
        """Return those that belong to no other transcript. That is alike for all transcripts of one name."""
        key = (ancestor, named_in.name)
        if key not in self._unclaimed:
            self._unclaimed[key] = [
                ref for ref in self.refs if not _belongs_to_another_transcript(ref.path, named_in)
            ]
        return self._unclaimed[key]

    def _select(self, grouping: str, key: object, keys_of: Callable[[Path], list[object]]) -> "_Namesakes":
        if grouping not in self._groupings:
            groups = defaultdict(list)
            for ref in self.refs:
                for ref_key in keys_of(ref.path):
                    groups[ref_key].append(ref)
            self._groupings[grouping] = {name: _Namesakes(refs) for name, refs in groups.items()}
        return self._groupings[grouping].get(key) or _Namesakes([])


def _belongs_to_another_transcript(audio_path: Path, named_in: Path) -> bool:
    """Return whether the audio is in another split's or speaker's folder, where numbered files recur."""
    if audio_path.parent == named_in.parent:
        return False
    unshared_folders = takewhile(lambda folder: not named_in.is_relative_to(folder), audio_path.parents)
    other_folders = {audio_path.parent, *unshared_folders} - {named_in.parent}
    return any((folder / named_in.name).is_file() for folder in other_folders)
