"""max_hours: a fixed sample of a corpus's train split, on disk, on the Hub, prepared or streamed.

Files and row groups are taken in an order that depends only on their names and sizes, so the 100-hour sample
contains the 50-hour sample.
"""

import hashlib
import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from klaam_pipeline import audio, terminal
from klaam_pipeline.audio.archives import ContainerError, open_members
from klaam_pipeline.corpora import hub_errors
from klaam_pipeline.corpora.formats.prepared_rows import PreparedSegment
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.prepare.prepared_folder import SAMPLE_ORDER_NAME, is_resaved, read_manifest
from klaam_pipeline.segment import AudioRef, Segment

_MEASURED_FOR_ESTIMATE = 32  # recordings
_MAX_AT_ONCE = 16  # units that are fetched together
_ORDER_DTYPE = np.dtype("<f8")

Unit = TypeVar("Unit")
Result = TypeVar("Result")

_Recordings = dict[AudioRef, list[Segment]]


def sample_order(name: str) -> bytes:
    """Return a sort key that shuffles names alike on every machine."""
    return hashlib.sha256(name.encode(errors="surrogatepass")).digest()


def take_hours(measured: Iterable[tuple[Unit, float]], hours: float) -> Iterator[Unit]:
    """Yield units, each given with its seconds, until they add up to `hours`. No later one is measured."""
    seconds = 0.0
    for unit, unit_seconds in measured:
        yield unit
        seconds += unit_seconds
        if seconds >= hours * 3600:
            return


def fetch_hours(
    units: Iterable[Unit], fetch: Callable[[Unit], tuple[Result, float]], hours: float, description: str
) -> list[Result]:
    """Return `take_hours` of what `fetch` gives. It runs for several units at once, while surely needed."""
    remaining = iter(units)

    def fetch_all() -> Iterator[tuple[Result, float]]:
        lengths: list[float] = []
        while True:
            longest = max(lengths, default=0.0)
            needed = int((hours * 3600 - sum(lengths)) / longest) if longest else 1
            batch = list(islice(remaining, max(min(needed, len(lengths), _MAX_AT_ONCE), 1)))
            if not batch:
                return
            for result, seconds in hub_errors.in_parallel(fetch, batch, len(batch)):
                lengths.append(seconds)
                progress.advance(task, seconds)
                yield result, seconds

    with terminal.progress_bar() as progress:
        task = progress.add_task(f"{description} (seconds of audio)", total=round(hours * 3600))
        return list(take_hours(fetch_all(), hours))


def order_row_groups(
    sizes: Mapping[str, int], count_groups: Callable[[str], int]
) -> Iterator[tuple[str, int]]:
    """Yield each shard's name with each of its row groups, so that any first few are spread over the shards.

    Shards are often sorted, as by dialect. Each gives groups in proportion to its number of them.

    Args:
        sizes: The bytes of each shard, by its name.
        count_groups: Returns a shard's number of row groups. It is called only once the shard is reached.
    """
    names = sorted(sizes, key=sample_order)
    if not names:
        return
    group_bytes = sizes[names[0]] / max(count_groups(names[0]), 1)
    # A shard is due when the sample has reached a certain share of the corpus.
    due = [
        ((rank + 0.5) / len(names) * min(group_bytes / max(sizes[name], 1), 1), rank, name)
        for rank, name in enumerate(names)
    ]
    heapq.heapify(due)
    remaining: dict[str, list[int]] = {}
    counts: dict[str, int] = {}
    while due:
        share, rank, name = heapq.heappop(due)
        if name not in remaining:
            counts[name] = count_groups(name)
            remaining[name] = sorted(range(counts[name]), key=lambda group: sample_order(f"{name} {group}"))
        if remaining[name]:
            yield name, remaining[name].pop()
            heapq.heappush(due, (share + 1 / counts[name], rank, name))


def sample_segments(segments: Sequence[Segment], hours: float, source: Source) -> list[Segment]:
    """Return the other splits whole, and of train the recordings that first add up to `hours`."""

    def measure_all() -> Iterator[tuple[AudioRef, float]]:
        for file, recordings in _in_sample_order(segments, source):
            if not source.samples:
                source.fetch([file])
            yield from _measure(recordings)

    chosen = set(take_hours(measure_all(), hours))
    return [segment for segment in segments if segment.split != "train" or segment.audio in chosen]


def write_sample_order(
    split_folder: Path, clip_seconds: Mapping[str, float], segments: Sequence[Segment], source: Source
) -> None:
    """Store, for each prepared clip, the seconds that come before its recording in the corpus's sample.

    The clips alone could not give that sample, since they name no files and lack the rejected rows.
    """
    seconds_before: dict[str, float] = {}
    total = 0.0
    for _, recordings in _in_sample_order(segments, source):
        # A file that became one whole clip need not be opened again.
        known = {
            reference: clip_seconds[rows[0].id]
            for reference, rows in recordings.items()
            if _stated_seconds(rows[0]) is None and not rows[0].start and rows[0].id in clip_seconds
        }
        others = {reference: rows for reference, rows in recordings.items() if reference not in known}
        lengths = known | dict(_measure(others))
        for reference, rows in recordings.items():
            seconds_before |= {segment.id: total for segment in rows}
            total += lengths[reference]
    # The aligner may have split a segment into parts.
    ids = [id if id in seconds_before else id.rpartition("_part")[0] for id in clip_seconds]
    np.array([seconds_before[id] for id in ids], _ORDER_DTYPE).tofile(split_folder / SAMPLE_ORDER_NAME)


def sample_clips(split_folders: Sequence[Path], clips: pa.Table, hours: float) -> list[int]:
    """Return the rows of prepared splits, laid end to end, that a sample of their corpus would hold."""
    seconds_before = _read_sample_order(split_folders)
    if seconds_before is not None:
        return np.flatnonzero(seconds_before < hours * 3600).tolist()
    recordings = clips["recording"].to_pylist()
    seconds: dict[str, float] = defaultdict(float)
    for name, clip_seconds in zip(recordings, clips["seconds"].to_pylist(), strict=True):
        seconds[name] += clip_seconds
    chosen = set(take_hours(((name, seconds[name]) for name in sorted(seconds, key=sample_order)), hours))
    return [row for row, name in enumerate(recordings) if name in chosen]


def _read_sample_order(split_folders: Sequence[Path]) -> NDArray[np.float64] | None:
    """Return the stored order, unless an earlier release or `save_to_disk` wrote the clips."""
    clip_counts = read_manifest(split_folders[0].parent).clips
    files = [folder / SAMPLE_ORDER_NAME for folder in split_folders]
    if not any(map(Path.is_file, files)) or any(map(is_resaved, split_folders)):
        return None
    # Nothing comes before a clip of another split than train, so it is always kept.
    return np.concatenate(
        [
            np.fromfile(file, _ORDER_DTYPE) if file.is_file() else np.zeros(clip_counts[file.parent.name])
            for file in files
        ]
    )


def _in_sample_order(segments: Sequence[Segment], source: Source) -> Iterator[tuple[Path, _Recordings]]:
    """Yield each audio file or row group of train, with the segments of each recording as they are stored."""
    by_file: dict[Path, dict[int, _Recordings]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    shards = set()
    for segment in segments:
        if segment.split == "train":
            file, member = segment.audio.file, segment.audio.member
            is_in_row_group = member and member.column and not source.samples
            by_file[file][member.group if member and is_in_row_group else 0][segment.audio].append(segment)
            if is_in_row_group:
                shards.add(file)
    names = {file: _portable_name(file, source.root) for file in by_file}
    files = source.samples or sorted(by_file.keys() - shards, key=lambda file: sample_order(names[file]))
    shard_by_name = {names[file]: file for file in shards}
    sizes = {name: file.stat().st_size for name, file in shard_by_name.items()}
    groups = order_row_groups(sizes, lambda name: max(by_file[shard_by_name[name]]) + 1)
    for file, group in [
        *((shard_by_name[name], group) for name, group in groups),
        *((file, 0) for file in files),
    ]:
        yield file, dict(sorted(by_file[file][group].items(), key=lambda item: item[0].member or ()))


def count_segment_seconds(segments: Iterable[Segment]) -> float:
    """Return how much audio the segments of one file hold."""
    recordings: _Recordings = defaultdict(list)
    for segment in segments:
        recordings[segment.audio].append(segment)
    return sum(seconds for _, seconds in _measure(recordings))


def estimate_seconds(recordings: Sequence[Sequence[Segment]]) -> float:
    """Return about how much audio the segments hold. Of whole files, only a few are measured."""
    open_ended = [segments for segments in recordings if None in map(_stated_seconds, segments)]
    stated = sum(_stated_seconds(segment) or 0.0 for segments in recordings for segment in segments)
    if not open_ended:
        return stated
    measured = open_ended[:: max(len(open_ended) // _MEASURED_FOR_ESTIMATE, 1)]
    if open_ended[0][0].audio.member:  # a later member may take a pass over its shard to reach
        measured = open_ended[:_MEASURED_FOR_ESTIMATE]
    lengths = [seconds for segments in measured for _, seconds in _measure({segments[0].audio: segments})]
    return stated + sum(lengths) / max(len(lengths), 1) * len(open_ended)


def _measure(recordings: Mapping[AudioRef, Sequence[Segment]]) -> Iterator[tuple[AudioRef, float]]:
    """Yield the seconds of the segments of each recording in one file, as they are stored."""
    references = sorted(recordings, key=lambda reference: reference.member or ())
    stated = {reference: list(map(_stated_seconds, recordings[reference])) for reference in references}
    lengths = file_lengths([reference for reference in references if None in stated[reference]])
    for reference in references:
        if None in stated[reference]:
            yield next(lengths, (reference, 0.0))
        else:
            yield reference, sum(filter(None, stated[reference]))


def file_lengths(references: Sequence[AudioRef]) -> Iterator[tuple[AudioRef, float]]:
    """Yield the length of each recording in one file. Damage ends them, and is named when they are cut."""
    members = [reference.member for reference in references if reference.member]
    if not members:
        yield from (
            (reference, audio.count_seconds(reference.file, reference.track)) for reference in references
        )
        return
    with suppress(ContainerError), closing(open_members(references[0].file, members)) as contents:
        for reference, content in zip(references, contents, strict=True):
            yield reference, audio.count_seconds(content, reference.track)


def _stated_seconds(segment: Segment) -> float | None:
    if segment.end is not None:
        return segment.end - segment.start
    return segment.seconds if isinstance(segment, PreparedSegment) else None


def _portable_name(file: Path, root: Path) -> str:
    return file.relative_to(root).as_posix() if file.is_relative_to(root) else file.name
