import re
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline import InputError
from klaam_pipeline.corpora.parsing.srt_vtt import parse_cues
from klaam_pipeline.inference.transcript import Transcript
from klaam_pipeline.inference.writers import render
from klaam_pipeline.segment import Word
from tests.making import recording, spoken, write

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


def said(text, seconds_each=0.3):
    words = [Word(word, n * seconds_each, (n + 1) * seconds_each) for n, word in enumerate(text.split())]
    return Transcript(words=tuple(words), seconds=60)


def cues_of(subtitles):
    return parse_cues(subtitles.splitlines())


@given(
    st.lists(st.sampled_from(["في المدينة", "من الناس", "هل تعرف", "إلى هناك", "ذهب"]), max_size=40),
    st.integers(15, 42),
)
def test_no_line_ends_in_a_particle(phrases, length):
    lines = [
        line for cue in cues_of(said(" ".join(phrases)).to_srt(max_line_length=length)) for line in cue.lines
    ]
    assert " ".join(lines) == " ".join(phrases)
    assert all(len(line) <= length and line.split()[-1] not in ("في", "من", "هل", "إلى") for line in lines)


def test_cues_and_lines_break_at_punctuation():
    text = "وصل القطار متأخرا، فانتظر الركاب طويلا داخل المحطة. ثم جاءت الحافلات وأخذتهم جميعا نحو بيوتهم"
    assert [cue.lines for cue in cues_of(re.sub("[\u202b\u202c]", "", said(text).to_vtt()))] == [
        ("وصل القطار متأخرا،", "فانتظر الركاب طويلا داخل المحطة."),
        ("ثم جاءت الحافلات وأخذتهم جميعا نحو بيوتهم",),
    ]


def test_a_cue_stays_until_it_has_been_read():
    fast = said("وصل القطار متأخرا فانتظر الركاب طويلا", 0.1)  # 37 characters
    assert cues_of(fast.to_srt(reading_speed=10))[0].end == 3.7
    assert cues_of(fast.to_srt(reading_speed=10, max_cue_seconds=2))[0].end == 2
    with pytest.raises(InputError, match="max_line_length"):
        fast.to_srt(max_line_length=0)


@pytest.mark.parametrize(("given_as", "asked_for"), [("srt", "srt"), ("vtt", "vtt"), ("srt", "vtt")])
def test_align_gives_a_users_cues_new_times(given_as, asked_for, speller, cli, tmp_path):
    texts = ["<i>باب سلم</i>", "لا", "♪", "- مال بل؟\n- سال"]
    rng = np.random.default_rng(0)
    parts = [np.pad(spoken(text, rng), 8_000) for text in ("باب سلم", "لا", "مال بل سال")]
    header, point, place = ("WEBVTT\n\nNOTE ours\n\n", ".", " line:0") if given_as == "vtt" else ("", ",", "")
    late = header + "\n".join(
        f"{n + 7}\n00:00:{20 + 3 * n}{point}000 --> 00:00:{22 + 3 * n}{point}000{place}\n{text}\n"
        for n, text in enumerate(texts)
    )
    files = recording(tmp_path / "a.wav", np.concatenate(parts)), write(tmp_path / f"a.{given_as}", late)
    _, timed, _ = cli("align", *files, "--model", speller, "--format", asked_for)

    cues = cues_of(timed)
    assert [cue.lines for cue in cues] == [cue.lines for cue in cues_of(late)]
    edges = np.cumsum([0, *map(len, parts)]) / 16_000
    times = [(cue.start, cue.end) for cue in cues if cue.text != "♪"]
    assert np.allclose(times, [(start + 0.5, end - 0.5) for start, end in pairwise(edges)], atol=0.6)
    assert cues[1].start < cues[2].start < cues[3].end
    if given_as == asked_for:
        assert re.sub(r"\d\d:\S+", "", timed) == re.sub(r"\d\d:\S+", "", late)


ONE_LINE_TTML = '<tt xmlns="http://www.w3.org/ns/ttml"><body><div>{}</div></body></tt>'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.ttml",
            ONE_LINE_TTML.format('<p begin="9s" end="10s">باب سلم</p><p begin="12s" end="13s">مال بل</p>'),
        ),
        ("a.srt", "2\n00:00:12,000 --> 00:00:13,000\nمال بل\n\n1\n00:00:09,000 --> 00:00:10,000\nباب سلم\n"),
    ],
)
def test_cues_are_aligned_in_the_order_in_which_they_are_shown(name, content, speller, cli, tmp_path):
    rng = np.random.default_rng(0)
    samples = np.concatenate([np.pad(spoken(text, rng), 16_000) for text in ("باب سلم", "مال بل")])
    files = recording(tmp_path / "a.wav", samples), write(tmp_path / name, content)
    _, timed, _ = cli("align", *files, "--model", speller, "--format", "srt")
    assert {cue.text: round(cue.start) for cue in cues_of(timed)} == {"باب سلم": 1, "مال بل": 4}


def test_a_broken_time_line_is_named_and_not_guessed(speller, cli, tmp_path):
    text = write(tmp_path / "a.srt", "1\n00:00:01,000 --> 00:00:02,000\nلا --> مال\n")
    code, _, logged = cli("align", recording(tmp_path / "a.wav"), text, "--model", speller, "--format", "srt")
    assert code == 2
    assert "a.srt:3: " in logged


@pytest.mark.parametrize(
    ("line", "is_marked"),
    [
        ("وصل الرئيس.", True),
        ("قالت BBC ذلك", True),
        ("هل وصلتَ؟", False),
        ("وصل، ثم ذهبَ", False),
        ("It is قطر.", False),
    ],
)
def test_a_line_that_would_be_shown_out_of_order_is_marked_as_right_to_left(line, is_marked):
    transcript = Transcript((Word(line, 0, 2),), 2)
    expected = f"\n\u202b{line}\u202c\n" if is_marked else f"\n{line}\n"
    assert transcript.to_srt().endswith(expected)
    assert transcript.to_vtt().endswith(expected)
