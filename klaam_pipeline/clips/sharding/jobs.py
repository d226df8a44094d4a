"""Dividing a corpus into jobs, and running those that are not done."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import joblib

from klaam_pipeline import terminal
from klaam_pipeline.clips import cache_key
from klaam_pipeline.clips.model_pass import ModelPass
from klaam_pipeline.clips.sharding.worker import Job, run_job
from klaam_pipeline.clips.slicing import Bounds
from klaam_pipeline.corpora.formats.prepared_rows import has_score
from klaam_pipeline.corpora.splits import SPLITS
from klaam_pipeline.segment import AudioRef, Segment

# Each job becomes a shard. This many keep a few hundred cores busy, and still open in a moment.
JOBS_WANTED = 256


def make_jobs(
    segments: Sequence[Segment], corpus: str, bounds: Bounds, aligning: ModelPass | None = None
) -> list[Job]:
    """The same on every machine, whatever its cores. The jobs' files are bare names."""
    recordings: dict[tuple[str, AudioRef], list[Segment]] = defaultdict(list)
    for segment in segments:
        recordings[segment.split, segment.audio].append(segment)
    ordered = sorted(recordings.values(), key=lambda own: _place(own[0]))
    # A power of two, so that mending a few rows leaves the other jobs as they were.
    size = 2 ** math.floor(math.log2(max(len(segments) / JOBS_WANTED, 1)))
    has_scores = aligning is not None or all(map(has_score, segments))
    settings = cache_key.settings_key(corpus, bounds, aligning, has_scores=has_scores)
    return [
        Job(Path(f"{cache_key.job_key(own, settings)[:32]}.arrow"), own, corpus, bounds, aligning, has_scores)
        for own in _batches(ordered, size)
    ]


def run_jobs(jobs: Sequence[Job], num_workers: int | None) -> None:
    """Processes that run the same jobs at once share them out, through a lock on each."""
    workers = num_workers or max(joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
    # joblib's workers, unlike those of multiprocessing, need no __main__ guard in the user's script.
    # They leave soon when idle, so that they outlive neither the cutting nor a parent that was killed.
    with terminal.progress_bar() as progress, joblib.parallel_config("loky", idle_worker_timeout=5):
        pending = [job for job in jobs if not job.account.exists()]
        total = sum(job.size for job in jobs)
        task = progress.add_task(
            "Cutting segments", total=total, completed=total - sum(job.size for job in pending)
        )
        for wait in (False, True):
            parallel = joblib.Parallel(
                workers if len(pending) > 1 else 1, return_as="generator", batch_size=1
            )
            results = parallel(joblib.delayed(run_job)(job, wait) for job in pending)
            held_elsewhere = []
            for done, job in zip(results, pending, strict=True):
                if done:
                    progress.advance(task, job.size)
                else:
                    held_elsewhere.append(job)
            pending = held_elsewhere


def _place(segment: Segment) -> tuple[int, Path, tuple[object, ...], int]:
    return (
        SPLITS.index(segment.split),
        segment.audio.file,
        segment.audio.member or (),
        segment.audio.channel or 0,
    )


def _batches(recordings: list[list[Segment]], size: int) -> Iterator[list[list[Segment]]]:
    batch: list[list[Segment]] = []
    count = 0
    for segments in recordings:
        if batch and _must_end(batch[-1][0], segments[0], is_full=count >= size):
            yield batch
            batch, count = [], 0
        batch.append(segments)
        count += len(segments)
    yield batch


def _must_end(last: Segment, following: Segment, *, is_full: bool) -> bool:
    before, after = last.audio, following.audio
    read_in_one_pass = (
        before.file == after.file
        and before.member
        and after.member
        and before.member.group == after.member.group
    )
    return last.split != following.split or (is_full and not read_in_one_pass)
