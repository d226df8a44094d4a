"""Uploading a prepared folder to the Hub as Parquet shards."""

import json
import logging
import math
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Audio, Dataset, Features
from huggingface_hub import CommitOperationAdd

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.clips import prepared_folder
from klaam_pipeline.corpora.formats.parquet import PUSHED_KEY, PUSHED_VERSION
from klaam_pipeline.errors import InputError
from klaam_pipeline.hub.cards import CARD_NAME, dataset_card
from klaam_pipeline.hub.repository import Repository

logger = logging.getLogger(__name__)

SHARD_BYTES = 500 * 2**20
SHARDS_PER_COMMIT = 50  # the Hub allows only so many commits an hour
ROW_GROUP_CLIPS = 100  # the viewer reads a whole group for each page
_SHARD_NAME = re.compile(r"data/(train|dev|test)-\d{5}-of-\d{5}-[0-9a-f]{16}\.parquet")


@dataclass(frozen=True, kw_only=True)
class Shard:
    """The clips of one Parquet file in the repository."""

    name: str
    clips: Dataset
    estimated_bytes: int


class DatasetUpload:
    """The shards and the card of a prepared folder. A shard is written only when it is sent."""

    def __init__(self, folder: Path, license: str | None) -> None:
        self._manifest = prepared_folder.read_manifest(folder)
        self.shards: list[Shard] = []
        shard_names = {}
        tables = []
        for split, clips in prepared_folder.load(folder).items():
            split_shards = self._plan_shards(split, clips)
            self.shards += split_shards
            shard_names[split] = [shard.name for shard in split_shards]
            tables.append(clips.data.table)
        rejections = prepared_folder.read_rejections(folder)
        self.card = dataset_card(
            self._manifest,
            shards=shard_names,
            clips=pa.concat_tables(tables),
            rejections=rejections,
            license=license,
        )

    @property
    def sizes(self) -> dict[str, int]:
        """The approximate bytes of each file but the card."""
        return {shard.name: shard.estimated_bytes for shard in self.shards}

    def send(self, destination: Repository) -> None:
        """Send the shards that are not there yet. An earlier version stays whole until the last commit."""
        remote_files = destination.files()
        card_file = {CARD_NAME: self.card.encode()}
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
        stale = sorted(name for name in remote_files - self.sizes.keys() if _SHARD_NAME.fullmatch(name))
        destination.commit("Add the dataset", card_file, stale, uploaded)

    def _upload(self, shard: Shard, destination: Repository) -> CommitOperationAdd:
        with TemporaryDirectory() as scratch:
            file = Path(scratch, "shard.parquet")
            self.write_shard(shard, file)
            return destination.upload(shard.name, file)

    def _plan_shards(self, split: str, clips: Dataset) -> list[Shard]:
        count = min(math.ceil(clips.data.nbytes / SHARD_BYTES), len(clips))
        # The fingerprint tells a shard of this preparation from one of another.
        fingerprint = self._manifest.fingerprint[:16]
        return [
            Shard(
                name=f"data/{split}-{index:05d}-of-{count:05d}-{fingerprint}.parquet",
                clips=clips.shard(count, index),
                estimated_bytes=clips.data.nbytes // count,
            )
            for index in range(count)
        ]

    def write_shard(self, shard: Shard, file: Path) -> None:
        # The shards record whether their audio is decoded, and the Hub's viewer plays only audio that is.
        schema = Features({**shard.clips.features, "audio": Audio(SAMPLE_RATE)}).arrow_schema
        settings = {
            "format_version": PUSHED_VERSION,
            "min_seconds": self._manifest.min_seconds,
            "max_seconds": self._manifest.max_seconds,
        }
        with pq.ParquetWriter(file, schema, write_page_index=True) as writer:
            for table in shard.clips.with_format("arrow").iter(ROW_GROUP_CLIPS):
                writer.write_table(_with_audio_file_names(table).cast(schema))
            writer.add_key_value_metadata({PUSHED_KEY: json.dumps(settings)})


def _with_audio_file_names(table: pa.Table) -> pa.Table:
    """Name each clip's audio after its id, since the Hub's viewer takes the format from the name."""
    names = [re.sub(r"[^\w.-]", "_", clip_id) + ".flac" for clip_id in table["id"].to_pylist()]
    flac_bytes = table["audio"].combine_chunks().field("bytes")
    audio = pa.StructArray.from_arrays([flac_bytes, pa.array(names)], ["bytes", "path"])
    return table.set_column(table.schema.get_field_index("audio"), "audio", audio)
