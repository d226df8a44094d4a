"""Record the text profile of a language model, and refuse one that spells words unlike the speech model.

The record is a file of its own, since not every ARPA reader takes a remark. Most language models have no
record, so their words are looked at too.
"""

import json
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from klaam_pipeline.errors import InputError
from klaam_pipeline.lm import arpa
from klaam_pipeline.storage.fingerprints import short_digest
from klaam_pipeline.storage.outputs import write_json
from klaam_pipeline.storage.records import DAMAGE_ERRORS
from klaam_pipeline.text.buckwalter import is_buckwalter, to_arabic
from klaam_pipeline.text.normalization import PROFILES

_ARABIC_LETTER = re.compile("[ء-ي]")
_FOLDED_AWAY = re.compile("[أإآةى]")
_DIACRITIC = re.compile("[\u064b-\u0652]")
_ENDS_WITH_STOP = re.compile("[.،؟!]$")
_TELLING_WORDS = 200  # among so many, some word has a hamza or a ta marbuta unless the text was folded
# Of the vocabulary. Another toolkit's model may have some stray spellings, and still be of use.
_MAX_UNFOLDED_SHARE = 0.05
_MAX_DIACRITIZED_SHARE = 0.5


def record_profile(lm: Path, profile: str) -> None:
    write_json(record_of(lm), {"normalization": profile, "lm": short_digest(lm)})


def require_same_spelling(lm: Path, profile: str, tokens: Collection[str]) -> None:
    """Refuse a language model whose words a model of this profile, with these tokens, writes otherwise."""
    recorded = _recorded_profile(lm)
    if recorded == profile or profile not in PROFILES:
        return
    words = arpa.read_words(lm)
    if is_buckwalter(words, expected=True):
        words = [to_arabic(word) for word in words]
    words = [word for word in words if _ARABIC_LETTER.search(word)]
    if found := _conflicting_spelling(words, recorded, profile, tokens):
        raise InputError(
            f"{lm}: was built from {recorded or found} text, and the model writes {profile} text; build it "
            f"again with klaam-pipeline lm --normalization {profile}"
        )


def _conflicting_spelling(
    words: Sequence[str], recorded: str | None, profile: str, tokens: Collection[str]
) -> str | None:
    """Return a name for the spelling of the words, if it is not the model's."""
    rules = PROFILES[profile]
    diacritized = _count(_DIACRITIC, words)
    unfolded = _count(_FOLDED_AWAY, words)
    if not rules.keep_diacritics and diacritized > _MAX_DIACRITIZED_SHARE * len(words):
        return "diacritized"
    if rules.fold_letters and unfolded > _MAX_UNFOLDED_SHARE * len(words):
        return "unfolded (default or spoken)"
    is_telling = len(words) >= _TELLING_WORDS
    if _count(_DIACRITIC, tokens) and rules.keep_diacritics and not diacritized and (recorded or is_telling):
        return "undiacritized"
    is_punctuated = bool(_count(_ENDS_WITH_STOP, words))
    if (
        rules.as_written
        and _count(_ENDS_WITH_STOP, tokens)
        and not is_punctuated
        and (recorded or is_telling)
    ):
        return "unpunctuated"
    if recorded == "written" and is_punctuated:
        return "written"
    is_folded = recorded == "folded" or (is_telling and not unfolded)
    if is_folded and not rules.fold_letters and _count(_FOLDED_AWAY, tokens):
        return "folded"
    return None


def _count(pattern: re.Pattern[str], words: Collection[str]) -> int:
    return sum(1 for word in words if pattern.search(word))


def record_of(lm: Path) -> Path:
    return lm.with_name(f"{lm.name}.profile.json")


def _recorded_profile(lm: Path) -> str | None:
    """Return the profile that `lm` recorded, unless the file has been replaced since."""
    try:
        record = json.loads(record_of(lm).read_bytes())
        return str(record["normalization"]) if record["lm"] == short_digest(lm) else None
    except (OSError, *DAMAGE_ERRORS):  # the words then decide
        return None
