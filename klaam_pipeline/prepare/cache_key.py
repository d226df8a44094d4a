"""The keys that say whether clips on disk can be used again.

A key hashes only the values that are named here. It changes whenever the clips or the set of rejected rows
would, and not when a record gains a field or a message is reworded.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path

import pyarrow as pa

from klaam_pipeline.corpora.corrections import Corrections
from klaam_pipeline.corpora.formats.prepared_rows import PreparedSegment
from klaam_pipeline.prepare.model_pass import ModelPass
from klaam_pipeline.prepare.slicing import Bounds
from klaam_pipeline.run_layout import MODEL_FILES
from klaam_pipeline.segment import AudioRef, Rejection, Segment
from klaam_pipeline.storage.fingerprints import digest_value, file_state
from klaam_pipeline.storage.outputs import existing

# Raise this when the same segments and audio give other clips or rejections than before, as after a change to
# decoding, cutting or the stored columns. Every corpus is then cut again.
CACHE_KEY_VERSION = 3


def settings_key(corpus: str, bounds: Bounds, aligning: ModelPass | None, schema: pa.Schema) -> str:
    """Return the key of what all jobs of a corpus share."""
    return _hash(
        {
            "corpus": corpus,
            "min_seconds": float(bounds.min_seconds),
            "max_seconds": float(bounds.max_seconds),
            "aligner": _aligner_values(aligning) if aligning else None,
            "columns": [(field.name, str(field.type)) for field in schema],
        }
    )


def job_key(recordings: Sequence[Sequence[Segment]], settings: str) -> str:
    """Return the key of one job, from the segments of each of its recordings and from `settings_key`."""
    segments = [segment for recording in recordings for segment in recording]
    audio = [recording[0].audio for recording in recordings]
    files = dict.fromkeys(reference.file for reference in audio)
    # A link counts as its target, which for a Hub dataset is the same in every commit that keeps the file.
    names = {file: os.path.realpath(file) if file.is_symlink() else str(file) for file in files}
    prepared = [segment for segment in segments if isinstance(segment, PreparedSegment)]
    # By column, which is several times faster than a dict for each segment. Word times have already split
    # the long segments, and now matter only where they may trim a whole file.
    return _hash(
        {
            "settings": settings,
            "audio": [_audio_values(reference, names[reference.file]) for reference in audio],
            "audio_files": [file_state(file) for file in files],
            "segments_per_recording": [len(recording) for recording in recordings],
            "id": [segment.id for segment in segments],
            "file": [segment.origin.file for segment in segments],
            "line": [segment.origin.line for segment in segments],
            "split": [segment.split for segment in segments],
            "recording": [segment.recording for segment in segments],
            "start": [float(segment.start) for segment in segments],
            "end": [None if segment.end is None else float(segment.end) for segment in segments],
            "speech": [(row.words[0].start, row.words[-1].end) for row in segments if row.is_timed_file],
            "references": [segment.references for segment in segments],
            "speaker": [segment.speaker for segment in segments],
            "source_start": [float(segment.source_start) for segment in segments],
            "metadata": [list(segment.metadata.values()) for segment in segments],
            "prepared": [_prepared_values(segment) for segment in prepared],
        }
    )


def corpus_key(source: str, bounds: Bounds, job_keys: Sequence[str], rejections: Iterable[Rejection]) -> str:
    """Return the key of a prepared folder. `rejections` are the rows that were rejected before cutting."""
    rejected = [
        {"id": row.id, "file": row.file, "line": row.line, "reason": row.reason.value} for row in rejections
    ]
    return _hash(
        {
            "source": source,
            "bounds": list(map(float, astuple(bounds))),
            "jobs": job_keys,
            "rejected": rejected,
        }
    )


def corrected_key(uncorrected: str, corrections: Corrections, set_aside: Sequence[Segment]) -> str:
    """Return the key of a folder with corrections, which may bring back rows that were set aside."""
    revived = [[segment] for segment in set_aside if corrections.gives_text(segment.id)]
    return _hash({"cut": uncorrected, "corrections": corrections.digest, "revived": job_key(revived, "")})


def _hash(values: Mapping[str, object]) -> str:
    return digest_value({"version": CACHE_KEY_VERSION, **values})


def _aligner_values(aligning: ModelPass) -> dict[str, object]:
    files = existing(Path(aligning.aligner.name), MODEL_FILES)
    return {
        "model": aligning.aligner.name,
        "files": {file.name: file_state(file) for file in files},
        "dtype": aligning.aligner.dtype,
        "min_score": float(aligning.min_score),
    }


def _audio_values(audio: AudioRef, file_name: str) -> dict[str, object]:
    values: dict[str, object] = {"file": file_name, "channel": audio.channel, "track": audio.track}
    if member := audio.member:
        values["group"] = member.group
        values["position"] = member.position
        values["name"] = member.name
        values["column"] = member.column
        values["size"] = member.size
    return values


def _prepared_values(segment: PreparedSegment) -> dict[str, object]:
    return {
        "id": segment.id,
        "corpus": segment.corpus,
        "source_end": segment.source_end,
    }
