"""Pinning each Hub corpus of a run to one commit."""

import json
from dataclasses import replace
from pathlib import Path

from klaam_pipeline.config.data_settings import CorpusEntry, DataSettings
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.corpora.hub_listing import is_hub_id, list_dataset
from klaam_pipeline.run_layout import RECORD_NAME


def locate(entry: CorpusEntry, settings: DataSettings) -> Path | str:
    """Return a corpus's path, or its Hub id as a string."""
    path = Path(settings.data_root).expanduser() / Path(entry.path).expanduser()
    return entry.path if is_hub_id(entry.path) and not path.parent.exists() else path


def find_commits(recipe: Recipe) -> dict[str, str]:
    """Return the commit for each Hub corpus: the one that the run in output_dir began with, or the latest."""
    recorded = _recorded_commits(recipe)
    entries = [*recipe.train, *recipe.eval, *filter(None, [recipe.dataset_entry()])]
    commits: dict[str, str] = {}
    for entry in entries:
        key = _key(entry)
        if key not in commits and isinstance(locate(entry, recipe), str):
            commits[key] = recorded.get(key) or list_dataset(entry.path, entry).commit
    return commits


def pin(recipe: Recipe, commits: dict[str, str]) -> Recipe:
    """Return the recipe with a commit as the revision of each Hub corpus."""

    def pinned(entry: CorpusEntry) -> CorpusEntry:
        return replace(entry, revision=commits.get(_key(entry), entry.revision))

    options = recipe.dataset_options
    if dataset := recipe.dataset_entry():
        options = replace(options, revision=pinned(dataset).revision)
    return replace(
        recipe,
        train=tuple(map(pinned, recipe.train)),
        eval=tuple(map(pinned, recipe.eval)),
        dataset_options=options,
    )


def _key(entry: CorpusEntry) -> str:
    return f"{entry.path}@{entry.revision or 'main'}"


def _recorded_commits(recipe: Recipe) -> dict[str, str]:
    folder = recipe.training_arguments.get("output_dir")
    if not folder or recipe.overwrite_output_dir:
        return {}
    try:
        return dict(json.loads(Path(folder, RECORD_NAME).read_bytes())["settings"]["commits"])
    except (OSError, ValueError, KeyError, TypeError):  # resuming reports any damage
        return {}
