"""Loading the clips that a recipe names. A corpus is prepared on first use."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace
from functools import cache, partial
from itertools import groupby, product
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from datasets import Dataset

from klaam_pipeline.clips import amounts, build, corpus, holdout, prepared_folder, summary
from klaam_pipeline.clips.groups import require_column, scalar_columns
from klaam_pipeline.clips.leases import Lease
from klaam_pipeline.clips.metadata import add_columns
from klaam_pipeline.clips.slicing import LONGEST_CLIP_SECONDS, Bounds
from klaam_pipeline.clips.stamps import Stamps
from klaam_pipeline.clips.where import require_known_values
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.config.recipe import CorpusEntry, Recipe
from klaam_pipeline.config.selection import Where, read_where
from klaam_pipeline.corpora.hub_listing import list_dataset
from klaam_pipeline.corpora.metadata_file import read_metadata
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.concatenate import concatenate
from klaam_pipeline.data.dev import Division, hold_out, usable_dev, with_trained_labels
from klaam_pipeline.data.revisions import locate
from klaam_pipeline.data.selection import matching, select, select_evaluation, text_edits
from klaam_pipeline.data.streamed.opening import open_streamed
from klaam_pipeline.errors import InputError, require_choice
from klaam_pipeline.run_layout import RECIPE_NAME, is_run
from klaam_pipeline.sampling.bucketing import as_lengths
from klaam_pipeline.scoring.groups import further_columns
from klaam_pipeline.scoring.protocols import PROTOCOLS
from klaam_pipeline.segment import Reason, Rejection
from klaam_pipeline.streaming.shards import splits_on_disk
from klaam_pipeline.text.normalization import PROFILES

logger = logging.getLogger(__name__)

# Training's bounds would drop the longest clips from a test set, and change its score.
EVAL_BOUNDS = Bounds(0.0, 120.0)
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
    held_out: set[str] = set()
    if recipe.finds_dev:
        own_devs = _own_devs(recipe, loader)
        _require_known_values([*corpora, *filter(None, own_devs)], recipe)
        divisions = hold_out(corpora, train_entries, [dev is None for dev in own_devs], recipe)
        corpora = [division.train for division in divisions]
        held_out = {division.dev.name for division in divisions if division.dev}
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
    _warn_of_leaks(train, evaluation, held_out)
    return train, evaluation


def load_evaluation(recipe: Recipe) -> list[ClipSet]:
    """Return a recipe's evaluation corpora. Those that it trains on are read only to find its dev clips."""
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
    return evaluation


def load_for_scoring(entry: CorpusEntry, recipe: Recipe) -> ClipSet:
    """Return one corpus as evaluation uses it, with its long clips."""
    (corpus,) = load_evaluation(replace(recipe, train=(), eval=(entry,), dataset_name=None))
    return corpus


def training_text(run: Path, where: Where | None = None) -> list[str]:
    """Return the transcripts of a run's training corpora, without the clips that it set aside."""
    recipe = load_recipe(run / RECIPE_NAME)
    train, _ = load_data(replace(recipe, eval=(), auto_dev=recipe.finds_dev, group_by=None))
    conditions = read_where(where)
    require_known_values([corpus.all_columns for corpus in train], conditions, run)
    edits = text_edits(recipe)
    for clip_set in train:
        if clip_set.scale != 1:
            raise InputError(
                f"{run}: only a sample of {clip_set.name}'s text is at hand; give that corpus itself"
            )
    return [edits.replace(text) for corpus in train for text in matching(corpus, conditions).column("text")]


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
    trained = {
        (locate(entry, recipe), canonical_split(split))
        for entry in entries
        for split in loader.splits_to_load(entry, for_training=True)
    }
    devs: list[ClipSet | None] = []
    for entry in entries:
        split = _split_to_score(loader.splits(entry), recipe.train_split_name)
        if split is None or (locate(entry, recipe), split) in trained:
            devs.append(None)
        else:
            dev = loader.open(_for_scoring(entry, split), for_training=False)
            devs.append(usable_dev(dev, entry, recipe))
    return devs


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
    return replace(entry, split=split, probability=None, streaming=None)


def _with_split(entries: Sequence[CorpusEntry], split: str | None) -> Sequence[CorpusEntry]:
    return [replace(entry, split=split) for entry in entries] if split else entries


def _split_to_score(splits: list[str], train_split_name: str | None) -> str | None:
    """Choose dev, or test if dev is trained on."""
    trained_splits = map(canonical_split, (train_split_name or "").split("+"))
    if "test" in splits and "dev" in trained_splits:
        return "test"
    return "dev" if "dev" in splits else None


def _warn_of_leaks(train: Sequence[ClipSet], evaluation: Sequence[ClipSet], held_out: set[str]) -> None:
    """Warn of recordings that are in a training corpus and in an evaluation corpus."""
    for train_set, eval_set in product(train, evaluation):
        is_held_out = eval_set.name in held_out
        if is_held_out and train_set.location == eval_set.location:  # the log says how they were divided
            continue
        is_same_corpus = not (
            is_held_out or set(train_set.values("corpus")).isdisjoint(eval_set.values("corpus"))
        )
        eval_names = set(_recording_names(eval_set, is_same_corpus))
        if leaked := eval_names.intersection(_recording_names(train_set, is_same_corpus)):
            between = f"train's {train_set.name} and eval's {eval_set.name}"
            logger.warning("%s", holdout.describe_leak(leaked, between))


def _recording_names(clip_set: ClipSet, is_same_corpus: bool) -> Iterator[str]:
    """Return the recordings, or for a comparison with another corpus those of their last names that tell."""
    recordings = (recording for recording, _ in groupby(clip_set.values("recording")))
    if is_same_corpus:
        return recordings
    names = (recording.rpartition("/")[2] for recording in recordings)
    return (name for name in names if len(name) >= holdout.DISTINCTIVE_NAME_LENGTH)


class _Loader:
    """Loads a recipe's corpora, and reads the transcripts of each only once."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._read = cache(corpus.read)
        self._stamps = cache(partial(Stamps, prepared_folder.cache_folder(recipe.cache_dir)))
        self._leases: dict[Path, Lease] = {}

    def splits(self, entry: CorpusEntry) -> list[str]:
        """Return the splits that a corpus has, without cutting it."""
        location = self._locate(entry)
        options = _corpus_options(entry, self._recipe)
        if isinstance(location, Path) and prepared_folder.is_prepared(location):
            return list(prepared_folder.read_manifest(location).clips)
        if isinstance(location, str) and not (options.dev_share or options.test_share):
            return list_dataset(location, options).splits
        if isinstance(location, Path) and self._streams(entry):
            return splits_on_disk(location, options)
        stamps = self._stamps(location, options)
        splits = stamps.recall("splits")
        if splits is None:
            whole = self._read(location, options)
            splits = whole.splits
            stamps.remember("splits", splits, whole)
        return splits

    def open(self, entry: CorpusEntry, *, for_training: bool) -> ClipSet:
        """Return all the clips of an entry's split, without their targets."""
        splits = self.splits_to_load(entry, for_training=for_training)
        location = self._locate(entry)
        if for_training and self._streams(entry):
            return open_streamed(location, entry, _corpus_options(entry, self._recipe), splits, self._recipe)
        if entry.streaming and not for_training:
            logger.warning(
                "%s: is prepared and not streamed, since evaluation reads it many times", entry.name
            )
        cache_root = prepared_folder.cache_folder(self._recipe.cache_dir).resolve()
        if isinstance(location, Path) and location.resolve().parent == cache_root:
            self._leases[location] = Lease(location.resolve())
        folders = set()
        datasets = []
        for split in splits:
            folder, dataset = self._load_split(entry, split, for_training)
            folders.add(folder)
            datasets.append(dataset)
        clips = concatenate(datasets)
        columns = clips.data.table.drop_columns("audio")
        if entry.metadata_file and isinstance(location, Path) and prepared_folder.is_prepared(location):
            columns = _with_metadata_file(columns, location, entry.metadata_file)
        rejections = [] if for_training else _rejections(folders, splits)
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
            leases=[self._leases[folder] for folder in {*folders, Path(location)} if folder in self._leases],
            rejected=_row_names(rejections),
            too_long=too_long,
        )
        max_hours = entry.max_hours or self._recipe.max_hours
        if max_hours and for_training and location in folders:
            return clip_set.select(
                amounts.sample_clips(clip_set.column("recording"), clip_set.seconds, max_hours)
            )
        return clip_set

    def _streams(self, entry: CorpusEntry) -> bool:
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
        """Return the prepared folder of one split, and its clips."""
        location = self._locate(entry)
        options = _corpus_options(entry, self._recipe)
        if not (isinstance(location, Path) and prepared_folder.is_prepared(location)):
            folder = self._prepare(location, options, split, for_training)
            (clips,) = prepared_folder.load(folder).values()
            return folder, clips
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
        return location, splits[split]

    def _prepare(self, location: Path | str, options: CorpusOptions, split: str, for_training: bool) -> Path:
        """Return a split's prepared folder. It is cut, and its transcripts are read, only if need be."""
        recipe = self._recipe
        stamps = self._stamps(location, options)
        question = [split, [recipe.min_seconds, recipe.max_seconds] if for_training else recipe.task]
        name = stamps.recall(question)
        folder = prepared_folder.cache_folder(recipe.cache_dir).resolve() / (name or "")
        if name:
            self._leases[folder] = Lease(folder)
        if not (name and prepared_folder.is_prepared(folder) and prepared_folder.find_damage(folder) is None):
            folder, whole = self._cut(location, options, split, for_training)
            self._leases[folder] = Lease(folder)
            stamps.remember(question, folder.name, whole)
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
            one_split, bounds, cache_dir=recipe.cache_dir, num_workers=recipe.preprocessing_num_workers
        )
        return folder, whole

    def _locate(self, entry: CorpusEntry) -> Path | str:
        return locate(entry, self._recipe)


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


def _with_metadata_file(columns: pa.Table, folder: Path, name: str) -> pa.Table:
    """Add a file's columns to some of a prepared folder's. The file may be about its other splits."""
    everything = pa.concat_tables([clips.data.table for clips in prepared_folder.load(folder).values()])
    ids = everything["id"].to_pylist()
    cells = read_metadata(corpus.find_metadata_file(folder, name), ids, everything["recording"].to_pylist())
    with_cells = add_columns(everything.drop_columns("audio"), cells)
    return with_cells.take(pc.index_in(columns["id"], everything["id"]))
