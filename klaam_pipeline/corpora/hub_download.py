"""A dataset on the Hub as a corpus on disk. Its files are read where the Hub's client caches them."""

import os
import re
from pathlib import Path

from datasets import load_dataset_builder
from huggingface_hub import HfApi, snapshot_download

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.errors import InputError

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def is_hub_id(location: str | os.PathLike[str]) -> bool:
    """`owner/name`, unless `owner` is a folder here: a mistyped path is not looked up on the Hub."""
    return (
        isinstance(location, str) and bool(HUB_ID.fullmatch(location)) and not Path(location).parent.exists()
    )


def hub_splits(repo_id: str, config: str | None) -> list[str]:
    return list(filter(None, map(canonical_split, _data_files(repo_id, config)[1])))


def download(repo_id: str, options: CorpusOptions, split: str | None) -> Source:
    """`split` is the Hub's name for a split, or ours. Without it, all that are train, dev or test by name."""
    revision, by_split = _data_files(repo_id, options.config)
    wanted = [
        name
        for name in by_split
        if split in (None, canonical_split(name)) and (canonical_split(name) or len(by_split) == 1)
    ]
    wanted = [split] if split in by_split else wanted
    if not wanted:
        raise InputError(
            f"{repo_id}: has no {split or 'train'} split; set split to one of {', '.join(by_split)}"
        )
    files = {file: canonical_split(name) or "train" for name in wanted for file in by_split[name]}
    patterns = [re.sub(r"([*?[])", r"[\1]", file) for file in files]
    try:
        folder = Path(
            snapshot_download(repo_id, repo_type="dataset", revision=revision, allow_patterns=patterns)
        )
    except Exception as error:
        raise _unreachable(repo_id, error) from error
    return Source(folder, options, {folder / file: name for file, name in files.items()})


def _data_files(repo_id: str, config: str | None) -> tuple[str, dict[str, list[str]]]:
    """The dataset's latest commit, and each split's files, as `load_dataset` would find them."""
    try:
        revision = HfApi().dataset_info(repo_id).sha or "main"
        urls = load_dataset_builder(repo_id, config, revision=revision).config.data_files
        # Each is hf://datasets/<id>@<commit>/<path>.
        return revision, {
            str(split): [url.split(f"@{revision}/", 1)[1] for url in own] for split, own in urls.items()
        }
    except Exception as error:  # the clients' errors share no base class
        raise _unreachable(repo_id, error) from error


def _unreachable(repo_id: str, error: Exception) -> InputError:
    cause = " ".join(str(error).split())[:300]
    return InputError(
        f"{repo_id}: is no folder here, and cannot be loaded from the Hub ({cause}); check the path "
        "or id and its config, and for a private or gated dataset run `hf auth login`"
    )
