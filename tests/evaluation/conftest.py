import pytest

from klaam_pipeline.config.data_settings import CorpusEntry
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.load import load_for_scoring


@pytest.fixture(scope="module")
def five_clips(tiny_recipe, tmp_path_factory):
    entry = CorpusEntry(path=str(tiny_recipe.parent / "small"), name="small", split="dev")
    return load_for_scoring(entry, Recipe(cache_dir=str(tmp_path_factory.mktemp("cache"))))
