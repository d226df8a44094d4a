"""Downloading a Hub dataset's files. They are read where the Hub's client caches them."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from huggingface_hub import constants, hf_hub_download
from huggingface_hub.file_download import repo_folder_name

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora import hub_errors
from klaam_pipeline.corpora.audio_index import is_audio
from klaam_pipeline.corpora.hub_listing import Listing, is_tar
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.storage import disk_space

_THREADS = 8
_ADVICE = "set HF_HOME to a larger disk, take a part with max_hours, or train with --streaming"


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
