"""How text is normalised and aligned before errors are counted."""

import re
import string
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from klaam_pipeline.config import options
from klaam_pipeline.errors import InputError, require_choice
from klaam_pipeline.text.normalization import PROFILES, TextEdits, normalize

PROTOCOLS = get_args(options.Protocol)
NO_NORMALIZATION = "none"

_MGB3_FOLDS = str.maketrans("أإآةى", "اااهي")
_MGB2_FOLDS = str.maketrans("ؤئ", "ءء")
# MGB-3's Arabic-script files mark broken words and pauses. Its Buckwalter files, which are scored, do not.
_MGB3_MARKS = re.compile(r"(?<=[\u0621-\u0652])#(?!\S)|(?<!\S)\.\.\.(?!\S)")
_LEADERBOARD_DELETED = string.punctuation + "،؛؟ء" + "".join(map(chr, range(0x064B, 0x0653)))
_LEADERBOARD_EDITS = str.maketrans("پڤآأإؤئ٠١٢٣٤٥٦٧٨٩", "بفاااوي0123456789", _LEADERBOARD_DELETED)
_WAW_AND_NEXT_WORD = re.compile(r"(?<!\S)و (\S+)")


@dataclass(frozen=True)
class ScoringRules:
    """The rules of a challenge's protocol, or else of a text profile. Call it to normalise a text."""

    protocol: str | None = None
    normalization: str = "default"
    edits: TextEdits = field(default_factory=TextEdits)  # those that the model was trained with

    def __post_init__(self) -> None:
        require_choice("normalization", self.normalization, [*PROFILES, NO_NORMALIZATION])
        if self.protocol is not None:
            require_choice("protocol", self.protocol, PROTOCOLS)

    @staticmethod
    def names() -> list[str]:
        return [*PROTOCOLS, *PROFILES, NO_NORMALIZATION]

    @classmethod
    def named(cls, name: str) -> "ScoringRules":
        return cls(protocol=name) if name in PROTOCOLS else cls(normalization=name)

    @classmethod
    def recorded_in(cls, recorded: Mapping[str, Any]) -> "ScoringRules":
        """Return the rules of the text that a model was trained on, from what training stored with it."""
        edits = TextEdits.of(recorded.get("chars_to_ignore"), recorded.get("replacements"))
        return cls(None, recorded.get("normalization", "default"), edits)

    @property
    def for_scoring(self) -> "ScoringRules":
        """The rules that score a model trained under these. Punctuation counts only if a user asks for it."""
        return replace(self, normalization="spoken") if self.normalization == "written" else self

    @property
    def name(self) -> str:
        """The name that results show, such as "mgb3" or "default"."""
        if self.protocol:
            return self.protocol
        name = self.normalization
        if self.edits.replacements:
            name += " with replacements"
        return f"{name} without {self.edits.ignored}" if self.edits.ignored else name

    @property
    def also_folds(self) -> bool:
        """Whether results also give the rates of folded text. A protocol has only its official score."""
        return not self.protocol and self.normalization != NO_NORMALIZATION

    def __call__(self, text: str) -> str:
        if self.protocol == "mgb3":
            folded = _MGB3_MARKS.sub("", text).translate(_MGB3_FOLDS)
            return " ".join(folded.split())
        if self.protocol == "mgb2":
            return normalize(text.replace("#", ""), "folded").translate(_MGB2_FOLDS)
        if self.protocol == "leaderboard":
            return _WAW_AND_NEXT_WORD.sub(r"و\1", " ".join(text.translate(_LEADERBOARD_EDITS).split()))
        if self.normalization == NO_NORMALIZATION:
            return " ".join(text.split())
        return self.edits.normalize(text, self.normalization)


def chosen_rules(protocol: str | None, normalization: str | None) -> ScoringRules | None:
    """Return the scoring rules that the user names, if any."""
    if protocol and normalization:
        raise InputError("protocol has its own normalisation, and normalization is given too; remove one")
    return ScoringRules(protocol, normalization or "default") if protocol or normalization else None
