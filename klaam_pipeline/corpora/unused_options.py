"""Warn of an option that the chosen format's reader does not use."""

import logging
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path

from klaam_pipeline.corpora.source import Source

logger = logging.getLogger(__name__)

_WITH_COLUMNS = ("arrow", "common_voice", "masc", "sada", "fleurs", "parquet", "jsonl", "table", "webdataset")
_WITH_LANGUAGE_FOLDERS = ("common_voice", "fleurs", "parquet")
# The formats that use each option. An option that is not here applies to all.
_FORMATS_BY_OPTION = {
    "config": ("masc", *_WITH_LANGUAGE_FOLDERS),
    "max_wmer": ("mgb2",),
    "tier": ("textgrid", "elan"),
}
_BINARY_FORMATS = ("arrow", "parquet")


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
