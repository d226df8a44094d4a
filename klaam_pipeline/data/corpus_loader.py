"""Open one split of a recipe's corpus: prepared on first use, already prepared, or streamed."""

import json
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields, replace
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from klaam_pipeline.config.data_settings import CorpusEntry, DataSettings
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.corpora.corrections import Corrections
from klaam_pipeline.corpora.hub_datasets import is_hub_id, list_dataset
from klaam_pipeline.corpora.metadata_file import read_metadata
from klaam_pipeline.corpora.parsing.columns import column_key
from klaam_pipeline.corpora.splits import canonical_split, find_other_splits
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.corrected import correct
from klaam_pipeline.data.interleave import concatenate
from klaam_pipeline.data.streaming.opening import open_streamed
from klaam_pipeline.data.streaming.shards import splits_on_disk
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare import build, corpus, prepared_folder, summary, unheard
from klaam_pipeline.prepare.max_hours import sample_clips
from klaam_pipeline.prepare.metadata import add_columns
from klaam_pipeline.prepare.slicing import EVAL_BOUNDS, LONGEST_CLIP_SECONDS, Bounds
from klaam_pipeline.prepare.source_fingerprints import SourceFingerprints
from klaam_pipeline.run_layout import RECORD_NAME
from klaam_pipeline.sampling.bucketing import as_lengths
from klaam_pipeline.segment import CLIP_COLUMNS, Reason, Rejection
from klaam_pipeline.storage.cache import InUse, cache_folder, is_entry

logger = logging.getLogger(__name__)

_MAX_LOOKED_AT = 10_000  # files, for the names of splits


class CorpusLoader:
    """Loads a recipe's corpora, and reads the transcripts of each only once."""

    def __init__(self, settings: DataSettings, *, needs_text: bool = True) -> None:
        self._settings = settings
        self._read = cache(
            partial(corpus.read, needs_text=needs_text and not settings.task_keys.label_column)
        )
        self._fingerprints = cache(partial(SourceFingerprints, cache_folder(settings.cache_dir)))
        self._in_use: dict[Path, InUse] = {}
        self._corrections: dict[str, Corrections] = {}
        self._opened_splits: set[str] = set()
        self.scored_splits: set[tuple[Path | str, str | None]] = set()  # those that have been opened for that

    def splits(self, entry: CorpusEntry) -> list[str]:
        """Return the splits that a corpus has, without cutting it."""
        location = self._locate(entry)
        options = _corpus_options(entry, self._settings)
        if isinstance(location, Path) and prepared_folder.is_prepared(location):
            return list(prepared_folder.read_manifest(location).clips)
        if isinstance(location, str) and not (options.dev_share or options.test_share):
            return list_dataset(location, options).splits
        if isinstance(location, Path) and self.streams(entry):
            return splits_on_disk(location, options)
        fingerprints = self._fingerprints(location, options)
        splits = fingerprints.recall("splits")
        if splits is None:
            whole = self._read(location, options)
            splits = whole.splits
            fingerprints.remember("splits", splits, whole)
        return splits

    def open(self, entry: CorpusEntry, *, for_training: bool) -> ClipSet:
        """Return all the clips of an entry's split, without their targets."""
        splits = self.splits_to_load(entry, for_training=for_training)
        location = self._locate(entry)
        all_corrections = self.corrections_of(entry)
        corrections = all_corrections and all_corrections.within(*splits)
        self._opened_splits |= {canonical_split(split) or "train" for split in splits}
        if for_training and self.streams(entry):
            options = _corpus_options(entry, self._settings)
            streamed = open_streamed(location, entry, options, splits, self._settings, corrections)
            if all_corrections and streamed.known_columns is None:
                all_corrections.awaits_clips = True
            return streamed
        if entry.streaming and not for_training:
            logger.warning(
                "%s: is prepared and not streamed, since evaluation reads it many times", entry.name
            )
        if not for_training:
            self.scored_splits |= {(location, canonical_split(split)) for split in splits}
        is_revived = corrections.gives_text if corrections else None
        split_folders = [
            folder
            for split in splits
            for folder in self.split_folders(entry, split, for_training, is_revived)
        ]
        folders = {folder.parent for folder in split_folders}
        clips = concatenate([prepared_folder.load(folder.parent)[folder.name] for folder in split_folders])
        columns = clips.data.table.drop_columns("audio")
        rejections = _rejections(folders, splits)
        if corrections:
            corrections.count_rejected(rejections)
            revived = set(columns["id"].to_pylist()) if len(split_folders) > len(splits) else set()
            rejections = [row for row in rejections if row.id not in revived]
        dropped = [row for each in rejections if each.reason == Reason.DROPPED for row in each.rows]
        rejections = [] if for_training else [row for row in rejections if row.reason != Reason.DROPPED]
        lost = unheard.rows_of(rejections, [folder.name for folder in split_folders])
        if entry.metadata_file and isinstance(location, Path) and prepared_folder.is_prepared(location):
            columns, lost = _with_metadata_file(columns, lost, location, entry.metadata_file)
        too_long = _row_names(row for row in rejections if row.reason == Reason.TOO_LONG)
        if too_long:
            logger.warning("%s: %d long clips are missing from its score", entry.name, len(too_long))
        clip_set = ClipSet(
            name=entry.name,
            location=location,
            clips=clips,
            seconds=as_lengths(columns["seconds"].to_numpy()),
            targets=[],
            all_columns=correct(columns, corrections),
            crop_seconds=self._settings.window_seconds,
            probability=entry.probability,
            in_use=[self._in_use[folder] for folder in {*folders, Path(location)} if folder in self._in_use],
            rejected=_row_names(rejections),
            too_long=too_long,
            unheard=lost,
            dropped=dropped,
            split_folders=split_folders,
            is_reselected=_is_read_otherwise(location, columns, entry, rejections)
            or (
                location not in folders
                and any(prepared_folder.read_manifest(each).is_reselected for each in folders)
            ),
        )
        if for_training and any(folder.name != "train" for folder in split_folders):
            manifest = prepared_folder.read_manifest(split_folders[0].parent)
            clip_set = replace(clip_set, bounds=Bounds(manifest.min_seconds, manifest.max_seconds))
        max_hours = entry.max_hours or self._settings.max_hours
        if max_hours and for_training and location in folders:
            return clip_set.select(sample_clips(split_folders, columns, max_hours))
        return clip_set

    def streams(self, entry: CorpusEntry) -> bool:
        """Tell whether a corpus is to be read from its shards. A prepared folder is read in place anyway."""
        location = self._locate(entry)
        is_prepared = isinstance(location, Path) and prepared_folder.is_prepared(location)
        return self._settings.streams(entry) and not is_prepared

    def splits_to_load(self, entry: CorpusEntry, *, for_training: bool) -> list[str]:
        """Return each split that an entry names, as in `train+validation`, or else the default one."""
        if entry.split:
            by_canonical_name = {
                canonical_split(name) or name: name.strip() for name in entry.split.split("+")
            }
            return list(by_canonical_name.values())
        splits = self.splits(entry)
        if len(splits) == 1:
            return splits
        return ["train" if for_training else "dev"]

    def split_folders(
        self, entry: CorpusEntry, split: str, for_training: bool, is_revived: Callable[[str], bool] | None
    ) -> list[Path]:
        """Return the folder of one split inside its prepared folder, and any with rows that it rejected.

        Args:
            is_revived: Tells by its id whether a row that was rejected for its text is to be cut after all.
        """
        location = self._locate(entry)
        options = _corpus_options(entry, self._settings)
        if isinstance(location, Path) and is_entry(location.resolve()):
            self._in_use[location] = InUse(location.resolve())
        if isinstance(location, Path) and prepared_folder.is_prepared(location):
            return [_split_of_prepared(location, options, split)]
        folder = self._prepare(location, options, split, for_training)
        manifest = prepared_folder.read_manifest(folder)
        (name,) = manifest.clips
        revived = []
        if is_revived and build.revivable_ids(folder, is_revived):
            one_split = self._read_for_split(location, options, split).only(name)
            bounds = Bounds(manifest.min_seconds, manifest.max_seconds)
            revived = build.prepare_revived(one_split, folder, is_revived, bounds, self._settings.cache_dir)
            self._in_use |= {extra: InUse(extra) for extra in revived}
        return [each / name for each in [folder, *revived]]

    def corrections_of(self, entry: CorpusEntry) -> Corrections | None:
        file = entry.corrections or self._settings.corrections
        if file and file not in self._corrections:
            self._corrections[file] = Corrections(file)
        return self._corrections[file] if file else None

    def report_corrections(self) -> None:
        """Name the corrections that fit no clip. Call this once all the corpora are open."""
        for corrections in self._corrections.values():
            corrections.report(self._opened_splits)

    def with_settings(self, settings: DataSettings) -> "CorpusLoader":
        """Return a loader with other settings, whose corrections this one reports."""
        other = CorpusLoader(settings)
        other._corrections = self._corrections
        other._opened_splits = self._opened_splits
        return other

    def _read_for_split(self, location: Path | str, options: CorpusOptions, split: str) -> corpus.Corpus:
        """Of a Hub dataset only this split is downloaded. A local corpus is read once for all its splits."""
        return (
            self._read(location, options, split)
            if isinstance(location, str)
            else self._read(location, options)
        )

    def _prepare(self, location: Path | str, options: CorpusOptions, split: str, for_training: bool) -> Path:
        """Return a split's prepared folder. It is cut, and its transcripts are read, only if need be."""
        settings = self._settings
        fingerprints = self._fingerprints(location, options)
        question = [split, [settings.min_seconds, settings.max_seconds] if for_training else settings.task]
        name = fingerprints.recall(question)
        folder = cache_folder(settings.cache_dir).resolve() / (name or "")
        if name:
            self._in_use[folder] = InUse(folder)
        if not (name and prepared_folder.is_prepared(folder) and prepared_folder.find_damage(folder) is None):
            folder, whole = self._cut(location, options, split, for_training)
            self._in_use[folder] = InUse(folder)
            fingerprints.remember(question, folder.name, whole)
        logger.info("%s\n", summary.describe(folder))
        return folder

    def _cut(
        self, location: Path | str, options: CorpusOptions, split: str, for_training: bool
    ) -> tuple[Path, corpus.Corpus]:
        settings = self._settings
        whole = self._read_for_split(location, options, split)
        if for_training:
            bounds = whole.default_bounds.overridden(settings.min_seconds, settings.max_seconds)
        else:
            bounds = (
                Bounds(0.0, LONGEST_CLIP_SECONDS) if settings.window_seconds else whole.widened(EVAL_BOUNDS)
            )
        one_split = whole.only(whole.resolve_split(split))
        folder = build.prepare(
            one_split,
            bounds,
            cache_dir=settings.cache_dir,
            num_workers=settings.preprocessing_num_workers,
            same_bounds=True,
        )
        return folder, whole

    def _locate(self, entry: CorpusEntry) -> Path | str:
        return locate(entry, self._settings)


def _split_of_prepared(folder: Path, options: CorpusOptions, split: str) -> Path:
    # A prepared folder holds one config, so naming it changes nothing. The others apply later.
    if (
        replace(options, config=None, label_column=None, metadata_file=None, max_hours=None)
        != CorpusOptions()
    ):
        raise InputError(f"{folder}: is already prepared; give the options that read it to prepare instead")
    prepared_folder.require_sound(folder)
    splits = prepared_folder.read_manifest(folder).clips
    split = canonical_split(split) or split
    if split not in splits:
        raise corpus.no_such_split(folder, split, splits)
    return folder / split


def _is_read_otherwise(
    location: Path | str, columns: pa.Table, entry: CorpusEntry, rejections: Sequence[Rejection]
) -> bool:
    """Tell whether the releases before these rules may have taken other clips, or scored them otherwise."""
    if entry.metadata_file or any(rejection.rows for rejection in rejections):
        return True
    if any(column_key(name) == "videoid" for name in columns.column_names):
        return True
    is_folder = isinstance(location, Path) and location.is_dir()
    nearest = (
        islice(chain(Path(location).glob("*"), Path(location).glob("*/*")), _MAX_LOOKED_AT)
        if is_folder
        else ()
    )
    return bool(find_other_splits(file.relative_to(location).as_posix() for file in nearest))


def _rejections(folders: set[Path], splits: list[str]) -> list[Rejection]:
    """Return the rejected rows of these splits, and those whose split is not known."""
    wanted = {"", *(canonical_split(split) or "train" for split in splits)}
    rejections = [row for folder in folders for row in prepared_folder.read_rejections(folder)]
    return [rejection for rejection in rejections if rejection.split in wanted]


def _row_names(rejections: Iterable[Rejection]) -> list[str]:
    """Return the id, or else the file and line, of each row."""
    return sorted({rejection.id or f"{rejection.file}:{rejection.line}" for rejection in rejections})


def _corpus_options(entry: CorpusEntry, settings: DataSettings) -> CorpusOptions:
    options = {field.name: getattr(entry, field.name) for field in fields(CorpusOptions)}
    options["label_column"] = settings.label_column_of(entry)
    options["max_hours"] = entry.max_hours or settings.max_hours
    options["corrections"] = None  # they apply to the clips, which are then not cut again
    return CorpusOptions(**options)


def _with_metadata_file(
    columns: pa.Table, lost: list[dict[str, Any]], folder: Path, name: str
) -> tuple[pa.Table, list[dict[str, Any]]]:
    """Add a file's columns to some of a prepared folder's clips, and to their rows without audio.

    The file may be about the folder's other splits.
    """
    everything = pa.concat_tables([clips.data.table for clips in prepared_folder.load(folder).values()])
    ids = everything["id"].to_pylist() + [row["id"] for row in lost]
    recordings = everything["recording"].to_pylist() + [row["recording"] for row in lost]
    known_columns = [name for name in everything.column_names if name not in CLIP_COLUMNS]
    cells = read_metadata(corpus.find_metadata_file(folder, name), ids, recordings, known_columns)
    with_cells = add_columns(everything.drop_columns("audio"), cells[: len(everything)])
    rows = pc.index_in(columns["id"], everything["id"])
    return with_cells.take(rows), unheard.with_cells(lost, cells[len(everything) :])


def locate(entry: CorpusEntry, settings: DataSettings) -> Path | str:
    """Return a corpus's path, or its Hub id as a string."""
    path = Path(settings.data_root).expanduser() / Path(entry.path).expanduser()
    return entry.path if is_hub_id(entry.path) and not path.parent.exists() else path


def find_commits(recipe: Recipe) -> dict[str, str]:
    """Return the commit for each Hub corpus: the one that the run in output_dir began with, or the latest."""
    recorded = _recorded_commits(recipe)
    entries = [*recipe.train, *recipe.eval, *filter(None, [recipe.dataset_entry()])]
    commits: dict[str, str] = {}
    for entry in entries:
        key = _key(entry)
        if key not in commits and isinstance(locate(entry, recipe), str):
            commits[key] = recorded.get(key) or list_dataset(entry.path, entry).commit
    return commits


def pin(recipe: Recipe, commits: dict[str, str]) -> Recipe:
    """Return the recipe with a commit as the revision of each Hub corpus."""

    def pinned(entry: CorpusEntry) -> CorpusEntry:
        return replace(entry, revision=commits.get(_key(entry), entry.revision))

    options = recipe.dataset_options
    if dataset := recipe.dataset_entry():
        options = replace(options, revision=pinned(dataset).revision)
    return replace(
        recipe,
        train=tuple(map(pinned, recipe.train)),
        eval=tuple(map(pinned, recipe.eval)),
        dataset_options=options,
    )


def _key(entry: CorpusEntry) -> str:
    return f"{entry.path}@{entry.revision or 'main'}"


def _recorded_commits(recipe: Recipe) -> dict[str, str]:
    folder = recipe.training_arguments.get("output_dir")
    if not folder or recipe.overwrite_output_dir:
        return {}
    try:
        return dict(json.loads(Path(folder, RECORD_NAME).read_bytes())["settings"]["commits"])
    except (OSError, ValueError, KeyError, TypeError):  # resuming reports any damage
        return {}
