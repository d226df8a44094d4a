"""Tell which transcripts a correction of the normalisation rules may have changed.

A run records the version of the rules that it began under. No old rule is kept, so these tests
look only for the characters that a correction concerns. They may flag too much, and never too little.
"""

import re
import unicodedata

from klaam_pipeline.text.normalization import PROFILES

RULES_VERSION = 2  # 1 is every run that recorded no version

# By the version that corrected them: a combining hamza; then numbers, their signs, and marks.
_IN_EVERY_PROFILE = {2: re.compile("[\u0654\u0655]")}
_IN_SPOKEN = {2: re.compile(r"[\d%٪$€£\[\](){}<>#@*♪♫:]")}


def is_affected(raw_text: str, profile: str, version: int) -> bool:
    """Return whether a correction since rules `version` may have changed a transcript's normalised text."""
    corrections = [_IN_EVERY_PROFILE, _IN_SPOKEN] if PROFILES[profile].as_spoken else [_IN_EVERY_PROFILE]
    text = unicodedata.normalize("NFKC", raw_text)
    return any(
        pattern.search(text)
        for by_version in corrections
        for corrected_in, pattern in by_version.items()
        if corrected_in > version
    )
