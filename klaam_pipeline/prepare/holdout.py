"""Setting dev and test data apart from train, and finding recordings that are in both."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace

from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Segment
from klaam_pipeline.storage.fingerprints import digest_bytes

_MAX_NAMED_LEAKS = 5

_Groups = dict[str, list[Segment]]


def hold_out(
    segments: Sequence[Segment], shares: Mapping[str, float], where: str, label_column: str | None = None
) -> list[Segment]:
    """Move a share of train into each named split, never dividing a recording or a known speaker.

    With a `label_column`, each class that has enough recordings gives its share.
    """
    for split in shares:
        if any(segment.split == split for segment in segments):
            raise InputError(f"{where}: already has a {split} split; leave out {split}_share")
    groups = _inseparable_groups([segment for segment in segments if segment.split == "train"])
    if len(groups) <= len(shares):
        raise InputError(
            f"{where}: its recordings and speakers form only {len(groups)} separate group(s), too few to "
            "split; list other recordings for evaluation"
        )
    strata = [stratum for stratum in _by_label(groups, label_column) if len(stratum) > len(shares)]
    new_splits: dict[str, str] = {}
    for stratum in strata or [groups]:
        new_splits |= _assign_splits(stratum, shares)
    return [
        replace(segment, split=new_splits[segment.id]) if segment.id in new_splits else segment
        for segment in segments
    ]


def _by_label(groups: _Groups, label_column: str | None) -> list[_Groups]:
    """Sort the groups by their label. Those that have several labels stay together."""
    strata: dict[object, _Groups] = defaultdict(dict)
    for name, group in groups.items():
        labels = {segment.metadata.get(label_column or "") for segment in group}
        strata[labels.pop() if len(labels) == 1 else None][name] = group
    return list(strata.values())


def _assign_splits(groups: _Groups, shares: Mapping[str, float]) -> dict[str, str]:
    """Return the new split of each segment that leaves train, by its id."""
    sizes = _group_sizes(groups)
    total = sum(sizes.values())
    # By a hash, so that the choice is the same on every machine and in any order of rows.
    remaining = sorted(groups, key=lambda name: digest_bytes(ascii(name).encode()))
    new_splits: dict[str, str] = {}
    for number, (split, share) in enumerate(shares.items()):
        reserved = len(shares) - number  # a group for train, and one for each later split
        chosen = _choose_groups(remaining, sizes, share * total)
        for name in chosen[: len(remaining) - reserved]:
            new_splits |= {segment.id: split for segment in groups[name]}
            remaining.remove(name)
    return new_splits


def _group_sizes(groups: Mapping[str, list[Segment]]) -> dict[str, float]:
    """Measure each group in seconds, or in segments if any segment's length is unknown."""
    if any(segment.end is None for group in groups.values() for segment in group):
        return {name: len(group) for name, group in groups.items()}
    return {
        name: sum((segment.end or 0) - segment.start for segment in group) for name, group in groups.items()
    }


def _choose_groups(names: list[str], sizes: Mapping[str, float], room: float) -> list[str]:
    """Return each group that still fits into `room`, or else the smallest group."""
    chosen = []
    for name in names:
        if sizes[name] <= room + 1e-6:
            chosen.append(name)
            room -= sizes[name]
    return chosen or [min(names, key=sizes.__getitem__)]


def _inseparable_groups(segments: Sequence[Segment]) -> dict[str, list[Segment]]:
    """Group the segments that a recording or a speaker links. A group is named by its least id."""
    segments_by_link = defaultdict(list)
    for segment in segments:
        for link in _links(segment):
            segments_by_link[link].append(segment)
    groups = {}
    visited = set()
    for first in segments:
        if first.id in visited:
            continue
        visited.add(first.id)
        group = [first]
        for segment in group:  # a breadth-first search: the group grows as it is walked
            for link in _links(segment):
                for neighbour in segments_by_link.pop(link, ()):
                    if neighbour.id not in visited:
                        visited.add(neighbour.id)
                        group.append(neighbour)
        groups[min(segment.id for segment in group)] = group
    return groups


def _links(segment: Segment) -> Iterator[Hashable]:
    """Yield what a segment may share with others: its audio, its recording's name and its speaker."""
    yield segment.audio._replace(channel=None)
    yield "recording", segment.recording
    if segment.speaker:
        yield "speaker", segment.speaker


def describe_division(segments: Sequence[Segment]) -> str:
    """Return what the splits are known not to share, as in "by recording and speaker"."""
    units = []
    if len({segment.recording for segment in segments}) < len(segments):
        units.append("recording")
    if any(segment.speaker for segment in segments):
        units.append("speaker")
    if units:
        return f"by {' and '.join(units)}"
    return "clip by clip, since no column says which share a recording or a speaker"


def shared_recordings(segments: Sequence[Segment]) -> set[str]:
    """Return the recordings that are in train and also in dev or test, by name or by audio file."""

    def identities(segment: Segment) -> tuple[Hashable, Hashable]:
        return segment.recording, segment.audio._replace(channel=None)

    in_train: set[Hashable] = set()
    for segment in segments:
        if segment.split == "train":
            in_train.update(identities(segment))
    held_out = (segment for segment in segments if segment.split != "train")
    return {segment.recording for segment in held_out if not in_train.isdisjoint(identities(segment))}


def describe_leak(recordings: Collection[str], between: str) -> str:
    """Return a warning about recordings that are in two splits, which `between` names."""
    names = ", ".join(sorted(recordings)[:_MAX_NAMED_LEAKS])
    if len(recordings) > _MAX_NAMED_LEAKS:
        names += ", ..."
    return f"Recordings in both {between}: {len(recordings):,} ({names}); training skips clips that overlap"
