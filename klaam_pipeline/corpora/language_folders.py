"""Choose a language or a config in a corpus that keeps a folder for each."""

import re
from pathlib import Path

from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.errors import InputError

_ARABIC = r"ar([-_]\w+)?"
_LANGUAGE_CODE = re.compile(r"[a-z]{2,3}([-_][a-zA-Z0-9]{2,4}){0,2}")
_STORAGE_FOLDERS = ("data", "parquet-data", "default")


def in_one_language(source: Source, files: list[Path]) -> list[Path]:
    """Return the files of the only folder, or else of the one that `config` names, or of the Arabic one."""
    folders = {file.parent for file in files}
    if len(folders) < 2:
        return files
    name = _choose(source, [folder.name for folder in sorted(folders)])
    return [file for file in files if file.parent.name == name]


def in_one_config(source: Source, files: list[Path]) -> list[Path]:
    """Return the files of the config that is named, or of the Arabic one if the configs are languages.

    Other configs, such as countries, are read together. A Hub download has only one already.
    """
    config_of = {file: _config_of(source, file) for file in files}
    configs = sorted(set(config_of.values()))
    are_languages = all(map(_LANGUAGE_CODE.fullmatch, configs)) and any(
        re.fullmatch(f"{_ARABIC}|en([-_]\\w+)?", config) for config in configs
    )
    if source.is_from_hub or len(configs) < 2 or not (source.options.config or are_languages):
        return files
    chosen = _choose(source, configs)
    return [file for file in files if config_of[file] == chosen]


def _config_of(source: Source, file: Path) -> str:
    """Return the outermost folder of a file that is named neither for a split nor for storage."""
    folders = file.relative_to(source.root).parts[:-1]
    return next((name for name in folders if name not in _STORAGE_FOLDERS and not canonical_split(name)), "")


def _choose(source: Source, names: list[str]) -> str:
    pattern = re.escape(source.options.config) if source.options.config else _ARABIC
    chosen = [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE)]
    if len(chosen) != 1:
        raise InputError(
            f"{source.path}: holds several corpora ({', '.join(names[:20])}); give one's folder, or name it "
            "with --config"
        )
    return chosen[0]
