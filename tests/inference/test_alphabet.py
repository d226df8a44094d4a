from itertools import groupby

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from klaam_pipeline.inference.alphabet import Alphabet, greedy_path
from tests.inference.speech import emissions_of

TOKENS = ["<pad>", "<unk>", "|", "a", "b"]
LETTERS = Alphabet({token: token_id for token_id, token in enumerate(TOKENS)}, len(TOKENS), 0.02)
SUBWORDS = Alphabet({"<pad>": 0, "▁a": 1, "▁ab": 2, "b": 3}, 4, 0.02)


def test_greedy_words_have_the_times_of_their_letters():
    emissions = emissions_of("aa_a|b_", LETTERS)
    first, second = LETTERS.words(greedy_path(emissions), emissions, first_frame=100)
    assert first.text == "aa"
    assert first.start == 2.0
    assert first.end == 2.08
    assert second.text == "b"
    assert second.start == 2.1
    assert second.end == 2.12


@settings(max_examples=60)
@given(st.lists(st.integers(0, len(TOKENS) - 1), max_size=30))
def test_greedy_text_words_and_token_frames_agree_with_a_plain_collapse(token_ids):
    path = np.array(token_ids, np.intp)
    collapsed = [TOKENS[token_id] for token_id, _ in groupby(token_ids)]
    written = "".join(token for token in collapsed if token not in ("<pad>", "<unk>"))
    expected = written.replace("|", " ").split()

    words = LETTERS.words(path, np.zeros((len(path), LETTERS.size), np.float32))
    assert [word.text for word in words] == expected
    assert LETTERS.text(path) == " ".join(expected)
    assert [TOKENS[path[frame]] for frame in LETTERS.token_frames(path)] == list("".join(expected))


def test_greedy_decoding_begins_a_word_at_each_marked_subword():
    emissions = emissions_of(["▁ab", "▁ab", "b", "_", "▁a"], SUBWORDS)
    path = greedy_path(emissions)
    assert [word.text for word in SUBWORDS.words(path, emissions)] == ["abb", "a"]
    assert SUBWORDS.text(path) == "abb a"


def test_tokenize_takes_the_longest_token_in_either_case():
    assert SUBWORDS.tokenize("ABb") == [2, 3]
    assert LETTERS.tokenize("a?B") == [3, None, 4]
