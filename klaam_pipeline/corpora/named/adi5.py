"""ADI-5: a folder for each of five dialects in train and dev, and a list of the test clips' dialects."""

from collections.abc import Iterator
from pathlib import Path

from klaam_pipeline.corpora.formats import class_folders
from klaam_pipeline.corpora.parsing.kaldi_files import read_entries
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import Reason, Rejection, Row

DIALECTS = ("EGY", "GLF", "LAV", "MSA", "NOR")
DIALECT_BY_NUMBER = {str(number): name for number, name in enumerate(DIALECTS, start=1)}


def find(source: Source) -> list[Path]:
    files = class_folders.audio_files(source)
    labels = {names[0] for names in class_folders.class_folders(source, files).values() if names}
    has_labels = labels or _reference_files(source)
    return files if has_labels and labels <= set(DIALECTS) else []


def read(source: Source) -> Iterator[Row]:
    rejections: list[Rejection] = []
    labels = {}
    present = {file.stem for file in class_folders.audio_files(source)}
    for file in _reference_files(source):
        for name, entry in read_entries(source, file, rejections).items():
            id = name.removesuffix(".wav")
            dialect = DIALECT_BY_NUMBER.get(entry.value, entry.value)
            if dialect not in DIALECTS:
                message = f"its dialect is {entry.value!r}; give 1 to 5, for {', '.join(DIALECTS)}"
                rejections.append(entry.origin.reject(id, Reason.MALFORMED, message))
            elif id not in present:
                message = f"found no audio file for {id}; check that the download is complete"
                rejections.append(entry.origin.reject(id, Reason.MISSING_AUDIO, message))
            else:
                labels[id] = dialect
    yield from rejections
    yield from class_folders.read_clips(source, labels)


def _reference_files(source: Source) -> list[Path]:
    return [file for file in source.files if file.name.lower() == "reference"]
