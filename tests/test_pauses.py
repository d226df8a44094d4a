from itertools import chain, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from klaam_pipeline import pauses
from klaam_pipeline.segment import Word

quickly = settings(max_examples=40)


def words_of(timings):
    """Return words from the pause before each and its duration, both in hundredths of a second."""
    words = []
    end = 0
    for index, (pause, duration) in enumerate(timings):
        start = end + pause
        end = start + duration
        words.append(Word(text=f"w{index}", start=start / 100, end=end / 100))
    return words


TIMINGS = st.lists(st.tuples(st.integers(0, 100), st.integers(1, 150)), min_size=1, max_size=20)


@quickly
@given(TIMINGS)
def test_split_at_long_pauses_cuts_at_each_long_pause_and_nowhere_else(timings):
    words = words_of(timings)
    runs = pauses.split_at_long_pauses(words, lambda seconds: seconds >= 0.5)
    assert list(chain.from_iterable(words[run] for run in runs)) == words
    after_long_pause = [index for index, (pause, _) in enumerate(timings) if index and pause >= 50]
    assert [run.start for run in runs] == [0, *after_long_pause]


def test_a_pause_of_exactly_the_limit_is_not_lost_to_rounding():
    words = words_of([(0, 20), (50, 10)])  # 0.7 - 0.2 is under 0.5 in floating point
    assert len(pauses.split_at_long_pauses(words, lambda seconds: seconds >= 0.5)) == 2


def test_no_words_give_no_runs_between_pauses():
    assert pauses.split_at_long_pauses([], lambda seconds: True) == []


def test_split_where_tells_the_rule_where_the_run_began():
    runs = pauses.split_where(words_of([(0, 10)] * 7), lambda first, index: index - first == 3)
    assert runs == [slice(0, 3), slice(3, 6), slice(6, 7)]


@quickly
@given(TIMINGS, st.floats(0.5, 10))
def test_split_to_length_keeps_every_word_in_runs_that_fit(timings, max_seconds):
    words = words_of(timings)
    runs = list(pauses.split_to_length(words, 0.3, max_seconds))
    assert list(chain.from_iterable(runs)) == words
    for run in runs:
        assert len(run) == 1 or run[-1].end - run[0].start <= max_seconds
    if words[-1].end - words[0].start <= max_seconds:
        assert runs == [words]


@pytest.mark.parametrize(("min_seconds", "lengths"), [(0.1, [1, 4]), (1, [3, 2])])
def test_split_to_length_takes_the_longest_pause_that_leaves_enough_on_both_sides(min_seconds, lengths):
    words = words_of([(0, 20), (90, 100), (10, 100), (40, 100), (10, 100)])
    assert [len(run) for run in pauses.split_to_length(words, min_seconds, 5)] == lengths


@quickly
@given(TIMINGS)
def test_pause_spans_and_words_tile_the_recording(timings):
    words = words_of(timings)
    spans = pauses.pause_spans(words, 60)
    assert spans[0][0] == 0
    assert spans[-1][1] == 60
    for word, (before, after) in zip(words, pairwise(spans), strict=True):
        assert before[1] == word.start
        assert after[0] == word.end


@quickly
@given(TIMINGS, st.floats(0, 3))
def test_late_cut_never_divides_a_word(timings, trailing_seconds):
    words = words_of(timings)
    seconds = words[-1].end + trailing_seconds
    cut = pauses.late_cut_seconds(words, seconds)
    assert seconds / 4 <= cut <= seconds
    assert not any(word.start < cut < word.end for word in words)


def test_late_cut_is_the_middle_of_the_longest_pause_in_the_second_half():
    words = words_of([(0, 100), (200, 300), (100, 100), (20, 130)])  # pauses at 1-3, 6-7 and 8-8.2 s
    assert pauses.late_cut_seconds(words, 10) == 6.5
