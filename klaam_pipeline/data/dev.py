"""Finding the clips to score a run on, when its recipe lists none."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from klaam_pipeline import terminal
from klaam_pipeline.config.recipe import CorpusEntry, Recipe
from klaam_pipeline.config.selection import Condition, read_balance, read_categories
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.selection import matching, target_of
from klaam_pipeline.data.streaming import held_out
from klaam_pipeline.data.streaming.clips import StreamedClips
from klaam_pipeline.prepare.dev_choice import Candidates, Choice, Mask, choose_dev
from klaam_pipeline.prepare.groups import scalar_columns
from klaam_pipeline.prepare.schema import SCORE_COLUMN, has_scores
from klaam_pipeline.prepare.teachers import model_labelled
from klaam_pipeline.prepare.where import meets_all
from klaam_pipeline.segment import NO_GROUP
from klaam_pipeline.text.marks import has_unclear_speech

logger = logging.getLogger(__name__)

MIN_SECONDS_TO_HOLD_OUT = 300  # in all the training corpora
_CHOICE_COLUMNS = ("id", "speaker", "recording", "start", "seconds")


@dataclass(frozen=True, kw_only=True)
class Division:
    """A corpus's clips to train on, and those that are held out of it, if any. Neither has targets yet."""

    train: ClipSet
    dev: ClipSet | None = None


def usable_dev(dev: ClipSet, entry: CorpusEntry, recipe: Recipe) -> ClipSet | None:
    """Return a corpus's own dev split without its model-labelled clips, or None if it cannot be scored."""
    column, _ = target_of(entry, recipe)
    needed = {column, *(condition.column for condition in _conditions(entry, recipe))}
    reason = f"lacks a column of {', '.join(sorted(needed))}"
    if needed <= set(scalar_columns(dev.all_columns)):
        is_labelled = np.zeros(len(dev.seconds), bool) if recipe.classifies else _model_labelled(dev)
        rows = np.flatnonzero(_meets(dev, _conditions(entry, recipe)) & ~is_labelled)
        if any(map(_target_test(dev, entry, recipe), rows.tolist())):
            if is_labelled.any():
                message = "%s: %d clips of its dev split are model-labelled, and are not scored"
                logger.warning(message, entry.name, is_labelled.sum())
                dev = dev.select(np.flatnonzero(~is_labelled))
            return matching(dev, read_categories(entry.where))
        reason = "has no clip that meets where" if _conditions(entry, recipe) else "has nothing to score"
        reason = "is model-labelled" if is_labelled.all() else reason
    logger.warning("%s: its dev split %s, and is not scored", entry.name, reason)
    return None


def hold_out(
    corpora: Sequence[ClipSet], entries: Sequence[CorpusEntry], lacks_dev: Sequence[bool], recipe: Recipe
) -> list[Division]:
    """Divide each corpus that lacks a dev split, unless the run has too little speech to spare any."""
    matches = [
        _meets(corpus, _conditions(entry, recipe)) for corpus, entry in zip(corpora, entries, strict=True)
    ]
    pairs = list(zip(corpora, matches, strict=True))
    seconds = sum(corpus.seconds[is_match].sum() * corpus.scale for corpus, is_match in pairs)
    divisions = [Division(train=corpus) for corpus in corpora]
    if seconds < MIN_SECONDS_TO_HOLD_OUT:
        if any(lacks_dev):
            logger.info("Nothing is held out as dev, since there are under five minutes of speech")
        return divisions
    for number, corpus in enumerate(corpora):
        if lacks_dev[number] and matches[number].any():
            # One corpus may be listed several times, and what another entry trains on cannot be dev.
            trained_elsewhere = [
                chunk
                for other, is_match in pairs
                if other is not corpus and other.location == corpus.location
                for chunk in other.array("id").filter(is_match).chunks
            ]
            divisions[number] = _divide(corpus, entries[number], recipe, trained_elsewhere)
    return divisions


def with_trained_labels(evaluation: Sequence[ClipSet], train: Sequence[ClipSet]) -> list[ClipSet]:
    """Return a classifier's dev corpora without the clips whose label it is not taught."""
    labels = {label for corpus in train for label in _trained_labels(corpus)}
    kept = []
    for corpus in evaluation:
        is_known = np.array([label in labels for label in corpus.targets])
        if not is_known.all():
            unknown = ", ".join(sorted(set(corpus.targets) - labels))
            message = "%s: %d dev clips are not scored, since no training clip has their label: %.500s"
            logger.warning(message, corpus.name, (~is_known).sum(), unknown)
            unscored = corpus.array("id").filter(~is_known).to_pylist()
            corpus = replace(corpus.select(np.flatnonzero(is_known)), rejected=[*corpus.rejected, *unscored])
        if is_known.any():
            kept.append(corpus)
    return kept


def _trained_labels(corpus: ClipSet) -> set[str]:
    if not (corpus.balance and corpus.balance.shares):
        return set(corpus.known_targets)
    shares = corpus.balance.shares
    values = corpus.group_names(corpus.balance.column)
    return {label for label, value in zip(corpus.targets, values, strict=True) if shares.get(value) != 0}


def _divide(
    corpus: ClipSet, entry: CorpusEntry, recipe: Recipe, trained_elsewhere: Sequence[pa.Array]
) -> Division:
    whole = held_out.measure_pool(corpus) if isinstance(corpus, StreamedClips) else corpus
    rows = np.flatnonzero(_meets(whole, _conditions(entry, recipe)))
    choice = _choose(whole.select(rows), entry, recipe, trained_elsewhere)
    dev: ClipSet | None = None
    if choice:
        dev = whole.select(rows[choice.rows])
        dev = held_out.prepare(dev) if isinstance(dev, StreamedClips) else dev
    if not (choice and dev):
        is_labelled = _model_labelled(corpus).all()
        reason = "its clips are model-labelled" if is_labelled else "it has no clips to spare"
        logger.info("%s: nothing is held out as dev, since %s", corpus.name, reason)
        return Division(train=corpus)
    amount = f"{len(dev.seconds):,} clips ({terminal.duration(float(dev.seconds.sum()))})"
    caveat = held_out.caveat(whole) if isinstance(whole, StreamedClips) else ""
    logger.info("%s: %s are held out as dev, %s%s", corpus.name, amount, choice.method, caveat)
    if isinstance(whole, StreamedClips):
        train: ClipSet = whole.without(rows[choice.rows])
    else:
        train = whole.select(np.delete(np.arange(len(whole.seconds)), rows[choice.rows]))
    return Division(train=train, dev=replace(dev, probability=None))


def _choose(
    corpus: ClipSet, entry: CorpusEntry, recipe: Recipe, trained_elsewhere: Sequence[pa.Array]
) -> Choice | None:
    table = pa.table({name: corpus.array(name) for name in _CHOICE_COLUMNS})
    must_train = _model_labelled(corpus)
    if trained_elsewhere:
        must_train |= pc.is_in(table["id"], pa.concat_arrays(trained_elsewhere)).to_numpy()
    if isinstance(corpus, StreamedClips):
        must_train |= ~held_out.in_pool(corpus)
        table = pa.concat_tables([table, held_out.beyond_pool(corpus).select(_CHOICE_COLUMNS)])
    beyond = (0, len(table) - len(must_train))
    clips = Candidates(
        table=table,
        must_train=np.pad(must_train, beyond, constant_values=True),
        strata=np.pad(_strata(corpus, entry, recipe), beyond),
        can_score=_clip_test(corpus, entry, recipe),
    )
    return choose_dev(clips)


def _strata(corpus: ClipSet, entry: CorpusEntry, recipe: Recipe) -> np.ndarray:
    """Number the clips by their class and by their value of balance_by. Training needs all of those."""
    balance = read_balance(entry.balance_by or recipe.balance_by)
    columns = [recipe.label_column_of(entry) if recipe.classifies else None, balance and balance.column]
    strata = np.zeros(len(corpus.seconds), np.int64)
    for column in filter(None, columns):
        if column in scalar_columns(corpus.all_columns):  # or else selecting reports it
            names, codes = np.unique(np.array(corpus.group_names(column), object), return_inverse=True)
            strata = np.unique(strata * len(names) + codes, return_inverse=True)[1]
    return strata


def _clip_test(corpus: ClipSet, entry: CorpusEntry, recipe: Recipe) -> Callable[[int], bool]:
    """Return a test of whether a row can be scored. One that fails stays for training's filters to report."""
    has_target = _target_test(corpus, entry, recipe)
    bounds = corpus.bounds.overridden(recipe.min_seconds, recipe.max_seconds)
    min_score = recipe.min_align_score if has_scores(corpus.all_columns.schema) else None

    def can_score(row: int) -> bool:
        if bounds.fault(float(corpus.seconds[row])) or not has_target(row):
            return False
        score = _cell(corpus, SCORE_COLUMN, row)
        if min_score and score is not None and score < min_score:
            return False
        return recipe.classifies or not (
            recipe.drop_unclear and has_unclear_speech(_cell(corpus, "text", row))
        )

    return can_score


def _target_test(corpus: ClipSet, entry: CorpusEntry, recipe: Recipe) -> Callable[[int], bool]:
    """Return a test of whether a row has a label, or any words once normalised."""
    column, convert = target_of(entry, recipe)

    def has_target(row: int) -> bool:
        cell = _cell(corpus, column, row)
        return cell is not None and convert(cell) not in ("", NO_GROUP)

    return has_target


def _cell(corpus: ClipSet, column: str, row: int) -> Any:
    if column not in corpus.all_columns.column_names:
        return None
    return corpus.all_columns[column][row if corpus.rows is None else int(corpus.rows[row])].as_py()


def _conditions(entry: CorpusEntry, recipe: Recipe) -> Sequence[Condition]:
    return read_categories(entry.where) + read_categories(recipe.where)


def _meets(corpus: ClipSet, conditions: Sequence[Condition]) -> Mask:
    matches = meets_all(corpus.all_columns, conditions, corpus.name)
    return matches if corpus.rows is None else matches[corpus.rows]


def _model_labelled(corpus: ClipSet) -> Mask:
    is_labelled = model_labelled(corpus.all_columns)
    return is_labelled if corpus.rows is None else is_labelled[corpus.rows]
