"""A corpus that has been read and not yet cut."""

import math
import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from klaam_pipeline.audio import SUFFIXES
from klaam_pipeline.audio.archives import TAR_SUFFIXES
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.detection import detect_labelled_format
from klaam_pipeline.corpora.formats import parquet
from klaam_pipeline.corpora.formats.prepared_rows import PreparedSegment
from klaam_pipeline.corpora.hub_datasets import Snapshot, is_hub_id, is_tar, list_dataset
from klaam_pipeline.corpora.metadata_file import REPLACEABLE_COLUMNS, read_metadata
from klaam_pipeline.corpora.parsing.columns import stated_seconds
from klaam_pipeline.corpora.registry import read_corpus
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import SPLITS, canonical_split
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare import holdout, hub_download, max_hours, prepared_folder, summary, unheard
from klaam_pipeline.prepare.metadata import type_metadata
from klaam_pipeline.prepare.schema import make_schema
from klaam_pipeline.prepare.slicing import (
    DEFAULT_MIN_SECONDS,
    EVAL_BOUNDS,
    LONGEST_CLIP_SECONDS,
    Bounds,
    describe_widened,
)
from klaam_pipeline.prepare.split_and_join import join_neighbours, split_at_pauses
from klaam_pipeline.segment import Metadata, Reason, Rejection, Segment
from klaam_pipeline.text.garbled import has_lost_letters

_SUFFIXES_OF_EARLIER_RELEASES = SUFFIXES[: SUFFIXES.index(".3gp") + 1]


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
    set_aside: Sequence[Segment] = ()  # rejected for their lost letters; a correction can bring them back
    is_reselected: bool = False  # whether the releases before these rules may have read other clips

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
        set_aside = [segment for segment in self.set_aside if segment.split == split]
        return replace(self, segments=segments, rejections=rejections, set_aside=set_aside, notes=())

    def of_segments(self, segments: Iterable[Segment]) -> "Corpus":
        """Return a corpus of these segments alone, each of which is to be one clip."""
        options = replace(self.options, join_seconds=None, corrections=None)
        whole = [replace(segment, words=()) for segment in segments]
        return replace(self, segments=whole, options=options, rejections=[], set_aside=(), notes=())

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
            for segment in [*self.segments, *self.set_aside]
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


class NoClipsError(InputError):
    """No row of a corpus could be made into a clip."""


def _no_clips_error(source: str, rejections: list[Rejection]) -> InputError:
    if not rejections:
        return NoClipsError(f"{source}: its transcripts are empty; check that the download is complete")
    return NoClipsError(f"{source}: no row could be made into a clip\n{summary.by_reason(rejections)}")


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
    needs_text: bool = False,
) -> Corpus:
    """Read a corpus's transcripts. Of a Hub dataset, only `split` is downloaded where one is named.

    With `needs_text`, a Hub dataset that has only labels is refused before it is downloaded.
    """
    shares = {"dev": options.dev_share, "test": options.test_share}
    shares = {name: share for name, share in shares.items() if share}
    snapshot = Snapshot(list_dataset(str(location), options)) if is_hub_id(location) else None
    if snapshot:
        source = hub_download.download(snapshot, options, None if shares else split, needs_text=needs_text)
        source_name = str(location)
        name = Path(location).name
    else:
        source = Source(location, options, needs_audio=needs_audio)
        source_name = str(source.path)
        name = source.path.name if source.path.is_dir() else source.path.stem
    if prepared_folder.is_prepared(source.path):
        raise InputError(
            f"{location}: is already prepared; train on it, open it with datasets.load_from_disk, or give "
            "the corpus that it was made from"
        )
    source, format = detect_labelled_format(source)
    options = source.options
    rows = list(read_corpus(source, format))
    segments = [row for row in rows if isinstance(row, Segment)]
    rejections = [row for row in rows if isinstance(row, Rejection)]
    if not segments:
        raise _no_clips_error(source_name, rejections)
    _require_text_or_labels(segments, options, source_name)
    if not (snapshot and options.max_hours):  # there, most audio is only not downloaded
        rejections = unheard.with_missing_rows(rejections, segments, source, format)
    if options.metadata_file:
        file = find_metadata_file(source.root, options.metadata_file)
        segments, rejections = _with_more_metadata(segments, rejections, file)
    if options.max_hours:
        segments, rejections = _sample(segments, rejections, source, snapshot)
    if snapshot and needs_audio:
        snapshot.fetch({segment.audio.file for segment in segments}.difference(source.samples))
    typed = type_metadata(segments, options, source_name)
    notes = typed.notes + _reading_notes(segments, format, options)
    if snapshot:
        notes += snapshot.listing.describe_partial({segment.origin.file for segment in segments})
    bounds = _default_bounds(source)
    if wider := bounds.widened_for_long_clips(_stated_lengths(segments, options)):
        bounds = wider
        notes.append(describe_widened(wider))
    corpus = Corpus(
        source=source_name,
        name=name,
        format=format,
        options=options,
        segments=typed.segments,
        rejections=rejections,
        metadata_schema=typed.schema,
        default_bounds=bounds,
        notes=tuple(notes),
        reader=source,
    )
    training = replace(corpus, segments=[segment for segment in corpus.segments if segment.split == "train"])
    corpus = replace(corpus, default_bounds=training.widened(corpus.default_bounds))
    corpus = _set_aside_lost_letters(_hold_out_and_check_leaks(corpus, shares))
    return replace(corpus, is_reselected=bool(wider) or _is_read_otherwise(corpus))


def _set_aside_lost_letters(corpus: Corpus) -> Corpus:
    lost = (
        [] if corpus.options.label_column else [row for row in corpus.segments if has_lost_letters(row.text)]
    )
    if not lost:
        return corpus
    message = (
        "its letters have become question marks; save the file again from its original, as CSV UTF-8 or .xlsx"
    )
    rejections = [*corpus.rejections, *(segment.reject(Reason.LOST_LETTERS, message) for segment in lost)]
    segments = [segment for segment in corpus.segments if not has_lost_letters(segment.text)]
    if not segments:
        raise _no_clips_error(corpus.source, rejections)
    return replace(corpus, segments=segments, rejections=rejections, set_aside=lost)


def _is_read_otherwise(corpus: Corpus) -> bool:
    """Tell whether the releases before these rules may have made other clips of a corpus's rows."""
    in_rows = [row for row in corpus.segments if row.audio.member and row.audio.member.column]
    return bool(
        corpus.set_aside
        or (in_rows and corpus.options.max_hours)
        or any(segment.end is not None for segment in in_rows)
        or (corpus.format in ("table", "jsonl") and any(row.source_start for row in corpus.segments))
        or any(
            row.audio.path.suffix.lower() not in _SUFFIXES_OF_EARLIER_RELEASES
            for row in corpus.segments
            if not row.audio.member
        )
    )


def _sample(
    segments: list[Segment], rejections: list[Rejection], source: Source, snapshot: Snapshot | None
) -> tuple[list[Segment], list[Rejection]]:
    """Apply max_hours."""
    if snapshot and source.with_suffix(*TAR_SUFFIXES):  # a manifest names the unfetched tars' audio too
        rejections = [row for row in rejections if row.reason != Reason.MISSING_AUDIO or is_tar(row.file)]
    return max_hours.sample_segments(segments, source.options.max_hours or 0, source), rejections


def _require_text_or_labels(segments: list[Segment], options: CorpusOptions, where: str) -> None:
    column = options.label_column
    has_targets = any(row.references or column in row.metadata for row in segments)
    if column and not (has_targets or options.metadata_file):
        found = ", ".join(segments[0].metadata) or "none"
        raise InputError(
            f"{where}: has no text and no column {column}; give --label_column one of its columns: {found}"
        )


def _stated_lengths(segments: list[Segment], options: CorpusOptions) -> list[float]:
    """Return the lengths of the training clips that come ready cut in shards, as far as a column has them."""
    cut = (row for row in segments if row.split == "train" and row.end is None and row.audio.member)
    return list(filter(None, (stated_seconds(segment, options) for segment in cut)))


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
