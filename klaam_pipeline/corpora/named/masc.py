"""MASC: YouTube audio with WebVTT subtitles, and lists of the videos in each split."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from klaam_pipeline.corpora.formats import subtitles
from klaam_pipeline.corpora.parsing import csv_rows
from klaam_pipeline.corpora.parsing.audio_pairs import language_rank
from klaam_pipeline.corpora.parsing.columns import match_columns, other_cells, read_records
from klaam_pipeline.corpora.parsing.csv_rows import Layout
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError, require_choice
from klaam_pipeline.segment import Metadata, Origin, Reason, Rejection, Row, Segment

_LIST_NAME = re.compile(r"(?P<subset>clean|noisy)_(?P<split>train|dev|test)(_meta)?\.csv", re.IGNORECASE)
_VIDEO_COLUMNS = ("video_id", "video", "id")


def find(source: Source) -> list[Path]:
    lists = _video_lists(source)
    return lists + subtitles.find(source) if lists else []


def read(source: Source) -> Iterator[Row]:
    subset = source.options.config
    if subset:
        require_choice("config", subset, ("clean", "noisy"))
    best_first = sorted(subtitles.find(source), key=lambda file: language_rank(file, _video_of(file)))
    subtitles_of = {_video_of(file): file for file in reversed(best_first)}
    listed: set[tuple[str, str]] = set()  # split and video; a video may have both clean and noisy parts
    videos = _describe_videos(source)
    for file in _video_lists(source):
        if not subset or file.name.lower().startswith(subset):
            for row in _read_list(source, file, subtitles_of, listed):
                if isinstance(row, Segment):
                    row = replace(row, metadata={**videos.get(row.recording, {}), **row.metadata})
                yield row
    if not subset:
        unlisted_videos = subtitles_of.keys() - {video for _, video in listed}
        for video in sorted(unlisted_videos):
            origin = Origin(source.relative(subtitles_of[video]))
            yield origin.reject(video, Reason.FILTERED, "is in no list under subsets; add it to one")


def _read_list(
    source: Source, file: Path, subtitles_of: dict[str, Path], listed: set[tuple[str, str]]
) -> Iterator[Row]:
    """Yield the rows of one subset and split, and add its videos to `listed`."""
    layout = _layout(source, file)
    split = source.split_of(file)
    video_column = _video_column(layout)
    has_segments = _lists_segments(source, layout)
    segment_records = []
    for item in csv_rows.records(source, file, layout):
        if isinstance(item, Rejection):
            yield item
            continue
        origin, record = item
        video = str(record[video_column])
        if has_segments:
            # Without the video's column, which may be taken for the segment's id.
            cells = {name: cell for name, cell in record.items() if name != video_column}
            segment_records.append((origin, {**cells, "audio": video, "recording": video}))
        elif (split, video) not in listed:
            yield from _read_video(source, video, subtitles_of.get(video), origin, split)
        listed.add((split, video))
    yield from read_records(source, file, segment_records)


def _describe_videos(source: Source) -> dict[str, Metadata]:
    """Return each video's dialect, gender and so on, from the tables that have a row for each."""
    videos = {}
    for file in source.with_suffix(".csv"):
        layout = _layout(source, file) if _LIST_NAME.fullmatch(file.name) else None
        if layout and not _lists_segments(source, layout):
            video_column = _video_column(layout)
            for item in csv_rows.records(source, file, layout):
                if not isinstance(item, Rejection):
                    _, record = item
                    videos[record[video_column]] = other_cells(record, [video_column])
    return videos


def _video_column(layout: Layout) -> str:
    return next(name for wanted in _VIDEO_COLUMNS for name in layout.names if name.lower() == wanted)


def _lists_segments(source: Source, layout: Layout) -> bool:
    """Some lists give the segments of a subset, and others only its videos."""
    return {"start", "end", "text"} <= match_columns(layout.names, source.options).keys()


def _video_lists(source: Source) -> list[Path]:
    """Return a list for each subset and split: the plain one if it exists, or else the one named _meta."""
    lists: dict[tuple[str, str], Path] = {}
    for file in source.with_suffix(".csv"):  # sorted, so the plain list comes first
        name = _LIST_NAME.fullmatch(file.name)
        if name:
            lists.setdefault((name["subset"].lower(), name["split"].lower()), file)
    return sorted(lists.values())


def _video_of(subtitle_file: Path) -> str:
    return subtitle_file.name.partition(".")[0]


def _layout(source: Source, file: Path) -> Layout:
    layout = csv_rows.find_header(source, file, _has_video_column)
    if layout is None:
        raise InputError(f"{file}: has no video_id column; download it again")
    return layout


def _has_video_column(names: Sequence[str]) -> bool:
    return any(name.lower() in _VIDEO_COLUMNS for name in names)


def _read_video(
    source: Source, video: str, subtitle_file: Path | None, listed_at: Origin, split: str
) -> Iterator[Row]:
    if subtitle_file is None:
        message = f"found no subtitles for {video}; check that the download is complete"
        yield listed_at.reject(video, Reason.NO_TEXT, message)
        return
    for row in subtitles.read_file(source, subtitle_file, video):
        yield replace(row, split=split) if isinstance(row, Segment) else row
