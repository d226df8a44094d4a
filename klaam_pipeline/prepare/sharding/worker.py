"""What a worker process does: cut some recordings into one Arrow file. It does not import datasets."""

import json
import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from klaam_pipeline import audio
from klaam_pipeline.audio.archives import ContainerError, open_members
from klaam_pipeline.corpora.formats.prepared_rows import PreparedSegment
from klaam_pipeline.prepare import sound_prints
from klaam_pipeline.prepare.model_pass import ModelPass
from klaam_pipeline.prepare.schema import SCORE_COLUMN
from klaam_pipeline.prepare.slicing import LONGEST_CLIP_SECONDS, Bounds, Clip, cut
from klaam_pipeline.segment import Reason, Rejection, Segment
from klaam_pipeline.storage import locks
from klaam_pipeline.storage.atomic import atomic_write, write_json

SOUNDS_SUFFIX = ".sounds"  # of the file with a shard's fingerprints
_BATCH_BYTES = 2**23


@dataclass(kw_only=True)
class ShardStats:
    """What one job kept and rejected."""

    clips: int = 0
    seconds: float = 0.0
    clamped: int = 0
    tracks: dict[str, str] = field(default_factory=dict)  # the audio track of each file that has several
    origins: list[tuple[str, int, int | None]] = field(
        default_factory=list
    )  # a file, line and rate for each clip
    rejections: list[Rejection] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Job:
    """Recordings of one split that are cut together into one shard, which is named by its cache key."""

    file: Path
    recordings: list[list[Segment]]
    corpus: str
    bounds: Bounds
    aligning: ModelPass | None
    schema: pa.Schema

    @property
    def split(self) -> str:
        return self.recordings[0][0].split

    @property
    def segment_count(self) -> int:
        return sum(map(len, self.recordings))

    @property
    def stats_file(self) -> Path:
        """The file of the job's ShardStats. It is written last, so it marks a finished job."""
        return self.file.with_suffix(".json")

    def read_stats(self) -> ShardStats:
        stored = json.loads(self.stats_file.read_bytes())
        stored["rejections"] = [Rejection.from_json(row) for row in stored["rejections"]]
        return ShardStats(**stored)


def run_job(job: Job, wait: bool) -> bool:
    """Run a job, and return whether it is now done. If another process holds it, wait or else skip it."""
    # The shards' folder is removed once any process has finished the whole corpus. The locks lie outside it,
    # since waiting for one would create it again.
    shards_folder = job.file.parent
    try:
        with locks.holding(shards_folder.with_name("locks") / job.file.stem, wait=wait) as is_free:
            if not is_free:
                return False
            if not job.stats_file.exists() and shards_folder.exists():
                stats = _write_shard(job)
                write_json(job.stats_file, asdict(stats))
    except FileNotFoundError:
        if shards_folder.exists():
            raise
    return True


def _write_shard(job: Job) -> ShardStats:
    stats = ShardStats()
    rows = []
    prints = []
    pending_bytes = 0
    with (
        atomic_write(job.file) as draft,
        pa.OSFile(os.fspath(draft), "wb") as sink,
        pa.ipc.new_stream(sink, job.schema) as writer,
    ):
        for result in _cut_and_align(job):
            if isinstance(result, Rejection):
                stats.rejections.append(result)
                continue
            pcm = audio.to_pcm(result.samples)
            prints.append(sound_prints.describe(result.samples, pcm, result.segment.text))
            row = _to_row(result, result.flac or audio.encode_flac(pcm), job.corpus)
            rows.append(row)
            stats.origins.append((result.segment.origin.file, result.segment.origin.line, result.source_rate))
            stats.clips += 1
            stats.seconds += row["seconds"]
            if result.clamped:
                stats.clamped += 1
            if result.track:
                stats.tracks[result.segment.audio.path.name] = result.track
            pending_bytes += len(row["audio"]["bytes"])
            if pending_bytes >= _BATCH_BYTES:
                writer.write_batch(pa.RecordBatch.from_pylist(rows, job.schema))
                rows = []
                pending_bytes = 0
        if rows:
            writer.write_batch(pa.RecordBatch.from_pylist(rows, job.schema))
    with atomic_write(job.file.with_suffix(SOUNDS_SUFFIX)) as draft:
        sound_prints.write(draft, pa.Table.from_pylist(prints, sound_prints.SCHEMA))
    return stats


def _cut_and_align(job: Job) -> Iterator[Clip | Rejection]:
    if job.aligning is None:
        return _cut_recordings(job.recordings, job.bounds)
    # The aligner splits the clips that are too long.
    any_length = replace(job.bounds, max_seconds=LONGEST_CLIP_SECONDS)
    return job.aligning.refine(_cut_recordings(job.recordings, any_length), job.bounds)


def _cut_recordings(recordings: list[list[Segment]], bounds: Bounds) -> Iterator[Clip | Rejection]:
    for file, group in groupby(recordings, key=lambda segments: segments[0].audio.file):
        in_file = list(group)
        if in_file[0][0].audio.member:
            yield from _cut_container(file, in_file, bounds)
        else:
            for segments in in_file:
                yield from cut(segments, file, bounds)


def _cut_container(file: Path, recordings: list[list[Segment]], bounds: Bounds) -> Iterator[Clip | Rejection]:
    """Cut recordings that lie in a tar, Parquet or Arrow file. Damage costs those that come after it."""
    members = [segments[0].audio.member for segments in recordings if segments[0].audio.member]
    done = 0
    try:
        with closing(open_members(file, members)) as contents:
            for content in contents:
                yield from _cut_member(recordings[done], content, bounds)
                done += 1
    except ContainerError as error:
        message = f"{file.name} cannot be read this far ({error}); download it again"
        for segment in chain.from_iterable(recordings[done:]):
            yield segment.reject(Reason.CORRUPT_AUDIO, message)


def _cut_member(segments: list[Segment], content: BinaryIO, bounds: Bounds) -> Iterator[Clip | Rejection]:
    """Cut one recording of a container. A prepared clip is decoded as a check, and keeps its bytes."""
    if not isinstance(segments[0], PreparedSegment):
        yield from cut(segments, content, bounds)
        return
    stored = content.read()
    content.seek(0)
    for result in cut(segments, content, bounds):
        if isinstance(result, Clip) and result.segment.end is None and audio.is_clip_flac(stored):
            result = replace(result, flac=stored)
        yield result


def _to_row(clip: Clip, flac: bytes, corpus: str) -> dict[str, Any]:
    segment = clip.segment
    end = round(segment.source_start + clip.end, 7)
    if isinstance(segment, PreparedSegment):
        corpus = segment.corpus or corpus
        if segment.end is None and segment.source_end is not None:  # it has not been split since
            end = segment.source_end
    row = {
        **segment.metadata,
        "id": segment.id,
        "corpus": corpus,
        "recording": segment.recording,
        "speaker": segment.speaker,
        "start": segment.source_start + segment.start,
        "end": end,
        "seconds": clip.seconds,
        "audio": {"bytes": flac, "path": None},
        "text": segment.text,
        "references": list(segment.references),
    }
    if clip.align_score is not None:
        row[SCORE_COLUMN] = clip.align_score
    return row
