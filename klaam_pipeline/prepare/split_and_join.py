"""Bringing segments within bounds without loss: splitting between words, and joining neighbours."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from klaam_pipeline.corpora.parsing.columns import holds_transcripts
from klaam_pipeline.pauses import split_to_length
from klaam_pipeline.prepare.slicing import MARGIN_SECONDS, Bounds
from klaam_pipeline.segment import Segment, Word

MAX_JOINED_PAUSE_SECONDS = 0.5  # a longer pause may hold speech that nobody transcribed
_SLACK_SECONDS = 0.001  # keeps rounding to samples from taking a piece past its bound


def split_at_pauses(segment: Segment, bounds: Bounds) -> list[Segment]:
    """Split a long segment where its word times allow. Pieces keep the first reference, which is timed."""
    words = _timed_words(segment)
    if not words:
        return [replace(segment, words=()) if segment.words else segment]
    end = segment.end or words[-1].end
    if end - segment.start <= bounds.max_seconds:
        return [segment]
    longest = bounds.max_seconds - _SLACK_SECONDS
    runs = list(split_to_length(words, bounds.min_seconds, longest))
    # Each piece may reach to the middle of the pauses around it.
    middles = [(before[-1].end + after[0].start) / 2 for before, after in pairwise(runs)]
    limits = [segment.start, *middles, end]
    pieces = []
    for index, run in enumerate(runs):
        spare_seconds = max(longest - (run[-1].end - run[0].start), 0)
        margin = min(MARGIN_SECONDS, spare_seconds / 2)
        start = max(run[0].start - margin, limits[index])
        stop = min(run[-1].end + margin, limits[index + 1])
        text = " ".join(word.text for word in run)
        pieces.append(
            replace(
                segment,
                id=f"{segment.id}_part{index + 1}",
                start=round(start, 6),
                end=round(stop, 6),
                references=(text,),
                words=tuple(run),
            )
        )
    return pieces


def _timed_words(segment: Segment) -> Sequence[Word]:
    """Return the transcript's words with their times, or none if the times do not fit the transcript."""
    words = segment.words
    if not words:
        return ()
    tokens = segment.text.split()
    timed_tokens = " ".join(word.text for word in words).split()
    if timed_tokens != tokens:
        if len(words) != len(tokens):
            return ()
        # An aligner drops punctuation and case.
        words = tuple(replace(word, text=token) for word, token in zip(words, tokens, strict=True))
    middles = [(word.start + word.end) / 2 for word in words]
    times = [segment.start, *middles, segment.end or math.inf]
    is_in_order = times == sorted(times) and all(word.start <= word.end for word in words)
    return words if is_in_order else ()


def join_neighbours(
    segments: Sequence[Segment], target_seconds: float, obstacles: Counter[str] | None = None
) -> list[Segment]:
    """Join close segments with the same speaker and metadata, while they fit the target.

    `obstacles` counts, for each column, the joins that its values prevented.
    """
    obstacles = Counter() if obstacles is None else obstacles
    tracks = defaultdict(list)
    for segment in segments:
        tracks[segment.audio].append(segment)
    joined: list[Segment] = []
    for track in tracks.values():
        runs: list[list[Segment]] = []
        for segment in sorted(track, key=lambda segment: segment.start):
            continues = bool(runs) and _continues(runs[-1], segment, target_seconds - _SLACK_SECONDS)
            differences = _different_columns(runs[-1][-1], segment) if continues else []
            obstacles.update(differences)
            if continues and not differences:
                runs[-1].append(segment)
            else:
                runs.append([segment])
        joined += map(_join, runs)
    return joined


def _continues(run: list[Segment], segment: Segment, longest: float) -> bool:
    """Tell whether a segment can be joined to the end of a run."""
    last = run[-1]
    return (
        last.end is not None
        and segment.end is not None
        and -_SLACK_SECONDS <= segment.start - last.end <= MAX_JOINED_PAUSE_SECONDS
        and segment.end - run[0].start <= longest
        and segment.split == last.split
        and segment.speaker == last.speaker
        and len(segment.references) == len(last.references)
    )


def _join(run: list[Segment]) -> Segment:
    if len(run) == 1:
        return run[0]
    by_annotator = zip(*(segment.references for segment in run), strict=True)
    references = tuple(" ".join(texts) for texts in by_annotator)
    metadata = dict(run[0].metadata)
    for column, value in metadata.items():
        if _is_transcript(column, value):
            metadata[column] = " ".join(segment.metadata[column] for segment in run)
    id = f"{run[0].id}..{run[-1].id}"
    return replace(run[0], id=id, end=run[-1].end, references=references, words=(), metadata=metadata)


def _different_columns(first: Segment, second: Segment) -> list[str]:
    """Return the columns whose values keep two segments apart. Other transcripts are joined too."""
    return [
        column
        for column, value in first.metadata.items()
        if value != second.metadata.get(column)
        and not (_is_transcript(column, value) and _is_transcript(column, second.metadata.get(column)))
    ]


def _is_transcript(column: str, value: object) -> bool:
    return isinstance(value, str) and holds_transcripts(column)
