"""Listing a Hub dataset's files by config and split, and downloading those that are needed."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path, PurePosixPath

from datasets import load_dataset_builder
from huggingface_hub import DatasetInfo, HfApi, RepoFile, constants, hf_hub_download, hf_hub_url
from huggingface_hub.file_download import repo_folder_name
from pydantic import TypeAdapter

from klaam_pipeline.audio.archives import TAR_SUFFIXES
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora import hub_errors
from klaam_pipeline.corpora.audio_index import is_audio
from klaam_pipeline.corpora.configs import choose_config, config_of
from klaam_pipeline.corpora.shard_files import Shard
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
# On the branch refs/convert/parquet. A split of over 10,000 files is divided into parts.
_CONVERTED_FILE = re.compile(r"[^/]+/(?:partial-|partial/)?(?P<split>[^/]+?)(?:-part\d+)?/\d{4}\.parquet")
_PARTIAL_FOLDER = re.compile(r"(?:^|/)(partial[-/][^/]+)/")
_COMMON_VOICE_TAR = re.compile(r"audio/(?P<language>[^/]+)/(?P<split>[^/]+)/[^/]+\.tar")
_STORED_FOLDER = "klaam_pipeline/listings-1"  # the number is the format's version
_THREADS = 8
_ADVICE = "set HF_HOME to a larger disk, take a part with max_hours, or train with --streaming"

_FilesBySplit = dict[str, list[str]]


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

    def describe_partial(self, names: Iterable[str]) -> list[str]:
        """Return a note if any of these files are of a split that the Hub converted only in part."""
        folders = sorted({match[1] for match in filter(None, map(_PARTIAL_FOLDER.search, names))})
        note = (
            f"The Hub converted only the first 5 GB of {', '.join(folders)}, so that is not the whole split"
        )
        return [note] if folders else []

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
    listing = _list_commit(repo_id, options)
    if options.config:
        return listing
    return replace(listing, files_by_split=_in_one_config(listing.files_by_split, None, repo_id))


def _list_commit(repo_id: str, options: CorpusOptions) -> Listing:
    revision = options.revision or constants.DEFAULT_REVISION
    stored_file = partial(_stored_file, repo_id, options.config)
    earlier = _read_stored(stored_file(revision))
    if earlier and (constants.HF_HUB_OFFLINE or _COMMIT.fullmatch(revision)):
        return earlier
    try:
        info = hub_errors.with_retries(partial(_dataset_info, repo_id, options.revision))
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


def _dataset_info(repo_id: str, revision: str | None) -> DatasetInfo:
    return HfApi().dataset_info(repo_id, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)


def _ask_hub(repo_id: str, config: str | None, commit: str) -> Listing:
    """List a dataset's files as `load_dataset` would find them, or else by its folders."""
    api = HfApi()
    tree = api.list_repo_tree(repo_id, recursive=True, revision=commit, repo_type="dataset")
    files = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
    by_folder = _converted_files(files) or _common_voice_files(files)
    if f"{PurePosixPath(repo_id).name}.py" in files and not by_folder:
        raise _common_voice_error(repo_id) or InputError(
            f"{repo_id}: needs a loading script, which is never run; set revision to refs/convert/parquet if "
            "the Hub has converted it, or else download its files and give their folder"
        )
    if _dataset_info(repo_id, commit).gated:  # anyone may list it
        api.auth_check(repo_id, repo_type="dataset")
    if by_folder:
        files_by_split = _in_one_config(by_folder, config, repo_id, are_alternatives=True)
    else:
        files_by_split = _files_of_builder(repo_id, config, commit, list(files))
    return Listing(
        repo_id=repo_id,
        commit=commit,
        sizes={name: file.size for name, file in files.items()},
        hashes={name: file.lfs.sha256 if file.lfs else file.blob_id for name, file in files.items()},
        files_by_split=files_by_split,
    )


def _files_of_builder(repo_id: str, config: str | None, commit: str, all_names: list[str]) -> _FilesBySplit:
    try:
        urls_by_split = load_dataset_builder(repo_id, config, revision=commit).config.data_files
    except ValueError:  # the card does not list this config, which may still be a folder
        if not config or config not in map(config_of, all_names):
            raise
        return _in_one_config(_files_of_builder(repo_id, None, commit, all_names), config, repo_id)
    files_by_split = {}
    for split, urls in urls_by_split.items():
        names = [url.split(f"@{commit}/", 1)[1] for url in urls]  # each is hf://datasets/<id>@<commit>/<path>
        files_by_split[str(split)] = _with_nemo_files(names, all_names)
    return files_by_split


def _converted_files(names: Collection[str]) -> _FilesBySplit:
    """Return the files of all configs, if they are laid out as the Hub converts a dataset, with no card."""
    matches = [_CONVERTED_FILE.fullmatch(name) for name in sorted(names) if not name.startswith(".")]
    files_by_split = defaultdict(list)
    for match in filter(None, matches):
        files_by_split[match["split"]].append(match[0])
    return dict(files_by_split) if all(matches) else {}


def _common_voice_files(names: Collection[str]) -> _FilesBySplit:
    """Return the tables and the tars of all languages, if it is a copy of Common Voice."""
    files_by_split: dict[str, set[str]] = defaultdict(set)
    for tar in filter(None, map(_COMMON_VOICE_TAR.fullmatch, names)):
        table = f"transcript/{tar['language']}/{tar['split']}.tsv"
        if table in names:
            files_by_split[tar["split"]] |= {table, tar[0]}
    return {split: sorted(files) for split, files in sorted(files_by_split.items())}


def _in_one_config(
    files_by_split: _FilesBySplit, config: str | None, repo_id: str, *, are_alternatives: bool = False
) -> _FilesBySplit:
    """Return the files of the folder that `choose_config` takes. Folders of loose audio are classes."""

    def own_config(name: str) -> str:
        is_converted = are_alternatives and _CONVERTED_FILE.fullmatch(name)
        return name.partition("/")[0] if is_converted else config_of(name)

    names = [name for names in files_by_split.values() for name in names if not is_audio(name)]
    chosen = choose_config(map(own_config, names), config, repo_id, are_alternatives=are_alternatives)
    if chosen is None:
        return files_by_split
    kept = {
        split: [name for name in own if own_config(name) == chosen] for split, own in files_by_split.items()
    }
    return {split: own for split, own in kept.items() if own}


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
    pieces = [name for name in all_names if PurePosixPath(name).parent.name == "sharded_manifests"]
    manifests = manifests or [name for name in pieces if PurePosixPath(name).parent.parent in folders]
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

    def shard(self, name: str) -> Shard:
        """Return a file as it is on the Hub, to be read in parts."""
        listing = self.listing
        return Shard(
            corpus=listing.repo_id,
            name=name,
            size=listing.sizes[name],
            version=listing.hashes[name],
            location=hf_hub_url(listing.repo_id, name, repo_type="dataset", revision=listing.commit),
        )

    def nearest_shard(self, name: str) -> Shard:
        """Return `shard`, or its copy if that has been downloaded."""
        file = self.folder / name
        return replace(self.shard(name), location=file, version=None) if file.exists() else self.shard(name)

    def source(self, split_of_file: dict[str, str], options: CorpusOptions) -> Source:
        """Fetch all that is needed to read these files' transcripts. Loose audio is left for `fetch`."""
        names = dict(split_of_file)
        loose_audio = [name for name in self.listing.sizes if is_audio(name)]
        if names and not (
            loose_audio or any(map(is_shard, names))
        ):  # the transcripts name audio that is in tars
            names |= {name: "" for name in self.listing.sizes if is_tar(name)}
        self.fetch(self.folder / name for name in names if not is_audio(name))
        listed = {self.folder / name: split for name, split in names.items()}
        remote_audio = [self.folder / name for name in loose_audio]
        return Source(self.folder, options, listed, remote_audio=remote_audio, fetch=self.fetch)

    def fetch(self, files: Iterable[Path]) -> None:
        """Download those of the folder's files that are missing, if the disk has room for them."""
        listing = self.listing
        missing = [file.relative_to(self.folder).as_posix() for file in set(files) if not file.exists()]
        new = [name for name in missing if not (self._cache / "blobs" / listing.hashes[name]).exists()]
        self.folder.mkdir(parents=True, exist_ok=True)
        needed = sum(listing.sizes[name] for name in new)
        disk_space.require(self.folder, needed, f"downloading {listing.repo_id}", _ADVICE)
        try:
            list(hub_errors.in_parallel(self._download, sorted(missing), _THREADS))
        except Exception as error:  # the client's errors share no base class
            raise hub_errors.download_error(listing.repo_id, error) from error

    def _download(self, name: str) -> None:
        listing = self.listing
        download = partial(
            hf_hub_download, listing.repo_id, name, repo_type="dataset", revision=listing.commit
        )
        hub_errors.with_retries(download)


def is_shard(name: str) -> bool:
    """Tell whether a file may hold the audio of many clips."""
    return is_tar(name) or name.lower().endswith(".parquet")
