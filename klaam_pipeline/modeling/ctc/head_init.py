"""Initialising the CTC head of a new vocabulary from the checkpoint's head.

A random head first teaches the model to emit only blanks, and it takes hundreds of steps to leave that
state. A head that already emits roughly the right characters never enters it.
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
    """Return the token itself if it is known in either case, or else the known one that sounds closest."""
    for similar in [token, *_SOUNDS_LIKE.get(token, "")]:
        for candidate in (similar, similar.upper()):
            if candidate in known:
                return candidate
    return None


@torch.no_grad()
def copy_nearest_weights(
    head: nn.Linear, token_to_id: Mapping[str, int], old_head: nn.Linear, old_token_to_id: Mapping[str, int]
) -> None:
    """Give each token the weights of the nearest token in the old head.

    A character with no near one starts from the unknown token, which a model has learnt not to emit.
    """
    was_arabic = has_arabic_letters(old_token_to_id)
    for token, token_id in token_to_id.items():
        source = nearest_token(token, old_token_to_id) or nearest_token(UNKNOWN, old_token_to_id)
        if source is None:
            continue
        head.weight[token_id] = old_head.weight[old_token_to_id[source]]
        head.bias[token_id] = old_head.bias[old_token_to_id[source]]
        if was_arabic and source != token and source in token_to_id:
            head.bias[token_id] -= 1  # so that, until it is trained, the model writes what it wrote before
