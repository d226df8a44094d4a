"""Packing clips into Whisper's windows. A window costs the same however little of it is speech.

A window holds whole clips and all of their text. Which clips share one depends only on the seed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.random import Generator

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.clip_set import ClipSet, Joins
from klaam_pipeline.data.readers import ClipReader
from klaam_pipeline.data.window_layout import WindowLayout, WindowReader
from klaam_pipeline.errors import InputError
from klaam_pipeline.frames import DecoderWindow
from klaam_pipeline.prepare.dev_choice import Mask
from klaam_pipeline.sampling.bucketing import Rows

_PACKING_STREAM = 4  # keeps these random draws apart from others that use the same seed
_MAX_PAUSE_SECONDS = 30.0  # after a longer one, the earlier text is no context


@dataclass(frozen=True, kw_only=True)
class PackedClips(ClipSet):
    """A corpus whose rows are windows. `seconds` is the speech in each, which is 0 in a silent one."""

    layout: WindowLayout
    previous_texts: Sequence[str]  # of the window before, if this one goes on where that one ended

    def reader(self) -> ClipReader:
        return WindowReader(self)


def pack_windows(corpus: ClipSet, number: int, recipe: Recipe, window: DecoderWindow) -> PackedClips:
    """Return the windows of the run's corpus with this number. Each clip is in exactly one."""
    if recipe.batch_seconds != "auto" and recipe.batch_seconds < window.seconds:
        raise InputError(
            f"batch_seconds is {recipe.batch_seconds:g}, and each of Whisper's windows takes "
            f"{window.seconds:g} s; give a multiple of that"
        )
    rng = np.random.default_rng([recipe.data_seed, number, _PACKING_STREAM])
    layout = WindowLayout.of(recipe, window)
    order, goes_on = _order_of_speech(corpus, rng)
    texts = [corpus.targets[row] for row in order.tolist()]
    seconds = corpus.seconds[order]
    edges = layout.fill(seconds.tolist(), texts, rng, single_clip_share=recipe.single_clip_share)
    starts = edges[:-1]
    targets = [" ".join(texts[start:end]) for start, end in zip(starts, edges[1:], strict=True)]
    previous_texts = [targets[row - 1] if goes_on[start] else "" for row, start in enumerate(starts)]

    silent = round(len(starts) * recipe.silence_share / (1 - recipe.silence_share))
    windows = replace(
        corpus.select(np.pad(order[starts], (0, silent), "edge")),
        seconds=np.pad(np.add.reduceat(seconds, starts), (0, silent)),
        targets=targets + [""] * silent,
        joins=Joins(corpus=corpus, rows=order, edges=np.pad(edges, (0, silent), "edge")),
        window_seconds=window.seconds,
    )
    values = {key.name: getattr(windows, key.name) for key in fields(ClipSet)}
    return PackedClips(**values, layout=layout, previous_texts=previous_texts + [""] * silent)


def in_padded_windows(corpora: Sequence[ClipSet], window: DecoderWindow | None) -> list[ClipSet]:
    """Return corpora that are scored clip by clip, so that each clip costs at least a window."""
    return [replace(corpus, window_seconds=window.seconds if window else None) for corpus in corpora]


def _order_of_speech(corpus: ClipSet, rng: Generator) -> tuple[Rows, Mask]:
    """Return the rows by time within shuffled recordings, and which of them go on from the row before."""
    names = pc.fill_null(corpus.array("recording"), "").cast(pa.large_string())
    encoded = names.combine_chunks().dictionary_encode()
    recordings = rng.permutation(len(encoded.dictionary))[encoded.indices.to_numpy()]
    starts = corpus.array("start").to_numpy()
    # Clips that came already cut all start at 0, so chance orders those.
    order = np.lexsort((rng.random(len(starts)), starts, recordings))
    recordings, starts, ends = recordings[order], starts[order], corpus.array("end").to_numpy()[order]
    goes_on = (
        (np.diff(recordings) == 0) & (np.diff(starts) > 0) & (starts[1:] - ends[:-1] < _MAX_PAUSE_SECONDS)
    )
    return order, np.append(False, goes_on)
