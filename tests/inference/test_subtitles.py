from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline.corpora.parsing.srt_vtt import parse_cues
from klaam_pipeline.inference.transcript import Transcript
from klaam_pipeline.inference.writers import render
from klaam_pipeline.segment import Word

TEXTS = st.text("ab<&", min_size=1, max_size=12) | st.sampled_from(["-->", "<i>", "{i}", "&amp;", "12"])
PAUSES = st.floats(0, 1.5)
DURATIONS = st.floats(0.02, 1)


@pytest.mark.parametrize("format", ["srt", "vtt"])
@given(speech=st.lists(st.tuples(TEXTS, PAUSES, DURATIONS), max_size=60))
def test_subtitles_can_be_read_and_keep_every_word(format, speech):
    words = []
    now = 0
    for text, pause, duration in speech:
        start = round(now + pause, 2)
        now = round(now + pause + duration, 2)
        words.append(Word(text=text, start=start, end=now))
    subtitles = render(Transcript(words=tuple(words), seconds=now + 1), format, Path("a"))

    cues = list(parse_cues(subtitles.splitlines()))
    assert " ".join(line for cue in cues for line in cue.lines).split() == [word.text for word in words]
    times = [time for cue in cues for time in (cue.start, cue.end)]
    assert times == sorted(times)
    remaining = iter(words)
    for cue, start, end in zip(cues, times[::2], times[1::2], strict=True):
        cue_words = [next(remaining) for _ in " ".join(cue.lines).split()]
        assert len(cue.lines) <= 2
        assert max(map(len, cue.lines)) <= 42
        assert end - start <= 7.001
        assert start <= cue_words[0].start < cue_words[-1].end <= end
        assert all(after.start - before.end < 0.8 for before, after in pairwise(cue_words))
