"""The columns of a prepared dataset."""

import pyarrow as pa

SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "corpus": pa.string(),
        "recording": pa.string(),
        "speaker": pa.string(),
        "start": pa.float64(),
        "end": pa.float64(),
        "seconds": pa.float64(),
        "audio": pa.struct({"bytes": pa.binary(), "path": pa.string()}),
        "text": pa.string(),
        "references": pa.list_(pa.string()),
    }
)
SCORE_COLUMN = "align_score"
SCORED_SCHEMA = SCHEMA.append(pa.field(SCORE_COLUMN, pa.float64()))
