"""Keep what is held out apart from what is trained on, by the clips' sound."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from datasets import Dataset

from klaam_pipeline import audio, terminal
from klaam_pipeline.corpora.corrections import with_cells
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare import sound_prints
from klaam_pipeline.prepare.prepared_folder import FINGERPRINTS_NAME, decode_clip, is_resaved, read_manifest
from klaam_pipeline.prepare.sound_index import PLACE_COLUMNS, SoundIndex
from klaam_pipeline.run_layout import CHECKPOINT_PREFIX, TRAINED_CLIPS_NAME
from klaam_pipeline.segment import BEFORE_COLUMN
from klaam_pipeline.storage import outputs
from klaam_pipeline.storage.cache import InUse, compute_once
from klaam_pipeline.storage.fingerprints import digest_value, file_state

logger = logging.getLogger(__name__)


def leave_out_held_out(train: Sequence[ClipSet], held_out: Sequence[ClipSet], cache: Path) -> list[ClipSet]:
    """Return the training corpora without the clips that overlap held-out audio. One may become empty."""
    if not held_out:
        return list(train)
    index = _index(held_out, cache)
    kept: list[ClipSet] = []
    for corpus in train:
        if corpus.is_streamed:  # its audio is checked as it loads
            kept.append(replace(corpus, held_out_sound=index))
        elif found := dict(index.find_all(_prints_of(corpus, cache))):
            ids = corpus.column("id")
            overlapping = [(ids[row], index.id_of(others[0])) for row, others in found.items()]
            rest = corpus.without(np.array(list(found)))
            kept.append(replace(rest, overlapping=overlapping, is_reselected=True))
        else:
            kept.append(corpus)
    return kept


def record_trained(folder: Path, train: Sequence[ClipSet], base_model: str, cache: Path) -> None:
    """Write the fingerprints of the clips that a run trains on, and of those that its base model did."""
    tables = [_prints_of(corpus, cache) for corpus in train]
    base_file = find_trained_record(base_model)
    if base_file and not base_file.parent.samefile(folder):
        tables.append(_read_record(base_file))
    if tables:
        with outputs.writing(folder / TRAINED_CLIPS_NAME) as draft:
            sound_prints.write(draft, pa.concat_tables(tables))


def leave_out_trained(
    corpora: Sequence[ClipSet], model: str, cache: Path, *, include: bool
) -> tuple[list[ClipSet], dict[str, int]]:
    """Return the clips that a model was not trained on, or with `include` all, and a count of those."""
    file = find_trained_record(model)
    if file is None:
        return list(corpora), {}
    record = _read_record(file)
    kept = []
    trained_clips = 0
    for corpus in corpora:
        clips = len(corpus.seconds)
        trained = {row for _, rows in _index([corpus], cache).find_all(record) for row in rows}
        trained_clips += len(trained)
        if include or not trained:
            kept.append(corpus)
            continue
        note = f"{len(trained):,} of {clips:,} clips are left out, since the model was trained on them"
        logger.warning("%s: %s", corpus.name, note)
        if len(trained) < clips:
            rest = corpus.without(np.array(list(trained)))
            kept.append(replace(rest, selection=[*corpus.selection, note]))
    if not kept:
        raise InputError(
            f"{model}: was trained on all {trained_clips:,} of these clips, so a score would flatter it; "
            "give clips that it has not heard, or --include_trained"
        )
    key = "trained_clips_scored" if include else "trained_clips_left_out"
    return kept, {key: trained_clips} if trained_clips else {}


def find_trained_record(model: str) -> Path | None:
    """Return the file of fingerprints of the clips that a local model was trained on, if it has one."""
    folder = Path(model).expanduser().absolute()
    if folder.name.startswith(CHECKPOINT_PREFIX):
        folder = folder.parent
    return folder / TRAINED_CLIPS_NAME if (folder / TRAINED_CLIPS_NAME).is_file() else None


def _read_record(file: Path) -> pa.Table:
    record = sound_prints.read(file)
    if record is None:
        raise InputError(
            f"{file}: is damaged; copy it again, or remove it to forget what the model trained on"
        )
    return record


class _Audio:
    """The samples of corpora that are laid end to end. Loader workers can copy it."""

    def __init__(self, corpora: Sequence[ClipSet]) -> None:
        self._clips = [corpus.clips.select_columns(["id", "audio"]) for corpus in corpora]
        self._first_rows = np.cumsum([0, *map(len, self._clips)])
        self._in_use = [mark for corpus in corpora for mark in corpus.in_use]

    def __call__(self, row: int) -> audio.Samples:
        number = int(self._first_rows.searchsorted(row, "right")) - 1
        clip = self._clips[number][row - int(self._first_rows[number])]
        return decode_clip(clip["id"], clip["audio"]["bytes"])


def _index(corpora: Sequence[ClipSet], cache: Path) -> SoundIndex:
    tables = [_prints_of(corpus, cache).append_column("text", corpus.array("text")) for corpus in corpora]
    return SoundIndex(pa.concat_tables(tables), _Audio(corpora))


def _prints_of(corpus: ClipSet, cache: Path) -> pa.Table:
    """Return the fingerprints of a corpus's clips. A streamed one's have only their place."""
    if corpus.is_streamed:
        empty = [pa.nulls(len(corpus.seconds), field.type) for field in sound_prints.SCHEMA]
        prints = pa.table(empty, schema=sound_prints.SCHEMA)
    elif corpus.split_folders:
        prints = pa.concat_tables([_prints_of_split(folder, cache) for folder in corpus.split_folders])
        prints = prints if corpus.rows is None else prints.take(corpus.rows)
    else:
        prints = _compute_prints(corpus.clips)
    if (
        not corpus.is_streamed and BEFORE_COLUMN in corpus.all_columns.column_names
    ):  # its keys are of the old text
        rows = np.flatnonzero(corpus.array(BEFORE_COLUMN).is_valid())
        keys = map(sound_prints.stored_keys, corpus.array("text").take(rows).to_pylist())
        prints = with_cells(prints, "text_keys", dict(zip(rows.tolist(), keys, strict=True)))
    for name in PLACE_COLUMNS:
        prints = prints.append_column(name, corpus.array(name))
    return prints


def _prints_of_split(folder: Path, cache: Path) -> pa.Table:
    """Return the fingerprints that `prepare` stored. An older or edited folder's go into the cache."""
    stored = sound_prints.read(folder / FINGERPRINTS_NAME)
    clips = read_manifest(folder.parent).clips[folder.name]
    if stored is not None and len(stored) == clips and not is_resaved(folder):
        return stored
    shards = {file.name: file_state(file) for file in folder.glob("data-*.arrow")}
    entry = cache / f"fingerprints-{digest_value([sound_prints.FORMAT_VERSION, str(folder), shards])[:16]}"
    with closing(InUse(entry)):
        compute_once(entry / FINGERPRINTS_NAME, partial(_write_prints, folder))
        return _read_record(entry / FINGERPRINTS_NAME)


def _write_prints(folder: Path, file: Path) -> None:
    sound_prints.write(file, _compute_prints(Dataset.load_from_disk(str(folder))))


def _compute_prints(clips: Dataset) -> pa.Table:
    with terminal.progress_bar() as progress:
        rows: Iterable[Any] = clips.select_columns(["id", "audio", "text"])
        prints = list(map(_describe, progress.track(rows, len(clips), description="Fingerprinting clips")))
    return pa.Table.from_pylist(prints, sound_prints.SCHEMA)


def _describe(clip: dict[str, Any]) -> dict[str, Any]:
    samples = decode_clip(clip["id"], clip["audio"]["bytes"])
    return sound_prints.describe(samples, audio.to_pcm(samples), clip["text"] or "")
