"""Audio with a `.txt` or `.lab` file of the same name: one transcript, or an Audacity label track."""

import re
from collections.abc import Iterator
from pathlib import Path

from klaam_pipeline.corpora.audio_index import is_audio, name_key
from klaam_pipeline.corpora.parsing import plain_text
from klaam_pipeline.corpora.parsing.audio_pairs import audio_beside, read_pairs, reject_unreadable
from klaam_pipeline.corpora.parsing.columns import in_native_script
from klaam_pipeline.corpora.parsing.cue_files import read_rows
from klaam_pipeline.corpora.parsing.timestamps import span_id
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Origin, Row, RowError, Segment

_ABOUT_THE_CORPUS = re.compile("readme|licen[cs]e|copying|notice|changes", re.IGNORECASE)
_TWO_NUMBERS = re.compile(r"\s*\d[\d.]*\s+\d[\d.]*\s")
_TWO_TIME_CELLS = re.compile(r'\s*("?\d+\.\d+"?[\t;,]){2}')  # labels that a spreadsheet saved again


def find(source: Source) -> list[Path]:
    """Return every .lab file, and the .txt files of each folder in which one is named after a clip."""
    if source.path.suffix.lower() == ".txt" and plain_text.is_label_track(source.peek_lines(source.path)):
        return [source.path]
    audio_stems = {name_key(file.stem) for file in source.files if is_audio(file.name)}
    text_files = [
        file for file in source.with_suffix(".txt", ".lab") if not _ABOUT_THE_CORPUS.fullmatch(file.stem)
    ]
    folders = {file.parent for file in text_files if name_key(file.stem) in audio_stems}
    return [file for file in text_files if file.parent in folders or file.suffix.lower() == ".lab"]


def read(source: Source) -> Iterator[Row]:
    rows = list(read_pairs(source, find(source), _read_file, ".txt"))
    # One sentence is too little to tell a script by, so all the files are judged together.
    return in_native_script(source, source.path, rows)


def _read_file(source: Source, file: Path, recording: str) -> Iterator[Row]:
    origin = Origin(source.relative(file), 1)
    id = span_id(recording, 0, None)
    try:
        lines = source.read_lines(file)
        if file.suffix.lower() == ".txt" and plain_text.is_label_track(lines):
            yield from read_rows(source, file, recording, lambda *_: plain_text.parse_cues(lines))
            return
        if _has_times(lines):
            raise RowError("holds times among its words; save it as SRT, TextGrid or an Audacity label track")
        yield Segment(
            id=id,
            origin=origin,
            split=source.split_of(file, by_name=False),
            recording=recording,
            audio=audio_beside(source, file),
            start=0.0,
            end=None,
            references=(" ".join(line.strip() for line in lines if line.strip()),),
        )
    except RowError as error:
        yield error.at(origin, id)
    except InputError as error:
        yield reject_unreadable(source, file, error)


def _has_times(lines: list[str]) -> bool:
    lines = [line for line in lines if line.strip()]
    if any(map(_TWO_TIME_CELLS.match, lines)):
        return True
    if len(lines) == 1:  # one sentence may begin with a time of day
        return False
    return plain_text.has_times(lines) or (bool(lines) and all(map(_TWO_NUMBERS.match, lines)))
