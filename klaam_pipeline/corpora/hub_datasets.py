"""Listing a Hub dataset's files by config and split, and downloading those that are needed."""

import logging
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from datasets import load_dataset_builder
from huggingface_hub import HfApi, RepoFile, constants, hf_hub_download
from huggingface_hub.file_download import repo_folder_name
from pydantic import TypeAdapter

from klaam_pipeline.audio.archives import TAR_SUFFIXES
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora import hub_errors
from klaam_pipeline.corpora.audio_index import is_audio
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.errors import InputError
from klaam_pipeline.storage import disk_space
from klaam_pipeline.storage.atomic import write_json
from klaam_pipeline.storage.fingerprints import digest_value

logger = logging.getLogger(__name__)

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = (
    ".csv", ".tsv", ".txt", ".json", ".jsonl", ".gz", ".parquet", ".arrow", ".xlsx", ".zip", ".srt", ".vtt",
    ".stm", ".ctm", ".eaf", ".trs", ".textgrid", ".xml", ".scp", ".wav", ".mp3", ".flac", *TAR_SUFFIXES,
)  # fmt: skip
_COMMIT = re.compile("[0-9a-f]{40}")
_NEMO_MANIFEST = re.compile(r".*manifest.*\.jsonl?")
_STORED_FOLDER = "klaam_pipeline/listings-1"  # the number is the format's version
_THREADS = 8
_ADVICE = "set HF_HOME to a larger disk, take a part with max_hours, or train with --streaming"


@dataclass(frozen=True)
class Listing:
    """One config of a dataset, at one commit."""

    repo_id: str
    commit: str
    sizes: dict[str, int]  # of every file in the repository, in bytes
    hashes: dict[str, str]
    files_by_split: dict[str, list[str]]  # by the Hub's name for the split

    @property
    def splits(self) -> list[str]:
        """Those of train, dev and test that it has."""
        return list(filter(None, map(canonical_split, self.files_by_split)))

    def files_of(self, split: str | None) -> dict[str, str]:
        """Return each file's split: of one split, by the Hub's name for it or by ours, or else of all."""
        names = list(self.files_by_split)
        if split is None:
            chosen = names if len(names) == 1 else [name for name in names if canonical_split(name)]
        elif split in names:
            chosen = [split]
        else:
            chosen = [name for name in names if canonical_split(name) == (canonical_split(split) or split)]
        if not chosen:
            raise InputError(
                f"{self.repo_id}: has no {split or 'train'} split; set split to one of {', '.join(names)}"
            )
        return {
            file: canonical_split(name) or "train" for name in chosen for file in self.files_by_split[name]
        }

    @property
    def data_key(self) -> str:
        """A hash of the splits and of every file's content, but for the dataset card's."""
        hashes = {name: value for name, value in self.hashes.items() if name != constants.REPOCARD_NAME}
        return digest_value([self.files_by_split, hashes])


def is_hub_id(location: str | os.PathLike[str]) -> bool:
    """Tell whether it is `owner/name`, and not the name of a file, or a path in a local folder `owner`."""
    if not isinstance(location, str) or not HUB_ID.fullmatch(location):
        return False
    return not (location.lower().endswith(_FILE_SUFFIXES) or Path(location).parent.exists())


def is_tar(name: str) -> bool:
    return name.lower().endswith(TAR_SUFFIXES)


def list_dataset(repo_id: str, options: CorpusOptions) -> Listing:
    """Return the files of the options' config and revision. A commit that was listed needs no network."""
    revision = options.revision or constants.DEFAULT_REVISION
    stored_file = partial(_stored_file, repo_id, options.config)
    earlier = _read_stored(stored_file(revision))
    if earlier and (constants.HF_HUB_OFFLINE or _COMMIT.fullmatch(revision)):
        return earlier
    try:
        info = hub_errors.with_retries(partial(HfApi().dataset_info, repo_id, revision=options.revision))
        commit = info.sha or revision
        listing = _read_stored(stored_file(commit))
        listing = listing or hub_errors.with_retries(partial(_ask_hub, repo_id, options.config, commit))
    except InputError:
        raise
    except Exception as error:  # the clients' errors share no base class
        if earlier and hub_errors.is_outage(error):
            logger.warning("%s: the Hub cannot be reached; using its commit %s", repo_id, earlier.commit)
            return earlier
        raise _common_voice_error(repo_id) or hub_errors.download_error(repo_id, error) from error
    if listing != earlier:
        with suppress(OSError):  # the cache may be only for reading
            for file in {stored_file(commit), stored_file(revision)}:
                file.parent.mkdir(parents=True, exist_ok=True)
                write_json(file, asdict(listing))
    return listing


def _ask_hub(repo_id: str, config: str | None, commit: str) -> Listing:
    """List a dataset's files as `load_dataset` would find them."""
    api = HfApi()
    tree = api.list_repo_tree(repo_id, recursive=True, revision=commit, repo_type="dataset")
    files = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
    if f"{PurePosixPath(repo_id).name}.py" in files:
        raise _common_voice_error(repo_id) or InputError(
            f"{repo_id}: needs a loading script, which is never run; set revision to refs/convert/parquet if "
            "the Hub has converted it, or else download its files and give their folder"
        )
    if api.dataset_info(repo_id, revision=commit).gated:  # anyone may list it
        api.auth_check(repo_id, repo_type="dataset")
    urls_by_split = load_dataset_builder(repo_id, config, revision=commit).config.data_files
    files_by_split = {}
    for split, urls in urls_by_split.items():
        names = [url.split(f"@{commit}/", 1)[1] for url in urls]  # each is hf://datasets/<id>@<commit>/<path>
        files_by_split[str(split)] = _with_nemo_files(names, list(files))
    return Listing(
        repo_id=repo_id,
        commit=commit,
        sizes={name: file.size for name, file in files.items()},
        hashes={name: file.lfs.sha256 if file.lfs else file.blob_id for name, file in files.items()},
        files_by_split=files_by_split,
    )


def _with_nemo_files(names: list[str], all_names: list[str]) -> list[str]:
    """Return a split's files, with both the tars and the manifests of a tarred NeMo corpus.

    datasets takes only the commonest kind of file.
    """
    if any(map(is_audio, all_names)):
        return names
    folders = {PurePosixPath(name).parent for name in names}
    folders = {folder.parent if folder.name == "sharded_manifests" else folder for folder in folders}
    beside = [name for name in all_names if PurePosixPath(name).parent in folders]
    manifests = [name for name in beside if _NEMO_MANIFEST.fullmatch(PurePosixPath(name).name)]
    tars = [name for name in beside if is_tar(name)]
    if not (manifests and tars):
        return names
    listed_manifests = [name for name in names if name in manifests]
    listed_tars = [name for name in names if name in tars]
    return (listed_manifests or manifests) + (listed_tars or tars)


def _common_voice_error(repo_id: str) -> InputError | None:
    if not repo_id.startswith("mozilla-foundation/common_voice"):
        return None
    return InputError(
        f"{repo_id}: Common Voice has moved from the Hub to the Mozilla Data Collective; download it there, "
        "and give its folder"
    )


def _stored_file(repo_id: str, config: str | None, revision: str) -> Path:
    key = digest_value([repo_id, config, revision])
    return Path(constants.HF_ASSETS_CACHE, _STORED_FOLDER, f"{key[:32]}.json")


def _read_stored(file: Path) -> Listing | None:
    try:
        return TypeAdapter(Listing).validate_json(file.read_bytes())
    except (OSError, ValueError):  # the Hub is asked again
        return None


class Snapshot:
    """The folder of a dataset's commit, which holds those of its files that have been fetched."""

    def __init__(self, listing: Listing) -> None:
        self.listing = listing
        self._cache = Path(
            constants.HF_HUB_CACHE, repo_folder_name(repo_id=listing.repo_id, repo_type="dataset")
        )
        self.folder = (self._cache / "snapshots" / listing.commit).absolute()

    def source(self, split_of_file: dict[str, str], options: CorpusOptions) -> Source:
        """Fetch all that is needed to read these files' transcripts. Loose audio is left for `fetch`."""
        names = dict(split_of_file)
        loose_audio = [name for name in self.listing.sizes if is_audio(name)]
        if not (loose_audio or any(map(is_shard, names))):  # the transcripts name audio that is in tars
            names |= {name: "" for name in self.listing.sizes if is_tar(name)}
        self.fetch(self.folder / name for name in names if not is_audio(name))
        listed = {self.folder / name: split for name, split in names.items()}
        return Source(self.folder, options, listed, remote_audio=[self.folder / name for name in loose_audio])

    def fetch(self, files: Iterable[Path]) -> None:
        """Download those of the folder's files that are missing, if the disk has room for them."""
        listing = self.listing
        missing = [file.relative_to(self.folder).as_posix() for file in set(files) if not file.exists()]
        new = [name for name in missing if not (self._cache / "blobs" / listing.hashes[name]).exists()]
        self.folder.mkdir(parents=True, exist_ok=True)
        needed = sum(listing.sizes[name] for name in new)
        disk_space.require(self.folder, needed, f"downloading {listing.repo_id}", _ADVICE)
        pool = ThreadPoolExecutor(_THREADS)
        try:
            list(pool.map(self._download, sorted(missing)))
        except Exception as error:  # the client's errors share no base class
            raise hub_errors.download_error(listing.repo_id, error) from error
        finally:
            pool.shutdown(cancel_futures=True)

    def _download(self, name: str) -> None:
        listing = self.listing
        download = partial(
            hf_hub_download, listing.repo_id, name, repo_type="dataset", revision=listing.commit
        )
        hub_errors.with_retries(download)


def is_shard(name: str) -> bool:
    """Tell whether a file may hold the audio of many clips."""
    return is_tar(name) or name.lower().endswith(".parquet")
