"""Kaldi data folders: `wav.scp` and `text`, with `segments` and `utt2spk` where they exist."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from klaam_pipeline.corpora.parsing.kaldi_files import Entry, Span, parse_span, read_entries, read_transcripts
from klaam_pipeline.corpora.parsing.wav_scp import read_pipe
from klaam_pipeline.corpora.source import Source, sibling
from klaam_pipeline.segment import AudioRef, Cell, Metadata, Reason, Rejection, Row, RowError, Segment

_TABLE_NAME = re.compile(r"(?:utt|spk|reco)2(?P<column>\w+)")
_BOOKKEEPING = ("spk", "utt", "dur", "num_frames", "num_samples", "uniq", "file_and_channel")
_COLUMN_NAMES = {"lang": "dialect"}


def find(source: Source) -> list[Path]:
    """Return the `text` file of each data folder, or where labels are asked for, else the file of those."""
    folders = {file.parent for file in source.files if file.name.lower() == "wav.scp"}
    in_folders = [file for file in source.files if file.parent in folders]
    files = {file.parent: file for file in in_folders if file.name.lower() == "text"}
    for file in in_folders:
        if source.options.label_column and _column_of(file) == source.options.label_column:
            files.setdefault(file.parent, file)
    # Kaldi copies a data folder into split<jobs>/<job> below itself.
    return [
        file
        for folder, file in files.items()
        if not (folder.parent.name.startswith("split") and folder.parent.parent in files)
    ]


def read(source: Source) -> Iterator[Row]:
    for file in find(source):
        yield from _read_folder(source, file)


def _read_folder(source: Source, text_file: Path) -> Iterator[Row]:
    folder = text_file.parent
    segments_file = sibling(folder, "segments")
    duplicates: list[Rejection] = []
    texts = read_transcripts(source, text_file, duplicates) if text_file.name.lower() == "text" else {}
    tables = {
        file: read_entries(source, file, duplicates) for file in sorted(folder.iterdir()) if _column_of(file)
    }
    recordings = read_entries(source, sibling(folder, "wav.scp"), duplicates)
    spans = read_entries(source, segments_file, duplicates)
    speakers = read_entries(source, sibling(folder, "utt2spk"), duplicates)
    yield from duplicates
    split = source.split_of(text_file)
    # Without a segments file, each recording is one utterance.
    utterances = spans if segments_file else recordings

    @cache
    def locate(recording: str) -> AudioRef:
        if recording not in recordings:
            raise RowError(f"the recording {recording} is not in wav.scp; add it", Reason.MISSING_AUDIO)
        return locate_entry(source, recordings[recording].value, text_file)

    for id, entry in utterances.items():
        try:
            if id not in texts and not source.options.label_column:
                raise RowError(f"{id} has no line in text; add its transcript", Reason.NO_TEXT)
            span = parse_span(entry.value) if segments_file else Span(id, 0.0, None)
            speaker = speakers[id].value if id in speakers else ""
            yield Segment(
                id=id,
                origin=entry.origin,
                split=split,
                recording=span.recording,
                audio=span.in_audio(locate(span.recording)),
                start=span.start,
                end=span.end,
                references=(texts[id].value,) if id in texts else (),
                speaker=speaker,
                metadata=_metadata(tables, id, speaker, span.recording),
            )
        except RowError as error:
            yield error.at(entry.origin, id)
    utterances_name = "segments" if segments_file else "wav.scp"
    for id, entry in texts.items():
        if id not in utterances:
            yield entry.origin.reject(
                id, Reason.MISSING_AUDIO, f"{id} has no line in {utterances_name}; add it"
            )


def _column_of(file: Path) -> str | None:
    """Return the column that a file such as utt2lang or spk2gender holds."""
    table = _TABLE_NAME.fullmatch(file.name)
    if table is None or table["column"] in _BOOKKEEPING or not file.is_file():
        return None
    return _COLUMN_NAMES.get(table["column"], table["column"])


def _metadata(tables: dict[Path, dict[str, Entry]], id: str, speaker: str, recording: str) -> Metadata:
    metadata: dict[str, Cell | None] = {}
    for file, entries in tables.items():
        kind, _, column = file.name.partition("2")
        column = _COLUMN_NAMES.get(column, column)
        # Without utt2spk, each utterance is a speaker. Some corpora list recordings in utt2lang.
        entry = entries.get(speaker or id) if kind == "spk" else entries.get(id) or entries.get(recording)
        metadata[column] = Cell(entry.value) if entry and entry.value else metadata.get(column)
    return metadata


def locate_entry(source: Source, written: str, named_in: Path) -> AudioRef:
    """Return the audio for a value of wav.scp: a path, or a command that ends in |."""
    if not written.endswith("|"):
        return source.audio.at(written.strip("\"'"), named_in)
    pipe = read_pipe(written)
    return source.audio.at(pipe.path, named_in)._replace(channel=pipe.channel, track=pipe.track)
