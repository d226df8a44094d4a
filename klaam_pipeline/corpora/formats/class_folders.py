"""A folder of audio files for each class, perhaps below a folder for each split. The clips have no text."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from klaam_pipeline.audio.folders import holds_audio, report_passed_over
from klaam_pipeline.config.options import DEFAULT_LABEL_COLUMN
from klaam_pipeline.corpora.parsing.clip_names import span_in_name
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import AudioRef, Origin, Reason, Row, Segment

_PLAIN_FOLDERS = ("wav", "wavs", "audio", "audios", "clips")
_ABOUT_THE_CORPUS = re.compile("readme|licen[cs]e|copying|notice|thumbs|desktop", re.IGNORECASE)


def find(source: Source) -> list[Path]:
    """Return the audio files. Unless labels are asked for, any other file may be an unread transcript."""
    files = audio_files(source)
    is_asked_for = source.options.format or source.options.label_column
    others = set(source.files).difference(files)
    if not is_asked_for and not all(_ABOUT_THE_CORPUS.match(file.name) for file in others):
        return []
    labels = {names[0] for names in class_folders(source, files).values() if names}
    return files if len(labels) > 1 else []


def read(source: Source) -> Iterator[Row]:
    report_passed_over(source.root, set(source.files).difference(audio_files(source)))
    return read_clips(source, labels_by_name={})


def audio_files(source: Source) -> list[Path]:
    return [file for file in source.files if holds_audio(file)]


def read_clips(source: Source, labels_by_name: Mapping[str, str]) -> Iterator[Row]:
    """Yield a row for each audio file. Its label is its folder's name, unless `labels_by_name` has it."""
    column = source.options.label_column or DEFAULT_LABEL_COLUMN
    files = audio_files(source)
    folders = class_folders(source, files)
    for file in files:
        audio = AudioRef(file)
        origin = Origin(source.relative(file))
        names = (labels_by_name[file.stem],) if file.stem in labels_by_name else folders[file.parent]
        if not names:
            yield origin.reject(file.stem, Reason.MALFORMED, "has no label; move it into its class's folder")
            continue
        span = span_in_name(file.stem)
        yield Segment(
            id=file.stem if span else source.name_of(audio),
            origin=origin,
            split=source.split_of(file, by_name=False),
            recording=span.recording if span else source.name_of(audio),
            audio=audio,
            start=0.0,
            end=None,
            references=(),
            speaker=names[1] if len(names) > 1 else "",  # a held-out split then keeps the folder whole
            source_start=span.start if span else 0.0,
            metadata={column: names[0]},
        )


def class_folders(source: Source, files: list[Path]) -> dict[Path, tuple[str, ...]]:
    """Return the names in each audio folder's path, from its class's on."""
    names_by_folder = {}
    for folder in {file.parent for file in files}:
        names = folder.relative_to(source.root).parts
        names_by_folder[folder] = tuple(
            name for name in names if name.lower() not in _PLAIN_FOLDERS and not source.split_of_folder(name)
        )
    deepest = max(map(len, names_by_folder.values()), default=0)
    levels = list(zip(*(names for names in names_by_folder.values() if len(names) == deepest), strict=True))
    first = next((depth for depth, names in enumerate(levels) if len(set(names)) > 1), max(deepest - 1, 0))
    return {folder: names[first:] for folder, names in names_by_folder.items()}
