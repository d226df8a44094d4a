"""Loading the clips that a recipe names. A corpus is prepared on first use."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from klaam_pipeline.config.data_settings import CorpusEntry, DataSettings, default_name
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.config.selection import Where, read_where, without_thresholds
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.corpus_loader import CorpusLoader, locate
from klaam_pipeline.data.dev import Division, hold_out, usable_dev
from klaam_pipeline.data.overlap import leave_out_held_out
from klaam_pipeline.data.selection import matching, select, select_evaluation
from klaam_pipeline.data.targets import target_kind, text_edits
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare.groups import require_column, scalar_columns
from klaam_pipeline.prepare.where import require_known_values
from klaam_pipeline.run_layout import RECIPE_NAME, is_run
from klaam_pipeline.scoring.utterances import further_columns
from klaam_pipeline.storage.cache import cache_folder

logger = logging.getLogger(__name__)

# The keys, besides the corpora, that decide which clips are held out.
_DEV_KEYS = (
    "where", "balance_by", "max_hours", "max_train_samples", "min_seconds", "max_seconds", "min_align_score",
    "normalization", "drop_unclear", "streaming", "train_split_name",
)  # fmt: skip


def load_data(recipe: Recipe) -> tuple[list[ClipSet], list[ClipSet]]:
    """Return a recipe's training corpora and its evaluation corpora."""
    loader = CorpusLoader(recipe)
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
    target_kind(recipe).require_consistent([*train, *evaluation])
    if recipe.finds_dev:
        evaluation = target_kind(recipe).taught(evaluation, train)
    _require_group_columns([*evaluation, *train] if recipe.finds_dev else evaluation or train, recipe)
    held_out = [*eval_corpora, *_unscored_splits(recipe, loader)]
    loader.report_corrections()
    return leave_out_held_out(train, held_out, cache_folder(recipe.cache_dir)), evaluation


def load_evaluation(settings: DataSettings, where: Where | None = None) -> list[ClipSet]:
    """Return a recipe's evaluation corpora. Those that it trains on are read only to find its dev clips.

    `where` is the evaluation's own. Unlike a run's, its thresholds select clips too.
    """
    loader = CorpusLoader(settings)
    if settings.finds_dev:
        evaluation = _load_found_devs(settings, loader)
    else:
        eval_entries = _eval_entries(settings, loader)
        corpora = [loader.open(entry, for_training=False) for entry in eval_entries]
        if not _train_entries(settings):  # otherwise a value may be theirs alone
            _require_known_values(corpora, settings)
        evaluation = select_evaluation(corpora, eval_entries, settings)
    if not evaluation:
        raise InputError("the recipe has nothing to evaluate on; list a corpus under eval, or give a corpus")
    _require_group_columns(evaluation, settings)
    loader.report_corrections()
    thresholds = [condition for condition in read_where(where) if condition.is_threshold]
    return [matching(corpus, thresholds) for corpus in evaluation]


def load_for_scoring(entry: CorpusEntry, settings: DataSettings) -> ClipSet:
    """Return one corpus as evaluation uses it, with its long clips."""
    (corpus,) = load_evaluation(replace(settings, train=(), eval=(entry,), dataset_name=None))
    return corpus


def load_held_out(location: str, cache_dir: str | None) -> list[ClipSet]:
    """Return a corpus's dev and test clips, or all its clips if it has only one split."""
    loader = CorpusLoader(DataSettings(cache_dir=cache_dir))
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
        doubtful = set(scored) if clip_set.is_streamed else set()
        trained += [text for text in texts if text not in doubtful]
    return list(map(edits.replace, trained)), list(map(edits.replace, scored))


def _require_known_values(corpora: Sequence[ClipSet], settings: DataSettings) -> None:
    names = ", ".join(dict.fromkeys(corpus.name for corpus in corpora))
    tables = [corpus.known_columns for corpus in corpora]
    if all(table is not None for table in tables):
        require_known_values(tables, read_where(settings.where), names)


def _require_group_columns(corpora: Sequence[ClipSet], settings: DataSettings) -> None:
    for column in further_columns(settings.group_by):
        if not any(column in scalar_columns(corpus.all_columns) for corpus in corpora):
            require_column(corpora[0].all_columns, column, "group_by", corpora[0].name)


def _train_entries(settings: DataSettings) -> Sequence[CorpusEntry]:
    """Return the training entries, with `dataset_name` and `train_split_name` applied."""
    dataset = settings.dataset_entry()
    return _with_split([dataset] if dataset else settings.train, settings.train_split_name)


def _eval_entries(settings: DataSettings, loader: CorpusLoader) -> Sequence[CorpusEntry]:
    """Return the evaluation entries of a recipe that does not find its own dev clips."""
    dataset = settings.dataset_entry()
    if settings.eval:
        return settings.eval if dataset else _with_split(settings.eval, settings.eval_split_name)
    if not settings.auto_dev:
        if dataset is None:
            return []
        split = settings.eval_split_name or _split_to_score(loader.splits(dataset), settings.train_split_name)
        return [replace(dataset, split=split)] if split else []
    if not settings.eval_split_name:
        return []
    entries = [_for_scoring(entry, settings.eval_split_name) for entry in _train_entries(settings)]
    if len(entries) == 1:
        return entries
    split = canonical_split(settings.eval_split_name)
    lacking = [entry.name for entry in entries if split not in loader.splits(entry)]
    if not 0 < len(lacking) < len(entries):  # if all lack it, opening one says so
        return entries
    logger.warning("%s: no %s split to score", ", ".join(lacking), settings.eval_split_name)
    return [entry for entry in entries if entry.name not in lacking]


def _own_devs(settings: DataSettings, loader: CorpusLoader) -> list[ClipSet | None]:
    """Return each training corpus's own dev split, where it has one that can be scored."""
    entries = _train_entries(settings)
    trained = _trained_splits(settings, loader)
    devs: list[ClipSet | None] = []
    for entry in entries:
        split = _split_to_score(loader.splits(entry), settings.train_split_name)
        if split is None or (locate(entry, settings), split) in trained:
            devs.append(None)
        else:
            dev = loader.open(_for_scoring(entry, split), for_training=False)
            devs.append(usable_dev(dev, entry, settings))
    return devs


def _trained_splits(settings: DataSettings, loader: CorpusLoader) -> set[tuple[Path | str, str | None]]:
    return {
        (locate(entry, settings), canonical_split(split))
        for entry in _train_entries(settings)
        for split in loader.splits_to_load(entry, for_training=True)
    }


def _unscored_splits(settings: DataSettings, loader: CorpusLoader) -> Iterator[ClipSet]:
    """Yield the dev and test splits of local training corpora that the run neither trains on nor scores."""
    trained = _trained_splits(settings, loader)
    for entry in _train_entries(settings):
        location = locate(entry, settings)
        if settings.declines_eval or isinstance(location, str) or loader.streams(entry):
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


def _load_found_devs(settings: DataSettings, loader: CorpusLoader) -> list[ClipSet]:
    """Return the dev clips of the recipe's run. The `where` of an evaluation only selects among them."""
    trained = _as_trained(settings)
    entries = _train_entries(settings)
    own_devs = _own_devs(trained, loader)
    lacks_dev = [dev is None and trained.finds_dev for dev in own_devs]
    kind = target_kind(settings)
    if not (any(lacks_dev) or kind.are_classes):
        scored = [replace(entry, where=None) for entry, dev in zip(entries, own_devs, strict=True) if dev]
        return select_evaluation(list(filter(None, own_devs)), scored, settings)
    loader = loader.with_settings(trained)
    corpora = [loader.open(entry, for_training=True) for entry in entries]
    divisions = hold_out(corpora, entries, lacks_dev, trained)
    evaluation = select_evaluation(*_found_devs(own_devs, divisions, entries), settings)
    if not kind.are_classes:
        return evaluation
    pairs = zip(divisions, entries, strict=True)
    train = [select(division.train, entry, trained, for_training=True) for division, entry in pairs]
    return kind.taught(evaluation, train)


def _as_trained(settings: DataSettings) -> DataSettings:
    """Return the recipe with the keys by which the run in its output_dir chose dev, if that is its run."""
    folder = settings.run_folder
    if not (folder and (folder / RECIPE_NAME).is_file() and is_run(folder)):
        return settings
    saved = load_recipe(folder / RECIPE_NAME)
    if [entry.name for entry in _train_entries(saved)] != [entry.name for entry in _train_entries(settings)]:
        return settings
    return replace(settings, auto_dev=saved.finds_dev, **{key: getattr(saved, key) for key in _DEV_KEYS})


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
