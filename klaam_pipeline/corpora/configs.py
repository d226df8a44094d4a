"""Choose one of a corpus's configs by the names of its folders, so that languages are never mixed."""

import logging
import re
from collections.abc import Iterable

from klaam_pipeline.audio.ffmpeg import ARABIC_LANGUAGE
from klaam_pipeline.corpora.splits import canonical_split, is_other_split
from klaam_pipeline.errors import InputError

logger = logging.getLogger(__name__)

_LANGUAGE_NAMES = "(?i:arabic|english|french|german|spanish|turkish|persian|urdu)"
_LANGUAGE_CODE = re.compile(rf"[a-z]{{2,3}}([-_][a-zA-Z0-9]{{2,8}}){{0,2}}|{_LANGUAGE_NAMES}")
_SURELY_LANGUAGE = re.compile(
    rf"(ara?|eng?|fra?|deu?|es|spa|{_LANGUAGE_NAMES})([-_]\w+)?|[a-z]{{3}}_[A-Z][a-z]{{3}}(_\w+)?"
)
_STORAGE_FOLDERS = ("data", "parquet-data", "default", "audio", "transcript")
_MAX_NAMED = 40


def config_of(relative_path: str) -> str:
    """Return the outermost folder of a file that is named neither for a split nor for storage."""
    for name in relative_path.split("/")[:-1]:
        if not (name in _STORAGE_FOLDERS or canonical_split(name) or is_other_split(name)):
            return name
    return ""


def choose_config(
    folders: Iterable[str], wanted: str | None, where: object, *, are_alternatives: bool = False
) -> str | None:
    """Return the config that is wanted, or else the Arabic one of several languages, or None to read all.

    Configs that are not languages, such as countries, are read together unless they `are_alternatives`.
    """
    configs = sorted(set(folders))
    if len(configs) < 2 and not (wanted and are_alternatives and any(configs)):
        return None
    # Beside many languages there may be a folder with all of them, or with another name.
    languages = list(filter(_LANGUAGE_CODE.fullmatch, configs))
    are_languages = 2 * len(languages) > len(configs) and any(map(_SURELY_LANGUAGE.fullmatch, configs))
    if not (wanted or are_languages or are_alternatives):
        return None
    if wanted:
        chosen = [name for name in configs if (name or "default").lower() == wanted.lower()]
    else:
        chosen = list(filter(ARABIC_LANGUAGE.fullmatch, configs))
    if len(chosen) != 1:
        arabic_first = sorted(configs, key=lambda name: not ARABIC_LANGUAGE.fullmatch(name))
        names = ", ".join(name or "default" for name in arabic_first[:_MAX_NAMED])
        found = f"has no config {wanted}, but" if wanted else "holds several corpora:"
        raise InputError(f"{where}: {found} {names}; name one with --config")
    if not wanted:
        others = ", ".join(name for name in configs if name not in chosen)
        logger.warning("%s: reading %s, and not %.200s; --config names another", where, chosen[0], others)
    return chosen[0]
