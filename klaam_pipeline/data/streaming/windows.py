"""Dividing a run's corpora into blocks for its schedule, and measuring a window of them as it comes up."""

import logging
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from klaam_pipeline import terminal
from klaam_pipeline.config.data_settings import BatchSettings
from klaam_pipeline.config.selection import read_where
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.filters import find_faults, list_left_out, with_max_speeds
from klaam_pipeline.data.left_out import Fault, LeftOut
from klaam_pipeline.data.streaming.clips import StreamedClips
from klaam_pipeline.data.targets import FrameCounter
from klaam_pipeline.errors import InputError
from klaam_pipeline.frames import DecoderWindow, wav2vec2_frames
from klaam_pipeline.prepare.where import meets_all
from klaam_pipeline.sampling.bucketing import Lengths, Rows
from klaam_pipeline.sampling.label_mixing import Labels
from klaam_pipeline.sampling.windows import BlockedCorpus, Clips
from klaam_pipeline.segment import DROPPED_COLUMN
from klaam_pipeline.storage import disk_space

logger = logging.getLogger(__name__)

# The cache holds the last window, the present one and the next, and has some room to spare.
_WINDOWS_IN_CACHE = 4
# More would lower the padding only a little, and delay the first step.
_WINDOW_CLIPS = 12_800
_MIN_WINDOW_BLOCKS = 128  # where they fit, however many clips they hold: a block may be a single speaker
_MEASURED_WINDOW_BYTES = 2**29


@dataclass(frozen=True, kw_only=True)
class Screening:
    """What a clip that is measured during the run is checked against, and the clips that failed."""

    count_frames: FrameCounter = wav2vec2_frames
    outputs: Sequence[str] = ()  # the model's tokens or labels
    decoder_window: DecoderWindow | None = None  # Whisper's, whose tokens spell any text
    left_out: list[LeftOut] = field(default_factory=list)


def block_corpora(
    corpora: Sequence[ClipSet], labels: Labels | None, settings: BatchSettings, screening: Screening
) -> tuple[list[BlockedCorpus], list[BlockedCorpus]]:
    """Return the corpora for a schedule, and their stand-ins. Rows count through them, laid end to end."""
    streamed = [corpus for corpus in corpora if isinstance(corpus, StreamedClips) and corpus.share != 0]
    window_bytes = window_size(settings, len(streamed))
    blocked = []
    stand_ins = []
    first_row = 0
    for corpus in corpora:
        known = _known_clips(corpus, first_row, labels, window_bytes, settings)
        stand_ins.append(known)
        if isinstance(corpus, StreamedClips) and corpus.unmeasured:
            blocks = corpus.unmeasured.blocks
            sizes = _block_sizes(corpus, blocks, window_bytes, settings)
            known = replace(
                known,
                blocks=blocks,
                costs=np.maximum(sizes / window_bytes, np.minimum(sizes / _MEASURED_WINDOW_BYTES, 1 / 2)),
                mean_lengths=np.zeros(len(blocks)),
                block_clips=None,
                load=partial(_measure_window, corpus, settings, screening),
            )
        blocked.append(known)
        first_row += len(corpus.seconds)
    return blocked, stand_ins


def window_size(settings: BatchSettings, streamed_corpora: int) -> float:
    """Return the most bytes that one corpus's window may hold."""
    return settings.stream_cache_gb * 1e9 / _WINDOWS_IN_CACHE / max(streamed_corpora, 1)


def window_costs(block_bytes: Lengths, block_clips: Rows, window_bytes: float) -> Lengths:
    """Return the part of a window that each block takes."""
    by_clips = np.minimum(block_clips / _WINDOW_CLIPS, 1 / _MIN_WINDOW_BLOCKS)
    return np.maximum(block_bytes / window_bytes, by_clips)


def require_cache_space(corpora: Sequence[ClipSet], settings: BatchSettings) -> None:
    """Say how much disk the cache of blocks may take, and refuse if there is less."""
    streamed = {
        id(corpus.shards): corpus.shards.store for corpus in corpora if isinstance(corpus, StreamedClips)
    }
    if streamed:
        cache = next(iter(streamed.values())).cache
        total = sum(block.size for store in streamed.values() for block in store.blocks)
        needed = min(total, cache.max_bytes) - cache.used_bytes()
        disk_space.require(
            cache.folder, needed, "streaming", "lower stream_cache_gb, or give another cache_dir"
        )


def _known_clips(
    corpus: ClipSet, first_row: int, labels: Labels | None, window_bytes: float, settings: BatchSettings
) -> BlockedCorpus:
    lengths = corpus.played_seconds
    max_speeds = np.broadcast_to(corpus.max_speeds, lengths.shape)
    blocks, edges, costs = np.zeros(1, np.intp), np.array([0, len(lengths)]), np.ones(1)
    if isinstance(corpus, StreamedClips):
        all_edges = corpus.block_edges()
        blocks = corpus.blocks[np.diff(all_edges) > 0]
        edges = np.unique(all_edges)
        costs = window_costs(
            _block_sizes(corpus, blocks, window_bytes, settings), np.diff(edges), window_bytes
        )
    spans = dict(zip(blocks.tolist(), zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True), strict=True))

    def load(window: Rows) -> Clips:
        rows = np.concatenate([np.arange(*spans[block]) for block in window.tolist()])
        return Clips(
            rows=first_row + rows,
            lengths=lengths[rows],
            max_speeds=max_speeds[rows],
            labels=None if labels is None else labels[first_row + rows],
        )

    return BlockedCorpus(
        blocks=blocks,
        costs=costs,
        mean_lengths=np.add.reduceat(lengths, edges[:-1]) / np.diff(edges),
        load=load,
        clips=len(lengths) * corpus.scale,
        seconds=float(lengths.sum()) * corpus.scale,
        block_clips=np.diff(edges) if settings.interleave_shards else None,
    )


def _block_sizes(
    corpus: StreamedClips, numbers: Rows, window_bytes: float, settings: BatchSettings
) -> Lengths:
    blocks = [corpus.shards.store.blocks[number] for number in numbers.tolist()]
    largest = max(blocks, key=lambda block: block.size)
    if largest.size > window_bytes and corpus.share != 0:
        needed = math.ceil(1000 * settings.stream_cache_gb * largest.size / window_bytes) / 1000
        raise InputError(
            f"{largest.shard}: must be fetched {terminal.size(largest.size)} at a time; raise "
            f"stream_cache_gb to {needed:g} or more"
        )
    return np.array([block.size for block in blocks], np.float64)


def _measure_window(
    corpus: StreamedClips, settings: BatchSettings, screening: Screening, blocks: Rows
) -> Clips:
    """Fetch a window's blocks, and return those of their clips that the recipe trains on."""
    tables, rejections = corpus.shards.measure(blocks.tolist())
    window = corpus.with_blocks(blocks, tables)
    conditions = read_where(corpus.entry.where) + read_where(settings.where)
    is_wanted = meets_all(window.all_columns, conditions, corpus.name)
    if DROPPED_COLUMN in window.all_columns.column_names:
        is_wanted &= ~window.all_columns[DROPPED_COLUMN].to_numpy()
    for block, first_row in zip(blocks.tolist(), window.first_rows[:-1], strict=True):
        if corpus.unmeasured and block in corpus.unmeasured.held_out:
            is_wanted[first_row + corpus.unmeasured.held_out[block]] = False
    window = window.select(np.flatnonzero(is_wanted))
    kind = corpus.target_kind
    window = replace(window, targets=list(map(kind.convert, window.values(kind.column(corpus.entry)))))

    faults = find_faults(window, settings, screening.count_frames, screening.decoder_window)
    outputs = {output: index for index, output in enumerate(screening.outputs)}
    if not screening.decoder_window:
        faults = [
            fault or _lacking_output(kind.outputs_for(target), outputs)
            for fault, target in zip(faults, window.targets, strict=True)
        ]
    screening.left_out.extend(LeftOut.of(corpus.name, rejection) for rejection in rejections)
    screening.left_out.extend(list_left_out(window, faults))
    window = window.select([row for row, fault in enumerate(faults) if not fault])
    window = with_max_speeds(window, settings, screening.count_frames)

    assert window.rows is not None, "it has been selected from"
    in_window = np.searchsorted(window.first_rows, window.rows, "right") - 1
    return Clips(
        rows=window.rows - window.first_rows[in_window],
        blocks=blocks[in_window],
        lengths=window.played_seconds,
        max_speeds=np.broadcast_to(window.max_speeds, window.seconds.shape),
        labels=np.array([outputs[label] for label in window.targets], np.intp) if kind.are_classes else None,
    )


def _lacking_output(needed: Iterable[str], outputs: Collection[str]) -> Fault | None:
    for output in needed:
        if output not in outputs:
            message = f"has {output!r}, which the model has no output for; add it to vocabulary_file"
            return "not_in_vocabulary", message
    return None
