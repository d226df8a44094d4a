import pytest

from klaam_pipeline import InputError
from klaam_pipeline.inference.lm_weights import LMWeights, load_tuned, search_weights
from klaam_pipeline.storage.records import NewerFormatError
from tests.making import write


def test_search_weights_finds_the_middle_of_the_best_values():
    def count_errors(weights):
        is_right = [0.75 <= weights.lm_weight <= 1.5, weights.word_bonus == 5, weights.unknown_penalty == 0]
        return is_right.count(False), 0

    assert search_weights(count_errors) == LMWeights(lm_weight=1.0, word_bonus=5.0, unknown_penalty=0.0)


def test_lm_weights_of_a_later_release_ask_for_an_upgrade(tmp_path):
    write(tmp_path / "lm_weights.json", '{"format_version": 2}')
    with pytest.raises(NewerFormatError, match="has format version 2; upgrade"):
        load_tuned(str(tmp_path))


@pytest.mark.parametrize("content", ["{", "[]", '{"format_version": "1"}', '{"format_version": 1}'])
def test_damaged_lm_weights_ask_for_tuning_again(tmp_path, content):
    write(tmp_path / "lm_weights.json", content)
    with pytest.raises(InputError, match=r"lm_weights\.json: cannot be read .* tune again"):
        load_tuned(str(tmp_path))
