"""The cache: where it lies, which of its folders are ours and in use, and computing a file once."""

import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from datasets.config import HF_CACHE_HOME

from klaam_pipeline.run_layout import RECORD_NAME, RESULTS_NAME
from klaam_pipeline.storage import locks
from klaam_pipeline.storage.atomic import atomic_write, write_text
from klaam_pipeline.storage.fingerprints import checksum_file, digest_file, digest_value, file_state

BLOCKS_FOLDER = "streamed-blocks"
_ENTRY_NAME = re.compile(rf".*-[0-9a-f]{{16}}|{BLOCKS_FOLDER}", re.DOTALL)
_USERS_FOLDER = ".users"
_RUNS_FOLDER = ".runs"
_CHECKSUM_SUFFIX = ".xxh3"


def cache_folder(cache_dir: str | os.PathLike[str] | None) -> Path:
    """Return the folder that holds what is cached, below `cache_dir` or Hugging Face's cache."""
    return Path(cache_dir or HF_CACHE_HOME, "klaam_pipeline").expanduser()


class InUse:
    """Marks a folder as an entry of the cache, and as in use for as long as this object lives."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._owner = os.getpid()
        self._lock: locks.Lock | None = None
        with suppress(OSError), _guard(folder):  # on a disk that is only for reading, nothing is removed
            users_of(folder).mkdir(exist_ok=True)
            self._lock = locks.take(users_of(folder) / uuid.uuid4().hex)
            os.utime(users_of(folder))

    def keep_for(self, run: Path) -> None:
        """Keep the folder until a run has finished, or has been deleted."""
        location = str(run.absolute())
        with suppress(OSError):
            runs_of(self.folder).mkdir(parents=True, exist_ok=True)
            write_text(runs_of(self.folder) / digest_value(location)[:16], location)

    def close(self) -> None:
        if self._owner == os.getpid() and self._lock and self._lock.is_locked:
            self._lock.release()
            with suppress(OSError):
                Path(self._lock.lock_file).unlink()

    def __del__(self) -> None:
        self.close()

    def __reduce__(self) -> tuple[type[tuple[()]], tuple[()]]:
        return tuple, ()  # a loader worker needs none: its parent has one


def is_entry(folder: Path) -> bool:
    """Tell whether InUse has marked a folder as the cache's own. A link never is."""
    return bool(_ENTRY_NAME.fullmatch(folder.name)) and users_of(folder).is_dir() and not folder.is_symlink()


def users_of(folder: Path) -> Path:
    """Return the folder of an entry's marks of use. Its date is that of the last use."""
    return folder.parent / _USERS_FOLDER / folder.name


def runs_of(folder: Path) -> Path:
    """Return the folder that names the runs for which an entry is kept."""
    return folder.parent / _RUNS_FOLDER / folder.name


def unfinished_part(folder: Path) -> Path:
    """Return the hidden folder in which a prepared folder's shards gather until it is finished."""
    return folder.with_name(f".{folder.name}.klaam")


def is_leased(folder: Path) -> bool:
    return any(map(locks.is_held, users_of(folder).glob("*")))


def unfinished_runs(folder: Path) -> list[Path]:
    """Return the runs that need an entry to resume."""
    runs = [Path(note.read_text("utf-8")) for note in runs_of(folder).glob("[!.]*")]
    return [run for run in runs if (run / RECORD_NAME).exists() and not (run / RESULTS_NAME).exists()]


@contextmanager
def checking_use(folder: Path) -> Iterator[bool]:
    """Yield whether any process uses an entry. None can begin to inside the block."""
    with _guard(folder):
        yield is_leased(folder)


def compute_once(file: Path, write: Callable[[Path], object]) -> None:
    """Have `write` fill a cached file, unless an earlier or concurrent process has, and it is intact."""
    if is_intact(file):
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    with locks.holding(file.with_suffix(".lock")):
        if not is_intact(file):
            with atomic_write(file) as draft:
                write(draft)
            seal(file)


def seal(file: Path) -> None:
    """Store a cached file's checksum beside it."""
    write_text(file.with_suffix(_CHECKSUM_SUFFIX), checksum_file(file))


def is_sealed(file: Path) -> bool:
    return file.with_suffix(_CHECKSUM_SUFFIX).exists()


def is_intact(file: Path) -> bool:
    """Tell whether a cached file exists, and is as it was when it was sealed."""
    try:
        return file.with_suffix(_CHECKSUM_SUFFIX).read_bytes() == checksum_file(file).encode()
    except OSError:
        return False


def remembered_digest(file: Path, folder: Path) -> str:
    """Return `digest_file`, which is kept in the cache's `folder` until the file changes."""
    note = folder / f"digest-{digest_value([str(file.resolve()), file_state(file)])[:32]}.txt"
    compute_once(note, lambda draft: draft.write_text(digest_file(file)))
    return note.read_text()


@contextmanager
def _guard(folder: Path) -> Iterator[None]:
    users_of(folder).parent.mkdir(parents=True, exist_ok=True)
    with locks.holding(users_of(folder).parent / ".lock"):
        yield
