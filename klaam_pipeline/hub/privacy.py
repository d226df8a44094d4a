"""Take out of a push what must not leave the machine: local paths, and lists of people's names."""

import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from klaam_pipeline.corpora.parsing.columns import column_key
from klaam_pipeline.storage.fingerprints import digest_value

# Only these columns' values are printed. Any other may name a person.
_CATEGORIES = frozenset(
    [
        "accent",
        "accents",
        "age",
        "agegroup",
        "channeltype",
        "corpus",
        "country",
        "dialect",
        "domain",
        "emotion",
        "environment",
        "gender",
        "genre",
        "label",
        "lang",
        "language",
        "length",
        "locale",
        "quality",
        "region",
        "sex",
        "speakerage",
        "speakerdialect",
        "speakergender",
        "style",
        "topic",
        "type",
        "variant",
    ]
)
_TRANSCRIPTS = ("text", "references")
_NAMES = ("id", "recording", "speaker", "corpus")  # two of these must stay different

# Where a path starts: a folder under the root, a home, a drive, a share, or the way up from a folder.
_ROOT = r"(?:file://)?/+[^\s/]+/|~[\w.-]*[/\\]|(?:file:///)?[A-Za-z]:(?:/|\\+)|\\\\[\w.$-]+\\|\.\.[/\\]"
_WHOLE_PATH = re.compile(rf"(?:/+\w[^/]*/|{_ROOT})(?:.*[/\\](?=[^/\\]))?", re.DOTALL)
# A folder's name may hold spaces, but does not end in one. "https:" is no folder.
_FOLDER = r"[^/\\\n]*[^\s/\\:][/\\]+(?=[^\s/\\])"
# Inside other text, the slashes of a URL, a date or "and/or" start no path.
_INNER_PATH = re.compile(
    rf"(?<![\w/\\.~])(?!(?<=:)//)(?=[/.~\\A-Za-z][!-~])(?:{_ROOT})(?=[^\s/\\])(?:{_FOLDER})*"
)


def is_category(column: str) -> bool:
    return column_key(column) in _CATEGORIES


def without_paths(value: Any) -> Any:
    """Return text, or any JSON value, with only the last name of each local path in it."""
    if isinstance(value, str):
        folder = _WHOLE_PATH.match(value)
        return _INNER_PATH.sub("", value[folder.end() :] if folder else value)
    if isinstance(value, dict):
        return {without_paths(key): without_paths(item) for key, item in value.items()}
    return list(map(without_paths, value)) if isinstance(value, list | tuple) else value


def columns_with_paths(clips: pa.Table) -> list[str]:
    """Return the columns in which `clips_without_paths` changes anything."""
    return [name for name in clips.column_names if _replacements(name, clips[name])]


def clips_without_paths(clips: pa.Table, columns: list[str]) -> pa.Table:
    for name in columns:
        changed = _replacements(name, clips[name])
        cells = [
            [changed.get(text, text) for text in cell] if isinstance(cell, list) else changed.get(cell, cell)
            for cell in clips[name].to_pylist()
        ]
        clips = clips.set_column(clips.column_names.index(name), name, pa.array(cells, clips[name].type))
    return clips


def _replacements(name: str, column: pa.ChunkedArray) -> dict[str, str]:
    """Return what is to stand for each of a column's texts that holds a path."""
    texts = pc.list_flatten(column) if pa.types.is_list(column.type) else column
    if not pa.types.is_string(texts.type):
        return {}
    replacements = {}
    for text in texts.filter(pc.match_substring_regex(texts, r"[/\\]")).unique().to_pylist():
        shared = _INNER_PATH.sub("", text) if name in _TRANSCRIPTS else without_paths(text)
        if shared != text:
            replacements[text] = f"{digest_value(text)[:8]}/{shared}" if name in _NAMES else shared
    return replacements
