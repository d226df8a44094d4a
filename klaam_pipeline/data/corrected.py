"""Apply corrections to clips as they are loaded, so that none is cut or copied again."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from klaam_pipeline.corpora.corrections import Corrections, with_cells
from klaam_pipeline.data.clip_set import AnyClipSet
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare.correcting import dropped_row
from klaam_pipeline.prepare.schema import SCORE_COLUMN, has_scores
from klaam_pipeline.segment import DROPPED_COLUMN


def correct(columns: pa.Table, corrections: Corrections | None) -> pa.Table:
    """Return clips with their corrected text. Those to drop are only marked, and dev is chosen as before."""
    if corrections is None:
        return columns
    corrected = corrections.apply(columns)
    if not has_scores(columns.schema):
        return corrected
    changed = np.flatnonzero(pc.not_equal(columns["text"], corrected["text"])).tolist()
    return with_cells(corrected, SCORE_COLUMN, dict.fromkeys(changed))  # a score was of the old text


def without_dropped(corpus: AnyClipSet) -> AnyClipSet:
    """Take out the clips that `correct` has marked, and list them for the scores."""
    if DROPPED_COLUMN not in corpus.all_columns.column_names:
        return corpus
    is_dropped = corpus.array(DROPPED_COLUMN).fill_null(False).to_numpy()
    if not is_dropped.any():
        return corpus
    if is_dropped.all():
        raise InputError(
            f"{corpus.name}: the corrections drop all {len(is_dropped):,} clips of a split; keep some"
        )
    rows = np.flatnonzero(is_dropped)
    clips = corpus.all_columns.take(rows if corpus.rows is None else corpus.rows[rows]).to_pylist()
    dropped = [*corpus.dropped, *(dropped_row(clip, "") for clip in clips)]
    return replace(corpus.select(np.flatnonzero(~is_dropped)), dropped=dropped)
