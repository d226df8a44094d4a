"""A prepared folder as Parquet shards on the Hub."""

import json
import logging
import math
import re
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Audio, Dataset, Features

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.clips import prepared_folder
from klaam_pipeline.corpora.formats.parquet import PUSHED_KEY, PUSHED_VERSION
from klaam_pipeline.hub.cards import dataset_card
from klaam_pipeline.hub.repository import Repository

logger = logging.getLogger(__name__)

SHARD_BYTES = 500 * 2**20
ROW_GROUP_CLIPS = 100  # the viewer reads a whole group for each page
# Whether audio is decoded is stored with the shards, and the viewer plays only audio that is.
_SHARD_NAME = re.compile(r"data/(train|dev|test)-\d{5}-of-\d{5}-[0-9a-f]{16}\.parquet")


@dataclass(frozen=True)
class Shard:
    name: str
    split: str
    clips: Dataset
    bytes: int  # about


class DatasetUpload:
    def __init__(self, folder: Path, license: str | None) -> None:
        self._manifest, splits = prepared_folder.read_manifest(folder), prepared_folder.load(folder)
        self.shards = [shard for split, clips in splits.items() for shard in self._divide(split, clips)]
        names = {split: [shard.name for shard in self.shards if shard.split == split] for split in splits}
        seconds = [length for clips in splits.values() for length in clips["seconds"][:]]
        self.card = dataset_card(
            self._manifest, names, seconds, prepared_folder.read_rejections(folder), license
        )

    @property
    def sizes(self) -> dict[str, int]:
        return {shard.name: shard.bytes for shard in self.shards}

    def send(self, destination: Repository) -> None:
        """A commit for each shard that is not there yet. An earlier version stays whole until the last."""
        present, card = destination.files(), {"README.md": self.card.encode()}
        if "README.md" not in present:
            destination.commit("Add the dataset card", card)
        missing = [shard for shard in self.shards if shard.name not in present]
        for number, shard in enumerate(missing, start=1):
            logger.info("Sending %s (%d of %d)", shard.name, number, len(missing))
            with TemporaryDirectory() as scratch:
                self._write(shard, file := Path(scratch, "shard.parquet"))
                destination.commit(f"Add {shard.name}", {shard.name: file})
        stale = sorted(name for name in present - self.sizes.keys() if _SHARD_NAME.fullmatch(name))
        if stale or "README.md" in present:
            destination.commit("Update the dataset card", card, stale)

    def _divide(self, split: str, clips: Dataset) -> list[Shard]:
        count = min(math.ceil(clips.data.nbytes / SHARD_BYTES), len(clips))
        # The fingerprint tells a shard of this preparation from one of another.
        names = [
            f"data/{split}-{n:05d}-of-{count:05d}-{self._manifest.fingerprint[:16]}.parquet"
            for n in range(count)
        ]
        return [
            Shard(name, split, clips.shard(count, n), clips.data.nbytes // count)
            for n, name in enumerate(names)
        ]

    def _write(self, shard: Shard, file: Path) -> None:
        schema = Features({**shard.clips.features, "audio": Audio(SAMPLE_RATE)}).arrow_schema
        with pq.ParquetWriter(file, schema, write_page_index=True) as writer:
            for table in shard.clips.with_format("arrow").iter(ROW_GROUP_CLIPS):
                # The viewer takes the audio's type from this name.
                names = [re.sub(r"[^\w.-]", "_", id) + ".flac" for id in table["id"].to_pylist()]
                audio = pa.StructArray.from_arrays(
                    [table["audio"].combine_chunks().field("bytes"), pa.array(names)], ["bytes", "path"]
                )
                writer.write_table(
                    table.set_column(schema.get_field_index("audio"), "audio", audio).cast(schema)
                )
            bounds = {"min_seconds": self._manifest.min_seconds, "max_seconds": self._manifest.max_seconds}
            writer.add_key_value_metadata(
                {PUSHED_KEY: json.dumps({"format_version": PUSHED_VERSION, **bounds})}
            )
