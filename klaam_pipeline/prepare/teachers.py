"""Telling the clips whose text a model wrote."""

from collections import Counter

import numpy as np
import pyarrow as pa

TEACHER_COLUMN = "teacher"
CONFIDENCE_COLUMN = "confidence"
NOT_A_TEST_SET = "A score on them measures agreement with that model, and not accuracy"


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
