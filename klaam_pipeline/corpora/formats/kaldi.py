"""Kaldi data folders: `wav.scp` and `text`, with `segments` and `utt2spk` where they exist."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

from klaam_pipeline.corpora.parsing.kaldi_files import Span, parse_span, read_entries, read_transcripts
from klaam_pipeline.corpora.parsing.wav_scp import read_pipe
from klaam_pipeline.corpora.source import Source, sibling
from klaam_pipeline.segment import AudioRef, Reason, Rejection, Row, RowError, Segment


def find(source: Source) -> list[Path]:
    """Return the `text` file of each data folder."""
    folders = {file.parent for file in source.files if file.name.lower() == "wav.scp"}
    text_files = {
        file.parent: file for file in source.files if file.name.lower() == "text" and file.parent in folders
    }
    # Kaldi copies a data folder into split<jobs>/<job> below itself.
    return [
        file
        for folder, file in text_files.items()
        if not (folder.parent.name.startswith("split") and folder.parent.parent in text_files)
    ]


def read(source: Source) -> Iterator[Row]:
    for file in find(source):
        yield from _read_folder(source, file)


def _read_folder(source: Source, text_file: Path) -> Iterator[Row]:
    folder = text_file.parent
    segments_file = sibling(folder, "segments")
    duplicates: list[Rejection] = []
    texts = read_transcripts(source, text_file, duplicates)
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
            if id not in texts:
                raise RowError(f"{id} has no line in text; add its transcript", Reason.NO_TEXT)
            span = parse_span(entry.value) if segments_file else Span(id, 0.0, None)
            yield Segment(
                id=id,
                origin=entry.origin,
                split=split,
                recording=span.recording,
                audio=span.in_audio(locate(span.recording)),
                start=span.start,
                end=span.end,
                references=(texts[id].value,),
                speaker=speakers[id].value if id in speakers else "",
            )
        except RowError as error:
            yield error.at(entry.origin, id)
    utterances_name = "segments" if segments_file else "wav.scp"
    for id, entry in texts.items():
        if id not in utterances:
            yield entry.origin.reject(
                id, Reason.MISSING_AUDIO, f"{id} has no line in {utterances_name}; add it"
            )


def locate_entry(source: Source, written: str, named_in: Path) -> AudioRef:
    """Return the audio for a value of wav.scp: a path, or a command that ends in |."""
    if not written.endswith("|"):
        return source.audio.at(written.strip("\"'"), named_in)
    pipe = read_pipe(written)
    return source.audio.at(pipe.path, named_in)._replace(channel=pipe.channel, track=pipe.track)
