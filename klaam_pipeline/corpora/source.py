"""A corpus on disk: its files and its splits."""

import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path

from klaam_pipeline.audio.archives import TAR_SUFFIXES
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora import workbooks
from klaam_pipeline.corpora.audio_index import AssumedAudio, AudioIndex
from klaam_pipeline.corpora.configs import choose_config, config_of
from klaam_pipeline.corpora.splits import canonical_split, is_title
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import codec_name, peek_lines, read_lines, read_numbered_lines
from klaam_pipeline.run_layout import MANIFEST_NAME
from klaam_pipeline.segment import AudioRef, Origin
from klaam_pipeline.text import buckwalter

logger = logging.getLogger(__name__)

_PEEKED_ROWS = 200
_SKIPPED_FOLDERS = ("__MACOSX", "lost+found")
_RANGE = re.compile(r"(?:\{|_OP_)(?P<first>\d+)\.\.(?P<last>\d+)(?:\}|_CL_)")  # WebDataset's or NeMo's


def sibling(folder: Path, *names: str) -> Path | None:
    """Return the first of these lower-case names that is in `folder`, ignoring case."""
    entries = {entry.name.lower(): entry for entry in folder.iterdir()}
    return next((entries[name] for name in names if name in entries), None)


class Source:
    """A folder of corpus files, one file or a range of shards, with the options for reading it.

    `listed`, where it is not empty, names the only files to read and the split of each. Without
    `needs_audio`, no audio is looked for, and no row is rejected for lacking it. `remote_audio` are files
    that count as present, though they have yet to be downloaded by `fetch`.

    Attributes:
        samples: Files with one row group each, which stand for a Hub dataset's training shards.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        options: CorpusOptions,
        listed: Mapping[Path, str] | None = None,
        *,
        needs_audio: bool = True,
        remote_audio: Sequence[Path] = (),
        fetch: Callable[[Iterable[Path]], None] = lambda _files: None,
    ) -> None:
        self.fetch = fetch
        self.samples: Sequence[Path] = ()
        self._remote_audio = remote_audio
        self.needs_audio = needs_audio
        self.options = options
        self.encoding = codec_name(options.encoding)
        self.path = Path(os.path.abspath(Path(path).expanduser()))  # noqa: PTH100, links keep their names
        self._shards = [] if self.path.exists() else _files_in_range(self.path)
        if self._shards:
            is_in_pieces = self.path.parent.name == "sharded_manifests"
            self.path = self.path.parents[1] if is_in_pieces else self.path.parent
        if not self.path.exists():
            raise InputError(
                f"{path}: no such file or folder; give an unpacked corpus, or a Hub id as owner/name"
            )
        self.root = self.path if self.path.is_dir() else self.path.parent
        self._name_roots = [self.root]
        self._listed = listed or {}
        self._folder_splits: dict[str, str | None] = {}

    @property
    def is_from_hub(self) -> bool:
        return bool(self._listed)

    @cached_property
    def files(self) -> list[Path]:
        if self._listed:
            return sorted(self._listed)
        if self._shards:  # with the manifests that tars need, or the tars that manifests need
            are_tars = self._shards[0].name.lower().endswith(TAR_SUFFIXES)
            others = [
                file for file in _walk(self.path) if file.name.lower().endswith(TAR_SUFFIXES) != are_tars
            ]
            return sorted([*self._shards, *others])
        return sorted(_walk(self.path)) if self.path.is_dir() else [self.path]

    @cached_property
    def audio(self) -> AudioIndex:
        if not self.needs_audio:
            return AssumedAudio()
        if self.is_from_hub:
            files = {*self.files, *self._remote_audio}
            return AudioIndex(lambda: list(files), lambda path: Path(os.path.normpath(path)) in files)
        return AudioIndex(self.files_nearby)

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [file for file in self.files if file.name.lower().endswith(suffixes)]

    def relative(self, file: Path) -> str:
        return Path(os.path.relpath(file, self.root)).as_posix()

    def name_of(self, audio: AudioRef) -> str:
        """Return a recording's name. Outside the corpus it omits the path, which differs between machines."""
        path = audio.path
        root = next((root for root in self._name_roots if path.is_relative_to(root)), None)
        name = os.path.relpath(path, root) if root else f"{path.parent.name}/{path.name}"
        return Path(name).with_suffix("").as_posix()

    def split_of(self, file: Path, *, by_name: bool = True) -> str:
        """Return the split that the outermost folder or the file's name stands for, and otherwise train.

        Pass `by_name=False` for a file that is named after its recording: "blood test" is no test set.
        """
        if self._listed.get(file):
            return self._listed[file]
        names = file.relative_to(self.path).parts
        splits = [self.split_of_folder(name) for name in names[:-1]]
        if by_name and names:
            splits.append(canonical_split(names[-1]))
        return next(filter(None, splits), "train")

    def read_lines(self, file: Path) -> list[str]:
        """Return the lines of a file, honouring the corpus's `encoding` option."""
        if workbooks.is_workbook(file):
            return workbooks.first_sheet_as_lines(file)
        return read_lines(file, encoding=self.encoding)

    def peek_lines(self, file: Path) -> list[str]:
        """Return the first lines of a file, to tell its format by."""
        if not workbooks.is_workbook(file):
            return peek_lines(file, encoding=self.encoding)
        try:
            return workbooks.first_sheet_as_lines(file, _PEEKED_ROWS)
        except InputError:  # reading it says why
            return []

    def rows(self, file: Path) -> Iterator[tuple[Origin, str]]:
        """Yield each line of a file that is not blank, stripped, with its origin."""
        file_name = self.relative(file)
        is_empty = True
        for number, line in read_numbered_lines(file, encoding=self.encoding):
            is_empty = False
            yield Origin(file_name, number), line
        if is_empty:
            logger.warning("%s: is empty; check that the download is complete", file)

    def in_native_script(self, file: Path, texts: list[str]) -> list[str]:
        """Return the transcripts of one file, converted to Arabic script if they are Buckwalter."""
        return buckwalter.in_native_script(file, texts, self.options.script)

    def with_options(self, options: CorpusOptions) -> "Source":
        """Return the same files, to be read with other options. They are not listed again."""
        source = copy(self)
        source.options = options
        return source

    def with_samples(self, folder: Path, files: Sequence[Path]) -> "Source":
        """Return the source with these `samples`, which lie in `folder` as their shards do in the corpus."""
        listed = {**self._listed, **dict.fromkeys(files, "train")}
        source = Source(self.path, self.options, listed, needs_audio=self.needs_audio)
        source.samples = files
        source._name_roots.append(folder)
        return source

    def without_audio(self) -> "Source":
        """Return the same files, to be read for their text alone."""
        source = copy(self)
        source.needs_audio = False
        source.audio = AssumedAudio()
        return source

    def split_of_folder(self, name: str) -> str | None:
        if name not in self._folder_splits:
            split = canonical_split(name)
            if split in ("dev", "test") and is_title(name):
                message = "%s: the folder %r is not taken for the %s split; if it is one, rename it to %s"
                logger.warning(message, self.path, name, split, split)
            self._folder_splits[name] = None if is_title(name) else split
        return self._folder_splits[name]

    def files_nearby(self) -> list[Path]:
        """Return the files among which audio is looked for."""
        files = list(self.files if self.path.is_dir() else _walk(self.root))
        # One split or annotator of MGB-3 keeps its audio in a wav folder above it.
        for folder in self.root.parents[:2]:
            if (folder / "wav").is_dir() and not self.root.is_relative_to(folder / "wav"):
                files += _walk(folder / "wav")
        return files


def _walk(root: Path) -> Iterator[Path]:
    """Yield the files below `root`, following links, and skipping hidden files and prepared folders."""

    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}; make it readable or move it out of the corpus")

    visited = set()
    for folder, folders, names in os.walk(root, onerror=refuse, followlinks=True):
        real_path = os.path.realpath(folder)
        if real_path in visited or MANIFEST_NAME in names:
            folders.clear()
            continue
        visited.add(real_path)
        folders[:] = sorted(
            name for name in folders if not name.startswith(".") and name not in _SKIPPED_FOLDERS
        )
        yield from (Path(folder, name) for name in names if not name.startswith((".", "~$")))


def in_one_language(source: Source, files: list[Path]) -> list[Path]:
    """Return the files of the only folder, or else of the one that `config` names, or of the Arabic one."""
    folders = {file.parent for file in files}
    if len(folders) < 2:
        return files
    names = [folder.name for folder in folders]
    if len(set(names)) < len(names):
        raise InputError(f"{source.path}: holds several corpora; give the folder of one")
    chosen = choose_config(names, source.options.config, source.path, are_alternatives=True)
    return [file for file in files if file.parent.name == chosen]


def in_one_config(source: Source, files: list[Path]) -> list[Path]:
    """Return the files of the config that `choose_config` takes. A Hub download has only one already."""
    if source.is_from_hub:
        return files
    configs = {file: config_of(source.relative(file)) for file in files}
    chosen = choose_config(configs.values(), source.options.config, source.path)
    return [file for file in files if chosen in (None, configs[file])]


def _files_in_range(pattern: Path) -> list[Path]:
    """Return the shards that a name such as audio_{0..511}.tar stands for, or nothing if it has no range."""
    numbers = _RANGE.search(pattern.name)
    if numbers is None:
        return []
    before, after = pattern.name[: numbers.start()], pattern.name[numbers.end() :]
    files = []
    for number in range(int(numbers["first"]), int(numbers["last"]) + 1):
        files.append(pattern.with_name(f"{before}{number:0{len(numbers['first'])}d}{after}"))
        if not files[-1].is_file():
            raise InputError(
                f"{files[-1]}: file not found; check the range, and that the download is complete"
            )
    return files
