"""Downloading a Hub dataset as a corpus. Its files are read where the Hub's client caches them."""

import glob
import os
import re
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple

from datasets import load_dataset_builder
from huggingface_hub import HfApi, snapshot_download
from huggingface_hub.errors import HfHubHTTPError

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.errors import HubUnreachableError, InputError

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_MAX_CAUSE_LENGTH = 300  # characters


class _Listing(NamedTuple):
    """A dataset's latest commit, and the files of each of its splits."""

    revision: str
    files_by_split: dict[str, list[str]]


def is_hub_id(location: str | os.PathLike[str]) -> bool:
    """Tell whether it is `owner/name`, with no local folder `owner`: a mistyped path is not looked up."""
    if not isinstance(location, str) or not HUB_ID.fullmatch(location):
        return False
    return not Path(location).parent.exists()


def hub_splits(repo_id: str, config: str | None) -> list[str]:
    """Return which of train, dev and test a Hub dataset has, without downloading it."""
    names = _list_files(repo_id, config).files_by_split
    return list(filter(None, map(canonical_split, names)))


def download(repo_id: str, options: CorpusOptions, split: str | None) -> Source:
    """Download one split, by the Hub's name for it or by ours, or else all of train, dev and test."""
    revision, files_by_split = _list_files(repo_id, options.config)
    hub_names = _matching_splits(list(files_by_split), split)
    if not hub_names:
        raise InputError(
            f"{repo_id}: has no {split or 'train'} split; set split to one of {', '.join(files_by_split)}"
        )
    split_of_file = {
        file: canonical_split(name) or "train" for name in hub_names for file in files_by_split[name]
    }
    patterns = [glob.escape(file) for file in split_of_file]
    try:
        folder = Path(
            snapshot_download(repo_id, repo_type="dataset", revision=revision, allow_patterns=patterns)
        )
    except Exception as error:  # the client's errors share no base class
        raise _download_error(repo_id, error) from error
    return Source(folder, options, {folder / file: name for file, name in split_of_file.items()})


def _matching_splits(hub_names: list[str], split: str | None) -> list[str]:
    if split is None:
        return hub_names if len(hub_names) == 1 else [name for name in hub_names if canonical_split(name)]
    if split in hub_names:
        return [split]
    return [name for name in hub_names if canonical_split(name) == split]


def _list_files(repo_id: str, config: str | None) -> _Listing:
    """List a dataset's files as `load_dataset` would find them."""
    try:
        revision = HfApi().dataset_info(repo_id).sha or "main"
        urls_by_split = load_dataset_builder(repo_id, config, revision=revision).config.data_files
        files_by_split = {}
        for split, urls in urls_by_split.items():
            # Each is hf://datasets/<id>@<commit>/<path>.
            files_by_split[str(split)] = [url.split(f"@{revision}/", 1)[1] for url in urls]
    except Exception as error:  # the clients' errors share no base class
        raise _download_error(repo_id, error) from error
    return _Listing(revision, files_by_split)


def _download_error(repo_id: str, error: Exception) -> InputError:
    cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH]
    if _is_outage(error):
        return HubUnreachableError(
            f"{repo_id}: folder not found, and the Hub cannot be reached ({cause}); check the path, or else "
            "the connection, HF_ENDPOINT and HF_HUB_OFFLINE, and try again"
        )
    return InputError(
        f"{repo_id}: folder not found, and it cannot be loaded from the Hub ({cause}); check the path "
        "or id and its config, and for a private or gated dataset run `hf auth login`"
    )


def _is_outage(error: BaseException | None) -> bool:
    """Tell whether an error, or one that caused it, is a failed connection or a server that is overloaded."""
    while error is not None:
        if isinstance(error, HfHubHTTPError):
            status = error.response.status_code
            return status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR
        # By name, since huggingface_hub is built on httpx or on httpx2, depending on its release.
        is_transport_error = any(base.__name__ == "TransportError" for base in type(error).__mro__)
        if is_transport_error or isinstance(error, ConnectionError | TimeoutError):
            return True
        error = error.__cause__
    return False
