"""Choose a language in a corpus that keeps a folder for each."""

import re
from pathlib import Path

from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError


def in_one_language(source: Source, files: list[Path]) -> list[Path]:
    """Return the files of the only folder, or else of the one that `config` names, or of the Arabic one."""
    folders = sorted({file.parent for file in files})
    if len(folders) < 2:
        return files
    pattern = re.escape(source.options.config) if source.options.config else r"ar([-_]\w+)?"
    chosen = [folder for folder in folders if re.fullmatch(pattern, folder.name, re.IGNORECASE)]
    if len(chosen) != 1:
        names = ", ".join(source.relative(folder) for folder in folders[:20])
        raise InputError(
            f"{source.path}: holds several corpora ({names}); give one's folder, or name it with --config"
        )
    return [file for file in files if file.parent == chosen[0]]
