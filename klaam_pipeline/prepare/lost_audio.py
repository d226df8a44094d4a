"""Keep a prepared folder from being replaced when its clips could not be cut again."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from klaam_pipeline.audio.archives import ContainerError, map_arrow_file
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Reason, Rejection, Segment

_AUDIO_FAULTS = (Reason.MISSING_AUDIO, Reason.CORRUPT_AUDIO, Reason.PAST_END)
_MAX_NAMED = 3


def require_no_lost_audio(
    folder: Path, draft: Path, segments: Sequence[Segment], rejections: Collection[Rejection]
) -> None:
    """Refuse a `draft` that lacks clips of `folder` because their audio is gone from the corpus.

    Clips that other settings or edited transcripts leave out are not lost, since they can be cut again.
    """
    earlier_clips = list(_clips_in(folder))
    if not earlier_clips:
        return
    accounted_ids = {id for id, _ in _clips_in(draft)}
    accounted_ids |= {row.id for row in rejections if row.reason not in _AUDIO_FAULTS}
    faulty_ids = {row.id for row in rejections if row.reason in _AUDIO_FAULTS}
    present_recordings = {segment.recording for segment in segments}
    lost = [
        recording
        for id, recording in earlier_clips
        if id not in accounted_ids
        and (recording not in present_recordings or not faulty_ids.isdisjoint(_segment_ids(id)))
    ]
    if lost:
        raise InputError(
            f"{folder}: has {len(lost):,} clips whose audio is no longer in the corpus, or is damaged there "
            f"or not asked for ({_some_of(lost)}); put that audio back, give another output_dir, or replace "
            "the folder with --overwrite"
        )


def _clips_in(folder: Path) -> Iterator[tuple[str, str]]:
    """Yield the id and the recording of each clip, from the shards that can still be read."""
    for shard in sorted(folder.glob("*/data-*.arrow")):
        with suppress(ContainerError):
            table = map_arrow_file(shard, validate=True)
            yield from zip(table["id"].to_pylist(), table["recording"].to_pylist(), strict=True)


def _segment_ids(clip_id: str) -> list[str]:
    """Return the ids that a clip's segments may have had, before they were joined or split."""
    ends = clip_id.split("..")
    return [clip_id, *ends, *(id.rpartition("_part")[0] or id for id in ends)]


def _some_of(recordings: Iterable[str]) -> str:
    names = sorted(set(recordings))
    more = f" and {len(names) - _MAX_NAMED:,} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more
