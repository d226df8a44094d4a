"""A corpus that has been read and not yet cut."""

import math
import os
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from klaam_pipeline.audio.archives import TAR_SUFFIXES
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.detection import detect_labelled_format
from klaam_pipeline.corpora.formats import parquet
from klaam_pipeline.corpora.formats.prepared_rows import PreparedSegment
from klaam_pipeline.corpora.hub_datasets import Snapshot, is_hub_id, is_tar, list_dataset
from klaam_pipeline.corpora.metadata_file import REPLACEABLE_COLUMNS, read_metadata
from klaam_pipeline.corpora.registry import read_corpus
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import SPLITS, canonical_split
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare import holdout, max_hours, prepared_folder, summary, unheard
from klaam_pipeline.prepare.metadata import type_metadata
from klaam_pipeline.prepare.schema import make_schema
from klaam_pipeline.prepare.slicing import DEFAULT_MIN_SECONDS, EVAL_BOUNDS, LONGEST_CLIP_SECONDS, Bounds
from klaam_pipeline.prepare.split_and_join import join_neighbours, split_at_pauses
from klaam_pipeline.segment import Metadata, Reason, Rejection, Segment


@dataclass(frozen=True, kw_only=True)
class Corpus:
    """A corpus's segments, and the rows that were rejected while it was read."""

    source: str  # a path or a Hub id
    name: str
    format: str
    options: CorpusOptions
    segments: list[Segment]
    rejections: list[Rejection]
    metadata_schema: pa.Schema
    default_bounds: Bounds  # the defaults, unless its audio was cut into clips before
    reader: Source
    notes: tuple[str, ...] = ()  # what was changed or noticed on the way

    @property
    def splits(self) -> list[str]:
        present = {segment.split for segment in self.segments}
        return [split for split in SPLITS if split in present]

    def resolve_split(self, split: str) -> str:
        """Return our name for a split. `validation` is dev, and a Hub split of another name is train."""
        return canonical_split(split) or ("train" if is_hub_id(self.source) else split)

    def only(self, split: str) -> "Corpus":
        """Return one split, with the rejected rows of every file but those of other splits."""
        if split not in self.splits:
            raise no_such_split(self.source, split, self.splits)
        segments = [segment for segment in self.segments if segment.split == split]
        other_files = {segment.origin.file for segment in self.segments}
        other_files -= {segment.origin.file for segment in segments}
        rejections = [rejection for rejection in self.rejections if rejection.file not in other_files]
        return replace(self, segments=segments, rejections=rejections, notes=())

    def as_table(self) -> pa.Table:
        """Return the columns that are known before cutting. A whole file has no `seconds` yet."""
        rows = [
            {
                **segment.metadata,
                **{
                    name: getattr(segment, name)
                    for name in ("id", "recording", "speaker", "start", "end", "text")
                },
                "corpus": self.name,
                "seconds": segment.end and segment.end - segment.start,
            }
            for segment in self.segments
        ]
        return pa.Table.from_pylist(rows, make_schema(self.metadata_schema, aligned=False))

    def scoring_bounds(self, bounds: Bounds) -> Bounds:
        """Return the bounds of dev and test clips, where training's are `bounds`."""
        return self.widened(Bounds(0.0, max(bounds.max_seconds, EVAL_BOUNDS.max_seconds)))

    def split_and_join(self, bounds: Bounds, scoring_bounds: Bounds) -> "Corpus":
        """Split long segments between words, and join short ones if `join_seconds` asks for that."""
        segments = []
        piece_counts = []
        for segment in self.segments:
            pieces = split_at_pauses(segment, bounds if segment.split == "train" else scoring_bounds)
            segments += pieces
            if len(pieces) > 1:
                piece_counts.append(len(pieces))
        notes = list(self.notes)
        if piece_counts:
            notes.append(
                f"Long segments split between words: {len(piece_counts):,}, into {sum(piece_counts):,}"
            )
        if self.options.join_seconds:
            obstacles: Counter[str] = Counter()
            joined = join_neighbours(segments, min(self.options.join_seconds, bounds.max_seconds), obstacles)
            notes.append(f"Segments joined to the one before: {len(segments) - len(joined):,}")
            if obstacles:
                counts = ", ".join(f"{column} {count:,}" for column, count in obstacles.most_common())
                notes.append(f"Joins prevented by a column's values, which keep_columns can drop: {counts}")
            segments = joined
        return replace(self, segments=segments, notes=tuple(notes))

    def widened(self, bounds: Bounds) -> Bounds:
        """Return `bounds`, made wide enough for the segments that were prepared as clips before."""
        prepared = (segment for segment in self.segments if isinstance(segment, PreparedSegment))
        lengths = [segment.seconds for segment in prepared if segment.seconds is not None]
        if not lengths:
            return bounds
        shortest = max(min(lengths), 0.0)
        longest = min(float(math.ceil(max(lengths))), LONGEST_CLIP_SECONDS)
        return Bounds(min(bounds.min_seconds, shortest), max(bounds.max_seconds, longest))

    def no_clips_error(self, rejections: list[Rejection]) -> InputError:
        """Return the error for a corpus that gives no clip, with the reasons."""
        return _no_clips_error(self.source, rejections)


def _no_clips_error(source: str, rejections: list[Rejection]) -> InputError:
    if not rejections:
        return InputError(f"{source}: its transcripts are empty; check that the download is complete")
    return InputError(f"{source}: no row could be made into a clip\n{summary.by_reason(rejections)}")


def no_such_split(source: object, split: str, splits: Collection[str]) -> InputError:
    """Return the error for a split that a corpus lacks."""
    return InputError(
        f"{source}: has no {split} split; use one of {', '.join(splits)}, or set some apart with dev_share"
    )


def read(
    location: str | os.PathLike[str],
    options: CorpusOptions,
    split: str | None = None,
    *,
    needs_audio: bool = True,
) -> Corpus:
    """Read a corpus's transcripts. Of a Hub dataset, only `split` is downloaded where one is named."""
    shares = {"dev": options.dev_share, "test": options.test_share}
    shares = {name: share for name, share in shares.items() if share}
    snapshot = Snapshot(list_dataset(str(location), options)) if is_hub_id(location) else None
    if snapshot:
        source = _hub_source(snapshot, options, None if shares else split)
        source_name = str(location)
        name = Path(location).name
    else:
        source = Source(location, options, needs_audio=needs_audio)
        source_name = str(source.path)
        name = source.path.name if source.path.is_dir() else source.path.stem
    if prepared_folder.is_prepared(source.path):
        raise InputError(
            f"{location}: is already prepared; train on it, or open it with datasets.load_from_disk"
        )
    source, format = detect_labelled_format(source)
    options = source.options
    rows = list(read_corpus(source, format))
    segments = [row for row in rows if isinstance(row, Segment)]
    rejections = [row for row in rows if isinstance(row, Rejection)]
    if not segments:
        raise _no_clips_error(source_name, rejections)
    if not (snapshot and options.max_hours):  # there, most audio is only not downloaded
        rejections = unheard.with_missing_rows(rejections, segments, source, format)
    if options.metadata_file:
        file = find_metadata_file(source.root, options.metadata_file)
        segments, rejections = _with_more_metadata(segments, rejections, file)
    if options.max_hours:
        segments, rejections = _sample(segments, rejections, source, snapshot)
    if snapshot and needs_audio:
        snapshot.fetch(segment.audio.file for segment in segments)
    typed = type_metadata(segments, options, source_name)
    notes = typed.notes + _reading_notes(segments, format, options)
    corpus = Corpus(
        source=source_name,
        name=name,
        format=format,
        options=options,
        segments=typed.segments,
        rejections=rejections,
        metadata_schema=typed.schema,
        default_bounds=_default_bounds(source),
        notes=tuple(notes),
        reader=source,
    )
    training = replace(corpus, segments=[segment for segment in corpus.segments if segment.split == "train"])
    corpus = replace(corpus, default_bounds=training.widened(corpus.default_bounds))
    return _hold_out_and_check_leaks(corpus, shares)


def _sample(
    segments: list[Segment], rejections: list[Rejection], source: Source, snapshot: Snapshot | None
) -> tuple[list[Segment], list[Rejection]]:
    """Apply max_hours."""
    if snapshot and source.with_suffix(*TAR_SUFFIXES):  # a manifest names the unfetched tars' audio too
        rejections = [row for row in rejections if row.reason != Reason.MISSING_AUDIO or is_tar(row.file)]
    fetch = snapshot.fetch if snapshot else None
    return max_hours.sample_segments(segments, source.options.max_hours or 0, source.root, fetch), rejections


def _reading_notes(segments: list[Segment], format: str, options: CorpusOptions) -> list[str]:
    notes = []
    if options.max_hours:
        notes.append(f"Of train, max_hours takes a sample of up to about {options.max_hours:g} h")
    if untranscribed := sum(not segment.references for segment in segments):
        notes.append(f"Clips without text, which serve only for classification: {untranscribed:,}")
        if format == "class_folders":
            notes.append(
                "Each folder is taken for a class. To transcribe the audio, use klaam-pipeline label"
            )
    return notes


def _hub_source(snapshot: Snapshot, options: CorpusOptions, split: str | None) -> Source:
    split_of_file = snapshot.listing.files_of(split)
    if options.max_hours:
        split_of_file = max_hours.sample_shards(snapshot, split_of_file, options)
    return snapshot.source(split_of_file, options)


def find_metadata_file(corpus_folder: Path, name: str) -> Path:
    """Return the file that metadata_file names, from the working directory or else from the corpus."""
    file = Path(name).expanduser()
    return file if file.exists() or not (corpus_folder / file).exists() else corpus_folder / file


def _with_more_metadata(
    segments: list[Segment], rejections: list[Rejection], file: Path
) -> tuple[list[Segment], list[Rejection]]:
    lost = [row for rejection in rejections for row in rejection.rows]
    ids = [segment.id for segment in segments] + [row["id"] for row in lost]
    recordings = [segment.recording for segment in segments] + [row["recording"] for row in lost]
    columns = list(dict.fromkeys(name for segment in segments for name in segment.metadata))
    cells = iter(read_metadata(file, ids, recordings, columns))
    segments = [_with_cells(segment, next(cells)) for segment in segments]
    return segments, [replace(each, rows=tuple(unheard.with_cells(each.rows, cells))) for each in rejections]


def _with_cells(segment: Segment, cells: Metadata) -> Segment:
    standard = {name: str(cells[name]) for name in REPLACEABLE_COLUMNS if cells.get(name) is not None}
    others = {name: cell for name, cell in cells.items() if name not in REPLACEABLE_COLUMNS}
    return replace(
        segment,
        speaker=standard.get("speaker", segment.speaker),
        recording=standard.get("recording", segment.recording),
        metadata={**segment.metadata, **others},
    )


def _default_bounds(source: Source) -> Bounds:
    if pushed_bounds := parquet.pushed_bounds(source):
        return Bounds(*pushed_bounds)
    # A classifier crops a long clip, where a recogniser would have to split its text.
    return Bounds(DEFAULT_MIN_SECONDS, LONGEST_CLIP_SECONDS) if source.options.label_column else Bounds()


def _hold_out_and_check_leaks(corpus: Corpus, shares: dict[str, float]) -> Corpus:
    segments = corpus.segments
    notes = list(corpus.notes)
    if shares:
        segments = holdout.hold_out(segments, shares, corpus.source, corpus.options.label_column)
        notes.append(f"Set apart {holdout.describe_division(segments)}: {', '.join(shares)}")
    if leaked := holdout.shared_recordings(segments):
        notes.append(holdout.describe_leak(leaked, "train and dev or test"))
    return replace(corpus, segments=segments, notes=tuple(notes))
