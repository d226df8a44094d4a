"""How much audio segments hold before they are cut, and taking a sample of so many hours."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from itertools import accumulate
from pathlib import Path

from klaam_pipeline import audio
from klaam_pipeline.audio.archives import ContainerError, open_members
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.audio_index import audio_in
from klaam_pipeline.corpora.formats.prepared_rows import PreparedSegment
from klaam_pipeline.corpora.hub_download import Snapshot, is_shard
from klaam_pipeline.corpora.hub_listing import is_tar
from klaam_pipeline.corpora.registry import detect_labelled_format, read_corpus
from klaam_pipeline.segment import AudioRef, Segment

_MEASURED_FOR_ESTIMATE = 32  # recordings

Fetch = Callable[[Iterable[Path]], None]


def sample_order(name: str) -> bytes:
    """Return a sort key that shuffles names alike on every machine. A larger sample holds a smaller one."""
    return hashlib.sha256(name.encode(errors="surrogatepass")).digest()


def sample_hours(segments: Sequence[Segment], hours: float, root: Path, fetch: Fetch | None) -> list[Segment]:
    """Return the other splits whole, and of train the recordings that first add up to `hours`."""
    by_file: dict[Path, dict[AudioRef, list[Segment]]] = defaultdict(lambda: defaultdict(list))
    for segment in segments:
        if segment.split == "train":
            by_file[segment.audio.file][segment.audio].append(segment)
    chosen = set()
    seconds = 0.0
    for file in sorted(by_file, key=lambda file: sample_order(_portable_name(file, root))):
        if seconds >= hours * 3600:
            break
        if fetch:
            fetch([file])
        for reference, recording_seconds in _measure(by_file[file]):
            chosen.add(reference)
            seconds += recording_seconds
            if seconds >= hours * 3600:
                break
    return [segment for segment in segments if segment.split != "train" or segment.audio in chosen]


def sample_clips(recordings: Sequence[str], seconds: Iterable[float], hours: float) -> list[int]:
    """Return the rows of prepared clips whose recordings first add up to `hours`."""
    totals: dict[str, float] = defaultdict(float)
    for recording, clip_seconds in zip(recordings, seconds, strict=True):
        totals[recording] += clip_seconds
    ordered = sorted(totals, key=sample_order)
    starts = accumulate((totals[recording] for recording in ordered), initial=0.0)
    chosen = {recording for recording, start in zip(ordered, starts, strict=False) if start < hours * 3600}
    return [row for row, recording in enumerate(recordings) if recording in chosen]


def sample_shards(
    snapshot: Snapshot, split_of_file: dict[str, str], options: CorpusOptions
) -> dict[str, str]:
    """Return a Hub dataset's files without the training shards that `max_hours` does not reach."""
    shards = [name for name, split in split_of_file.items() if split == "train" and is_shard(name)]
    kept = {name: split for name, split in split_of_file.items() if name not in shards}
    seconds = 0.0
    for name in sorted(shards, key=sample_order):
        if seconds >= (options.max_hours or 0) * 3600:
            break
        kept[name] = "train"
        seconds += _seconds_in_shard(snapshot, name, options)
    return kept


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
    by_file: dict[Path, dict[AudioRef, list[Segment]]] = defaultdict(lambda: defaultdict(list))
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
