"""Loading the clips that a recipe names. A corpus is prepared on first use."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.config.recipe import CorpusEntry, Recipe, default_name
from klaam_pipeline.config.selection import Where, read_where, without_thresholds
from klaam_pipeline.corpora.hub_listing import list_dataset
from klaam_pipeline.corpora.metadata_file import read_metadata
from klaam_pipeline.corpora.parsing.columns import column_key
from klaam_pipeline.corpora.splits import canonical_split, find_other_splits
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.concatenate import concatenate
from klaam_pipeline.data.dev import Division, hold_out, usable_dev, with_trained_labels
from klaam_pipeline.data.overlap import leave_out_held_out
from klaam_pipeline.data.revisions import locate
from klaam_pipeline.data.selection import matching, select, select_evaluation, text_edits
from klaam_pipeline.data.streaming.clips import StreamedClips
from klaam_pipeline.data.streaming.opening import open_streamed
from klaam_pipeline.data.streaming.shards import splits_on_disk
from klaam_pipeline.errors import InputError, require_choice
from klaam_pipeline.prepare import build, corpus, prepared_folder, summary, unheard
from klaam_pipeline.prepare.groups import require_column, scalar_columns
from klaam_pipeline.prepare.max_hours import sample_clips
from klaam_pipeline.prepare.metadata import add_columns
from klaam_pipeline.prepare.slicing import EVAL_BOUNDS, LONGEST_CLIP_SECONDS, Bounds
from klaam_pipeline.prepare.source_fingerprints import SourceFingerprints
from klaam_pipeline.prepare.where import require_known_values
from klaam_pipeline.run_layout import RECIPE_NAME, is_run
from klaam_pipeline.sampling.bucketing import as_lengths
from klaam_pipeline.scoring.groups import further_columns
from klaam_pipeline.scoring.protocols import PROTOCOLS
from klaam_pipeline.segment import CLIP_COLUMNS, Reason, Rejection
from klaam_pipeline.storage.cache import InUse, cache_folder, is_entry
from klaam_pipeline.text.normalization import PROFILES

logger = logging.getLogger(__name__)

_MAX_LOOKED_AT = 10_000  # files, for the names of splits
# The keys, besides the corpora, that decide which clips are held out.
_DEV_KEYS = (
    "where", "balance_by", "max_hours", "max_train_samples", "min_seconds", "max_seconds", "min_align_score",
    "normalization", "drop_unclear", "streaming", "train_split_name",
)  # fmt: skip


def load_data(recipe: Recipe) -> tuple[list[ClipSet], list[ClipSet]]:
    """Return a recipe's training corpora and its evaluation corpora."""
    require_choice("normalization", recipe.normalization, PROFILES)
    if recipe.protocol is not None:
        require_choice("protocol", recipe.protocol, PROTOCOLS)
    loader = _Loader(recipe)
    train_entries = _train_entries(recipe)
    corpora = [loader.open(entry, for_training=True) for entry in train_entries]
    if recipe.finds_dev:
        own_devs = _own_devs(recipe, loader)
        _require_known_values([*corpora, *filter(None, own_devs)], recipe)
        divisions = hold_out(corpora, train_entries, [dev is None for dev in own_devs], recipe)
        corpora = [division.train for division in divisions]
        eval_corpora, eval_entries = _found_devs(own_devs, divisions, train_entries)
    else:
        eval_entries = _eval_entries(recipe, loader)
        eval_corpora = [loader.open(entry, for_training=False) for entry in eval_entries]
        _require_known_values([*corpora, *eval_corpora], recipe)
    train_corpora = zip(corpora, train_entries, strict=True)
    train = [select(corpus, entry, recipe, for_training=True) for corpus, entry in train_corpora]
    evaluation = select_evaluation(eval_corpora, eval_entries, recipe)
    if recipe.finds_dev and recipe.classifies:
        evaluation = with_trained_labels(evaluation, train)
    _require_group_columns([*evaluation, *train] if recipe.finds_dev else evaluation or train, recipe)
    held_out = [*eval_corpora, *_unscored_splits(recipe, loader)]
    return leave_out_held_out(train, held_out, cache_folder(recipe.cache_dir)), evaluation


def load_evaluation(recipe: Recipe, where: Where | None = None) -> list[ClipSet]:
    """Return a recipe's evaluation corpora. Those that it trains on are read only to find its dev clips.

    `where` is the evaluation's own. Unlike a run's, its thresholds select clips too.
    """
    loader = _Loader(recipe)
    if recipe.finds_dev:
        evaluation = _load_found_devs(recipe, loader)
    else:
        eval_entries = _eval_entries(recipe, loader)
        corpora = [loader.open(entry, for_training=False) for entry in eval_entries]
        if not _train_entries(recipe):  # otherwise a value may be theirs alone
            _require_known_values(corpora, recipe)
        evaluation = select_evaluation(corpora, eval_entries, recipe)
    if not evaluation:
        raise InputError("the recipe has nothing to evaluate on; list a corpus under eval, or give a corpus")
    _require_group_columns(evaluation, recipe)
    thresholds = [condition for condition in read_where(where) if condition.is_threshold]
    return [matching(corpus, thresholds) for corpus in evaluation]


def load_for_scoring(entry: CorpusEntry, recipe: Recipe) -> ClipSet:
    """Return one corpus as evaluation uses it, with its long clips."""
    (corpus,) = load_evaluation(replace(recipe, train=(), eval=(entry,), dataset_name=None))
    return corpus


def load_held_out(location: str, cache_dir: str | None) -> list[ClipSet]:
    """Return a corpus's dev and test clips, or all its clips if it has only one split."""
    loader = _Loader(Recipe(cache_dir=cache_dir))
    entry = CorpusEntry(location, default_name(location))
    splits = loader.splits(entry)
    held_out = [split for split in splits if split != "train" or len(splits) == 1]
    return [loader.open(replace(entry, split=split), for_training=False) for split in held_out]


def run_text(run: Path, where: Where | None = None) -> tuple[list[str], list[str]]:
    """Return the transcripts that a run trains on, and those that it is scored on."""
    recipe = load_recipe(run / RECIPE_NAME)
    train, evaluation = load_data(replace(recipe, group_by=None))
    conditions = read_where(where)
    require_known_values([corpus.all_columns for corpus in train], conditions, run)
    edits = text_edits(recipe)
    for clip_set in train:
        if clip_set.scale != 1:
            raise InputError(
                f"{run}: only a sample of {clip_set.name}'s text is at hand; give that corpus itself"
            )
    scored = [text for corpus in evaluation for texts in corpus.values("references") for text in texts]
    trained: list[str] = []
    for clip_set in train:
        texts = matching(clip_set, conditions).column("text")
        # Only loading a stream would tell which of its clips with a dev text are copies.
        doubtful = set(scored) if isinstance(clip_set, StreamedClips) else set()
        trained += [text for text in texts if text not in doubtful]
    return list(map(edits.replace, trained)), list(map(edits.replace, scored))


def _require_known_values(corpora: Sequence[ClipSet], recipe: Recipe) -> None:
    names = ", ".join(dict.fromkeys(corpus.name for corpus in corpora))
    tables = [corpus.known_columns for corpus in corpora]
    if all(table is not None for table in tables):
        require_known_values(tables, read_where(recipe.where), names)


def _require_group_columns(corpora: Sequence[ClipSet], recipe: Recipe) -> None:
    for column in further_columns(recipe.group_by):
        if not any(column in scalar_columns(corpus.all_columns) for corpus in corpora):
            require_column(corpora[0].all_columns, column, "group_by", corpora[0].name)


def _train_entries(recipe: Recipe) -> Sequence[CorpusEntry]:
    """Return the training entries, with `dataset_name` and `train_split_name` applied."""
    dataset = recipe.dataset_entry()
    return _with_split([dataset] if dataset else recipe.train, recipe.train_split_name)


def _eval_entries(recipe: Recipe, loader: "_Loader") -> Sequence[CorpusEntry]:
    """Return the evaluation entries of a recipe that does not find its own dev clips."""
    dataset = recipe.dataset_entry()
    if recipe.eval:
        return recipe.eval if dataset else _with_split(recipe.eval, recipe.eval_split_name)
    if not recipe.auto_dev:
        if dataset is None:
            return []
        split = recipe.eval_split_name or _split_to_score(loader.splits(dataset), recipe.train_split_name)
        return [replace(dataset, split=split)] if split else []
    if not recipe.eval_split_name:
        return []
    entries = [_for_scoring(entry, recipe.eval_split_name) for entry in _train_entries(recipe)]
    if len(entries) == 1:
        return entries
    split = canonical_split(recipe.eval_split_name)
    lacking = [entry.name for entry in entries if split not in loader.splits(entry)]
    if not 0 < len(lacking) < len(entries):  # if all lack it, opening one says so
        return entries
    logger.warning("%s: no %s split to score", ", ".join(lacking), recipe.eval_split_name)
    return [entry for entry in entries if entry.name not in lacking]


def _own_devs(recipe: Recipe, loader: "_Loader") -> list[ClipSet | None]:
    """Return each training corpus's own dev split, where it has one that can be scored."""
    entries = _train_entries(recipe)
    trained = _trained_splits(recipe, loader)
    devs: list[ClipSet | None] = []
    for entry in entries:
        split = _split_to_score(loader.splits(entry), recipe.train_split_name)
        if split is None or (locate(entry, recipe), split) in trained:
            devs.append(None)
        else:
            dev = loader.open(_for_scoring(entry, split), for_training=False)
            devs.append(usable_dev(dev, entry, recipe))
    return devs


def _trained_splits(recipe: Recipe, loader: "_Loader") -> set[tuple[Path | str, str | None]]:
    return {
        (locate(entry, recipe), canonical_split(split))
        for entry in _train_entries(recipe)
        for split in loader.splits_to_load(entry, for_training=True)
    }


def _unscored_splits(recipe: Recipe, loader: "_Loader") -> Iterator[ClipSet]:
    """Yield the dev and test splits of local training corpora that the run neither trains on nor scores."""
    trained = _trained_splits(recipe, loader)
    for entry in _train_entries(recipe):
        location = locate(entry, recipe)
        if recipe.declines_eval or isinstance(location, str) or loader.streams(entry):
            continue
        for split in loader.splits(entry):
            if split != "train" and (location, split) not in trained | loader.scored_splits:
                try:
                    yield loader.open(_for_scoring(entry, split), for_training=False)
                except InputError as error:  # as where a challenge's test audio was not given out
                    logger.info("%s: its %s split is not searched for in train: %s", entry.name, split, error)


def _found_devs(
    own_devs: Sequence[ClipSet | None], divisions: Sequence[Division], entries: Sequence[CorpusEntry]
) -> tuple[list[ClipSet], Sequence[CorpusEntry]]:
    """Return the dev clips of the corpora that have any, and their entries, whose `where` they meet."""
    devs = [own or division.dev for own, division in zip(own_devs, divisions, strict=True)]
    scored = [replace(entry, where=None) for entry, dev in zip(entries, devs, strict=True) if dev]
    return list(filter(None, devs)), scored


def _load_found_devs(recipe: Recipe, loader: "_Loader") -> list[ClipSet]:
    """Return the dev clips of the recipe's run. The `where` of an evaluation only selects among them."""
    trained = _as_trained(recipe)
    entries = _train_entries(recipe)
    own_devs = _own_devs(trained, loader)
    lacks_dev = [dev is None and trained.finds_dev for dev in own_devs]
    if not (any(lacks_dev) or recipe.classifies):
        scored = [replace(entry, where=None) for entry, dev in zip(entries, own_devs, strict=True) if dev]
        return select_evaluation(list(filter(None, own_devs)), scored, recipe)
    loader = _Loader(trained)
    corpora = [loader.open(entry, for_training=True) for entry in entries]
    divisions = hold_out(corpora, entries, lacks_dev, trained)
    evaluation = select_evaluation(*_found_devs(own_devs, divisions, entries), recipe)
    if not recipe.classifies:
        return evaluation
    pairs = zip(divisions, entries, strict=True)
    train = [select(division.train, entry, trained, for_training=True) for division, entry in pairs]
    return with_trained_labels(evaluation, train)


def _as_trained(recipe: Recipe) -> Recipe:
    """Return the recipe with the keys by which the run in its output_dir chose dev, if that is its run."""
    folder = Path(recipe.training_arguments.get("output_dir") or "").expanduser()
    if not (
        recipe.training_arguments.get("output_dir") and (folder / RECIPE_NAME).is_file() and is_run(folder)
    ):
        return recipe
    saved = load_recipe(folder / RECIPE_NAME)
    if [entry.name for entry in _train_entries(saved)] != [entry.name for entry in _train_entries(recipe)]:
        return recipe
    return replace(recipe, auto_dev=saved.finds_dev, **{key: getattr(saved, key) for key in _DEV_KEYS})


def _for_scoring(entry: CorpusEntry, split: str) -> CorpusEntry:
    return replace(
        entry, split=split, probability=None, streaming=None, where=without_thresholds(entry.where)
    )


def _with_split(entries: Sequence[CorpusEntry], split: str | None) -> Sequence[CorpusEntry]:
    return [replace(entry, split=split) for entry in entries] if split else entries


def _split_to_score(splits: list[str], train_split_name: str | None) -> str | None:
    """Choose dev, or test if dev is trained on."""
    trained_splits = map(canonical_split, (train_split_name or "").split("+"))
    if "test" in splits and "dev" in trained_splits:
        return "test"
    return "dev" if "dev" in splits else None


class _Loader:
    """Loads a recipe's corpora, and reads the transcripts of each only once."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._read = cache(corpus.read)
        self._fingerprints = cache(partial(SourceFingerprints, cache_folder(recipe.cache_dir)))
        self._in_use: dict[Path, InUse] = {}
        self.scored_splits: set[tuple[Path | str, str | None]] = set()  # those that have been opened for that

    def splits(self, entry: CorpusEntry) -> list[str]:
        """Return the splits that a corpus has, without cutting it."""
        location = self._locate(entry)
        options = _corpus_options(entry, self._recipe)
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
        if for_training and self.streams(entry):
            return open_streamed(location, entry, _corpus_options(entry, self._recipe), splits, self._recipe)
        if entry.streaming and not for_training:
            logger.warning(
                "%s: is prepared and not streamed, since evaluation reads it many times", entry.name
            )
        if not for_training:
            self.scored_splits |= {(location, canonical_split(split)) for split in splits}
        if isinstance(location, Path) and is_entry(location.resolve()):
            self._in_use[location] = InUse(location.resolve())
        loaded = [self._load_split(entry, split, for_training) for split in splits]
        split_folders = [folder for folder, _ in loaded]
        folders = {folder.parent for folder in split_folders}
        clips = concatenate([dataset for _, dataset in loaded])
        columns = clips.data.table.drop_columns("audio")
        rejections = [] if for_training else _rejections(folders, splits)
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
            all_columns=columns,
            crop_seconds=self._recipe.window_seconds,
            probability=entry.probability,
            in_use=[self._in_use[folder] for folder in {*folders, Path(location)} if folder in self._in_use],
            rejected=_row_names(rejections),
            too_long=too_long,
            unheard=lost,
            split_folders=split_folders,
            is_reselected=_is_read_otherwise(location, columns, entry, rejections),
        )
        if for_training and any(folder.name != "train" for folder in split_folders):
            manifest = prepared_folder.read_manifest(split_folders[0].parent)
            clip_set = replace(clip_set, bounds=Bounds(manifest.min_seconds, manifest.max_seconds))
        max_hours = entry.max_hours or self._recipe.max_hours
        if max_hours and for_training and location in folders:
            return clip_set.select(sample_clips(clip_set.column("recording"), clip_set.seconds, max_hours))
        return clip_set

    def streams(self, entry: CorpusEntry) -> bool:
        """Tell whether a corpus is to be read from its shards. A prepared folder is read in place anyway."""
        location = self._locate(entry)
        is_prepared = isinstance(location, Path) and prepared_folder.is_prepared(location)
        return self._recipe.streams(entry) and not is_prepared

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

    def _load_split(self, entry: CorpusEntry, split: str, for_training: bool) -> tuple[Path, Dataset]:
        """Return the folder of one split, inside its prepared folder, and its clips."""
        location = self._locate(entry)
        options = _corpus_options(entry, self._recipe)
        if not (isinstance(location, Path) and prepared_folder.is_prepared(location)):
            folder = self._prepare(location, options, split, for_training)
            ((name, clips),) = prepared_folder.load(folder).items()
            return folder / name, clips
        # A prepared folder holds one config, so naming it changes nothing. The others apply later.
        if (
            replace(options, config=None, label_column=None, metadata_file=None, max_hours=None)
            != CorpusOptions()
        ):
            raise InputError(
                f"{location}: is already prepared; give the options that read it to prepare instead"
            )
        splits = prepared_folder.load(location)
        split = canonical_split(split) or split
        if split not in splits:
            raise corpus.no_such_split(location, split, splits)
        return location / split, splits[split]

    def _prepare(self, location: Path | str, options: CorpusOptions, split: str, for_training: bool) -> Path:
        """Return a split's prepared folder. It is cut, and its transcripts are read, only if need be."""
        recipe = self._recipe
        fingerprints = self._fingerprints(location, options)
        question = [split, [recipe.min_seconds, recipe.max_seconds] if for_training else recipe.task]
        name = fingerprints.recall(question)
        folder = cache_folder(recipe.cache_dir).resolve() / (name or "")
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
        recipe = self._recipe
        # Of a Hub dataset only this split is downloaded. A local corpus is read once for all its splits.
        is_on_hub = isinstance(location, str)
        whole = self._read(location, options, split) if is_on_hub else self._read(location, options)
        if for_training:
            bounds = whole.default_bounds.overridden(recipe.min_seconds, recipe.max_seconds)
        else:
            bounds = Bounds(0.0, LONGEST_CLIP_SECONDS) if recipe.classifies else whole.widened(EVAL_BOUNDS)
        one_split = whole.only(whole.resolve_split(split))
        folder = build.prepare(
            one_split,
            bounds,
            cache_dir=recipe.cache_dir,
            num_workers=recipe.preprocessing_num_workers,
            same_bounds=True,
        )
        return folder, whole

    def _locate(self, entry: CorpusEntry) -> Path | str:
        return locate(entry, self._recipe)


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


def _corpus_options(entry: CorpusEntry, recipe: Recipe) -> CorpusOptions:
    options = {field.name: getattr(entry, field.name) for field in fields(CorpusOptions)}
    options["label_column"] = recipe.label_column_of(entry)
    options["max_hours"] = entry.max_hours or recipe.max_hours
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
