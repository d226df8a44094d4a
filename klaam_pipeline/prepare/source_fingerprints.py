"""Remembering what reading a corpus led to, so that a start on unchanged files reads no transcripts.

A record holds a result, and a hash of the size and the dates of every file that the reading could have seen.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.hub_datasets import list_dataset
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.prepare.corpus import Corpus, find_metadata_file
from klaam_pipeline.storage.atomic import write_json
from klaam_pipeline.storage.fingerprints import digest_bytes, digest_value, file_state
from klaam_pipeline.storage.records import DAMAGE_ERRORS

_FOLDER_NAME = ".stamps"
_READING_CODE = ("audio", "corpora", "prepare", "text")


class SourceFingerprints:
    """The remembered results of one corpus, read with one set of options."""

    def __init__(self, cache_root: Path, location: Path | str, options: CorpusOptions) -> None:
        self._folder = cache_root / _FOLDER_NAME
        self._location = location
        self._options = options

    def recall(self, question: object) -> Any:
        """Return the result that was stored for a question, or None if any file has changed since."""
        state = self._state  # taken before any reading, so that a change during it shows at the next start
        try:
            record = json.loads(self._file(question).read_bytes())
            if record["state"] != state or record["other_state"] != self._other_state(
                record["others"], record["searched"]
            ):
                return None
            return record["result"]
        except (OSError, *DAMAGE_ERRORS):
            return None

    def remember(self, question: object, result: object, corpus: Corpus) -> None:
        """Store a result that came of reading `corpus`."""
        source = corpus.reader
        others = set()
        if not source.is_from_hub:
            others = {segment.audio.file for segment in corpus.segments} | set(source.audio.vacant_paths)
            others |= {source.root / name for name in {segment.origin.file for segment in corpus.segments}}
        others |= self._named_files(source.root)
        names = sorted(map(str, others.difference(self._files)))
        searched = not source.is_from_hub and source.audio.has_searched
        record = {
            "state": self._state,
            "others": names,
            "searched": searched,
            "other_state": self._other_state(names, searched),
            "result": result,
        }
        with suppress(OSError):  # the cache may be only for reading
            self._folder.mkdir(parents=True, exist_ok=True)
            write_json(self._file(question), record)

    @cached_property
    def _source(self) -> Source:
        return Source(self._location, self._options)

    @cached_property
    def _files(self) -> list[Path]:
        """A folder's files, or a file and those beside it."""
        if isinstance(self._location, str):
            return []
        source = self._source
        return source.files if source.path.is_dir() else sorted(filter(Path.is_file, source.root.iterdir()))

    @cached_property
    def _state(self) -> str:
        if isinstance(self._location, str):
            return list_dataset(self._location, self._options).data_key + _code_state()
        return _hash_files(self._files) + _code_state()

    def _other_state(self, names: list[str], searched: bool) -> str:
        """Hash the files elsewhere, and the names among which audio was searched for."""
        nearby = sorted(map(str, self._source.files_nearby())) if searched else []
        return _hash_files(names) + digest_value(nearby)

    def _named_files(self, root: Path) -> set[Path]:
        options = self._options
        files = {root / Path(options.word_times).expanduser()} if options.word_times else set()
        if options.metadata_file:
            files |= {
                find_metadata_file(root, options.metadata_file),
                Path(options.metadata_file).expanduser(),
            }
        return {file.absolute() for file in files}

    def _file(self, question: object) -> Path:
        options = asdict(self._options) | {"revision": None}  # the files' hashes stand for it
        # Audio is also looked for from the working directory.
        is_local = isinstance(self._location, Path)
        place = (
            [str(Path(self._location).expanduser().absolute()), str(Path.cwd())]
            if is_local
            else self._location
        )
        return self._folder / f"{digest_value([place, options, question])[:32]}.json"


@cache
def _code_state() -> str:
    """Hash this package's readers, since another release may read the same files otherwise."""
    package = Path(__file__).parents[1]
    files = sorted(file for name in _READING_CODE for file in (package / name).rglob("*.py"))
    return digest_bytes(b"".join(file.read_bytes() for file in files))


def _hash_files(files: Iterable[Path | str]) -> str:
    digest = hashlib.sha256()
    for file in files:
        digest.update(f"{os.fspath(file)!a} {file_state(file)}\n".encode())
    return digest.hexdigest()
