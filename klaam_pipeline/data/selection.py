"""Choosing a corpus's clips as a recipe asks, and reading each one's target."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from klaam_pipeline.clips.groups import require_column
from klaam_pipeline.clips.teachers import NOT_A_TEST_SET, describe_teachers
from klaam_pipeline.clips.where import matching_rows, require_known_values
from klaam_pipeline.config.recipe import CorpusEntry, Recipe
from klaam_pipeline.config.selection import Condition, read_balance, read_where
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import NO_GROUP, group_name
from klaam_pipeline.text.normalization import TextEdits

logger = logging.getLogger(__name__)


def text_edits(recipe: Recipe) -> TextEdits:
    return TextEdits.of(recipe.chars_to_ignore, recipe.replacements)


def select_evaluation(
    corpora: Sequence[ClipSet], entries: Sequence[CorpusEntry], recipe: Recipe
) -> list[ClipSet]:
    pairs = zip(corpora, entries, strict=True)
    selected = [select(corpus, entry, recipe, for_training=False) for corpus, entry in pairs]
    for corpus in selected:
        if corpus.teachers and not recipe.classifies:
            logger.warning("%s: %s. %s", corpus.name, describe_teachers(corpus.teachers), NOT_A_TEST_SET)
    return list(map(_without_unlabelled, selected)) if recipe.classifies else selected


def select(corpus: ClipSet, entry: CorpusEntry, recipe: Recipe, *, for_training: bool) -> ClipSet:
    """Apply where and the limit on clips, and add each clip's target."""
    conditions = read_where(entry.where)
    if corpus.known_columns is not None:
        require_known_values([corpus.known_columns], conditions, corpus.name)
    corpus = matching(corpus, conditions + read_where(recipe.where))
    limit = recipe.max_train_samples if for_training else recipe.max_eval_samples
    if limit and limit < len(corpus.seconds):
        # A class's clips often lie together, so the first ones would all be of one class.
        spread = np.arange(limit) * len(corpus.seconds) // limit
        corpus = corpus.select(spread if recipe.classifies else range(limit))
    balance = read_balance(entry.balance_by or recipe.balance_by) if for_training else None
    if balance:
        require_column(corpus.all_columns, balance.column, "balance_by", corpus.name)
    return replace(corpus, targets=read_targets(corpus, entry, recipe), balance=balance)


def matching(corpus: ClipSet, conditions: Sequence[Condition]) -> ClipSet:
    if not conditions:
        return corpus
    table = corpus.all_columns if corpus.rows is None else corpus.all_columns.take(corpus.rows)
    rows = matching_rows(table, conditions, corpus.name)
    logger.info("%s: where keeps %s of %s clips", corpus.name, f"{len(rows):,}", f"{len(table):,}")
    return corpus.select(rows)


def target_of(entry: CorpusEntry, recipe: Recipe) -> tuple[str, Callable[[Any], str]]:
    """Return the column that the model predicts, and the function that makes a target of its cell."""
    if recipe.classifies:
        return recipe.label_column_of(entry) or "", group_name
    edits = text_edits(recipe)
    return "text", lambda text: edits.normalize(text, recipe.normalization)


def read_targets(corpus: ClipSet, entry: CorpusEntry, recipe: Recipe) -> Sequence[str]:
    """Return each clip's label, or its text as the model is to write it."""
    column, convert = target_of(entry, recipe)
    if recipe.classifies:
        require_column(corpus.all_columns, column, "label_column", corpus.name)
        return corpus.group_names(column)
    if not any(corpus.values(column)):
        raise InputError(
            f"{corpus.name}: has no transcripts; name their column with --text_column, make some with "
            "klaam-pipeline label, or train a classifier with --task classification"
        )
    return corpus.keep_targets(map(convert, corpus.values(column)))


def _without_unlabelled(corpus: ClipSet) -> ClipSet:
    """Set the clips that have no label aside, where the metrics list them."""
    is_labelled = np.array(corpus.targets) != NO_GROUP
    if is_labelled.all():
        return corpus
    if not is_labelled.any():
        raise InputError(f"{corpus.name}: no clip has a label to score against; use classify to label them")
    unlabelled = corpus.array("id").filter(~is_labelled).to_pylist()
    logger.warning("%s: %d clips have no label, and are not scored", corpus.name, len(unlabelled))
    return replace(corpus.select(np.flatnonzero(is_labelled)), rejected=[*corpus.rejected, *unlabelled])
