"""The columns of prepared clips, and those that say which model labelled a clip."""

from collections import Counter

import numpy as np
import pyarrow as pa

from klaam_pipeline.segment import CLIP_COLUMNS

_NOT_TEXT = {
    **dict.fromkeys(["start", "end", "seconds"], pa.float64()),
    "audio": pa.struct({"bytes": pa.binary(), "path": pa.string()}),
    "references": pa.list_(pa.string()),
}
SCHEMA = pa.schema({name: _NOT_TEXT.get(name, pa.string()) for name in CLIP_COLUMNS})
SCORE_COLUMN = "align_score"
TEACHER_COLUMN = "teacher"
CONFIDENCE_COLUMN = "confidence"
NOT_A_TEST_SET = "A score on them measures agreement with that model, and not accuracy"


def make_schema(metadata: pa.Schema, *, aligned: bool) -> pa.Schema:
    """Return the columns of clips that have this metadata. Aligning replaces any earlier scores."""
    others = [field for field in metadata if not (aligned and field.name == SCORE_COLUMN)]
    if aligned:
        others.append(pa.field(SCORE_COLUMN, pa.float64()))
    return pa.schema([*SCHEMA, *others])


def has_scores(schema: pa.Schema) -> bool:
    """Return whether there is a column of alignment scores. Some clips may have none in it."""
    return SCORE_COLUMN in schema.names and pa.types.is_floating(schema.field(SCORE_COLUMN).type)


def count_teachers(clips: pa.Table) -> Counter[str]:
    """Return how many clips each model labelled. Without `confidence`, a teacher may be a person."""
    if not {TEACHER_COLUMN, CONFIDENCE_COLUMN} <= set(clips.column_names):
        return Counter()
    counts = clips[TEACHER_COLUMN].drop_null().value_counts().to_pylist()
    return Counter({str(count["values"]): count["counts"] for count in counts})


def model_labelled(clips: pa.Table) -> np.ndarray:
    """Tell which clips `count_teachers` counts."""
    if not {TEACHER_COLUMN, CONFIDENCE_COLUMN} <= set(clips.column_names):
        return np.zeros(len(clips), bool)
    return clips[TEACHER_COLUMN].is_valid().to_numpy().copy()


def describe_teachers(teachers: Counter[str]) -> str:
    return f"Model-labelled clips: {teachers.total():,}, by {', '.join(sorted(teachers))[:500]}"
