"""Finding the clips to score a run on, when its recipe lists none."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from klaam_pipeline import terminal
from klaam_pipeline.config.data_settings import CorpusEntry, DataSettings
from klaam_pipeline.config.selection import Condition, read_balance, read_categories
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.selection import matching
from klaam_pipeline.data.targets import target_kind
from klaam_pipeline.prepare.dev_choice import Candidates, Choice, Mask, choose_dev
from klaam_pipeline.prepare.groups import scalar_columns
from klaam_pipeline.prepare.schema import SCORE_COLUMN, has_scores
from klaam_pipeline.prepare.where import meets_all
from klaam_pipeline.segment import NO_GROUP

logger = logging.getLogger(__name__)

MIN_SECONDS_TO_HOLD_OUT = 300  # in all the training corpora
_CHOICE_COLUMNS = ("id", "speaker", "recording", "start", "seconds")


@dataclass(frozen=True, kw_only=True)
class Division:
    """A corpus's clips to train on, and those that are held out of it, if any. Neither has targets yet."""

    train: ClipSet
    dev: ClipSet | None = None


def usable_dev(dev: ClipSet, entry: CorpusEntry, settings: DataSettings) -> ClipSet | None:
    """Return a corpus's own dev split without its model-labelled clips, or None if it cannot be scored."""
    kind = target_kind(settings)
    needed = {kind.column(entry), *(condition.column for condition in _conditions(entry, settings))}
    reason = f"lacks a column of {', '.join(sorted(needed))}"
    if needed <= set(scalar_columns(dev.all_columns)):
        is_labelled = kind.made_by_model(dev)
        rows = np.flatnonzero(_meets(dev, _conditions(entry, settings)) & ~is_labelled)
        if any(map(_target_test(dev, entry, settings), rows.tolist())):
            if is_labelled.any():
                message = "%s: %d clips of its dev split are model-labelled, and are not scored"
                logger.warning(message, entry.name, is_labelled.sum())
                dev = dev.select(np.flatnonzero(~is_labelled))
            return matching(dev, read_categories(entry.where))
        reason = "has no clip that meets where" if _conditions(entry, settings) else "has nothing to score"
        reason = "is model-labelled" if is_labelled.all() else reason
    logger.warning("%s: its dev split %s, and is not scored", entry.name, reason)
    return None


def hold_out(
    corpora: Sequence[ClipSet],
    entries: Sequence[CorpusEntry],
    lacks_dev: Sequence[bool],
    settings: DataSettings,
) -> list[Division]:
    """Divide each corpus that lacks a dev split, unless the run has too little speech to spare any."""
    matches = [
        _meets(corpus, _conditions(entry, settings)) for corpus, entry in zip(corpora, entries, strict=True)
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
            divisions[number] = _divide(corpus, entries[number], settings, trained_elsewhere)
    return divisions


def _divide(
    corpus: ClipSet, entry: CorpusEntry, settings: DataSettings, trained_elsewhere: Sequence[pa.Array]
) -> Division:
    whole = corpus.for_holding_out()
    rows = np.flatnonzero(_meets(whole, _conditions(entry, settings)))
    choice = _choose(whole.select(rows), entry, settings, trained_elsewhere)
    dev = whole.select(rows[choice.rows]).as_prepared() if choice else None
    if not (choice and dev):
        is_labelled = corpus.model_labelled.all()
        reason = "its clips are model-labelled" if is_labelled else "it has no clips to spare"
        logger.info("%s: nothing is held out as dev, since %s", corpus.name, reason)
        return Division(train=corpus)
    amount = f"{len(dev.seconds):,} clips ({terminal.duration(float(dev.seconds.sum()))})"
    logger.info(
        "%s: %s are held out as dev, %s%s", corpus.name, amount, choice.method, whole.held_out_caveat()
    )
    if corpus.dropped:  # when the corpus was prepared, so it is not known which of them would be dev
        note = f"dev is held out of clips from which corrections have dropped {len(corpus.dropped):,}"
        dev = replace(dev, dropped=(), selection=[*dev.selection, note])
    return Division(train=whole.without(rows[choice.rows]), dev=replace(dev, probability=None))


def _choose(
    corpus: ClipSet, entry: CorpusEntry, settings: DataSettings, trained_elsewhere: Sequence[pa.Array]
) -> Choice | None:
    table = pa.table({name: corpus.array(name) for name in _CHOICE_COLUMNS})
    must_train = corpus.model_labelled | ~corpus.may_hold_out()
    if trained_elsewhere:
        must_train |= pc.is_in(table["id"], pa.concat_arrays(trained_elsewhere)).to_numpy()
    if (unmeasured := corpus.unmeasured_rows()) is not None:
        table = pa.concat_tables([table, unmeasured.select(_CHOICE_COLUMNS)])
    beyond = (0, len(table) - len(must_train))
    clips = Candidates(
        table=table,
        must_train=np.pad(must_train, beyond, constant_values=True),
        strata=np.pad(_strata(corpus, entry, settings), beyond),
        can_score=_clip_test(corpus, entry, settings),
    )
    return choose_dev(clips)


def _strata(corpus: ClipSet, entry: CorpusEntry, settings: DataSettings) -> np.ndarray:
    """Number the clips by their class and by their value of balance_by. Training needs all of those."""
    balance = read_balance(entry.balance_by or settings.balance_by)
    kind = target_kind(settings)
    columns = [kind.column(entry) if kind.are_classes else None, balance and balance.column]
    strata = np.zeros(len(corpus.seconds), np.int64)
    for column in filter(None, columns):
        if column in scalar_columns(corpus.all_columns):  # or else selecting reports it
            names, codes = np.unique(np.array(corpus.group_names(column), object), return_inverse=True)
            strata = np.unique(strata * len(names) + codes, return_inverse=True)[1]
    return strata


def _clip_test(corpus: ClipSet, entry: CorpusEntry, settings: DataSettings) -> Callable[[int], bool]:
    """Return a test of whether a row can be scored. One that fails stays for training's filters to report."""
    has_target = _target_test(corpus, entry, settings)
    kind = target_kind(settings)
    bounds = corpus.bounds.overridden(settings.min_seconds, settings.max_seconds)
    min_score = settings.min_align_score if has_scores(corpus.all_columns.schema) else None

    def can_score(row: int) -> bool:
        if bounds.fault(float(corpus.seconds[row])) or not has_target(row):
            return False
        score = _cell(corpus, SCORE_COLUMN, row)
        if min_score and score is not None and score < min_score:
            return False
        return not kind.is_unclear(_cell(corpus, "text", row))

    return can_score


def _target_test(corpus: ClipSet, entry: CorpusEntry, settings: DataSettings) -> Callable[[int], bool]:
    """Return a test of whether a row has a label, or any words once normalised."""
    kind = target_kind(settings)

    def has_target(row: int) -> bool:
        cell = _cell(corpus, kind.column(entry), row)
        return cell is not None and kind.convert(cell) not in ("", NO_GROUP)

    return has_target


def _cell(corpus: ClipSet, column: str, row: int) -> Any:
    if column not in corpus.all_columns.column_names:
        return None
    return corpus.all_columns[column][row if corpus.rows is None else int(corpus.rows[row])].as_py()


def _conditions(entry: CorpusEntry, settings: DataSettings) -> Sequence[Condition]:
    return read_categories(entry.where) + read_categories(settings.where)


def _meets(corpus: ClipSet, conditions: Sequence[Condition]) -> Mask:
    matches = meets_all(corpus.all_columns, conditions, corpus.name)
    return matches if corpus.rows is None else matches[corpus.rows]
