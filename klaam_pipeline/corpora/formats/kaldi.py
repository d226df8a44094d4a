"""Kaldi data folders: `wav.scp` and `text`, with `segments` and `utt2spk` where they exist."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

from klaam_pipeline.corpora.parsing.kaldi_files import Span, parse_span, read_entries, read_transcripts
from klaam_pipeline.corpora.parsing.wav_scp import read_pipe
from klaam_pipeline.corpora.source import Source, sibling
from klaam_pipeline.segment import AudioRef, Reason, Rejection, Row, RowError, Segment


def find(source: Source) -> list[Path]:
    folders = {file.parent for file in source.files if file.name.lower() == "wav.scp"}
    found = {
        file.parent: file for file in source.files if file.name.lower() == "text" and file.parent in folders
    }
    # Kaldi copies a data folder into split<jobs>/<job> below itself.
    return [
        file
        for folder, file in found.items()
        if not (folder.parent.name.startswith("split") and folder.parent.parent in found)
    ]


def read(source: Source) -> Iterator[Row]:
    for file in find(source):
        yield from _read_folder(source, file)


def _read_folder(source: Source, text_file: Path) -> Iterator[Row]:
    repeated: list[Rejection] = []
    texts = read_transcripts(source, text_file, repeated)
    files = [sibling(text_file.parent, name) for name in ("wav.scp", "segments", "utt2spk")]
    recordings, spans, speakers = (read_entries(source, file, repeated) for file in files)
    yield from repeated
    split, has_segments = source.split_of(text_file), files[1] is not None
    utterances = spans if has_segments else recordings

    @cache
    def locate(recording: str) -> AudioRef:
        if recording not in recordings:
            raise RowError(f"the recording {recording} is not in wav.scp; add it", Reason.MISSING_AUDIO)
        return locate_entry(source, recordings[recording].value, text_file)

    for id, entry in utterances.items():
        try:
            if id not in texts:
                raise RowError(f"{id} has no line in text; add its transcript", Reason.NO_TEXT)
            span = parse_span(entry.value) if has_segments else Span(id, 0.0, None)
            audio, text, speaker = (
                locate(span.recording),
                texts[id].value,
                speakers[id].value if id in speakers else "",
            )
            yield Segment(
                id, entry.origin, split, span.recording, audio, span.start, span.end, (text,), speaker
            )
        except RowError as error:
            yield error.at(entry.origin, id)
    index = "segments" if has_segments else "wav.scp"
    for id, entry in texts.items():
        if id not in utterances:
            yield entry.origin.reject(id, Reason.MISSING_AUDIO, f"{id} has no line in {index}; add it")


def locate_entry(source: Source, written: str, named_in: Path) -> AudioRef:
    """The audio behind a value of wav.scp: a path, or a command that ends in |."""
    path, channel = read_pipe(written) if written.endswith("|") else (written.strip("\"'"), None)
    return source.audio.at(path, named_in)._replace(channel=channel)
