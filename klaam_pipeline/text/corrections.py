"""Tell which transcripts a correction of the normalisation rules may have changed.

A run records the version of the rules that it began under. No old rule is kept, so these tests
look only for the characters that a correction concerns. They may flag too much, and never too little.
"""

import re
import unicodedata

from klaam_pipeline.text.marks import has_unclear_speech
from klaam_pipeline.text.normalization import PROFILES

RULES_VERSION = 2  # 1 is every run that recorded no version

# Version 2 keeps a loose hamza in every profile, reads numbers by their kind, and knows more marks.
_COMBINING_HAMZA = re.compile("[\u0654\u0655]")
_NUMBER_OR_MARK = re.compile(r"[\d%٪٫٬$€£\[(<{*#&]")


def is_affected(raw_text: str, profile: str, version: int) -> bool:
    """Return whether a correction since rules `version` may have changed a transcript, or left it out."""
    if version >= RULES_VERSION:
        return False
    text = unicodedata.normalize("NFKC", raw_text)
    if _COMBINING_HAMZA.search(text) or has_unclear_speech(raw_text):
        return True
    return PROFILES[profile].as_spoken and _NUMBER_OR_MARK.search(text) is not None
