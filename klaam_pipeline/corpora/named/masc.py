"""MASC: YouTube audio with WebVTT subtitles, and lists of the videos in each split."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from klaam_pipeline.corpora.formats import subtitles
from klaam_pipeline.corpora.parsing import csv_rows
from klaam_pipeline.corpora.parsing.columns import match_columns, read_records
from klaam_pipeline.corpora.parsing.csv_rows import Layout
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError, require_choice
from klaam_pipeline.segment import Origin, Reason, Rejection, Row, Segment

_LIST = re.compile(r"(clean|noisy)_(train|dev|test)(_meta)?\.csv", re.IGNORECASE)
_VIDEO_COLUMNS = ("video_id", "video", "id")


def find(source: Source) -> list[Path]:
    lists = _lists(source)
    return lists + subtitles.find(source) if lists else []


def read(source: Source) -> Iterator[Row]:
    subset = source.options.config
    if subset:
        require_choice("config", subset, ("clean", "noisy"))
    captions = {file.name.partition(".")[0]: file for file in sorted(subtitles.find(source), key=_is_arabic)}
    listed: set[tuple[str, str]] = set()  # a video may have both clean and noisy parts
    for file in _lists(source):
        if file.name.lower().startswith(subset or ""):
            yield from _read_list(source, file, captions, listed)
    strays = captions.keys() - {video for _, video in listed} if not subset else set()
    for video in sorted(strays):
        origin = Origin(source.relative(captions[video]))
        yield origin.reject(video, Reason.FILTERED, "is in no list under subsets; add it to one")


def _read_list(
    source: Source, file: Path, captions: dict[str, Path], listed: set[tuple[str, str]]
) -> Iterator[Row]:
    layout, split = _layout(source, file), source.split_of(file)
    column = next(name for wanted in _VIDEO_COLUMNS for name in layout.names if name.lower() == wanted)
    # Some lists give the very segments of a subset, and others only its videos.
    has_segments = {"start", "end", "text"} <= match_columns(layout.names, source.options).keys()
    segments = []
    for item in csv_rows.records(source, file, layout):
        if isinstance(item, Rejection):
            yield item
            continue
        origin, record = item
        video = record[column]
        if has_segments:
            segments.append((origin, {**record, column: "", "audio": video, "recording": video}))
        elif (split, video) not in listed:
            yield from _read_video(source, video, captions.get(video), origin, split)
        listed.add((split, video))
    yield from read_records(source, file, segments)


def _lists(source: Source) -> list[Path]:
    """One for each subset and split: the plain list where there is one, or else the one named _meta."""
    named = [(_LIST.fullmatch(file.name), file) for file in reversed(source.with_suffix(".csv"))]
    return sorted({(name[1].lower(), name[2].lower()): file for name, file in named if name}.values())


def _is_arabic(file: Path) -> bool:
    return ".ar" in file.name.lower()


def _layout(source: Source, file: Path) -> Layout:
    def names_videos(names: Sequence[str]) -> bool:
        return any(name.lower() in _VIDEO_COLUMNS for name in names)

    if not (layout := csv_rows.find_header(source, file, names_videos)):
        raise InputError(f"{file}: has no video_id column; download it again")
    return layout


def _read_video(
    source: Source, video: str, file: Path | None, listed_at: Origin, split: str
) -> Iterator[Row]:
    if file is None:
        yield listed_at.reject(
            video, Reason.NO_TEXT, f"found no subtitles for {video}; check that the download is complete"
        )
        return
    for row in subtitles.read_file(source, file, video):
        yield replace(row, split=split) if isinstance(row, Segment) else row
