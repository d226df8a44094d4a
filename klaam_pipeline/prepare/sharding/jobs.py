"""Dividing a corpus into jobs, and running those that are not done."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import joblib
import pyarrow as pa

from klaam_pipeline import terminal
from klaam_pipeline.corpora.splits import SPLITS
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare import cache_key
from klaam_pipeline.prepare.model_pass import ModelPass
from klaam_pipeline.prepare.schema import make_schema
from klaam_pipeline.prepare.sharding.worker import Job, run_job
from klaam_pipeline.prepare.slicing import Bounds
from klaam_pipeline.segment import AudioRef, Segment

# Each job becomes a shard. This many keep a few hundred cores busy, and still open in a moment.
TARGET_JOBS = 256

Recording = list[Segment]  # those of one split that share their audio


def make_jobs(
    segments: Sequence[Segment],
    corpus: str,
    bounds: Bounds,
    aligning: ModelPass | None = None,
    metadata: pa.Schema | None = None,
) -> list[Job]:
    """Divide segments into jobs, alike on every machine. Each job's file is a bare name: its cache key."""
    recordings: dict[tuple[str, AudioRef], Recording] = defaultdict(list)
    for segment in segments:
        recordings[segment.split, segment.audio].append(segment)
    ordered = sorted(recordings.values(), key=_storage_order)
    # A power of two, so that mending a few rows leaves the other jobs as they were.
    segments_per_job = 2 ** math.floor(math.log2(max(len(segments) / TARGET_JOBS, 1)))
    schema = make_schema(metadata or pa.schema([]), aligned=aligning is not None)
    settings = cache_key.settings_key(corpus, bounds, aligning, schema)
    return [
        Job(
            file=Path(f"{cache_key.job_key(batch, settings)[:32]}.arrow"),
            recordings=batch,
            corpus=corpus,
            bounds=bounds,
            aligning=aligning,
            schema=schema,
        )
        for batch in _batches(ordered, segments_per_job)
    ]


def run_jobs(jobs: Sequence[Job], num_workers: int | None) -> None:
    """Run the jobs that are not done. Processes that do so at once share them out, through a lock on each."""
    try:
        _run_in_workers(jobs, num_workers)
    except BrokenProcessPool as error:
        raise InputError(
            "a worker that cut audio was killed, usually for lack of memory; run the same command again, "
            "with fewer workers, and it continues where it stopped"
        ) from error


def _run_in_workers(jobs: Sequence[Job], num_workers: int | None) -> None:
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    workers = num_workers or max(joblib.cpu_count() // local_ranks, 1)
    # joblib's workers, unlike those of multiprocessing, need no __main__ guard in the user's script.
    # They leave soon when idle, so that they outlive neither the cutting nor a parent that was killed.
    with terminal.progress_bar() as progress, joblib.parallel_config("loky", idle_worker_timeout=5):
        pending = [job for job in jobs if not job.stats_file.exists()]
        total = sum(job.segment_count for job in jobs)
        completed = total - sum(job.segment_count for job in pending)
        task = progress.add_task("Cutting segments", total=total, completed=completed)
        # The first round skips the jobs that other processes hold, and the second waits for them.
        for wait in (False, True):
            processes = workers if len(pending) > 1 else 1
            parallel = joblib.Parallel(processes, return_as="generator", batch_size=1)
            results = parallel(joblib.delayed(run_job)(job, wait) for job in pending)
            held_elsewhere = []
            for is_done, job in zip(results, pending, strict=True):
                if is_done:
                    progress.advance(task, job.segment_count)
                else:
                    held_elsewhere.append(job)
            pending = held_elsewhere


def _storage_order(recording: Recording) -> tuple[int, Path, tuple[object, ...], int, str]:
    audio = recording[0].audio
    return SPLITS.index(recording[0].split), audio.file, audio.member or (), audio.channel or 0, audio.track


def _batches(recordings: list[Recording], segments_per_job: int) -> Iterator[list[Recording]]:
    batch: list[Recording] = []
    segment_count = 0
    for recording in recordings:
        is_full = segment_count >= segments_per_job
        if batch and _starts_new_job(batch[-1][0], recording[0], is_full=is_full):
            yield batch
            batch = []
            segment_count = 0
        batch.append(recording)
        segment_count += len(recording)
    yield batch


def _starts_new_job(previous: Segment, following: Segment, *, is_full: bool) -> bool:
    if previous.split != following.split:
        return True
    return is_full and not _are_read_in_one_pass(previous.audio, following.audio)


def _are_read_in_one_pass(first: AudioRef, second: AudioRef) -> bool:
    """Tell whether both lie in one Parquet row group, or in one compressed tar."""
    if first.member is None or second.member is None:
        return False
    return first.file == second.file and first.member.group == second.member.group
