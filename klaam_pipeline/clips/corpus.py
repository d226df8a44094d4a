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


@dataclass(frozen=True)
class Corpus:
    source: str  # a path or a Hub id
    name: str
    format: str
    options: CorpusOptions
    segments: list[Segment]
    rejections: list[Rejection]
    default_bounds: Bounds  # those that a pushed dataset was cut to, and otherwise the defaults
    notes: tuple[str, ...] = ()  # what was changed or noticed on the way

    @property
    def splits(self) -> list[str]:
        present = {segment.split for segment in self.segments}
        return [split for split in SPLITS if split in present]

    def resolve_split(self, split: str) -> str:
        """`validation` is dev, and a Hub split with a name of another kind was read as train."""
        return canonical_split(split) or ("train" if hub_download.is_hub_id(self.source) else split)

    def only(self, split: str) -> "Corpus":
        """One split, with the rejected rows of every file but those of other splits."""
        if split not in self.splits:
            raise no_such_split(self.source, split, self.splits)
        segments = [segment for segment in self.segments if segment.split == split]
        elsewhere = {s.origin.file for s in self.segments} - {s.origin.file for s in segments}
        rejections = [rejection for rejection in self.rejections if rejection.file not in elsewhere]
        return replace(self, segments=segments, rejections=rejections, notes=())

    def fitted(self, bounds: Bounds) -> "Corpus":
        """With long segments split between words, and short ones joined if that is asked for."""
        pieces = [split_at_pauses(segment, bounds) for segment in self.segments]
        segments, notes = [piece for own in pieces for piece in own], list(self.notes)
        if long := [own for own in pieces if len(own) > 1]:
            notes.append(f"Long segments split between words: {len(long):,}, into {sum(map(len, long)):,}")
        if self.options.join_seconds:
            before, segments = (
                len(segments),
                join_neighbours(segments, min(self.options.join_seconds, bounds.max_seconds)),
            )
            notes.append(f"Segments joined to the one before: {before - len(segments):,}")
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

    def nothing_kept(self, rejections: list[Rejection]) -> InputError:
        if not rejections:
            return InputError(
                f"{self.source}: its transcripts are empty; check that the download is complete"
            )
        return InputError(f"{self.source}: no row could be made into a clip\n{summary.by_reason(rejections)}")


def no_such_split(source: object, split: str, splits: Collection[str]) -> InputError:
    return InputError(
        f"{source}: has no {split} split; use one of {', '.join(splits)}, or set some apart with dev_share"
    )


def read(location: str | os.PathLike[str], options: CorpusOptions, split: str | None = None) -> Corpus:
    """Read a corpus's transcripts. Of a Hub dataset, only `split` is downloaded where one is named."""
    shares = {
        name: share for name, share in (("dev", options.dev_share), ("test", options.test_share)) if share
    }
    if hub_download.is_hub_id(location):
        source = hub_download.download(str(location), options, None if shares else split)
        where, name = str(location), Path(location).name
    else:
        source = Source(location, options)
        where, name = str(source.path), source.path.name if source.path.is_dir() else source.path.stem
    if prepared_folder.is_prepared(source.path):
        raise InputError(
            f"{location}: is already prepared; train on it, or open it with datasets.load_from_disk"
        )
    format = detect_format(source)
    rows = list(read_corpus(source, format))
    segments = [row for row in rows if isinstance(row, Segment)]
    rejections = [row for row in rows if isinstance(row, Rejection)]
    corpus = Corpus(
        where, name, format, options, segments, rejections, Bounds(*parquet.pushed_bounds(source) or ())
    )
    if not segments:
        raise corpus.nothing_kept(rejections)
    corpus = replace(corpus, default_bounds=corpus.widened(corpus.default_bounds))
    if shares:
        note = f"Set apart by recording and speaker: {', '.join(shares)}"
        corpus = replace(corpus, segments=holdout.hold_out(segments, shares, where), notes=(note,))
    if shared := holdout.shared_recordings(corpus.segments):
        corpus = replace(
            corpus, notes=(*corpus.notes, holdout.describe_leak(shared, "train and dev or test"))
        )
    return corpus
