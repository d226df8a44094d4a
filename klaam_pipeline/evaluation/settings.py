"""What `evaluate` is asked to score: one corpus, or the evaluation corpora of a recipe."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from klaam_pipeline.config.data_settings import CorpusEntry, DataSettings
from klaam_pipeline.config.load import make_recipe
from klaam_pipeline.config.options import CorpusOptions, PathLike
from klaam_pipeline.config.selection import Where
from klaam_pipeline.data.in_memory import as_corpus_path
from klaam_pipeline.data.targets import text_edits
from klaam_pipeline.errors import InputError
from klaam_pipeline.run_layout import MODEL_CONFIG_NAME, RECIPE_NAME
from klaam_pipeline.scoring.protocols import ScoringRules


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings:
    """The corpora, the model, and the scoring rules if a recipe gives them."""

    data: DataSettings
    model: str
    rules: ScoringRules | None = None
    where: Where | None = None  # the evaluation's own, which is in `data` too

    @classmethod
    def of(
        cls,
        corpus: Any,
        recipe_file: PathLike | None,
        model: PathLike | None,
        split: str | None,
        reading: CorpusOptions,
        recipe_keys: Mapping[str, Any],
    ) -> "EvaluationSettings":
        """Return the settings that the arguments of `evaluate` give. Keys that are None are not given."""
        if (corpus is None) == (recipe_file is None):
            raise InputError("name what to evaluate on once: as a corpus, or with --recipe")
        keys = {key: value for key, value in recipe_keys.items() if value is not None}
        if isinstance(keys.get("group_by"), str):
            keys["group_by"] = [keys["group_by"]]
        if recipe_file is not None:
            if reading != CorpusOptions():
                raise InputError(f"{recipe_file}: says how its corpora are read; put those options in it")
            return _of_recipe(
                Path(recipe_file).expanduser(), model, keys | {"eval_split_name": split} if split else keys
            )
        if model is None:
            raise InputError("there is no model to evaluate; give --model")
        data = DataSettings(**keys)
        path, name = as_corpus_path(corpus, data.cache_dir)
        entry = CorpusEntry(path, name, split, **asdict(reading))
        return cls(data=replace(data, eval=(entry,)), model=os.fspath(model), where=data.where)


def _of_recipe(file: Path, model: PathLike | None, keys: Mapping[str, Any]) -> EvaluationSettings:
    file = file / RECIPE_NAME if file.is_dir() else file
    recipe = make_recipe(file, keys)
    is_in_run = (file.parent / MODEL_CONFIG_NAME).is_file()  # which may have moved since
    model = model or (file.parent if is_in_run else recipe.training_arguments.get("output_dir"))
    if not model:
        raise InputError(f"{file}: has no output_dir, and lies beside no model; give --model")
    rules = None
    if "normalization" not in recipe.task_keys.without_effect:
        rules = ScoringRules(recipe.protocol, recipe.normalization, text_edits(recipe))
    return EvaluationSettings(
        data=recipe, model=os.fspath(model), rules=rules, where=recipe.where if "where" in keys else None
    )
