"""Keeping training and evaluation data apart."""

import hashlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Segment


def hold_out(segments: Sequence[Segment], shares: Mapping[str, float], where: str) -> list[Segment]:
    """Move a share of train into each named split, never dividing a recording or a known speaker."""
    train = [segment for segment in segments if segment.split == "train"]
    for split in shares:
        if any(segment.split == split for segment in segments):
            raise InputError(f"{where}: already has a {split} split; leave out {split}_share")
    timed = all(segment.end is not None for segment in train)
    groups = _inseparable_groups(train)
    if len(groups) <= len(shares):
        raise InputError(
            f"{where}: its recordings and speakers form only {len(groups)} separate group(s), too few to "
            "split; list other recordings for evaluation"
        )
    sizes = {
        name: sum((s.end or 0) - s.start if timed else 1 for s in group) for name, group in groups.items()
    }
    total = sum(sizes.values())
    # By a hash, so that the choice is the same on every machine and in any order of rows.
    left = sorted(groups, key=lambda name: hashlib.sha256(ascii(name).encode()).digest())
    moved: dict[str, str] = {}
    for number, (split, share) in enumerate(shares.items()):
        for name in _choose(left, sizes, share * total)[: len(left) - len(shares) + number]:
            moved |= {segment.id: split for segment in groups[name]}
            left.remove(name)
    return [
        replace(segment, split=moved[segment.id]) if segment.id in moved else segment for segment in segments
    ]


def _choose(names: list[str], sizes: Mapping[str, float], wanted: float) -> list[str]:
    """Each group that still fits into `wanted`, or else the smallest."""
    chosen = []
    for name in names:
        if sizes[name] <= wanted + 1e-6:
            chosen.append(name)
            wanted -= sizes[name]
    return chosen or [min(names, key=sizes.__getitem__)]


def _inseparable_groups(segments: Sequence[Segment]) -> dict[str, list[Segment]]:
    """Segments linked by a shared recording or speaker, by the least id among them."""
    linked = defaultdict(list)
    for segment in segments:
        for tie in _ties(segment):
            linked[tie].append(segment)
    groups, reached = {}, set()
    for first in segments:
        if first.id in reached:
            continue
        reached.add(first.id)
        group = [first]
        for segment in group:  # grows as it is walked
            for other in (other for tie in _ties(segment) for other in linked.pop(tie, ())):
                if other.id not in reached:
                    reached.add(other.id)
                    group.append(other)
        groups[min(segment.id for segment in group)] = group
    return groups


def _ties(segment: Segment) -> Iterator[Hashable]:
    yield segment.audio._replace(channel=None)
    yield "recording", segment.recording
    if segment.speaker:
        yield "speaker", segment.speaker


def shared_recordings(segments: Sequence[Segment]) -> set[str]:
    """The recordings that are in train and also in dev or test."""

    def marks(segment: Segment) -> tuple[Hashable, Hashable]:
        return segment.recording, segment.audio._replace(channel=None)

    trained = {mark for segment in segments if segment.split == "train" for mark in marks(segment)}
    return {s.recording for s in segments if s.split != "train" and not trained.isdisjoint(marks(s))}


def describe_leak(recordings: Collection[str], between: str) -> str:
    names = ", ".join(sorted(recordings)[:5]) + (", ..." if len(recordings) > 5 else "")
    return f"Recordings in both {between}, which flatters the scores: {len(recordings):,} ({names})"
