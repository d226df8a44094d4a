"""Choosing a corpus's reader, and the checks that hold for every format."""

import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, replace
from pathlib import Path

from klaam_pipeline.audio.ffmpeg import track_specifier
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.formats import (
    arrow,
    class_folders,
    ctm,
    elan,
    jsonl,
    kaldi,
    lhotse,
    parquet,
    sidecar,
    stm,
    subtitles,
    table,
    textgrid,
    transcriber,
    webdataset,
    whisper,
)
from klaam_pipeline.corpora.named import (
    adi5,
    adi17,
    arabic_speech_corpus,
    common_voice,
    fleurs,
    masc,
    mgb2,
    mgb3,
    mgb5,
    sada,
)
from klaam_pipeline.corpora.parsing.plain_text import find_non_speech
from klaam_pipeline.corpora.parsing.timestamps import span_id
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import find_other_splits
from klaam_pipeline.segment import MAX_NAME_LENGTH, Reason, Rejection, Row, Segment

logger = logging.getLogger(__name__)

_SURROGATE = re.compile("[\ud800-\udfff]")

# Where a folder fits several, the first wins: a saved dataset, then named corpora, then manifests, and
# last the files beside the audio.
FORMATS = {
    "arrow": arrow,
    "mgb2": mgb2,
    "mgb5": mgb5,
    "mgb3": mgb3,
    "common_voice": common_voice,
    "masc": masc,
    "sada": sada,
    "fleurs": fleurs,
    "arabic_speech_corpus": arabic_speech_corpus,
    "kaldi": kaldi,
    "lhotse": lhotse,
    "parquet": parquet,
    "jsonl": jsonl,
    "table": table,
    "subtitles": subtitles,
    "textgrid": textgrid,
    "stm": stm,
    "ctm": ctm,
    "elan": elan,
    "transcriber": transcriber,
    "whisper": whisper,
    "sidecar": sidecar,
    "webdataset": webdataset,
    "adi17": adi17,
    "adi5": adi5,
    "class_folders": class_folders,
}
# Their files are named for splits, where other formats' are named for recordings or classes.
_FORMATS_WITH_SPLIT_FILES = ("parquet", "jsonl", "table", "kaldi", "lhotse", "webdataset")
_WITH_COLUMNS = ("arrow", "common_voice", "masc", "sada", "fleurs", "parquet", "jsonl", "table", "webdataset")
_WITH_LANGUAGE_FOLDERS = ("common_voice", "fleurs", "parquet")
# The formats that use each option. An option that is not here applies to all.
_FORMATS_BY_OPTION = {
    "config": ("masc", *_WITH_LANGUAGE_FOLDERS),
    "max_wmer": ("mgb2",),
    "tier": ("textgrid", "elan"),
}
_BINARY_FORMATS = ("arrow", "parquet")


def read_corpus(source: Source, format: str) -> Iterator[Row]:
    """Yield every row of a corpus. Each Segment has a unique id, no empty transcript, and times in order."""
    warn_of_unused_options(source, format, FORMATS[format].find)
    rows = FORMATS[format].read(source)
    if other_splits := _find_other_splits(source, format):
        names = ", ".join(sorted(set(other_splits.values())))
        logger.warning("%s: skipping the splits that are not train, dev or test: %s", source.path, names)
        rows = (
            row for row in rows if (row.origin if isinstance(row, Segment) else row).file not in other_splits
        )
    if source.options.word_times:
        ctm_file = source.root / Path(source.options.word_times).expanduser()
        rows = ctm.with_word_times(source, [ctm_file], rows)
    yield from check_rows(source, rows)


def _find_other_splits(source: Source, format: str) -> dict[str, str]:
    if source.is_from_hub or format not in _FORMATS_WITH_SPLIT_FILES:  # the Hub names each file's split
        return {}
    return find_other_splits(map(source.relative, FORMATS[format].find(source)))


def check_rows(source: Source, rows: Iterable[Row]) -> Iterator[Row]:
    """Yield a reader's rows, with a rejection in place of each segment that has a fault."""
    accepted: dict[tuple[str, str], Segment] = {}  # by split and id
    first_split_of_id: dict[str, str] = {}
    renamed = 0
    for row in rows:
        if isinstance(row, Segment):
            row = _accept_or_reject(row, accepted, source.options)
        if isinstance(row, Segment):
            first_split = first_split_of_id.setdefault(row.id, row.split)
            if first_split != row.split:
                row = replace(row, id=f"{row.split}/{row.id}")
                renamed += 1
        yield row
    if renamed:
        logger.warning(
            "%s: %d ids recur in another split; they are stored as <split>/<id>", source.path, renamed
        )


def _accept_or_reject(
    segment: Segment, accepted: dict[tuple[str, str], Segment], options: CorpusOptions
) -> Row:
    """Return a segment's rejection, or else the segment, which is added to `accepted`."""
    duplicate = accepted.get((segment.split, segment.id))
    if duplicate and segment.speaker != duplicate.speaker and _has_id_of_its_span(segment):
        segment = replace(segment, id=span_id(f"{segment.id} {segment.speaker}", 0, None))
        duplicate = accepted.get((segment.split, segment.id))
    if duplicate and segment.audio.member and segment.audio != duplicate.audio:
        # On the Hub an id often numbers the sentence, which several people read.
        segment = replace(segment, id=f"{segment.id}_{Path(segment.origin.file).stem}_{segment.origin.line}")
        duplicate = None
    if options.label_column and not any(segment.references):
        segment = replace(segment, references=(), words=())
    if rejection := _find_fault(segment, duplicate):
        return rejection
    if options.channel or options.audio_track:
        channel = segment.audio.channel or options.channel
        track = segment.audio.track or track_specifier(options.audio_track)
        segment = replace(segment, audio=segment.audio._replace(channel=channel, track=track))
    accepted[segment.split, segment.id] = segment
    return segment


def _has_id_of_its_span(segment: Segment) -> bool:
    """Return whether the id was made from the times, which two people who speak at once may share."""
    return segment.end is not None and segment.id == span_id(segment.recording, segment.start, segment.end)


def _find_fault(segment: Segment, duplicate: Segment | None) -> Rejection | None:
    if duplicate:
        place = f"{duplicate.origin.file}:{duplicate.origin.line}"
        message = f"{segment.id} is also at {place}; remove one, or give each an id"
        return segment.reject(Reason.DUPLICATE, message)
    if segment.references and not any(segment.references):
        return segment.reject(Reason.NO_TEXT, "has no transcript; add one")
    if max(len(segment.id), len(segment.recording), len(segment.speaker)) > MAX_NAME_LENGTH:
        message = f"its id, recording or speaker has over {MAX_NAME_LENGTH:,} characters; check the columns"
        return segment.reject(Reason.MALFORMED, message)
    if _SURROGATE.search(segment.text + segment.speaker):
        return segment.reject(Reason.MALFORMED, "its text holds half a surrogate pair; mend the \\u escape")
    if non_speech := find_non_speech(segment.text):
        return segment.reject(Reason.MALFORMED, non_speech)
    if not (math.isfinite(segment.start) and math.isfinite(segment.end or 0)):
        return segment.reject(Reason.BAD_TIMES, "its times are not finite; mend them")
    if segment.start < 0:
        return segment.reject(Reason.BAD_TIMES, f"starts at {segment.start:g} s; times cannot be negative")
    if segment.end is not None and segment.end <= segment.start:
        message = f"starts at {segment.start:g} s and ends at {segment.end:g} s; the end must come later"
        return segment.reject(Reason.BAD_TIMES, message)
    return None


def warn_of_unused_options(source: Source, format: str, find_files: Callable[[Source], list[Path]]) -> None:
    for field in fields(source.options):
        value = getattr(source.options, field.name)
        if value != field.default and not _is_used(field.name, source, format, find_files):
            message = "%s: %s is %s, which has no effect on this corpus in the format %s; remove it"
            logger.warning(message, source.path, field.name, value, format)


def _is_used(option: str, source: Source, format: str, find_files: Callable[[Source], list[Path]]) -> bool:
    if option.endswith("_column") and option != "label_column":
        return format in _WITH_COLUMNS
    if option == "encoding":
        return format not in _BINARY_FORMATS
    if option == "revision" or (option == "config" and source.is_from_hub):
        return source.is_from_hub
    if option == "config" and format in _WITH_LANGUAGE_FOLDERS:
        folders = [name.lower() for name in find_files(source)[0].parts]
        return str(source.options.config).lower() in folders
    return format in _FORMATS_BY_OPTION.get(option, (format,))
