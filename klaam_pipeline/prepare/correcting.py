"""Copy a prepared folder with its corrections applied. No clip is cut again for that."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from klaam_pipeline.audio.archives import map_arrow_file
from klaam_pipeline.corpora.corrections import Corrections, with_cells
from klaam_pipeline.corpora.splits import SPLITS
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare import prepared_folder, sound_prints
from klaam_pipeline.prepare.model_pass import ModelPass
from klaam_pipeline.prepare.prepared_folder import FINGERPRINTS_NAME, ORIGINS_SCHEMA, SAMPLE_ORDER_NAME
from klaam_pipeline.prepare.schema import SCORE_COLUMN, has_scores
from klaam_pipeline.segment import BEFORE_COLUMN, DROPPED_COLUMN, Origin, Reason, Rejection
from klaam_pipeline.storage import disk_space

_NOTE = "Corrections: "


def can_build_on(folder: Path, uncorrected_fingerprint: str, corrections: Corrections) -> bool:
    """Tell whether a folder holds these clips, and no correction that has since been withdrawn."""
    if not prepared_folder.is_prepared(folder):
        return False
    manifest = prepared_folder.read_manifest(folder)
    if uncorrected_fingerprint != (manifest.uncorrected_fingerprint or manifest.fingerprint):
        return False
    if prepared_folder.find_damage(folder) or prepared_folder.edited_files(folder):
        return False
    for rejection in prepared_folder.read_rejections(folder):
        if rejection.reason == Reason.DROPPED:
            (clip,) = rejection.rows
            correction = corrections.within(rejection.split).find(
                rejection.id, clip["text"], clip.get(BEFORE_COLUMN), clip["recording"]
            )
            if correction is None or correction.text:
                return False
    for split, clips in prepared_folder.load(folder).items():
        if BEFORE_COLUMN in clips.column_names:
            table = clips.data.table.select(["id", "text", BEFORE_COLUMN, "recording"])
            corrected = table.filter(table[BEFORE_COLUMN].is_valid()).to_pylist()
            if not all(corrections.within(split).find(*row.values()) for row in corrected):
                return False
    return True


def report(folder: Path, corrections: Corrections) -> None:
    """Name the corrections that a corrected folder does not hold."""
    splits = prepared_folder.load(folder)
    for split, clips in splits.items():
        corrections.within(split).apply(clips.data.table.drop_columns("audio"))
    corrections.count_rejected(prepared_folder.read_rejections(folder))
    corrections.report(list(splits))


def dropped_row(clip: dict[str, Any], split: str) -> dict[str, Any]:
    """Return what is kept of a dropped clip, so that a score can count it."""
    kept = {name: cell for name, cell in clip.items() if isinstance(cell, str | int | float | None)}
    return kept | {"split": split, "references": [], DROPPED_COLUMN: True}


def write_corrected(
    draft: Path,
    sources: Sequence[Path],
    corrections: Corrections,
    fingerprint: str,
    aligning: ModelPass | None,
) -> None:
    """Fill `draft` with the clips of prepared folders. A second one has rows that the first rejected."""
    manifests = list(map(prepared_folder.read_manifest, sources))
    size = sum(file.stat().st_size for source in sources for file in source.glob("*/data-*.arrow"))
    disk_space.require(draft, size, "writing the corrected clips", "give the corrections to train instead")
    writer = _SplitWriter(corrections, aligning)
    clips = {}
    seconds = {}
    for split in SPLITS:
        folders = [
            source / split for source, own in zip(sources, manifests, strict=True) if split in own.clips
        ]
        if folders and (lengths := writer.write(draft / split, folders, fingerprint)):
            clips[split] = len(lengths)
            seconds[split] = sum(lengths)
    if not clips:
        raise InputError(f"{corrections.file}: drops every clip; keep some")

    rejections = [
        row for row in prepared_folder.read_rejections(sources[0]) if row.id not in writer.revived_ids
    ]
    rejections += writer.dropped
    dropped = sum(rejection.reason == Reason.DROPPED for rejection in rejections)
    notes = [note for note in manifests[0].notes if not note.startswith(_NOTE)]
    manifest = replace(
        manifests[0],
        fingerprint=fingerprint,
        uncorrected_fingerprint=manifests[0].uncorrected_fingerprint or manifests[0].fingerprint,
        clips=clips,
        seconds=seconds,
        notes=[
            *notes,
            f"{_NOTE}{writer.corrected:,} clip(s) have a corrected text, and {dropped:,} are dropped",
        ],
    )
    rejections.sort(key=lambda rejection: (rejection.file, rejection.line))
    prepared_folder.write_metadata(draft, manifest, rejections)


class _SplitWriter:
    """Copies splits shard by shard, and counts what the corrections did."""

    def __init__(self, corrections: Corrections, aligning: ModelPass | None) -> None:
        self._corrections = corrections
        self._aligning = aligning
        self.corrected = 0
        self.dropped: list[Rejection] = []
        self.revived_ids: set[str] = set()

    def write(self, target: Path, folders: Sequence[Path], fingerprint: str) -> list[float]:
        """Write one split, unless all of it is dropped, and return the length of each of its clips."""
        schema = None
        files: list[Path] = []
        lengths: list[float] = []
        is_kept = []
        origins = []
        for folder in folders:
            own_origins = prepared_folder.read_origins(folder)
            for shard in prepared_folder.shards_of(folder):
                table = self._correct(map_arrow_file(shard), schema, target.name)
                shard_origins = list(islice(own_origins, len(table)))
                self._count(table, shard_origins, target.name, is_revived=folder != folders[0])
                origins.append(pa.Table.from_pylist(shard_origins, ORIGINS_SCHEMA))
                is_kept.append(~table[DROPPED_COLUMN].to_numpy())
                table = table.drop_columns(DROPPED_COLUMN)
                schema = table.schema
                if is_kept[-1].any():
                    files.append(target.with_name(f"{target.name}-{len(files)}.arrow"))
                    _write_rows(files[-1], table, is_kept[-1])
                    lengths += table["seconds"].filter(is_kept[-1]).to_pylist()
        if files:
            prepared_folder.write_split(target, files, schema, fingerprint)
            _write_side_files(target, folders, np.concatenate(is_kept), pa.concat_tables(origins))
        for file in files:
            file.unlink()
        return lengths

    def _correct(self, shard: pa.Table, schema: pa.Schema | None, split: str) -> pa.Table:
        """Apply the corrections, and score the clips that they change. Revived rows may lack columns."""
        if schema is not None:
            shard = pa.concat_tables([schema.empty_table(), shard], promote_options="default")
        table = self._corrections.within(split).apply(shard)
        changed = np.flatnonzero(pc.not_equal(shard["text"], table["text"])).tolist()
        if not (changed and has_scores(table.schema)):
            return table
        scores: Sequence[float | None] = [None] * len(changed)
        if self._aligning:
            clips = table.take(changed).to_pylist()
            samples = [prepared_folder.decode_clip(clip["id"], clip["audio"]["bytes"]) for clip in clips]
            scores = self._aligning.aligner.score(samples, [clip["text"] for clip in clips])
        return with_cells(table, SCORE_COLUMN, dict(zip(changed, scores, strict=True)))

    def _count(self, table: pa.Table, origins: list[dict[str, Any]], split: str, *, is_revived: bool) -> None:
        is_dropped = table[DROPPED_COLUMN].to_numpy()
        self.corrected += int((table[BEFORE_COLUMN].is_valid().to_numpy() & ~is_dropped).sum())
        if is_revived:
            self.revived_ids.update(table["id"].to_pylist())
        for row in np.flatnonzero(is_dropped).tolist():
            (clip,) = table.drop_columns("audio").slice(row, 1).to_pylist()
            origin = Origin(origins[row]["file"] or "", origins[row]["line"] or 0)
            rejection = origin.reject(clip["id"], Reason.DROPPED, "is dropped by the corrections", split)
            self.dropped.append(replace(rejection, rows=(dropped_row(clip, split),)))


def _write_rows(file: Path, table: pa.Table, is_kept: np.ndarray) -> None:
    first = 0
    with pa.ipc.new_stream(str(file), table.schema) as writer:
        for batch in table.to_batches():  # one at a time, since filtering copies the audio
            writer.write_batch(batch.filter(is_kept[first : first + len(batch)]))
            first += len(batch)


def _write_side_files(target: Path, folders: Sequence[Path], is_kept: np.ndarray, origins: pa.Table) -> None:
    prepared_folder.write_origins(target, origins.filter(is_kept))
    prints = pa.concat_tables([sound_prints.read(folder / FINGERPRINTS_NAME) for folder in folders])
    sound_prints.write(target / FINGERPRINTS_NAME, prints.filter(is_kept))
    if target.name == "train":
        order = np.concatenate([np.fromfile(folder / SAMPLE_ORDER_NAME, "<f8") for folder in folders])
        order[is_kept].tofile(target / SAMPLE_ORDER_NAME)
