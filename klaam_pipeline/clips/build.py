"""Corpus files to a prepared folder, on all cores."""

import hashlib
import logging
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict, concatenate_datasets
from datasets.config import HF_CACHE_HOME

from klaam_pipeline.clips import prepared_folder, summary
from klaam_pipeline.clips.corpus import Corpus, read
from klaam_pipeline.clips.model_pass import ModelPass, describe_scores
from klaam_pipeline.clips.schema import SCORE_COLUMN
from klaam_pipeline.clips.sharding.jobs import make_jobs, run_jobs
from klaam_pipeline.clips.sharding.worker import Job
from klaam_pipeline.clips.sharding.workspace import Workspace
from klaam_pipeline.clips.slicing import Bounds
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.errors import InputError

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]


def build_dataset(
    source: PathLike,
    output_dir: PathLike | None = None,
    *,
    split: str | None = None,
    min_seconds: float | None = None,
    max_seconds: float | None = None,
    cache_dir: PathLike | None = None,
    num_workers: int | None = None,
    **options: Any,
) -> DatasetDict:
    """Cut a corpus, on disk or on the Hub, into 16 kHz clips of 0.3 to 20 s, and return them by split.

    The clips are kept in `output_dir`, or else below `cache_dir`, and are used again while the corpus
    and the settings stay the same. Rows that became no clip are logged and listed in `rejected.jsonl` there.
    The other `options` are the flags of `prepare`, such as `format`, `channel` and `text_column`.
    """
    corpus = read_split(source, CorpusOptions(**options), split)
    bounds = corpus.default_bounds.overridden(min_seconds, max_seconds)
    folder = prepare(corpus, bounds, output_dir, cache_dir, num_workers)
    eventful = prepared_folder.read_rejections(folder) or prepared_folder.read_manifest(folder).notes
    logger.log(logging.WARNING if eventful else logging.INFO, "%s", summary.describe(folder))
    return prepared_folder.load(folder)


def cache_folder(cache_dir: PathLike | None) -> Path:
    return Path(cache_dir or HF_CACHE_HOME, "klaam_pipeline").expanduser()


def read_split(source: PathLike, options: CorpusOptions, split: str | None) -> Corpus:
    corpus = read(source, options, split)
    return corpus.only(corpus.resolve_split(split)) if split else corpus


def prepare(
    corpus: Corpus,
    bounds: Bounds,
    output_dir: PathLike | None = None,
    cache_dir: PathLike | None = None,
    num_workers: int | None = None,
    aligning: ModelPass | None = None,
) -> Path:
    """The folder that holds the corpus's clips. Only what no earlier or concurrent run has cut is cut."""
    if num_workers is not None and num_workers < 1:
        raise InputError(f"the number of workers is {num_workers}; give 1 or more")
    corpus = corpus.fitted(bounds)
    jobs = make_jobs(corpus.segments, corpus.name, bounds, aligning)
    inputs = [job.file.name for job in jobs], corpus.source, corpus.rejections, corpus.notes
    fingerprint = hashlib.sha256(ascii(inputs).encode()).hexdigest()
    cached = cache_folder(cache_dir) / f"{corpus.name}-{fingerprint[:16]}"
    workspace = Workspace(Path(output_dir or cached).expanduser().resolve(), fingerprint)
    if workspace.begin():
        jobs = [replace(job, file=workspace.parts / job.file) for job in jobs]
        run_jobs(jobs, 1 if aligning else num_workers)  # one model, which uses all cores itself
        workspace.finish(lambda draft: _assemble(draft, corpus, jobs, fingerprint))
    return workspace.folder


def _assemble(draft: Path, corpus: Corpus, jobs: list[Job], fingerprint: str) -> None:
    parts = [job.read_part() for job in jobs]
    rejections = [*corpus.rejections, *(rejection for part in parts for rejection in part.rejections)]
    kept = [(job, part) for job, part in zip(jobs, parts, strict=True) if part.clips]
    if not kept:
        raise corpus.nothing_kept(rejections)
    splits = list(dict.fromkeys(job.split for job, _ in kept))
    for split in splits:
        files = [job.file for job, _ in kept if job.split == split]
        prepared_folder.write_split(draft / split, files, jobs[0].schema, fingerprint)
    clamped = sum(part.clamped for part in parts)
    clamp_note = f"Clips that ended just past their recording and were clamped to it: {clamped:,}"
    notes = [*corpus.notes, *[clamp_note] * bool(clamped)]
    if jobs[0].aligning:
        clips = concatenate_datasets([Dataset.load_from_disk(str(draft / split)) for split in splits])
        if pieces := set(clips["id"][:]) - {segment.id for segment in corpus.segments}:
            whole = {id.rpartition("_part")[0] for id in pieces}
            notes.append(f"Long segments split by alignment: {len(whole):,}, into {len(pieces):,}")
        notes += describe_scores(list(zip(clips["recording"][:], clips[SCORE_COLUMN][:], strict=True)))
    manifest = prepared_folder.Manifest(
        source=corpus.source,
        name=corpus.name,
        format=corpus.format,
        min_seconds=jobs[0].bounds.min_seconds,
        max_seconds=jobs[0].bounds.max_seconds,
        fingerprint=fingerprint,
        clips={split: sum(part.clips for job, part in kept if job.split == split) for split in splits},
        seconds={split: sum(part.seconds for job, part in kept if job.split == split) for split in splits},
        notes=notes,
    )
    prepared_folder.write_metadata(
        draft, manifest, sorted(rejections, key=lambda rejection: (rejection.file, rejection.line))
    )
