"""Finding the shards of a corpus, in a folder or on the Hub."""

import logging
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from klaam_pipeline.audio.archives import TAR_SUFFIXES
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.formats import jsonl, parquet
from klaam_pipeline.corpora.hub_datasets import Snapshot, is_shard, is_tar, list_dataset
from klaam_pipeline.corpora.named import common_voice
from klaam_pipeline.corpora.shard_files import Shard
from klaam_pipeline.corpora.source import Source, in_one_config
from klaam_pipeline.corpora.splits import canonical_split, find_other_splits
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare.corpus import no_such_split
from klaam_pipeline.storage.fingerprints import file_state

logger = logging.getLogger(__name__)

_DIGEST_THREADS = 8


class Layout(StrEnum):
    """How shards hold their clips."""

    PARQUET = "parquet"
    NEMO = "nemo"  # tars, and a manifest with the text and the lengths
    WEBDATASET = "webdataset"  # tars that hold the text too, or that have it in Common Voice's tables


@dataclass(frozen=True, kw_only=True)
class ShardSet:
    """The shards of the splits that are to be trained on."""

    layout: Layout
    shards: list[Shard]
    manifests: list[Path]  # NeMo's or Common Voice's, which are downloaded whole
    root: Path  # what the names are relative to; on the Hub, only the manifests are there
    splits: frozenset[str]


def digest_shards(shards: Iterable[Shard], folder: Path) -> list[str]:
    """Return the `digest` of each distinct shard, in the order of their names."""
    distinct = sorted(set(shards), key=lambda shard: shard.name)
    with ThreadPoolExecutor(_DIGEST_THREADS) as pool:
        return list(pool.map(lambda shard: shard.digest(folder), distinct))


def find_shards(location: Path | str, options: CorpusOptions, splits: Sequence[str]) -> ShardSet:
    """Return the shards of these splits of a folder, a file or a Hub dataset."""
    if isinstance(location, Path):
        return _find_on_disk(location, options, splits)
    snapshot = Snapshot(list_dataset(location, options))
    listing = snapshot.listing
    files = {name: ours for split in splits for name, ours in listing.files_of(split).items()}
    shards = list(map(snapshot.shard, sorted(filter(is_shard, files))))
    others = [snapshot.folder / name for name in files if not is_shard(name)]
    layout = _layout(location, [shard.name for shard in shards], others)
    manifests = [] if layout == Layout.PARQUET else others
    snapshot.fetch(manifests)
    for note in listing.describe_partial(files):
        logger.warning("%s: %s", location, note)
    return ShardSet(
        layout=layout,
        shards=shards,
        manifests=manifests,
        root=snapshot.folder,
        splits=frozenset(files.values()),
    )


def splits_on_disk(location: Path, options: CorpusOptions) -> list[str]:
    """Return the splits that a folder's file names stand for."""
    source = Source(location, options)
    shards, manifests = _list_on_disk(source)
    return list(dict.fromkeys(map(source.split_of, manifests or shards)))


def _find_on_disk(location: Path, options: CorpusOptions, splits: Sequence[str]) -> ShardSet:
    source = Source(location, options)
    files, manifests = _list_on_disk(source)
    layout = _layout(location, [file.name for file in files], manifests)
    wanted = frozenset(canonical_split(split) or split for split in splits)
    present = sorted(set(map(source.split_of, manifests or files)))
    for split in wanted.difference(present):
        raise no_such_split(location, split, present)
    if layout != Layout.NEMO:  # there the manifests say which tars are needed
        files = [file for file in files if source.split_of(file) in wanted]
    shards = [
        Shard(
            corpus=str(source.root),
            name=source.relative(file),
            size=file.stat().st_size,
            version=file_state(file),
            location=file,
        )
        for file in files
    ]
    manifests = [file for file in manifests if source.split_of(file) in wanted]
    return ShardSet(layout=layout, shards=shards, manifests=manifests, root=source.root, splits=wanted)


def _list_on_disk(source: Source) -> tuple[list[Path], list[Path]]:
    """Return the shards, and the manifests if they are NeMo's or Common Voice's."""
    format = source.options.format
    if format in (None, "parquet") and (files := parquet.find(source)):
        return _without_other_splits(files, source), []
    manifests = jsonl.find(source) if format != "webdataset" else []
    nearby = sorted(source.files_nearby()) if manifests else source.files
    tars = [file for file in nearby if file.name.lower().endswith(TAR_SUFFIXES)]
    if manifests:
        return tars, _without_other_splits(manifests, source)
    tables = common_voice.find(source) if format != "webdataset" else []
    return _without_other_splits(in_one_config(source, tars), source), _without_other_splits(tables, source)


def _without_other_splits(files: list[Path], source: Source) -> list[Path]:
    other_splits = find_other_splits(map(source.relative, files))
    return [file for file in files if source.relative(file) not in other_splits]


def _layout(location: object, names: Sequence[str], manifests: Sequence[Path]) -> Layout:
    if not names:
        raise InputError(
            f"{location}: has no Parquet or tar shards to stream; set streaming to false for it, or prepare "
            "and push it"
        )
    if not is_tar(names[0]):
        return Layout.PARQUET
    return Layout.NEMO if any(file.suffix.lower() != ".tsv" for file in manifests) else Layout.WEBDATASET
