"""Tell the format of a corpus, or of one file of transcripts, from the table in `registry`."""

import logging
import os
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from klaam_pipeline.config.options import USUAL_LABEL_COLUMNS
from klaam_pipeline.corpora.audio_index import is_audio
from klaam_pipeline.corpora.formats import arrow, table
from klaam_pipeline.corpora.named import adi17
from klaam_pipeline.corpora.parsing import kaldi_files, plain_text, stm_ctm
from klaam_pipeline.corpora.parsing.json_lines import is_list
from klaam_pipeline.corpora.registry import FORMATS
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.text_files import TRN_LINE, header_layout, without_direction_marks
from klaam_pipeline.errors import InputError, require_choice
from klaam_pipeline.text.buckwalter import has_arabic_letters, is_buckwalter

logger = logging.getLogger(__name__)

# These have labels and no text. They are tried only where nothing else fits.
_LABEL_FORMATS = ("adi17", "adi5", "class_folders")
_ALIASES = {
    "qasr": "mgb2",
    "nemo": "jsonl",
    "csv": "table",
    "tsv": "table",
    **dict.fromkeys(["srt", "vtt", "json3", "sbv", "ttml", "ass"], "subtitles"),
    "eaf": "elan",
    "trs": "transcriber",
    "audacity": "sidecar",
    "shar": "lhotse",
}
_DETECTION_LINES = 200
_NUMBER = r"\d+(?:[.,]\d+)?"
# For files with another suffix. No Kaldi transcript begins with a channel and two times.
_LINE_PATTERNS = {
    "jsonl": re.compile(r'\{\s*"'),
    "ctm": re.compile(rf"\S+\s+\w\s+{_NUMBER}\s+\d+[.,]\d+\s+\S+(\s+{_NUMBER})?$"),
    "stm": re.compile(rf"\S+\s+\w\s+\S+\s+{_NUMBER}\s+\d+[.,]\d+(\s|$)"),
}
_ID_BEFORE_DELIMITER = re.compile(r"([^\s,;|]+)[,;|]")
# How the text of one file of these formats is read without its audio. Any other needs its corpus's reader.
_TEXT_KINDS = {"jsonl": "jsonl", "table": "table", "subtitles": "timed", "stm": "stm", "ctm": "ctm"}
_FORMATS_IN_PLAIN_FILES = ("lhotse", "whisper", "fleurs", "common_voice", "arabic_speech_corpus")


def detect_format(source: Source) -> str:
    """Return the name of a corpus's format: the one that its options choose, or the first that fits."""
    format = find_format(source)
    if format is None:
        raise _no_transcripts_error(source)
    return format


def find_format(source: Source) -> str | None:
    """Return what `detect_format` does, or None if there are no transcripts."""
    requested = source.options.format
    if requested is not None:
        require_choice("format", requested, [*FORMATS, *_ALIASES])
    elif arrow.find(source):  # its JSON files may look like manifests
        return "arrow"
    elif source.options.label_column and adi17.find(source):  # Kaldi's reader would miss the clips' files
        return "adi17"
    candidates = [_ALIASES.get(requested, requested)] if requested else list(FORMATS)
    files_by_format: dict[str, list[Path]] = {}
    for name in candidates:
        if name in _LABEL_FORMATS and files_by_format:
            break
        if files := FORMATS[name].find(source):
            files_by_format[name] = files
    if not files_by_format:
        return None
    chosen = next(iter(files_by_format))
    chosen_files = files_by_format.pop(chosen)
    files_by_format.pop("webdataset", None)  # tars are where the chosen format's audio is
    _check_other_formats(source, chosen, chosen_files, files_by_format)
    return chosen


def detect_labelled_format(source: Source) -> tuple[Source, str]:
    """Return `detect_format`, and the source with a label_column if it has labels in place of text."""
    format = find_format(source)
    if not source.options.label_column and format in (None, *_LABEL_FORMATS):
        for column in USUAL_LABEL_COLUMNS:
            labelled = source.with_options(replace(source.options, label_column=column))
            labelled_format = find_format(labelled)
            if labelled_format and (format or labelled_format not in _LABEL_FORMATS):
                return labelled, labelled_format
    if format is None:
        raise _no_transcripts_error(source)
    # Shards and manifests fit their format whatever their columns are.
    find_labels = getattr(FORMATS[format], "label_column", None)
    is_named = source.options.label_column or source.options.text_column
    if find_labels and not is_named and (label_column := find_labels(source)):
        return source.with_options(replace(source.options, label_column=label_column)), format
    return source, format


def _no_transcripts_error(source: Source) -> InputError:
    tables = source.with_suffix(*table.SUFFIXES, *([".txt"] if source.path.is_file() else []))
    if tables:
        return InputError(table.why_unreadable(source, tables[0]))
    requested = source.options.format
    formats = f"the format {requested}" if requested else f"any format ({', '.join(FORMATS)})"
    kinds = Counter(file.suffix.lower() or "without a suffix" for file in source.files).most_common(8)
    found = ", ".join(f"{count:,} {suffix}" for suffix, count in kinds) or "none"
    advice = "Give the folder that holds the transcripts"
    if any(is_audio(file.name) for file in source.files):
        advice += ", or if there are none, make some with klaam-pipeline label"
    return InputError(f"{source.path}: found no transcripts in {formats}; its files are: {found}. {advice}")


def _check_other_formats(
    source: Source, chosen: str, chosen_files: list[Path], files_by_format: dict[str, list[Path]]
) -> None:
    """Warn of other transcripts beside the chosen ones, and refuse those elsewhere: another corpus."""
    chosen_folder = Path(os.path.commonpath([file.parent for file in chosen_files]))
    files_read = set(chosen_files)
    for name, files in files_by_format.items():
        if not files_read.isdisjoint(files):
            continue
        if not all(file.is_relative_to(chosen_folder) for file in files):
            raise InputError(
                f"{source.path}: holds corpora of several formats ({chosen}, {name}); "
                "give the folder of one, or choose with --format"
            )
        example = source.relative(files[0])
        logger.warning(
            "%s: reading it as %s; --format %s would read %s instead", source.path, chosen, name, example
        )


def detect_kind(source: Source) -> str:
    """Return what a file is.

    Returns:
        "jsonl" or "table", which have records; "kaldi", "trn", "stm" or "ctm"; "sentences", one on each
        line; "timed", the cues of one recording; or "corpus", which only a corpus's reader understands.
    """
    file = source.path
    if file.is_dir():
        return "corpus"
    kind = _kind_by_suffix(file)
    if kind in ("jsonl", "table", None) and find_format(source) in _FORMATS_IN_PLAIN_FILES:
        return "corpus"
    if kind:
        return kind
    peeked = source.peek_lines(file)
    whole_lines = peeked[:-1] if len(peeked) > _DETECTION_LINES else peeked
    lines = [without_direction_marks(line) for line in whole_lines[:_DETECTION_LINES]]
    lines = [line for line in lines if line and not stm_ctm.is_comment(line)]
    for kind, pattern in _LINE_PATTERNS.items():
        if lines and all(map(pattern.match, lines)):
            return kind
    return _kind_of_plain_lines(source, lines)


def _kind_by_suffix(file: Path) -> str | None:
    suffix = Path(file.name.lower().removesuffix(".gz")).suffix
    for name, format in FORMATS.items():
        if suffix in getattr(format, "SUFFIXES", ()):
            return _TEXT_KINDS.get(name, "corpus")
    return "trn" if suffix == ".trn" else None


def _kind_of_plain_lines(source: Source, lines: list[str]) -> str:
    if is_list(lines):
        return "jsonl"
    if lines and all(map(_is_trn_line, lines)):
        return "trn"
    if plain_text.has_times(lines):
        return "timed"
    if header_layout(source) or (lines and all(map(_begins_with_id_cell, lines))):
        return "table"
    return "kaldi" if _begin_with_ids(lines) else "sentences"


def _is_trn_line(line: str) -> bool:
    fields = TRN_LINE.fullmatch(line)
    return fields is not None and not fields["id"].isalpha()


def _begins_with_id_cell(line: str) -> bool:
    cell = _ID_BEFORE_DELIMITER.match(line)
    return cell is not None and kaldi_files.looks_like_id(cell[1])


def _begin_with_ids(lines: list[str]) -> bool:
    """Return whether the first word of each line is an id, and not the beginning of a sentence."""
    split_lines = [kaldi_files.split_line(line) for line in lines]
    first_words = [first for first, _ in split_lines]
    certain = [word for word in first_words if kaldi_files.looks_like_id(word) or word.isdecimal()]
    if 2 * len(certain) >= len(lines):
        return True
    if has_arabic_letters(first_words) or is_buckwalter(first_words):
        return False
    # Ids of bare Latin letters are possible. But an id does not recur, and is no word of the text.
    later_words = {word.lower() for _, rest in split_lines for word in rest.split()}
    long_words = [word.lower() for word in first_words if len(word) > 1]
    return len(set(long_words)) == len(long_words) and later_words.isdisjoint(long_words)
