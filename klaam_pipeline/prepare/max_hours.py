"""max_hours: a fixed sample of a corpus's train split, on disk, on the Hub, prepared or streamed.

Files are taken in the order of their names' hashes, so the 100-hour sample contains the 50-hour sample.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from klaam_pipeline import audio
from klaam_pipeline.audio.archives import ContainerError, open_members
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.audio_index import audio_in
from klaam_pipeline.corpora.detection import detect_labelled_format
from klaam_pipeline.corpora.formats.prepared_rows import PreparedSegment
from klaam_pipeline.corpora.hub_datasets import Snapshot, is_shard, is_tar
from klaam_pipeline.corpora.registry import read_corpus
from klaam_pipeline.prepare.prepared_folder import SAMPLE_ORDER_NAME, is_resaved, read_manifest
from klaam_pipeline.segment import AudioRef, Segment

_MEASURED_FOR_ESTIMATE = 32  # recordings

_ORDER_DTYPE = np.dtype("<f8")

Fetch = Callable[[Iterable[Path]], None]

Unit = TypeVar("Unit")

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


def sample_segments(
    segments: Sequence[Segment], hours: float, root: Path, fetch: Fetch | None
) -> list[Segment]:
    """Return the other splits whole, and of train the recordings that first add up to `hours`."""

    def measure_all() -> Iterator[tuple[AudioRef, float]]:
        for file, recordings in _in_sample_order(segments, root):
            if fetch:
                fetch([file])
            yield from _measure(recordings)

    chosen = set(take_hours(measure_all(), hours))
    return [segment for segment in segments if segment.split != "train" or segment.audio in chosen]


def write_sample_order(
    split_folder: Path, clip_seconds: Mapping[str, float], segments: Sequence[Segment], root: Path
) -> None:
    """Store, for each prepared clip, the seconds that come before its recording in the corpus's sample.

    The clips alone could not give that sample, since they name no files and lack the rejected rows.
    """
    seconds_before: dict[str, float] = {}
    total = 0.0
    for _, recordings in _in_sample_order(segments, root):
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


def _in_sample_order(segments: Sequence[Segment], root: Path) -> Iterator[tuple[Path, _Recordings]]:
    """Yield each audio file of train, with the segments of each recording in it as they are stored."""
    by_file: dict[Path, _Recordings] = defaultdict(lambda: defaultdict(list))
    for segment in segments:
        if segment.split == "train":
            by_file[segment.audio.file][segment.audio].append(segment)
    for file in sorted(by_file, key=lambda file: sample_order(_portable_name(file, root))):
        yield file, dict(sorted(by_file[file].items(), key=lambda item: item[0].member or ()))


def sample_shards(
    snapshot: Snapshot, split_of_file: dict[str, str], options: CorpusOptions
) -> dict[str, str]:
    """Return a Hub dataset's files without the training shards that `max_hours` does not reach."""
    shards = [name for name, split in split_of_file.items() if split == "train" and is_shard(name)]
    kept = {name: split for name, split in split_of_file.items() if name not in shards}
    measured = (
        (name, _seconds_in_shard(snapshot, name, options)) for name in sorted(shards, key=sample_order)
    )
    return kept | dict.fromkeys(take_hours(measured, options.max_hours or 0), "train")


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


def _seconds_in_shard(snapshot: Snapshot, name: str, options: CorpusOptions) -> float:
    source = snapshot.source({name: "train"}, options)
    if is_tar(name):  # its transcripts may be elsewhere
        return sum(seconds for _, seconds in _file_lengths(list(audio_in(snapshot.folder / name))))
    by_file: dict[Path, _Recordings] = defaultdict(lambda: defaultdict(list))
    for row in read_corpus(*detect_labelled_format(source)):
        if isinstance(row, Segment) and row.audio.member:  # loose audio is sampled by recording
            by_file[row.audio.file][row.audio].append(row)
    return sum(seconds for recordings in by_file.values() for _, seconds in _measure(recordings))


def _measure(recordings: Mapping[AudioRef, Sequence[Segment]]) -> Iterator[tuple[AudioRef, float]]:
    """Yield the seconds of the segments of each recording in one file, as they are stored."""
    references = sorted(recordings, key=lambda reference: reference.member or ())
    stated = {reference: list(map(_stated_seconds, recordings[reference])) for reference in references}
    lengths = _file_lengths([reference for reference in references if None in stated[reference]])
    for reference in references:
        if None in stated[reference]:
            yield next(lengths, (reference, 0.0))
        else:
            yield reference, sum(filter(None, stated[reference]))


def _file_lengths(references: Sequence[AudioRef]) -> Iterator[tuple[AudioRef, float]]:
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
