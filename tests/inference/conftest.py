import pytest

from klaam_pipeline import Recognizer


@pytest.fixture(scope="module")
def recognizer(speller):
    return Recognizer(speller)
