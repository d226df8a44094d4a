"""Starting a CTC head for new characters from the checkpoint's own.

A random head first teaches the model to emit only blanks, and it takes hundreds of steps to leave that
state. A head that already spells roughly what it hears never enters it.
"""

from collections.abc import Mapping

import torch
from torch import nn

from klaam_pipeline.modeling.ctc.vocabulary import UNKNOWN
from klaam_pipeline.text.buckwalter import has_arabic_letters

# For each character, those that sound most like it, nearest first: Arabic ones, then Latin.
_SOUNDS_LIKE = {
    "ء": "أ'a", "آ": "اa", "أ": "اa", "ؤ": "ءوo", "إ": "اei", "ئ": "ءيi", "ا": "a", "ب": "b", "ة": "هa",
    "ت": "t", "ث": "سt", "ج": "j", "ح": "h", "خ": "k", "د": "d", "ذ": "زd", "ر": "r", "ز": "z", "س": "s",
    "ش": "s", "ص": "s", "ض": "d", "ط": "t", "ظ": "ضz", "ع": "a", "غ": "g", "ف": "f", "ق": "k", "ك": "k",
    "ل": "l", "م": "m", "ن": "n", "ه": "h", "و": "w", "ى": "اa", "ي": "y",
    "پ": "بp", "چ": "جc", "ژ": "زj", "ڤ": "فv", "ڥ": "فv", "گ": "كg", "ڨ": "قg", "ڭ": "كg", "ݣ": "كg",
    "\u064b": "نn", "\u064c": "نn", "\u064d": "نn", "\u064e": "اa", "\u064f": "وu", "\u0650": "يi",
    "\u0670": "اa",
}  # fmt: skip


def nearest_token(token: str, known: Mapping[str, int]) -> str | None:
    """The token itself where it is known, in either case, or else the one that sounds most like it."""
    candidates = (case for near in [token, *_SOUNDS_LIKE.get(token, "")] for case in (near, near.upper()))
    return next((candidate for candidate in candidates if candidate in known), None)


@torch.no_grad()
def copy_rows(
    head: nn.Linear, vocabulary: Mapping[str, int], old: nn.Linear, old_rows: Mapping[str, int]
) -> None:
    """A character like no other starts from the unknown token, which a model has learnt not to emit."""
    for token, row in vocabulary.items():
        if source := nearest_token(token, old_rows) or nearest_token(UNKNOWN, old_rows):
            head.weight[row] = old.weight[old_rows[source]]
            head.bias[row] = old.bias[old_rows[source]]
            if source != token and source in vocabulary and has_arabic_letters(old_rows):
                head.bias[row] -= 1  # until it is trained, the model writes what it wrote before
