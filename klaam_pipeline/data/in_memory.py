"""`datasets.Dataset` objects as corpora. Each is saved in the cache, so that a run's recipe can name it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from datasets import Dataset, DatasetDict, IterableDataset, IterableDatasetDict

from klaam_pipeline.config.data_settings import CorpusEntry, default_name
from klaam_pipeline.config.load import make_recipe
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare.from_dataset import as_corpus_folder

_DATASET_TYPES = (Dataset, DatasetDict, IterableDataset, IterableDatasetDict)


def as_corpus_path(corpus: Any, cache_dir: str | None) -> tuple[str, str]:
    """Return the path and the name of a corpus that is given as a path, a Hub id or a dataset."""
    if isinstance(corpus, _DATASET_TYPES):
        return str(as_corpus_folder(corpus, cache_dir).resolve()), _name_of(corpus)
    if not isinstance(corpus, str | os.PathLike):
        raise InputError(f"the corpus is a {type(corpus).__name__}; give a path, a Hub id or a Dataset")
    path = os.fspath(corpus)
    return path, default_name(path)


def make_recipe_with_datasets(
    source: str | os.PathLike[str] | Mapping[str, Any] | None, overrides: Mapping[str, Any]
) -> Recipe:
    """Return the recipe, as `make_recipe` does, where a dataset may stand for any corpus's path."""
    # The recipe says where the cache is, so it is built first, with placeholders.
    placeholders = _Placeholders()
    if isinstance(source, Mapping):
        source = placeholders.insert(source)
    return placeholders.resolve(make_recipe(source, placeholders.insert(overrides)))


class _Placeholders:
    """Stand-in paths for the datasets in a recipe's settings."""

    def __init__(self) -> None:
        self._datasets: dict[str, Any] = {}

    def insert(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return `settings` with a placeholder for each dataset."""
        settings = dict(settings)
        named = settings.get("dataset_name")
        if isinstance(named, _DATASET_TYPES):
            settings["dataset_name"] = self._add(named)
        elif isinstance(named, list | tuple):
            settings["dataset_name"] = [
                self._add(item) if isinstance(item, _DATASET_TYPES) else item for item in named
            ]
        for role in ("train", "eval"):
            corpora = settings.get(role)
            if isinstance(corpora, _DATASET_TYPES):
                corpora = [corpora]
            if isinstance(corpora, list | tuple):
                names: set[str] = set()
                settings[role] = [self._insert_entry(corpus, names) for corpus in corpora]
        return settings

    def resolve(self, recipe: Recipe) -> Recipe:
        """Save each dataset that `recipe` uses, and return the recipe with their folders."""

        def path_of(path: str) -> str:
            if path not in self._datasets:
                return path
            return str(as_corpus_folder(self._datasets[path], recipe.cache_dir).resolve())

        def with_paths(entries: tuple[CorpusEntry, ...]) -> tuple[CorpusEntry, ...]:
            return tuple(replace(entry, path=path_of(entry.path)) for entry in entries)

        return replace(
            recipe,
            train=self._name_datasets(recipe.train, with_paths(recipe.train)),
            eval=with_paths(recipe.eval),
            dataset_name=recipe.dataset_name and path_of(recipe.dataset_name),
        )

    def _name_datasets(
        self, entries: Sequence[CorpusEntry], resolved: Sequence[CorpusEntry]
    ) -> tuple[CorpusEntry, ...]:
        """Name the datasets that `dataset_name` lists, which so far are named after their placeholders."""
        named: list[CorpusEntry] = []
        for number, (entry, corpus) in enumerate(zip(entries, resolved, strict=True), 1):
            if entry.name in self._datasets:
                if any(corpus.path == earlier.path for earlier in named):
                    raise InputError(
                        "dataset_name has a dataset twice; remove one, and weight it with probabilities"
                    )
                name = _name_of(self._datasets[entry.path])
                is_taken = any(name == other.name for other in [*entries, *named])
                corpus = replace(corpus, name=f"{name}_{number}" if is_taken else name)
            named.append(corpus)
        return tuple(named)

    def _insert_entry(self, corpus: Any, names: set[str]) -> Any:
        """Return one corpus's entry. A dataset without a name gets one that is not yet in `names`."""
        entry = {"path": corpus} if isinstance(corpus, _DATASET_TYPES) else corpus
        if not (isinstance(entry, Mapping) and isinstance(entry.get("path"), _DATASET_TYPES)):
            return corpus
        name = entry.get("name") or _name_of(entry["path"])
        if name in names and not entry.get("name"):
            name = f"{name}_{len(names) + 1}"
        names.add(name)
        return {**entry, "path": self._add(entry["path"]), "name": name}

    def _add(self, dataset: Any) -> str:
        placeholder = f"<dataset {len(self._datasets)}>"
        self._datasets[placeholder] = dataset
        return placeholder


def _name_of(dataset: Any) -> str:
    """Return the name of the corpus that prepared clips came from, or "dataset"."""
    if isinstance(dataset, DatasetDict):
        dataset = next(iter(dataset.values()), None)
    if not (isinstance(dataset, Dataset) and "corpus" in dataset.column_names):
        return "dataset"
    names = set(dataset.with_format(None)["corpus"][:])
    return str(names.pop()) if len(names) == 1 else "dataset"
