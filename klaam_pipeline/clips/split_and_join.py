"""Bringing segments within bounds without loss: splitting between words, and joining neighbours."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from klaam_pipeline.clips.slicing import Bounds
from klaam_pipeline.pauses import split_to_length
from klaam_pipeline.segment import Segment, Word

MARGIN_SECONDS = 0.2  # of a pause, kept on each side of a cut
MAX_JOINED_GAP_SECONDS = 0.5  # a longer gap may hold speech that nobody transcribed
_SLACK_SECONDS = 0.001  # keeps rounding to samples from taking a piece past its bound


def split_at_pauses(segment: Segment, bounds: Bounds) -> list[Segment]:
    """Pieces that fit, where word times allow. They keep the first reference, the only one that is timed."""
    words = _timed_words(segment)
    if len(words) < 2:
        return [segment]
    end = segment.end or words[-1].end
    if end - segment.start <= bounds.max_seconds:
        return [segment]
    longest = bounds.max_seconds - _SLACK_SECONDS
    runs = list(split_to_length(words, bounds.min_seconds, longest))
    # Each piece may reach to the middle of the pauses around it.
    middles = [(before[-1].end + after[0].start) / 2 for before, after in pairwise(runs)]
    pieces = []
    for number, (run, lowest, highest) in enumerate(
        zip(runs, [segment.start, *middles], [*middles, end], strict=True), 1
    ):
        margin = min(MARGIN_SECONDS, max(longest - (run[-1].end - run[0].start), 0) / 2)
        start, stop = max(run[0].start - margin, lowest), min(run[-1].end + margin, highest)
        text = " ".join(word.text for word in run)
        pieces.append(
            replace(
                segment,
                id=f"{segment.id}_part{number}",
                start=round(start, 6),
                end=round(stop, 6),
                references=(text,),
                words=tuple(run),
            )
        )
    return pieces


def _timed_words(segment: Segment) -> Sequence[Word]:
    """The transcript's own words with their times, or none where the two do not agree."""
    words, written = segment.words, segment.references[0].split()
    if [token for word in words for token in word.text.split()] != written:
        if len(words) != len(written):
            return ()
        # An aligner drops punctuation and case.
        words = tuple(replace(word, text=token) for word, token in zip(words, written, strict=True))
    middles = [segment.start, *((word.start + word.end) / 2 for word in words), segment.end or math.inf]
    return words if middles == sorted(middles) and all(word.start <= word.end for word in words) else ()


def join_neighbours(segments: Sequence[Segment], target_seconds: float) -> list[Segment]:
    """Join segments of one speaker that follow each other closely, while they fit the target."""
    tracks = defaultdict(list)
    for segment in segments:
        tracks[segment.audio].append(segment)
    joined: list[Segment] = []
    for track in tracks.values():
        runs: list[list[Segment]] = []
        for segment in sorted(track, key=lambda segment: segment.start):
            if runs and _continues(runs[-1], segment, target_seconds - _SLACK_SECONDS):
                runs[-1].append(segment)
            else:
                runs.append([segment])
        joined += map(_as_one, runs)
    return joined


def _continues(run: list[Segment], segment: Segment, longest: float) -> bool:
    last = run[-1]
    return (
        last.end is not None
        and segment.end is not None
        and -_SLACK_SECONDS <= segment.start - last.end <= MAX_JOINED_GAP_SECONDS
        and segment.end - run[0].start <= longest
        and (segment.split, segment.speaker, len(segment.references))
        == (last.split, last.speaker, len(last.references))
    )


def _as_one(run: list[Segment]) -> Segment:
    if len(run) == 1:
        return run[0]
    references = tuple(map(" ".join, zip(*(segment.references for segment in run), strict=True)))
    return replace(run[0], id=f"{run[0].id}..{run[-1].id}", end=run[-1].end, references=references, words=())
