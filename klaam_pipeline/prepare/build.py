"""Preparing a corpus: from its files to a folder of clips, on all cores."""

import logging
import os
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import replace
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

import pyarrow as pa
from datasets import Dataset, DatasetDict, concatenate_datasets

from klaam_pipeline import terminal
from klaam_pipeline.audio.archives import map_arrow_file
from klaam_pipeline.config.options import CorpusKeywords, CorpusOptions, PathLike
from klaam_pipeline.corpora.corrections import Corrections
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare import cache_key, correcting, prepared_folder, sound_prints, summary, unheard
from klaam_pipeline.prepare.corpus import Corpus, NoClipsError, read
from klaam_pipeline.prepare.from_dataset import as_corpus_folder
from klaam_pipeline.prepare.max_hours import estimate_seconds, write_sample_order
from klaam_pipeline.prepare.model_pass import ModelPass, describe_scores
from klaam_pipeline.prepare.prepared_folder import ORIGINS_SCHEMA
from klaam_pipeline.prepare.schema import SCORE_COLUMN, count_teachers, describe_teachers
from klaam_pipeline.prepare.sharding.jobs import make_jobs, run_jobs
from klaam_pipeline.prepare.sharding.worker import SOUNDS_SUFFIX, Job, ShardStats
from klaam_pipeline.prepare.sharding.workspace import Workspace
from klaam_pipeline.prepare.slicing import Bounds
from klaam_pipeline.prepare.unheard import require_no_lost_audio
from klaam_pipeline.segment import Reason
from klaam_pipeline.storage import disk_space
from klaam_pipeline.storage.cache import InUse, cache_folder

logger = logging.getLogger(__name__)

MAX_WORKERS = 1024
_FLAC_BYTES_PER_SECOND = 19_000  # of speech; a quiet recording takes less
_TEXT_FAULTS = (Reason.LOST_LETTERS, Reason.MISALIGNED)


def build_dataset(
    source: PathLike | Dataset | DatasetDict,
    output_dir: PathLike | None = None,
    *,
    split: str | None = None,
    min_seconds: float | None = None,
    max_seconds: float | None = None,
    cache_dir: PathLike | None = None,
    num_workers: int | None = None,
    overwrite: bool = False,
    **reading: Unpack[CorpusKeywords],
) -> DatasetDict:
    """Cut a corpus into 16 kHz mono clips, and return them by split.

    The clips are kept on disk, and are used again while the corpus and the settings stay the same. Rows that
    became no clip are logged, and listed in `rejected.jsonl` beside the clips.

    Args:
        source: A corpus's folder or file, a Hub id such as `owner/name`, or a `Dataset` or `DatasetDict`
            with audio and text. A single `Dataset` becomes the train split.
        output_dir: The folder to write. By default it is one below `cache_dir`.
        split: The one split to prepare: train, dev or test. By default all are prepared.
        min_seconds: The shortest training clip to keep. The default is 0.3.
        max_seconds: The longest training clip to keep. The default is 20. Both defaults widen to keep clips
            that were prepared before. Dev and test keep clips of up to 120 s.
        cache_dir: Where to cache clips, and the copy of a `Dataset`. By default it is Hugging Face's cache.
        num_workers: The number of processes that cut audio. By default there is one for each core.
        overwrite: Whether to replace files in `output_dir` that this package did not write or that were
            edited, and clips whose audio the corpus now lacks.
        **reading: How to read the corpus, such as `text_column`, `dev_share` or `max_hours`. These are the
            flags that `klaam-pipeline prepare --help` describes.


    Returns:
        A memory-mapped `Dataset` for each split. Its columns are `id`, `corpus`, `recording`, `speaker`,
        `start`, `end`, `seconds`, `audio` (FLAC bytes, not decoded), `text` and `references`, and then
        the other columns of the corpus.

    Raises:
        InputError: A setting is wrong, the corpus cannot be read, no row became a clip, the disk is too
            small, or someone's files in `output_dir` would be replaced.
        HubUnreachableError: `source` is a Hub id, and the Hub does not answer.

    Example:
        >>> clips = build_dataset("corpora/mgb3", "prepared/mgb3", max_seconds=15)
        >>> longer = clips["train"].filter(lambda seconds: seconds > 2, input_columns="seconds")
    """
    options = CorpusOptions(**reading)
    if not isinstance(source, str | os.PathLike):
        source = as_corpus_folder(source, cache_dir, options)
    corpus = read_split(source, options, split)
    bounds = corpus.default_bounds.overridden(min_seconds, max_seconds)
    folder = prepare(corpus, bounds, output_dir, cache_dir, num_workers, overwrite=overwrite)
    needs_attention = prepared_folder.read_rejections(folder) or prepared_folder.read_manifest(folder).notes
    logger.log(logging.WARNING if needs_attention else logging.INFO, "%s", summary.describe(folder))
    splits = prepared_folder.load(folder)
    if output_dir is None:
        for clips in splits.values():
            weakref.finalize(clips.data, InUse(folder).close)
    return splits


def read_split(source: PathLike, options: CorpusOptions, split: str | None) -> Corpus:
    """Read the transcripts of one split of a corpus, or of all if `split` is None."""
    corpus = read(source, options, split)
    return corpus.only(corpus.resolve_split(split)) if split else corpus


def prepare(
    corpus: Corpus,
    bounds: Bounds,
    output_dir: PathLike | None = None,
    cache_dir: PathLike | None = None,
    num_workers: int | None = None,
    aligning: ModelPass | None = None,
    *,
    overwrite: bool = False,
    same_bounds: bool = False,
) -> Path:
    """Return the folder of the corpus's clips. Only what no earlier or concurrent run has cut is cut.

    `bounds` are those of train. Dev and test keep longer and shorter clips, unless `same_bounds` is set.
    """
    if num_workers is not None and not 1 <= num_workers <= MAX_WORKERS:
        raise InputError(f"the number of workers is {num_workers}; give 1 or more, up to {MAX_WORKERS:,}")
    scoring_bounds = bounds if same_bounds else corpus.scoring_bounds(bounds)
    uncut = corpus
    corpus = corpus.split_and_join(bounds, scoring_bounds)
    if aligning and not all(segment.references for segment in corpus.segments):
        raise InputError(f"{corpus.source}: has clips without text to align; leave out align_model")
    jobs = _make_all_jobs(corpus, bounds, scoring_bounds, aligning)
    cut_key = cache_key.corpus_key(corpus.source, bounds, [job.file.stem for job in jobs], corpus.rejections)
    corrections = Corrections(corpus.options.corrections) if corpus.options.corrections else None
    fingerprint = cache_key.corrected_key(cut_key, corrections, corpus.set_aside) if corrections else cut_key
    folder = _own_folder(corpus, output_dir or cache_folder(cache_dir) / f"{corpus.name}-{fingerprint[:16]}")
    workspace = Workspace(folder, fingerprint, overwrite=overwrite)
    jobs = [replace(job, file=workspace.shards / job.file) for job in jobs]
    workers = 1 if aligning else num_workers  # one model, which uses all cores itself
    earlier = folder
    if corrections and not output_dir:  # the cache keeps the clips as they were cut, for every later edit
        as_cut = replace(uncut, options=replace(corpus.options, corrections=None))
        earlier = prepare(as_cut, bounds, None, cache_dir, num_workers, aligning, same_bounds=same_bounds)

    def assemble(draft: Path) -> None:
        if corrections is None:
            _assemble(draft, corpus, jobs, bounds, fingerprint)
        else:
            with TemporaryDirectory(dir=draft.parent) as scratch:
                uncorrected = earlier if is_cut else Path(scratch)
                if not is_cut:
                    _assemble(uncorrected, corpus, jobs, bounds, cut_key)
                revived = prepare_revived(corpus, uncorrected, corrections.gives_text, bounds, scratch)
                correcting.write_corrected(draft, [uncorrected, *revived], corrections, fingerprint, aligning)
        if not overwrite:
            require_no_lost_audio(folder, draft, corpus.segments, prepared_folder.read_rejections(draft))

    with nullcontext() if output_dir else closing(InUse(folder)), workspace.entered() as has_work:
        if has_work:
            is_cut = corrections is not None and correcting.can_build_on(earlier, cut_key, corrections)
            _cut(folder, corpus.source, [] if is_cut else jobs, workers)
            workspace.finish(assemble)
        else:
            prepared_folder.update_messages(folder, corpus.rejections)
    if corrections:
        correcting.report(folder, corrections)
    return folder


def _own_folder(corpus: Corpus, path: PathLike) -> Path:
    folder = Path(path).expanduser().resolve()
    if corpus.reader.path.resolve().is_relative_to(folder):
        raise InputError(f"{folder}: holds the corpus itself; give the clips a folder of their own")
    return folder


def prepare_revived(
    corpus: Corpus, folder: Path, is_wanted: Callable[[str], bool], bounds: Bounds, cache_dir: PathLike | None
) -> list[Path]:
    """Cut the wanted ones of the rows that `folder` rejected for their text, and return their folder."""
    ids = revivable_ids(folder, is_wanted)
    segments = [segment for segment in [*corpus.segments, *corpus.set_aside] if segment.id in ids]
    if not segments:
        return []
    try:
        return [prepare(corpus.of_segments(segments), bounds, cache_dir=cache_dir, num_workers=1)]
    except NoClipsError as error:  # their audio is at fault too
        logger.warning("%s", error)
        return []


def revivable_ids(folder: Path, is_wanted: Callable[[str], bool]) -> set[str]:
    rejections = prepared_folder.read_rejections(folder)
    return {row.id for row in rejections if row.reason in _TEXT_FAULTS and is_wanted(row.id)}


def _make_all_jobs(
    corpus: Corpus, bounds: Bounds, scoring_bounds: Bounds, aligning: ModelPass | None
) -> list[Job]:
    jobs: list[Job] = []
    for split in corpus.splits:
        split_bounds = bounds if split == "train" else scoring_bounds
        jobs += make_jobs(
            corpus.only(split).segments, corpus.name, split_bounds, aligning, corpus.metadata_schema
        )
    return jobs


def _cut(folder: Path, source: str, jobs: list[Job], num_workers: int | None) -> None:
    """Run the jobs that are not done, if the disk has room for their clips."""
    if not jobs:
        return
    recordings = [segments for job in jobs if not job.stats_file.exists() for segments in job.recordings]
    seconds = estimate_seconds(recordings)
    task = f"preparing about {terminal.duration(seconds)} of {source}"
    advice = "give another output_dir or cache_dir, take a part with max_hours, or train with --streaming"
    disk_space.require(folder, seconds * _FLAC_BYTES_PER_SECOND, task, advice)
    run_jobs(jobs, num_workers)


def _assemble(draft: Path, corpus: Corpus, jobs: list[Job], bounds: Bounds, fingerprint: str) -> None:
    """Fill `draft` with the finished jobs' shards, the rejected rows and the manifest."""
    rejections = list(corpus.rejections)
    shards: dict[str, dict[Path, ShardStats]] = defaultdict(dict)  # by split
    for job in jobs:
        stats = job.read_stats()
        rejections += unheard.with_rows(stats.rejections, chain.from_iterable(job.recordings))
        if stats.clips:
            shards[job.split][job.file] = stats
    if not shards:
        raise corpus.no_clips_error(rejections)

    settings = jobs[0]  # all jobs have the same
    clips = {}
    seconds = {}
    clamped = 0
    tracks: dict[str, str] = {}
    for split, stats_by_file in shards.items():
        _write_split(draft / split, list(stats_by_file), settings.schema, fingerprint, corpus)
        origins = (origin for stats in stats_by_file.values() for origin in stats.origins)
        prepared_folder.write_origins(
            draft / split, pa.table(list(zip(*origins, strict=True)), schema=ORIGINS_SCHEMA)
        )
        clips[split] = sum(stats.clips for stats in stats_by_file.values())
        seconds[split] = sum(stats.seconds for stats in stats_by_file.values())
        for stats in stats_by_file.values():
            clamped += stats.clamped
            tracks |= stats.tracks

    notes = list(corpus.notes)
    if clamped:
        notes.append(f"Clips that ended just past their recording and were clamped to it: {clamped:,}")
    if tracks:
        notes.append(summary.describe_tracks(tracks))
    stored = [map_arrow_file(file) for stats_by_file in shards.values() for file in stats_by_file]
    if teachers := count_teachers(pa.concat_tables(stored)):
        notes.append(describe_teachers(teachers))
    if settings.aligning:
        notes += _alignment_notes([draft / split for split in shards], corpus)

    manifest = prepared_folder.Manifest(
        source=corpus.source,
        name=corpus.name,
        format=corpus.format,
        min_seconds=bounds.min_seconds,
        max_seconds=bounds.max_seconds,
        fingerprint=fingerprint,
        clips=clips,
        seconds=seconds,
        notes=notes,
        is_reselected=corpus.is_reselected,
    )
    rejections.sort(key=lambda rejection: (rejection.file, rejection.line))
    prepared_folder.write_metadata(draft, manifest, rejections)


def _write_split(
    folder: Path, shards: list[Path], schema: pa.Schema, fingerprint: str, corpus: Corpus
) -> None:
    """Write a split's clips, their sound prints, and for train the order in which max_hours takes them."""
    prepared_folder.write_split(folder, shards, schema, fingerprint)
    sounds = [map_arrow_file(file.with_suffix(SOUNDS_SUFFIX)) for file in shards]
    sound_prints.write(folder / prepared_folder.FINGERPRINTS_NAME, pa.concat_tables(sounds))
    if folder.name == "train":
        clips = Dataset.load_from_disk(str(folder))
        clip_seconds = dict(zip(clips["id"][:], clips["seconds"][:], strict=True))
        write_sample_order(folder, clip_seconds, [*corpus.segments, *corpus.set_aside], corpus.reader)


def _alignment_notes(split_folders: list[Path], corpus: Corpus) -> list[str]:
    """Say how many segments the aligner split, and how well the clips fit their text."""
    clips = concatenate_datasets([Dataset.load_from_disk(str(folder)) for folder in split_folders])
    notes = []
    piece_ids = set(clips["id"][:]) - {segment.id for segment in corpus.segments}
    if piece_ids:
        segment_ids = {piece_id.rpartition("_part")[0] for piece_id in piece_ids}
        notes.append(f"Long segments split by alignment: {len(segment_ids):,}, into {len(piece_ids):,}")
    return notes + describe_scores(clips["recording"][:], clips[SCORE_COLUMN][:])
