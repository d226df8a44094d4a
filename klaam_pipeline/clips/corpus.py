"""A corpus that has been read and not yet cut."""

import math
import os
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from klaam_pipeline.clips import holdout, prepared_folder, summary
from klaam_pipeline.clips.slicing import LONGEST_CLIP_SECONDS, Bounds
from klaam_pipeline.clips.split_and_join import join_neighbours, split_at_pauses
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora import hub_download
from klaam_pipeline.corpora.formats import parquet
from klaam_pipeline.corpora.formats.prepared_rows import PreparedSegment
from klaam_pipeline.corpora.registry import detect_format, read_corpus
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import SPLITS, canonical_split
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Rejection, Segment


@dataclass(frozen=True, kw_only=True)
class Corpus:
    """A corpus's segments, and the rows that were rejected while it was read."""

    source: str  # a path or a Hub id
    name: str
    format: str
    options: CorpusOptions
    segments: list[Segment]
    rejections: list[Rejection]
    default_bounds: Bounds  # the defaults, unless its audio was cut into clips before
    notes: tuple[str, ...] = ()  # what was changed or noticed on the way

    @property
    def splits(self) -> list[str]:
        present = {segment.split for segment in self.segments}
        return [split for split in SPLITS if split in present]

    def resolve_split(self, split: str) -> str:
        """Return our name for a split. `validation` is dev, and a Hub split of another name is train."""
        return canonical_split(split) or ("train" if hub_download.is_hub_id(self.source) else split)

    def only(self, split: str) -> "Corpus":
        """Return one split, with the rejected rows of every file but those of other splits."""
        if split not in self.splits:
            raise no_such_split(self.source, split, self.splits)
        segments = [segment for segment in self.segments if segment.split == split]
        other_files = {segment.origin.file for segment in self.segments}
        other_files -= {segment.origin.file for segment in segments}
        rejections = [rejection for rejection in self.rejections if rejection.file not in other_files]
        return replace(self, segments=segments, rejections=rejections, notes=())

    def split_and_join(self, bounds: Bounds) -> "Corpus":
        """Split long segments between words, and join short ones if `join_seconds` asks for that."""
        segments = []
        piece_counts = []
        for segment in self.segments:
            pieces = split_at_pauses(segment, bounds)
            segments += pieces
            if len(pieces) > 1:
                piece_counts.append(len(pieces))
        notes = list(self.notes)
        if piece_counts:
            notes.append(
                f"Long segments split between words: {len(piece_counts):,}, into {sum(piece_counts):,}"
            )
        if self.options.join_seconds:
            joined = join_neighbours(segments, min(self.options.join_seconds, bounds.max_seconds))
            notes.append(f"Segments joined to the one before: {len(segments) - len(joined):,}")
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
        if not rejections:
            return InputError(
                f"{self.source}: its transcripts are empty; check that the download is complete"
            )
        return InputError(f"{self.source}: no row could be made into a clip\n{summary.by_reason(rejections)}")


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
    if hub_download.is_hub_id(location):
        source = hub_download.download(str(location), options, None if shares else split)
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
    format = detect_format(source)
    rows = list(read_corpus(source, format))
    pushed_bounds = parquet.pushed_bounds(source)
    corpus = Corpus(
        source=source_name,
        name=name,
        format=format,
        options=options,
        segments=[row for row in rows if isinstance(row, Segment)],
        rejections=[row for row in rows if isinstance(row, Rejection)],
        default_bounds=Bounds(*pushed_bounds) if pushed_bounds else Bounds(),
    )
    if not corpus.segments:
        raise corpus.no_clips_error(corpus.rejections)
    corpus = replace(corpus, default_bounds=corpus.widened(corpus.default_bounds))
    return _hold_out_and_check_leaks(corpus, shares)


def _hold_out_and_check_leaks(corpus: Corpus, shares: dict[str, float]) -> Corpus:
    segments = corpus.segments
    notes = []
    if shares:
        segments = holdout.hold_out(segments, shares, corpus.source)
        notes.append(f"Set apart by recording and speaker: {', '.join(shares)}")
    if leaked := holdout.shared_recordings(segments):
        notes.append(holdout.describe_leak(leaked, "train and dev or test"))
    return replace(corpus, segments=segments, notes=tuple(notes))
