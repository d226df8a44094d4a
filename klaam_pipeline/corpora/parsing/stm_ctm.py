"""What NIST's STM and CTM files share: `;;` comments, and lines that begin `<recording> <channel>`."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path

from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import AudioRef, Origin

Lines = list[tuple[Origin, list[str]]]


def read_fields(source: Source, file: Path) -> Lines:
    return [(origin, line.split()) for origin, line in source.rows(file) if not line.startswith(";;")]


def channel_numbers(lines: Lines) -> dict[tuple[str, str], int | None]:
    """The channel, from 1, of each recording and label. A lone 0 or 1 is how files say "the audio"."""
    labels = defaultdict(set)
    for _, fields in lines:
        labels[fields[0]].update(fields[1:2])
    numbers: dict[tuple[str, str], int | None] = {}
    for recording, own in labels.items():
        for label in own:
            if label.isdecimal() and own not in ({"0"}, {"1"}):
                numbers[recording, label] = int(label) + ("0" in own)
            else:
                numbers[recording, label] = {"A": 1, "B": 2}.get(label.upper())
    return numbers


def locator(source: Source, file: Path, lines: Lines) -> Callable[[str, str], AudioRef]:
    numbers = channel_numbers(lines)
    return cache(
        lambda recording, label: source.audio.at(recording, file)._replace(channel=numbers[recording, label])
    )


def split_of(source: Source, file: Path, lines: Lines) -> str:
    return source.split_of(file, by_name=not any(fields[0] == file.stem for _, fields in lines))
