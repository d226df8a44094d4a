"""Download what is needed of a Hub dataset: nothing if its columns are wrong, and for max_hours a sample."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath

from huggingface_hub import constants

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.audio_index import audio_in
from klaam_pipeline.corpora.formats import parquet
from klaam_pipeline.corpora.hub_datasets import Snapshot, is_tar
from klaam_pipeline.corpora.parsing.arrow_layout import find_layout
from klaam_pipeline.corpora.registry import check_rows
from klaam_pipeline.corpora.shard_files import (
    REQUEST_BYTES,
    DamagedShardError,
    count_row_groups,
    open_parquet,
)
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.prepare import max_hours
from klaam_pipeline.segment import Segment
from klaam_pipeline.storage.atomic import atomic_write

logger = logging.getLogger(__name__)

_SAMPLES_FOLDER = "klaam_pipeline/row-groups-1"  # the number is the format's version


def download(snapshot: Snapshot, options: CorpusOptions, split: str | None, *, needs_text: bool) -> Source:
    """Fetch the transcripts of one split or of all, and any shards that hold them with their audio."""
    split_of_file = snapshot.listing.files_of(split)
    shards = [name for name in split_of_file if name.lower().endswith(parquet.SUFFIXES)]
    options, holds_audio = _check_columns(snapshot, shards[:1], options, needs_text=needs_text)
    training = [name for name, ours in split_of_file.items() if ours == "train"]
    if not options.max_hours:
        return snapshot.source(split_of_file, options)
    sampled = [name for name in training if (holds_audio and name in shards) or is_tar(name)]
    kept = {name: ours for name, ours in split_of_file.items() if name not in sampled}
    if not (holds_audio and sampled):
        return snapshot.source(
            kept | dict.fromkeys(_sample_tars(snapshot, sampled, options), "train"), options
        )
    files = _sample_row_groups(snapshot, sampled, options)
    return snapshot.source(kept, options).with_samples(_own_folder(snapshot), files)


def _check_columns(
    snapshot: Snapshot, names: list[str], options: CorpusOptions, *, needs_text: bool
) -> tuple[CorpusOptions, bool]:
    """Read a shard's footer. Return the options with any labels that it implies, and whether it has audio."""
    for shard in map(snapshot.nearest_shard, names):
        with suppress(DamagedShardError), open_parquet(shard, _own_folder(snapshot)) as (opened, _):
            if not (needs_text or options.label_column):
                options = replace(options, label_column=parquet.label_column_in(opened, options))
            layout = find_layout(Path(str(shard)), opened.schema_arrow, options)
            return options, parquet.embeds_audio(opened, layout.audio_column)
    return options, bool(names)  # reading a damaged shard reports it


def _own_folder(snapshot: Snapshot) -> Path:
    """Return the folder of a dataset's footers and row groups. The Hub's own cache is for whole files."""
    name = f"{snapshot.listing.repo_id.replace('/', '--')}-{snapshot.listing.data_key[:16]}"
    return Path(constants.HF_ASSETS_CACHE, _SAMPLES_FOLDER, name).absolute()


def _sample_tars(snapshot: Snapshot, names: list[str], options: CorpusOptions) -> list[str]:
    def fetch(name: str) -> tuple[str, float]:
        file = snapshot.folder / name
        snapshot.fetch([file])
        return name, sum(seconds for _, seconds in max_hours.file_lengths(list(audio_in(file))))

    return list(
        max_hours.take_hours(map(fetch, sorted(names, key=max_hours.sample_order)), options.max_hours or 0)
    )


def _sample_row_groups(snapshot: Snapshot, names: list[str], options: CorpusOptions) -> list[Path]:
    """Copy row groups to files of their own until they hold `max_hours`, and return those in order."""
    folder = _own_folder(snapshot)
    snapshot.folder.mkdir(parents=True, exist_ok=True)
    shards = {name: snapshot.nearest_shard(name) for name in names}

    def fetch(place: tuple[str, int]) -> tuple[Path | None, float]:
        name, group = place
        file = folder / PurePosixPath(name).with_suffix(f".group{group}.parquet")
        try:
            if not file.exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                with (
                    open_parquet(shards[name], folder, REQUEST_BYTES) as (opened, _),
                    atomic_write(file) as draft,
                ):
                    parquet.write_row_group(opened, group, name, draft)
        except DamagedShardError as error:
            logger.warning("%s: %s. The sample is taken from the other rows", shards[name], error)
            return None, 0.0
        source = Source(snapshot.folder, options).with_samples(folder, [file])
        segments = (row for row in check_rows(source, parquet.read(source)) if isinstance(row, Segment))
        return file, max_hours.count_segment_seconds(
            segment for segment in segments if segment.split == "train"
        )

    sizes = {name: shard.size for name, shard in shards.items()}
    order = max_hours.order_row_groups(sizes, lambda name: count_row_groups(shards[name], folder))
    return list(
        filter(None, max_hours.fetch_hours(order, fetch, options.max_hours or 0, "Downloading a sample"))
    )
