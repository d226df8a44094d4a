"""The text that Whisper is known to make up: loops, and the credits of the subtitles that it learnt from."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from klaam_pipeline.text.normalization import normalize

_MAX_PHRASE_WORDS = 12
_MAX_WORD_REPEATS = 4  # people do say لا لا لا لا
_MAX_PHRASE_REPEATS = 2
_MAX_RECITED_REPEATS = 5  # as in a call to prayer, after which Whisper ends its text
_MAX_RECITED_WORDS = 10  # as in a telephone number
_LOOP_IN_WORD = re.compile(r"([^\s\d]{1,8}?)\1{9,}")
# In folded spelling.
_STOCK_CREDIT = re.compile(
    r"((لا تنسوا? )?(اشتركوا?|اشترك|الاشتراك) (في |ب)القناه|ترجمه نانسي قنقر|شكرا (لكم )?(علي ال|لل)مشاهده)"
)


class Loop(NamedTuple):
    """A phrase that is repeated, by the positions of its words."""

    first: int
    length: int  # of the phrase
    end: int  # of its last repeat, which may be cut short

    @property
    def repeats(self) -> int:
        return (self.end - self.first) // self.length


def find_loop(words: Sequence[str], *, may_recite: bool = False) -> Loop | None:
    """Return a phrase that comes more often in a row than people say one, or than they recite one."""
    for length in range(1, _MAX_PHRASE_WORDS + 1):
        most = _MAX_WORD_REPEATS if length == 1 else _MAX_PHRASE_REPEATS
        if may_recite:
            most = max(_MAX_RECITED_REPEATS, _MAX_RECITED_WORDS // length)
        first = 0
        for is_repeat, run in groupby(a == b for a, b in zip(words, words[length:], strict=False)):
            count = len(list(run))
            loop = Loop(first, length, first + count + length)
            if is_repeat and loop.repeats > most:
                return loop
            first += count
    return None


def without_loops(text: str, *, is_complete: bool) -> str:
    """Return Whisper's text with each loop's phrase once. `is_complete` says whether the text ended."""
    words = _LOOP_IN_WORD.sub(r"\1", text).split()
    while loop := find_loop(list(map(normalize, words)), may_recite=is_complete):
        is_cut_off = not is_complete and loop.end >= len(words) - 1  # the last word may be half a word
        words[loop.first + loop.length : None if is_cut_off else loop.end] = []
    return " ".join(words)


def is_stock_credit(text: str) -> bool:
    return _STOCK_CREDIT.fullmatch(normalize(text, "folded")) is not None
