"""What a worker process does: cut some recordings into one Arrow file. It does not import datasets."""

import json
import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
from filelock import FileLock, Timeout

from klaam_pipeline import audio
from klaam_pipeline.audio.archives import ContainerError, open_members
from klaam_pipeline.clips.model_pass import ModelPass
from klaam_pipeline.clips.schema import SCHEMA, SCORE_COLUMN
from klaam_pipeline.clips.slicing import LONGEST_CLIP_SECONDS, Bounds, Clip, cut
from klaam_pipeline.corpora.formats.prepared_rows import PreparedSegment
from klaam_pipeline.files import atomic_write, write_json
from klaam_pipeline.segment import Reason, Rejection, Segment

_BATCH_BYTES = 2**23


@dataclass
class ShardStats:
    """The account of one Arrow file."""

    clips: int = 0
    seconds: float = 0.0
    clamped: int = 0
    rejections: list[Rejection] = field(default_factory=list)


@dataclass(frozen=True)
class Job:
    """Recordings of one split that are cut together. Its file is named by a hash of all that goes into it."""

    file: Path
    recordings: list[list[Segment]]
    corpus: str
    bounds: Bounds
    aligning: ModelPass | None = None
    has_scores: bool = False  # from `aligning`, or from the earlier preparation of every segment

    @property
    def schema(self) -> pa.Schema:
        return SCHEMA.append(pa.field(SCORE_COLUMN, pa.float64())) if self.has_scores else SCHEMA

    @property
    def split(self) -> str:
        return self.recordings[0][0].split

    @property
    def size(self) -> int:
        return sum(map(len, self.recordings))

    @property
    def account(self) -> Path:
        """Written last, so it marks a whole part."""
        return self.file.with_suffix(".json")

    def read_part(self) -> ShardStats:
        stored = json.loads(self.account.read_bytes())
        return ShardStats(**stored | {"rejections": list(map(Rejection.from_json, stored["rejections"]))})


def run_job(job: Job, wait: bool) -> bool:
    """Whether the job is now done. Another process, on any machine, may hold it: then wait, or leave it."""
    # The parts' folder goes when some process has finished the whole corpus. The locks lie outside it,
    # since waiting for one would make it again.
    parts = job.file.parent
    try:
        with FileLock(parts.with_name("locks") / job.file.stem, timeout=-1 if wait else 0):
            if not job.account.exists() and parts.exists():
                write_json(job.account, asdict(_write_part(job)))
    except Timeout:
        return False
    except FileNotFoundError:
        if parts.exists():
            raise
    return True


def _write_part(job: Job) -> ShardStats:
    part = ShardStats()
    rows, held_bytes = [], 0
    with (
        atomic_write(job.file) as draft,
        pa.OSFile(os.fspath(draft), "wb") as sink,
        pa.ipc.new_stream(sink, job.schema) as writer,
    ):
        for result in _results(job):
            if isinstance(result, Rejection):
                part.rejections.append(result)
                continue
            rows.append(row := _row(result, job.corpus))
            part.clips += 1
            part.seconds += row["seconds"]
            part.clamped += result.clamped
            held_bytes += len(row["audio"]["bytes"])
            if held_bytes >= _BATCH_BYTES:
                writer.write_batch(pa.RecordBatch.from_pylist(rows, job.schema))
                rows, held_bytes = [], 0
        if rows:
            writer.write_batch(pa.RecordBatch.from_pylist(rows, job.schema))
    return part


def _results(job: Job) -> Iterator[Clip | Rejection]:
    if job.aligning is None:
        return _cut_all(job, job.bounds)
    return job.aligning.refine(
        _cut_all(job, replace(job.bounds, max_seconds=LONGEST_CLIP_SECONDS)), job.bounds
    )


def _cut_all(job: Job, bounds: Bounds) -> Iterator[Clip | Rejection]:
    for file, grouped in groupby(job.recordings, key=lambda segments: segments[0].audio.file):
        recordings = list(grouped)
        if members := [member for segments in recordings if (member := segments[0].audio.member)]:
            done = 0
            try:
                with closing(open_members(file, members)) as contents:
                    for content in contents:
                        yield from _cut_member(recordings[done], content, bounds)
                        done += 1
            except ContainerError as error:
                message = f"{file.name} cannot be read this far ({error}); download it again"
                yield from (
                    s.reject(Reason.CORRUPT_AUDIO, message) for rest in recordings[done:] for s in rest
                )
        else:
            for segments in recordings:
                yield from cut(segments, file, bounds)


def _cut_member(segments: list[Segment], content: BinaryIO, bounds: Bounds) -> Iterator[Clip | Rejection]:
    """Cut audio that lies inside another file. A prepared clip is decoded as a check, and keeps its bytes."""
    if not isinstance(segments[0], PreparedSegment):
        yield from cut(segments, content, bounds)
        return
    stored = content.read()
    content.seek(0)
    for result in cut(segments, content, bounds):
        if isinstance(result, Clip) and result.segment.end is None and audio.is_clip_flac(stored):
            result = replace(result, flac=stored)
        yield result


def _row(clip: Clip, corpus: str) -> dict[str, Any]:
    segment = clip.segment
    end = round(segment.source_start + clip.end, 7)
    align_score = clip.align_score
    if isinstance(segment, PreparedSegment):
        corpus = segment.corpus or corpus
        if segment.end is None and segment.source_end is not None:  # it has not been split since
            end = segment.source_end
        if align_score is None:
            align_score = segment.align_score
    return {
        "id": segment.id,
        "corpus": corpus,
        "recording": segment.recording,
        "speaker": segment.speaker,
        "start": segment.source_start + segment.start,
        "end": end,
        "seconds": len(clip.samples) / audio.SAMPLE_RATE,
        "audio": {"bytes": clip.flac or audio.to_flac(clip.samples), "path": None},
        "text": segment.references[0],
        "references": list(segment.references),
        SCORE_COLUMN: align_score,
    }
