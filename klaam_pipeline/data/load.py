"""The clips that a recipe names, prepared on first use."""

import logging
from collections.abc import Sequence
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
from klaam_pipeline.text.normalization import PROFILES, normalize_without

logger = logging.getLogger(__name__)

# Training's bounds would drop the longest clips from a test set, and change its score.
EVAL_BOUNDS = Bounds(0.0, 120.0)
_TELLING_NAME_LENGTH = 8  # two corpora may both have a recording "1", but not a YouTube id, by chance


def load_data(recipe: Recipe) -> tuple[list[ClipSet], list[ClipSet]]:
    """The training and the evaluation corpora."""
    require_choice("normalization", recipe.normalization, PROFILES)
    if recipe.protocol is not None:
        require_choice("protocol", recipe.protocol, PROTOCOLS)
    loader = _Loader(recipe)
    train_entries, eval_entries = recipe.train, recipe.eval
    if entry := recipe.dataset_entry():
        train_entries = (replace(entry, split=recipe.train_split_name),)
        scored = recipe.eval_split_name or _split_to_score(loader.splits(entry), recipe.train_split_name)
        eval_entries = eval_entries or ((replace(entry, split=scored),) if scored else ())
    elif recipe.train_split_name or recipe.eval_split_name:
        train_entries = tuple(replace(e, split=recipe.train_split_name or e.split) for e in train_entries)
        eval_entries = tuple(replace(e, split=recipe.eval_split_name or e.split) for e in eval_entries)
    train = [loader.load(entry, for_training=True) for entry in train_entries]
    evaluation = [loader.load(entry, for_training=False) for entry in eval_entries]
    _report_leaks(train, evaluation)
    return train, evaluation


def load_for_scoring(entry: CorpusEntry, recipe: Recipe) -> ClipSet:
    return _Loader(recipe).load(entry, for_training=False)


def training_text(run: Path) -> list[str]:
    """Return the transcripts of a run's training corpora, without the clips that it set aside."""
    train, _ = load_data(replace(load_recipe(run / RECIPE_NAME), eval=()))
    return [text for clip_set in train for text in clip_set.clips["text"][:]]


def _split_to_score(splits: list[str], trained: str | None) -> str | None:
    if "test" in splits and "dev" in map(canonical_split, (trained or "").split("+")):
        return "test"
    return "dev" if "dev" in splits else None


def _report_leaks(train: Sequence[ClipSet], evaluation: Sequence[ClipSet]) -> None:
    recordings = {id(clips): set(clips.clips["recording"][:]) for clips in [*train, *evaluation]}
    for trained, scored in product(train, evaluation):
        ours, theirs = recordings[id(trained)], recordings[id(scored)]
        if _corpus_names(trained).isdisjoint(_corpus_names(scored)):
            ours, theirs = (
                {name for path in paths if len(name := PurePosixPath(path).name) >= _TELLING_NAME_LENGTH}
                for paths in (ours, theirs)
            )
        if shared := ours & theirs:
            logger.warning(
                "%s", holdout.describe_leak(shared, f"train's {trained.name} and eval's {scored.name}")
            )


def _corpus_names(clip_set: ClipSet) -> set[str]:
    """Return the corpora that the clips were cut from. A mixed dataset has several."""
    return set(clip_set.clips.data.column("corpus").unique().to_pylist())


class _Loader:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._read = cache(corpus.read)

    def splits(self, entry: CorpusEntry) -> list[str]:
        location, options = self._locate(entry), _options(entry)
        if isinstance(location, Path) and prepared_folder.is_prepared(location):
            return list(prepared_folder.read_manifest(location).clips)
        if isinstance(location, str) and not (options.dev_share or options.test_share):
            return hub_download.hub_splits(location, options.config)
        return self._read(location, options).splits

    def load(self, entry: CorpusEntry, *, for_training: bool) -> ClipSet:
        recipe = self._recipe
        named = entry.split or _usual_split(self.splits(entry), "train" if for_training else "dev")
        splits = {canonical_split(name) or name: name.strip() for name in named.split("+")}.values()
        folders, parts = zip(*(self._load_split(entry, split, for_training) for split in splits), strict=True)
        rejections = (
            [] if for_training else [r for own in set(folders) for r in prepared_folder.read_rejections(own)]
        )
        rejected = sorted({r.id or f"{r.file}:{r.line}" for r in rejections})
        clips = concatenate_datasets(list(parts)) if len(parts) > 1 else parts[0]
        if limit := recipe.max_train_samples if for_training else recipe.max_eval_samples:
            clips = clips.select(range(min(limit, len(clips))))
        ignored = "".join(recipe.chars_to_ignore or ())
        texts = [normalize_without(text, recipe.normalization, ignored) for text in clips["text"][:]]
        return ClipSet(entry.name, clips, as_lengths(clips["seconds"]), texts, entry.probability, rejected)

    def _load_split(self, entry: CorpusEntry, split: str, for_training: bool) -> tuple[Path, Dataset]:
        location = self._locate(entry)
        if not (isinstance(location, Path) and prepared_folder.is_prepared(location)):
            folder = self._prepare(location, _options(entry), split, for_training)
            return folder, next(iter(prepared_folder.load(folder).values()))
        # A prepared folder holds one config, so naming it changes nothing.
        if replace(_options(entry), config=None) != CorpusOptions():
            raise InputError(
                f"{location}: is already prepared; give the options that read it to prepare instead"
            )
        splits = prepared_folder.load(location)
        if (split := canonical_split(split) or split) not in splits:
            raise corpus.no_such_split(location, split, splits)
        return location, splits[split]

    def _prepare(self, location: Path | str, options: CorpusOptions, split: str, for_training: bool) -> Path:
        recipe = self._recipe
        whole = (
            self._read(location, options, split)
            if isinstance(location, str)
            else self._read(location, options)
        )
        bounds = (
            whole.default_bounds.overridden(recipe.min_seconds, recipe.max_seconds)
            if for_training
            else whole.widened(EVAL_BOUNDS)
        )
        one = whole.only(whole.resolve_split(split))
        folder = build.prepare(one, bounds, None, recipe.cache_dir, recipe.preprocessing_num_workers)
        logger.info("%s\n", summary.describe(folder))
        return folder

    def _locate(self, entry: CorpusEntry) -> Path | str:
        """A path, or a Hub id."""
        root = Path(self._recipe.data_root).expanduser()
        path = root / Path(entry.path).expanduser()
        return entry.path if hub_download.is_hub_id(entry.path) and not path.parent.exists() else path


def _usual_split(splits: list[str], usual: str) -> str:
    return splits[0] if len(splits) == 1 else usual


def _options(entry: CorpusEntry) -> CorpusOptions:
    return CorpusOptions(**{field.name: getattr(entry, field.name) for field in fields(CorpusOptions)})
