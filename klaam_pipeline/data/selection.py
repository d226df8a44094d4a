"""Choosing a corpus's clips as a recipe asks, and reading each one's target."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from klaam_pipeline.config.data_settings import CorpusEntry, DataSettings
from klaam_pipeline.config.selection import Condition, read_balance, read_categories, read_where
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.corrected import without_dropped
from klaam_pipeline.data.targets import target_kind
from klaam_pipeline.prepare.groups import require_column
from klaam_pipeline.prepare.where import matching_rows, meets_all, require_known_values

logger = logging.getLogger(__name__)

_MAX_DESCRIBED = 200  # characters of a condition, which may list many ids


def select_evaluation(
    corpora: Sequence[ClipSet], entries: Sequence[CorpusEntry], settings: DataSettings
) -> list[ClipSet]:
    pairs = zip(corpora, entries, strict=True)
    kind = target_kind(settings)
    return [kind.for_scoring(select(corpus, entry, settings, for_training=False)) for corpus, entry in pairs]


def select(corpus: ClipSet, entry: CorpusEntry, settings: DataSettings, *, for_training: bool) -> ClipSet:
    """Apply where and the limit on clips, and add each clip's target."""
    kind = target_kind(settings)
    conditions = read_where(entry.where)
    if corpus.known_columns is not None:
        require_known_values([corpus.known_columns], conditions, corpus.name)
    conditions += read_where(settings.where) if for_training else read_categories(settings.where)
    corpus = matching(corpus, conditions)
    if for_training and settings.max_train_samples:
        # A class's clips often lie together, so the first ones would all be of one class.
        corpus = _limited(corpus, settings.max_train_samples, is_spread=kind.are_classes)
    if not for_training:
        all_conditions = read_where(entry.where) + read_where(settings.where)
        if settings.max_eval_samples or any(condition.is_threshold for condition in all_conditions):
            corpus = replace(corpus, is_reselected=True)
        corpus = _limited(corpus, settings.max_eval_samples or len(corpus.seconds), is_spread=True)
    corpus = without_dropped(corpus)
    balance = read_balance(entry.balance_by or settings.balance_by) if for_training else None
    if balance:
        require_column(corpus.all_columns, balance.column, "balance_by", corpus.name)
    return replace(kind.with_targets(corpus, entry), balance=balance)


def matching(corpus: ClipSet, conditions: Sequence[Condition]) -> ClipSet:
    if not conditions:
        return corpus
    table = corpus.all_columns if corpus.rows is None else corpus.all_columns.take(corpus.rows)
    rows = matching_rows(table, conditions, corpus.name)
    logger.info("%s: where keeps %s of %s clips", corpus.name, f"{len(rows):,}", f"{len(table):,}")
    unheard = [row for row in corpus.unheard if _row_meets(row, conditions, table.schema)]
    dropped = [row for row in corpus.dropped if _row_meets(row, conditions, table.schema)]
    described = " and ".join(str(condition)[:_MAX_DESCRIBED] for condition in conditions)
    selection = [*corpus.selection, f"{described} keeps {len(rows):,} of {len(table):,} clips"]
    return replace(corpus.select(rows), unheard=unheard, dropped=dropped, selection=selection)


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
