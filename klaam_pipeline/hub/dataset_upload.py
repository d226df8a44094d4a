"""Uploading a prepared folder to the Hub as Parquet shards."""

import json
import logging
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Audio, Dataset, Features
from huggingface_hub import CommitOperationAdd

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.corpora.formats.parquet import (
    LIGHT_COLUMNS_KEY,
    PUSHED_KEY,
    PUSHED_VERSION,
    UNHEARD_KEY,
    encode_light_columns,
)
from klaam_pipeline.corpora.parsing.arrow_columns import scalar_names
from klaam_pipeline.corpora.parsing.columns import holds_transcripts
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.errors import InputError
from klaam_pipeline.hub import privacy
from klaam_pipeline.hub.cards import CARD_NAME, EarlierCard, dataset_card
from klaam_pipeline.hub.repository import Repository
from klaam_pipeline.prepare import prepared_folder, unheard
from klaam_pipeline.segment import BEFORE_COLUMN, DROPPED_COLUMN
from klaam_pipeline.storage.fingerprints import checksum_file, digest_value

logger = logging.getLogger(__name__)

SHARD_BYTES = 500 * 2**20
SHARDS_PER_COMMIT = 50  # the Hub allows only so many commits an hour
ROW_GROUP_CLIPS = 100  # the viewer reads a whole group for each page
_SHARD_NAME = re.compile(r"data/(train|dev|test)-\d{5}-of-\d{5}-[0-9a-f]{16}\.parquet")
_ANY_SHARD_NAME = re.compile(r"data/(\w+)-\d{5}-of-\d{5}[^/]*\.parquet")  # as push_to_hub names them too
_CONFIG_NAME = "default"


@dataclass(frozen=True, kw_only=True)
class UploadShard:
    """The clips of one Parquet file in the repository."""

    name: str
    split: str
    clips: Dataset
    estimated_bytes: int


class DatasetUpload:
    """The shards and the card of a prepared folder. A shard is written only when it is sent."""

    def __init__(self, folder: Path, license: str | None) -> None:
        self._manifest = prepared_folder.read_manifest(folder)
        self._license = license
        self._edits = sorted(map(checksum_file, prepared_folder.edited_files(folder)))
        self._rejections = prepared_folder.read_rejections(folder)
        splits = prepared_folder.load(folder)
        clips = pa.concat_tables([clips.data.table for clips in splits.values()])
        self._path_columns = privacy.columns_with_paths(clips)
        self._clips = privacy.clips_without_paths(clips, self._path_columns)
        if self._path_columns:
            logger.info("Local paths are cut to their last name in: %s", ", ".join(self._path_columns))
        self.shards = [shard for split, clips in splits.items() for shard in self._plan_shards(split, clips)]
        self.card = self._make_card(EarlierCard("", ""), set())

    def describe_public(self) -> str:
        return f"These columns will be public: {', '.join(self._clips.column_names)}"

    @property
    def sizes(self) -> dict[str, int]:
        """The approximate bytes of each file but the card."""
        return {shard.name: shard.estimated_bytes for shard in self.shards}

    def send(self, destination: Repository) -> None:
        """Send the shards that are not there yet. An earlier version stays whole until the last commit."""
        remote_files = destination.files()
        if destination.public:
            logger.warning("%s", self.describe_public())
        earlier_card = EarlierCard(destination.read_text(CARD_NAME), destination.repo_id)
        card_file = {CARD_NAME: self._make_card(earlier_card, remote_files).encode()}
        first_card = {} if CARD_NAME in remote_files else card_file
        missing = [shard for shard in self.shards if shard.name not in remote_files]
        uploaded: list[CommitOperationAdd] = []
        for number, shard in enumerate(missing, start=1):
            if len(uploaded) == SHARDS_PER_COMMIT:
                destination.commit(f"Add {len(uploaded)} shards", first_card, uploaded=uploaded)
                uploaded = []
            logger.info("Sending %s (%d of %d)", shard.name, number, len(missing))
            try:
                uploaded.append(self._upload(shard, destination))
            except (InputError, KeyboardInterrupt):
                if uploaded:  # so that the next push need not send them again
                    with suppress(InputError):
                        destination.commit(f"Add {len(uploaded)} shards", first_card, uploaded=uploaded)
                raise
        ours = filter(None, map(_SHARD_NAME.fullmatch, remote_files - self.sizes.keys()))
        stale = sorted(match[0] for match in ours if match[1] in self._manifest.clips)
        destination.commit("Add the dataset", card_file, stale, uploaded)

    def _make_card(self, earlier: EarlierCard, remote_files: set[str]) -> str:
        listed = earlier.metadata.get("configs")
        configs = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
        config = next((config for config in configs if config.get("config_name") == _CONFIG_NAME), {})
        other_splits = {
            split: path
            for split, path in _files_by_split(
                config.get("data_files"), [] if configs else sorted(remote_files)
            ).items()
            if canonical_split(split) not in self._manifest.clips
        }
        # Every shard is named, so that an unfinished push fails to load and is not taken for the whole.
        pushed = _files_by_split(None, (shard.name for shard in self.shards))
        data_files = [{"split": split, "path": path} for split, path in (other_splits | pushed).items()]
        other_configs = [other for other in configs if other is not config]
        card = dataset_card(
            self._manifest,
            configs=[config | {"config_name": _CONFIG_NAME, "data_files": data_files}, *other_configs],
            other_splits=list(other_splits),
            clips=self._clips,
            rejections=self._rejections,
            license=self._license or earlier.license,
        )
        return earlier.updated(card, forced_keys=("configs", "license") if self._license else ("configs",))

    def _upload(self, shard: UploadShard, destination: Repository) -> CommitOperationAdd:
        with TemporaryDirectory() as scratch:
            file = Path(scratch, "shard.parquet")
            self.write_shard(shard, file)
            return destination.upload(shard.name, file)

    def _plan_shards(self, split: str, clips: Dataset) -> list[UploadShard]:
        count = min(math.ceil(clips.data.nbytes / SHARD_BYTES), len(clips))
        # The fingerprint tells a shard of this preparation from one of another.
        fingerprint = self._manifest.fingerprint[:16]
        # An earlier push may have sent these shards before they were edited, or with their paths.
        if self._edits or self._path_columns:
            fingerprint = digest_value([fingerprint, self._edits, self._path_columns])[:16]
        return [
            UploadShard(
                name=f"data/{split}-{index:05d}-of-{count:05d}-{fingerprint}.parquet",
                split=split,
                clips=clips.shard(count, index),
                estimated_bytes=clips.data.nbytes // count,
            )
            for index in range(count)
        ]

    def write_shard(self, shard: UploadShard, file: Path) -> None:
        # The shards record whether their audio is decoded, and the Hub's viewer plays only audio that is.
        schema = Features({**shard.clips.features, "audio": Audio(SAMPLE_RATE)}).arrow_schema
        settings: dict[str, Any] = {
            "format_version": PUSHED_VERSION,
            "min_seconds": self._manifest.min_seconds,
            "max_seconds": self._manifest.max_seconds,
        }
        is_first = shard.name == next(other.name for other in self.shards if other.split == shard.split)
        if shard.split != "train" and is_first and (rows := unheard.rows_of(self._rejections, [shard.split])):
            settings[UNHEARD_KEY] = privacy.without_paths(list(map(_without_dropped_text, rows)))
        light_tables = []
        with pq.ParquetWriter(file, schema, write_page_index=True) as writer:
            for table in shard.clips.with_format("arrow").iter(ROW_GROUP_CLIPS):
                shared = privacy.clips_without_paths(table, self._path_columns)
                rows = _with_audio_file_names(shared).cast(schema)
                writer.write_table(rows)
                light_tables.append(rows.select(scalar_names(schema)).replace_schema_metadata())
            light_columns = encode_light_columns(pa.concat_tables(light_tables))
            writer.add_key_value_metadata(
                {PUSHED_KEY: json.dumps(settings), LIGHT_COLUMNS_KEY: light_columns}
            )


def _without_dropped_text(row: dict[str, Any]) -> dict[str, Any]:
    """A clip may have been dropped because it is private, and a score needs only to count it."""
    if not row.get(DROPPED_COLUMN):
        return row
    return {
        name: cell for name, cell in row.items() if not (holds_transcripts(name) or name == BEFORE_COLUMN)
    }


def _files_by_split(data_files: Any, files: Iterable[str]) -> dict[str, Any]:
    """Return each split's files, as a card's `data_files` give them or else as their names do."""
    if isinstance(data_files, list) and all(isinstance(entry, dict) for entry in data_files):
        return {str(entry.get("split")): entry.get("path") for entry in data_files}
    if data_files:
        return data_files if isinstance(data_files, dict) else {"train": data_files}
    by_split: dict[str, list[str]] = {}
    for match in filter(None, map(_ANY_SHARD_NAME.fullmatch, files)):
        by_split.setdefault(match[1], []).append(match[0])
    return {split: sorted(names) for split, names in by_split.items()}


def _with_audio_file_names(table: pa.Table) -> pa.Table:
    """Name each clip's audio after its id, since the Hub's viewer takes the format from the name."""
    names = [re.sub(r"[^\w.-]", "_", clip_id) + ".flac" for clip_id in table["id"].to_pylist()]
    flac_bytes = table["audio"].combine_chunks().field("bytes")
    audio = pa.StructArray.from_arrays([flac_bytes, pa.array(names)], ["bytes", "path"])
    return table.set_column(table.schema.get_field_index("audio"), "audio", audio)
