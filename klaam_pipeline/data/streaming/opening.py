"""Opening a recipe's corpus for streaming."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from klaam_pipeline.config.data_settings import CorpusEntry, DataSettings
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.config.selection import Condition, read_where
from klaam_pipeline.corpora.corrections import Corrections
from klaam_pipeline.data.corrected import correct, without_dropped
from klaam_pipeline.data.streaming.blocks import BlockCache
from klaam_pipeline.data.streaming.clips import StreamedClips, Unmeasured
from klaam_pipeline.data.streaming.corpus import ShardedCorpus, open_corpus
from klaam_pipeline.data.streaming.index import content_key
from klaam_pipeline.data.streaming.shards import Layout, find_shards
from klaam_pipeline.data.targets import target_kind
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare import summary
from klaam_pipeline.prepare.max_hours import sample_order, take_hours
from klaam_pipeline.prepare.slicing import DEFAULT_MAX_SECONDS, LONGEST_CLIP_SECONDS
from klaam_pipeline.prepare.where import matching_rows, meets_all, require_known_values
from klaam_pipeline.segment import Reason, Rejection
from klaam_pipeline.storage.cache import BLOCKS_FOLDER, InUse, cache_folder

logger = logging.getLogger(__name__)

_BLOCKS_SHARE = 0.9  # of stream_cache_gb; the rest is for the indexes, and for sizes that were underestimated
_SAMPLE_CLIPS = 1_000
_MAX_SAMPLE_BLOCKS = 32
_SPARE_FOR_DEV = 0.5  # of max_train_samples, which must still be met once dev is held out


def open_streamed(
    location: Path | str,
    entry: CorpusEntry,
    options: CorpusOptions,
    splits: Sequence[str],
    settings: DataSettings,
    corrections: Corrections | None,
) -> StreamedClips:
    """Return a corpus's clips without their targets, or a sample of them if their lengths are not known."""
    root = cache_folder(settings.cache_dir)
    folder = root / f"{Path(location).name}-index-{content_key(str(location))[:16]}"
    in_use = (InUse(folder), InUse(root / BLOCKS_FOLDER))
    cache = BlockCache(root / BLOCKS_FOLDER, int(settings.stream_cache_gb * 1e9 * _BLOCKS_SHARE))
    shards = open_corpus(find_shards(location, options, splits), options, folder, cache)
    shards = replace(shards, table=correct(shards.table, corrections), corrections=corrections)
    if not shards.store.blocks:
        raise _no_clips_error(location, shards.rejections)
    corpus = StreamedClips(
        name=entry.name,
        location=location,
        seconds=shards.table["seconds"].to_numpy(),
        targets=[],
        all_columns=shards.table.drop_columns("audio"),
        bounds=shards.bounds,
        crop_seconds=settings.window_seconds,
        probability=entry.probability,
        in_use=in_use,
        shards=shards,
        entry=entry,
        target_kind=target_kind(settings),
        scratch=folder,
        addresses=shards.table["audio"],
        blocks=np.arange(len(shards.store.blocks)),
        first_rows=shards.first_rows,
        is_reselected=_is_read_otherwise(shards, options),
    )
    if shards.rejections:
        count = len(shards.rejections)
        logger.warning("%s: rejected rows: %d\n%s", entry.name, count, summary.by_reason(shards.rejections))
    if shards.store.measures:
        _require_measurable(corpus, settings)
        return _sample(corpus, options.max_hours, settings)
    if options.max_hours and corpus.seconds.sum() > options.max_hours * 3600:
        return _first_hours(corpus, options.max_hours)
    return corpus


def _is_read_otherwise(shards: ShardedCorpus, options: CorpusOptions) -> bool:
    """Tell whether the releases before these rules may have taken other clips."""
    is_parquet = shards.store.layout == Layout.PARQUET
    has_spans = is_parquet and pc.any(pc.struct_field(shards.table["audio"], "is_span")).as_py()
    has_repeats = any(rejection.reason == Reason.DUPLICATE for rejection in shards.rejections)
    is_widened = DEFAULT_MAX_SECONDS < shards.bounds.max_seconds < LONGEST_CLIP_SECONDS
    return bool((is_parquet and options.max_hours) or has_spans or has_repeats or is_widened)


def _first_hours(corpus: StreamedClips, hours: float) -> StreamedClips:
    """Return the clips that first add up to `hours`, with the blocks in the order of a sample."""
    block_ranks = np.argsort(corpus.in_order_of_max_hours(corpus.blocks))
    order = np.repeat(block_ranks, np.diff(corpus.first_rows)).argsort(kind="stable")
    return corpus.select(sorted(take_hours(zip(order, corpus.seconds[order], strict=True), hours)))


def _require_measurable(corpus: StreamedClips, settings: DataSettings) -> None:
    cause = f"{corpus.name}: its shards give no clip lengths apart from their audio"
    if corpus.entry.balance_by or settings.balance_by:
        raise InputError(
            f"{cause}, which balance_by needs; list it once for each value, with where and probability"
        )
    if settings.min_char_count and not corpus.target_kind.are_classes:
        raise InputError(f"{cause}, which min_char_count needs; remove that, or prepare and push the corpus")


def _sample(corpus: StreamedClips, max_hours: float | None, settings: DataSettings) -> StreamedClips:
    """Measure a few blocks. They stand for the corpus in the plan and in the out-of-memory check."""
    conditions = read_where(corpus.entry.where) + read_where(settings.where)
    listed = _listed_matches(corpus, conditions)
    blocks = corpus.blocks if listed is None else corpus.blocks[np.diff(listed.block_edges()) > 0]
    limit = settings.max_train_samples
    if limit and settings.finds_dev:
        limit += math.ceil(limit * _SPARE_FOR_DEV)
    shuffled = sorted(blocks.tolist(), key=lambda block: sample_order(str(block)))
    order = corpus.in_order_of_max_hours(blocks) if max_hours else shuffled

    tables: list[pa.Table] = []
    rejections: list[Rejection] = []
    matches = 0
    seconds = 0.0
    for block in order if limit else order[:_MAX_SAMPLE_BLOCKS]:
        (table,), block_rejections = corpus.shards.measure([block])
        tables.append(table)
        rejections += block_rejections
        if {condition.column for condition in conditions} <= set(table.column_names):
            matches += int(meets_all(table, conditions, corpus.name).sum())
        seconds += table["seconds"].to_numpy().sum()
        if matches >= (limit or _SAMPLE_CLIPS) or seconds >= 3600 * (max_hours or math.inf):
            break
    sample = corpus.with_blocks(order[: len(tables)], tables)
    if not sample.seconds.any():
        raise _no_clips_error(corpus.location, rejections)
    if limit:  # the sample is then all that is trained on
        return replace(
            sample, shards=replace(sample.shards, rejections=[*sample.shards.rejections, *rejections])
        )

    sizes = np.cumsum([corpus.shards.store.blocks[block].size for block in order])
    sample_size = sizes[len(tables) - 1]
    if max_hours:
        estimated_seconds = np.diff(sizes, prepend=0) / sample_size * seconds
        order = list(take_hours(zip(order, estimated_seconds, strict=True), max_hours))
    unmeasured = Unmeasured(
        blocks=np.sort(order),
        scale=float(sizes[len(order) - 1] / sample_size),
        targets=None if listed is None else corpus.target_kind.with_targets(listed, corpus.entry).targets,
        target_ids=None if listed is None else listed.array("id"),
    )
    return replace(sample, unmeasured=unmeasured)


def _listed_matches(corpus: StreamedClips, conditions: Sequence[Condition]) -> StreamedClips | None:
    """Return the rows that may match, going by the light columns, or None if those lie among the audio."""
    if not len(corpus.all_columns):
        return None
    known = [condition for condition in conditions if condition.column not in ("seconds", "end")]
    if not meets_all(corpus.all_columns, known, corpus.name).any():
        require_known_values([corpus.all_columns], known, corpus.name)
    return without_dropped(corpus.select(matching_rows(corpus.all_columns, known, corpus.name)))


def _no_clips_error(location: object, rejections: Sequence[Rejection]) -> InputError:
    reasons = (
        f"\n{summary.by_reason(rejections)}" if rejections else "; check that its shards hold audio and text"
    )
    return InputError(f"{location}: no row could be made into a clip{reasons}")
