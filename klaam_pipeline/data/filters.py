"""Leaving out the clips that cannot be trained on."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import repeat

import numpy as np

from klaam_pipeline.config.data_settings import BatchSettings
from klaam_pipeline.data.balance import apply_balance
from klaam_pipeline.data.clip_set import AnyClipSet, ClipSet
from klaam_pipeline.data.left_out import Fault, LeftOut, describe_left_out
from klaam_pipeline.data.targets import FrameCounter, target_kind
from klaam_pipeline.errors import InputError
from klaam_pipeline.frames import DecoderWindow
from klaam_pipeline.prepare.model_pass import describe_low_score
from klaam_pipeline.prepare.schema import SCORE_COLUMN, has_scores
from klaam_pipeline.run_layout import LEFT_OUT_NAME
from klaam_pipeline.segment import NO_GROUP

logger = logging.getLogger(__name__)


def select_trainable(
    corpora: Sequence[ClipSet],
    settings: BatchSettings,
    count_frames: FrameCounter,
    window: DecoderWindow | None = None,
) -> tuple[list[ClipSet], list[LeftOut]]:
    """Return the corpora, balanced and without the clips that cannot be trained on, and those clips."""
    kept = []
    corpora, all_left_out = _without_emptied(corpora)
    faults_by_corpus = [find_faults(corpus, settings, count_frames, window) for corpus in corpora]
    target_kind(settings).add_joint_faults(corpora, faults_by_corpus)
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
        kept.append(with_max_speeds(corpus, settings, count_frames))
    return apply_balance(kept, settings), all_left_out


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


def with_max_speeds(corpus: AnyClipSet, settings: BatchSettings, count_frames: FrameCounter) -> AnyClipSet:
    """Return the clips with the highest speed at which each may be played."""
    speeds = target_kind(settings).max_speeds(corpus, settings.speed_perturbation or (), count_frames)
    return replace(corpus, max_speeds=speeds)


def find_faults(
    corpus: ClipSet, settings: BatchSettings, count_frames: FrameCounter, window: DecoderWindow | None
) -> list[Fault | None]:
    """Return each clip's first fault, if it has one."""
    bounds = corpus.bounds.overridden(settings.min_seconds, settings.max_seconds)
    target_faults = target_kind(settings).faults(corpus, count_frames)
    score_faults = _score_faults(corpus, settings.min_align_score)
    length_faults = map(bounds.fault, map(float, corpus.seconds))
    kinds = (
        length_faults,
        _window_faults(corpus, window),
        target_faults,
        score_faults,
        _balance_faults(corpus),
    )
    return [next(filter(None, faults), None) for faults in zip(*kinds, strict=True)]


def _window_faults(corpus: ClipSet, window: DecoderWindow | None) -> Iterable[Fault | None]:
    if window is None:
        return repeat(None, len(corpus.seconds))

    def fault(seconds: float, text: str) -> Fault | None:
        if seconds > window.seconds:
            advice = f"prepare it with --max_seconds {window.seconds:g} and --align_model, which splits it"
            return "too_long", f"lasts {seconds:.1f} s, and the model hears {window.seconds:g}; {advice}"
        if not window.has_room_for(text):
            return "too_much_text", f"has more than the decoder's {window.positions} tokens; check its times"
        return None

    return map(fault, corpus.seconds.tolist(), corpus.targets)


def _balance_faults(corpus: ClipSet) -> Iterable[Fault | None]:
    if corpus.balance is None:
        return repeat(None, len(corpus.seconds))
    column = corpus.balance.column
    fault = ("no_value", f"has no {column} to balance by; fill it in")
    return (fault if name == NO_GROUP else None for name in corpus.group_names(column))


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
