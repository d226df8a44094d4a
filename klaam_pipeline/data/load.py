"""Loading the clips that a recipe names. A corpus is prepared on first use."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from functools import cache
from itertools import product
from pathlib import Path, PurePosixPath

from datasets import Dataset, concatenate_datasets

from klaam_pipeline.clips import build, corpus, holdout, prepared_folder, summary
from klaam_pipeline.clips.slicing import Bounds
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.config.recipe import CorpusEntry, Recipe
from klaam_pipeline.corpora import hub_download
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.errors import InputError, require_choice
from klaam_pipeline.run_layout import RECIPE_NAME
from klaam_pipeline.sampling.bucketing import as_lengths
from klaam_pipeline.scoring.protocols import PROTOCOLS
from klaam_pipeline.segment import Reason, Rejection
from klaam_pipeline.text.normalization import PROFILES, TextEdits

logger = logging.getLogger(__name__)

# Training's bounds would drop the longest clips from a test set, and change its score.
EVAL_BOUNDS = Bounds(0.0, 120.0)
# Two corpora may both have a recording "1" by chance, but not a name as long as a YouTube id.
_DISTINCTIVE_NAME_LENGTH = 8


def load_data(recipe: Recipe) -> tuple[list[ClipSet], list[ClipSet]]:
    """Return a recipe's training corpora and its evaluation corpora."""
    require_choice("normalization", recipe.normalization, PROFILES)
    if recipe.protocol is not None:
        require_choice("protocol", recipe.protocol, PROTOCOLS)
    loader = _Loader(recipe)
    train_entries, eval_entries = _entries(recipe, loader)
    train = [loader.load(entry, for_training=True) for entry in train_entries]
    evaluation = [loader.load(entry, for_training=False) for entry in eval_entries]
    _warn_of_leaks(train, evaluation)
    return train, evaluation


def load_for_scoring(entry: CorpusEntry, recipe: Recipe) -> ClipSet:
    """Return one corpus as evaluation uses it, with its long clips."""
    return _Loader(recipe).load(entry, for_training=False)


def text_edits(recipe: Recipe) -> TextEdits:
    return TextEdits.of(recipe.chars_to_ignore, recipe.replacements)


def training_text(run: Path) -> list[str]:
    """Return the transcripts of a run's training corpora, without the clips that it set aside."""
    recipe = load_recipe(run / RECIPE_NAME)
    train, _ = load_data(replace(recipe, eval=()))
    edits = text_edits(recipe)
    return [edits.replace(text) for clip_set in train for text in clip_set.clips["text"][:]]


def _entries(recipe: Recipe, loader: "_Loader") -> tuple[Sequence[CorpusEntry], Sequence[CorpusEntry]]:
    """Return the training and the evaluation entries, with `dataset_name` and the split names applied."""
    dataset = recipe.dataset_entry()
    if dataset is None:
        train_entries = _with_split(recipe.train, recipe.train_split_name)
        return train_entries, _with_split(recipe.eval, recipe.eval_split_name)
    train_entries = [replace(dataset, split=recipe.train_split_name)]
    eval_split = recipe.eval_split_name or _split_to_score(loader.splits(dataset), recipe.train_split_name)
    if recipe.eval or not eval_split:
        return train_entries, recipe.eval
    return train_entries, [replace(dataset, split=eval_split)]


def _with_split(entries: Sequence[CorpusEntry], split: str | None) -> Sequence[CorpusEntry]:
    return [replace(entry, split=split) for entry in entries] if split else entries


def _split_to_score(splits: list[str], train_split_name: str | None) -> str | None:
    """Choose dev, or test if dev is trained on."""
    trained_splits = map(canonical_split, (train_split_name or "").split("+"))
    if "test" in splits and "dev" in trained_splits:
        return "test"
    return "dev" if "dev" in splits else None


def _warn_of_leaks(train: Sequence[ClipSet], evaluation: Sequence[ClipSet]) -> None:
    """Warn of recordings that are in a training corpus and in an evaluation corpus."""
    recordings = {id(clip_set): set(clip_set.clips["recording"][:]) for clip_set in [*train, *evaluation]}
    for train_set, eval_set in product(train, evaluation):
        train_names = recordings[id(train_set)]
        eval_names = recordings[id(eval_set)]
        if _corpus_names(train_set).isdisjoint(_corpus_names(eval_set)):
            train_names = _distinctive_names(train_names)
            eval_names = _distinctive_names(eval_names)
        if leaked := train_names & eval_names:
            between = f"train's {train_set.name} and eval's {eval_set.name}"
            logger.warning("%s", holdout.describe_leak(leaked, between))


def _corpus_names(clip_set: ClipSet) -> set[str]:
    """Return the corpora that the clips were cut from. A mixed dataset has several."""
    return set(clip_set.clips.data.column("corpus").unique().to_pylist())


def _distinctive_names(recordings: set[str]) -> set[str]:
    names = (PurePosixPath(recording).name for recording in recordings)
    return {name for name in names if len(name) >= _DISTINCTIVE_NAME_LENGTH}


class _Loader:
    """Loads a recipe's corpora, and reads the transcripts of each only once."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._read = cache(corpus.read)

    def splits(self, entry: CorpusEntry) -> list[str]:
        """Return the splits that a corpus has, without cutting it."""
        location = self._locate(entry)
        options = _corpus_options(entry)
        if isinstance(location, Path) and prepared_folder.is_prepared(location):
            return list(prepared_folder.read_manifest(location).clips)
        if isinstance(location, str) and not (options.dev_share or options.test_share):
            return hub_download.hub_splits(location, options.config)
        return self._read(location, options).splits

    def load(self, entry: CorpusEntry, *, for_training: bool) -> ClipSet:
        recipe = self._recipe
        folders = set()
        datasets = []
        splits = self._splits_to_load(entry, for_training)
        for split in splits:
            folder, dataset = self._load_split(entry, split, for_training)
            folders.add(folder)
            datasets.append(dataset)
        clips = concatenate_datasets(datasets) if len(datasets) > 1 else datasets[0]
        limit = recipe.max_train_samples if for_training else recipe.max_eval_samples
        if limit:
            clips = clips.select(range(min(limit, len(clips))))
        edits = text_edits(recipe)
        rejections = [] if for_training else _rejections(folders, splits)
        too_long = _row_names(row for row in rejections if row.reason == Reason.TOO_LONG)
        if too_long:
            logger.warning("%s: %d long clips are missing from its score", entry.name, len(too_long))
        return ClipSet(
            name=entry.name,
            clips=clips,
            seconds=as_lengths(clips["seconds"]),
            texts=[edits.normalize(text, recipe.normalization) for text in clips["text"][:]],
            probability=entry.probability,
            rejected=_row_names(rejections),
            too_long=too_long,
        )

    def _splits_to_load(self, entry: CorpusEntry, for_training: bool) -> list[str]:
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
        options = _corpus_options(entry)
        if not (isinstance(location, Path) and prepared_folder.is_prepared(location)):
            folder = self._prepare(location, options, split, for_training)
            (clips,) = prepared_folder.load(folder).values()
            return folder, clips
        # A prepared folder holds one config, so naming it changes nothing.
        if replace(options, config=None) != CorpusOptions():
            raise InputError(
                f"{location}: is already prepared; give the options that read it to prepare instead"
            )
        splits = prepared_folder.load(location)
        split = canonical_split(split) or split
        if split not in splits:
            raise corpus.no_such_split(location, split, splits)
        return location, splits[split]

    def _prepare(self, location: Path | str, options: CorpusOptions, split: str, for_training: bool) -> Path:
        recipe = self._recipe
        # Of a Hub dataset only this split is downloaded. A local corpus is read once for all its splits.
        is_on_hub = isinstance(location, str)
        whole = self._read(location, options, split) if is_on_hub else self._read(location, options)
        if for_training:
            bounds = whole.default_bounds.overridden(recipe.min_seconds, recipe.max_seconds)
        else:
            bounds = whole.widened(EVAL_BOUNDS)
        one_split = whole.only(whole.resolve_split(split))
        folder = build.prepare(
            one_split, bounds, cache_dir=recipe.cache_dir, num_workers=recipe.preprocessing_num_workers
        )
        logger.info("%s\n", summary.describe(folder))
        return folder

    def _locate(self, entry: CorpusEntry) -> Path | str:
        """Return a corpus's path, or its Hub id as a string."""
        root = Path(self._recipe.data_root).expanduser()
        path = root / Path(entry.path).expanduser()
        return entry.path if hub_download.is_hub_id(entry.path) and not path.parent.exists() else path


def _rejections(folders: set[Path], splits: list[str]) -> list[Rejection]:
    """Return the rejected rows of these splits, and those whose split is not known."""
    wanted = {"", *(canonical_split(split) or "train" for split in splits)}
    rejections = [row for folder in folders for row in prepared_folder.read_rejections(folder)]
    return [rejection for rejection in rejections if rejection.split in wanted]


def _row_names(rejections: Iterable[Rejection]) -> list[str]:
    """Return the id, or else the file and line, of each row."""
    return sorted({rejection.id or f"{rejection.file}:{rejection.line}" for rejection in rejections})


def _corpus_options(entry: CorpusEntry) -> CorpusOptions:
    return CorpusOptions(**{field.name: getattr(entry, field.name) for field in fields(CorpusOptions)})
