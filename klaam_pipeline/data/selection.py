"""Choosing a corpus's clips as a recipe asks, and reading each one's target."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from klaam_pipeline.config.recipe import CorpusEntry, Recipe
from klaam_pipeline.config.selection import Condition, read_balance, read_categories, read_where
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare.groups import require_column
from klaam_pipeline.prepare.teachers import NOT_A_TEST_SET, describe_teachers
from klaam_pipeline.prepare.where import matching_rows, meets_all, require_known_values
from klaam_pipeline.segment import NO_GROUP, group_name
from klaam_pipeline.text.normalization import TextEdits

logger = logging.getLogger(__name__)

_MAX_DESCRIBED = 200  # characters of a condition, which may list many ids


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
    conditions += read_where(recipe.where) if for_training else read_categories(recipe.where)
    corpus = matching(corpus, conditions)
    if for_training and recipe.max_train_samples:
        # A class's clips often lie together, so the first ones would all be of one class.
        corpus = _limited(corpus, recipe.max_train_samples, is_spread=recipe.classifies)
    if not for_training:
        all_conditions = read_where(entry.where) + read_where(recipe.where)
        if recipe.max_eval_samples or any(condition.is_threshold for condition in all_conditions):
            corpus = replace(corpus, is_reselected=True)
        corpus = _limited(corpus, recipe.max_eval_samples or len(corpus.seconds), is_spread=True)
    if recipe.classifies:
        column, convert = target_of(entry, recipe)
        labelled = [
            row | {"target": convert(row[column])} for row in corpus.unheard if row.get(column) is not None
        ]
        corpus = replace(corpus, unheard=labelled)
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
    unheard = [row for row in corpus.unheard if _row_meets(row, conditions, table.schema)]
    described = " and ".join(str(condition)[:_MAX_DESCRIBED] for condition in conditions)
    selection = [*corpus.selection, f"{described} keeps {len(rows):,} of {len(table):,} clips"]
    return replace(corpus.select(rows), unheard=unheard, selection=selection)


def _row_meets(row: dict[str, Any], conditions: Sequence[Condition], schema: pa.Schema) -> bool:
    columns = {condition.column: schema.field(condition.column).type for condition in conditions}
    try:
        table = pa.table({name: pa.array([row.get(name)]).cast(type) for name, type in columns.items()})
    except pa.ArrowException:  # a cell of another type meets nothing
        return False
    return bool(meets_all(table, conditions, "")[0])


def _limited(corpus: ClipSet, limit: int, *, is_spread: bool) -> ClipSet:
    clips = len(corpus.seconds)
    if limit >= clips:
        return corpus
    return replace(
        corpus.select(np.arange(limit) * clips // limit if is_spread else range(limit)),
        unheard=corpus.unheard[: len(corpus.unheard) * limit // clips],
        selection=[*corpus.selection, f"a sample has {limit:,} of {clips:,} clips"],
    )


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
