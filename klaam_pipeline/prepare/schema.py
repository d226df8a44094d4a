"""The columns of a prepared dataset. A corpus's other columns follow these."""

import pyarrow as pa

from klaam_pipeline.segment import CLIP_COLUMNS

_NOT_TEXT = {
    **dict.fromkeys(["start", "end", "seconds"], pa.float64()),
    "audio": pa.struct({"bytes": pa.binary(), "path": pa.string()}),
    "references": pa.list_(pa.string()),
}
SCHEMA = pa.schema({name: _NOT_TEXT.get(name, pa.string()) for name in CLIP_COLUMNS})
SCORE_COLUMN = "align_score"


def make_schema(metadata: pa.Schema, *, aligned: bool) -> pa.Schema:
    """Return the columns of clips that have this metadata. Aligning replaces any earlier scores."""
    others = [field for field in metadata if not (aligned and field.name == SCORE_COLUMN)]
    if aligned:
        others.append(pa.field(SCORE_COLUMN, pa.float64()))
    return pa.schema([*SCHEMA, *others])


def has_scores(schema: pa.Schema) -> bool:
    """Return whether there is a column of alignment scores. Some clips may have none in it."""
    return SCORE_COLUMN in schema.names and pa.types.is_floating(schema.field(SCORE_COLUMN).type)
