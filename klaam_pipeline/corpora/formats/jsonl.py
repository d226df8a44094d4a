"""JSON lines or a JSON list, such as a NeMo manifest: objects with audio, a transcript and optional times."""

import re
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from klaam_pipeline.config.options import USUAL_LABEL_COLUMNS
from klaam_pipeline.corpora.parsing.columns import has_audio_and_text, match_columns, read_records
from klaam_pipeline.corpora.parsing.json_lines import is_list, read_objects
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.segment import AudioRef, Row, RowError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".jsonl.gz", ".json.gz")
_KEY = re.compile(r'"([^"\\]{1,80})"\s*:')
# In a tarred NeMo corpus, further segments of one file are listed as name-sub1.wav and so on.
NEMO_REPEAT = re.compile(r"-sub\d+(?=\.\w+$)")


def find(source: Source) -> list[Path]:
    candidates = source.with_suffix(*SUFFIXES)
    found = [file for file in candidates if file == source.path or _is_manifest(source, file)]
    # NeMo repeats a tarred corpus's manifest in pieces.
    return [file for file in found if file.parent.name != "sharded_manifests"] or found


def read(source: Source) -> Iterator[Row]:
    for file in find(source):
        locate = cache(partial(_locate, source, file))
        yield from read_records(source, file, read_objects(source, file), locate)


def label_column(source: Source) -> str | None:
    """Return the key of classes, if the first rows have no text."""
    keys = tuple(dict.fromkeys(_KEY.findall(" ".join(source.peek_lines(find(source)[0])))))
    if "text" in match_columns(keys, source.options):
        return None
    return next((name for name in USUAL_LABEL_COLUMNS if name in keys), None)


def _is_manifest(source: Source, file: Path) -> bool:
    """Return whether it is named for a split, or has a row with audio and text. Corpora hold other JSON."""
    if file.suffix.lower() == ".jsonl" and canonical_split(file.stem):
        return True
    first_lines = source.peek_lines(file)[:100]
    if is_list(first_lines):  # its objects may be spread over many lines
        first_lines = [" ".join(first_lines)]
    return any(has_audio_and_text(_KEY.findall(line), source.options) for line in first_lines)


def _locate(source: Source, file: Path, written: str) -> AudioRef:
    """Return the audio for a path, which in a tarred NeMo corpus may end in `-sub<number>`."""
    try:
        return source.audio.at(written, file)
    except RowError:
        if not NEMO_REPEAT.search(written):
            raise
        audio = source.audio.at(NEMO_REPEAT.sub("", written), file)
        if audio.member is None:
            raise
        return audio
