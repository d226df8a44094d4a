"""Leaving out the clips that cannot be trained on."""

import logging
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import repeat
from typing import TypeVar

import numpy as np

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data import text_filters
from klaam_pipeline.data.balance import apply_balance
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.text_filters import Fault, FrameCounter
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare.model_pass import describe_low_score
from klaam_pipeline.prepare.schema import SCORE_COLUMN, has_scores
from klaam_pipeline.run_layout import LEFT_OUT_NAME
from klaam_pipeline.segment import NO_GROUP, OVERLAP_REASON, Rejection

logger = logging.getLogger(__name__)

_MAX_NAMED = 10  # clips in a warning

AnyClipSet = TypeVar("AnyClipSet", bound=ClipSet)


@dataclass(frozen=True, kw_only=True)
class LeftOut:
    """A clip that is not trained on, and why."""

    corpus: str
    id: str
    reason: str
    message: str

    @classmethod
    def of(cls, corpus: str, rejection: Rejection) -> "LeftOut":
        """Return a row that `prepare` would have rejected, with its file and line."""
        return cls(corpus=corpus, id=rejection.id, reason=rejection.reason.value, message=str(rejection))

    @classmethod
    def overlapping(cls, corpus: str, id: str, held_out_id: str) -> "LeftOut":
        message = f"has the sound of {held_out_id}, which is held out as dev or test"
        return cls(corpus=corpus, id=id, reason=OVERLAP_REASON, message=message)


def select_trainable(
    corpora: Sequence[ClipSet], recipe: Recipe, count_frames: FrameCounter
) -> tuple[list[ClipSet], list[LeftOut]]:
    """Return the corpora, balanced and without the clips that cannot be trained on, and those clips."""
    kept = []
    corpora, all_left_out = _without_emptied(corpora)
    faults_by_corpus = [find_faults(corpus, recipe, count_frames) for corpus in corpora]
    if recipe.min_char_count and not recipe.classifies:
        text_filters.add_rare_character_faults(corpora, faults_by_corpus, recipe.min_char_count)
    for corpus, faults in zip(corpora, faults_by_corpus, strict=True):
        rows = np.flatnonzero([not fault for fault in faults])
        if len(rows) < len(faults):
            left_out = list_left_out(corpus, faults)
            if not len(rows):
                first = left_out[0]
                raise InputError(
                    f"{corpus.name}: no clip can be trained on; the first, {first.id}, {first.message}"
                )
            logger.warning("%s", describe_left_out(left_out, LEFT_OUT_NAME))
            all_left_out += left_out
            corpus = corpus.select(rows)
        kept.append(with_max_speeds(corpus, recipe, count_frames))
    return apply_balance(kept, recipe), all_left_out


def _without_emptied(corpora: Sequence[ClipSet]) -> tuple[list[ClipSet], list[LeftOut]]:
    """Return the corpora that have clips beside those that overlap held-out audio, and those clips."""
    all_left_out = []
    for corpus in corpora:
        if left_out := [LeftOut.overlapping(corpus.name, *ids) for ids in corpus.overlapping]:
            logger.warning("%s", describe_left_out(left_out, LEFT_OUT_NAME))
            all_left_out += left_out
    rest = [corpus for corpus in corpora if len(corpus.seconds)]
    if len(rest) == len(corpora):
        return rest, all_left_out
    if all(corpus.probability == 0 for corpus in rest):
        raise InputError(
            f"{all_left_out[0].corpus}: every clip is also in dev or test, so nothing is left to train on; "
            "list other audio under eval, or none, and a part is held out for you"
        )
    total = sum(corpus.probability or 0 for corpus in rest)
    rest = [replace(corpus, probability=corpus.probability and corpus.probability / total) for corpus in rest]
    return rest, all_left_out


def with_max_speeds(corpus: AnyClipSet, recipe: Recipe, count_frames: FrameCounter) -> AnyClipSet:
    """Return the clips with the highest speed at which each may be played."""
    if recipe.classifies:
        return replace(corpus, max_speeds=math.inf)
    return replace(
        corpus, max_speeds=text_filters.find_max_speeds(corpus, recipe.speed_perturbation or (), count_frames)
    )


def find_faults(corpus: ClipSet, recipe: Recipe, count_frames: FrameCounter) -> list[Fault | None]:
    """Return each clip's first fault, if it has one."""
    bounds = corpus.bounds.overridden(recipe.min_seconds, recipe.max_seconds)
    if recipe.classifies:
        target_faults = _missing(corpus.targets, ("no_label", "has no label; fill it in"))
    else:
        target_faults = text_filters.text_faults(corpus, recipe, count_frames)
    score_faults = _score_faults(corpus, recipe.min_align_score)
    clips = zip(map(float, corpus.seconds), target_faults, score_faults, _balance_faults(corpus), strict=True)
    return [bounds.fault(seconds) or target or score or balance for seconds, target, score, balance in clips]


def _missing(names: Iterable[str], fault: Fault) -> Iterable[Fault | None]:
    return (fault if name == NO_GROUP else None for name in names)


def _balance_faults(corpus: ClipSet) -> Iterable[Fault | None]:
    if corpus.balance is None:
        return repeat(None, len(corpus.seconds))
    column = corpus.balance.column
    return _missing(corpus.group_names(column), ("no_value", f"has no {column} to balance by; fill it in"))


def _score_faults(corpus: ClipSet, min_score: float | None) -> Iterable[Fault | None]:
    if min_score and has_scores(corpus.all_columns.schema):
        return [
            None
            if score is None or score >= min_score
            else ("misaligned", describe_low_score(score, min_score))
            for score in corpus.values(SCORE_COLUMN)
        ]
    if min_score:
        logger.warning("%s: has no scores for min_align_score; prepare it with --align_model", corpus.name)
    return repeat(None, len(corpus.seconds))


def list_left_out(corpus: ClipSet, faults: Sequence[Fault | None]) -> list[LeftOut]:
    left_out = []
    for clip_id, fault in zip(corpus.values("id"), faults, strict=True):
        if fault:
            reason, message = fault
            left_out.append(LeftOut(corpus=corpus.name, id=clip_id, reason=str(reason), message=message))
    return left_out


def describe_left_out(left_out: list[LeftOut], file_name: str) -> str:
    """Return the count for each reason, and the first few of one corpus's clips."""
    counts = Counter(clip.reason for clip in left_out)
    reasons = ", ".join(f"{reason}: {count:,}" for reason, count in counts.items())
    lines = [f"{left_out[0].corpus}: clips left out of training ({reasons})"]
    lines += [f"  {clip.id} {clip.message}" for clip in left_out[:_MAX_NAMED]]
    if len(left_out) > _MAX_NAMED:
        lines.append(f"  and {len(left_out) - _MAX_NAMED:,} more; a run lists all in {file_name}")
    return "\n".join(lines)
