"""Uploading a finished run to the Hub as a model."""

import json
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from klaam_pipeline.config.data_settings import CORPUS_LISTS
from klaam_pipeline.config.load import load_recipe, to_yaml
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.config.selection import read_balance, read_where
from klaam_pipeline.corpora.hub_datasets import is_hub_id
from klaam_pipeline.hub.cards import CARD_NAME, CorpusResult, EarlierCard, model_card
from klaam_pipeline.hub.privacy import is_category, without_paths
from klaam_pipeline.hub.repository import Repository
from klaam_pipeline.run_layout import (
    LM_NAME,
    LM_WEIGHTS_NAME,
    METRICS_NAME,
    MODEL_CONFIG_NAME,
    MODEL_FILES,
    NESTED_PROCESSOR_NAME,
    OWN_LM_KEY,
    PLAN_NAME,
    RECIPE_NAME,
    RESULTS_NAME,
    is_run,
)
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.summary import describe_change, describe_corrections, evaluated_names
from klaam_pipeline.scoring.tasks import SCORES_BY_TASK
from klaam_pipeline.storage.atomic import as_json
from klaam_pipeline.storage.outputs import existing
from klaam_pipeline.storage.records import read_json

# This leaves out checkpoints, the pickled arguments, and transcripts of a corpus that may not be shared.
_UPLOADED_PATTERNS = (*MODEL_FILES, LM_WEIGHTS_NAME)
_TOKEN_FILES = ("vocab.json", "tokenizer.json")  # a token may look like anything
_UNSHARED_ARGUMENTS = ("output_dir", "resume_from_checkpoint", "push_to_hub", "hub_model_id")
# An earlier model may have left these, and they would be used with the new one.
_OPTIONAL_NAMES = (NESTED_PROCESSOR_NAME, LM_NAME, LM_WEIGHTS_NAME, "tokenizer.json")


def has_own_lm(folder: Path) -> bool:
    """Return whether a folder holds a model with the language model that its training kept."""
    if not (folder / LM_NAME).is_file():
        return False
    return bool(_read_json(folder / MODEL_CONFIG_NAME).get("klaam_pipeline", {}).get(OWN_LM_KEY))


class ModelUpload:
    """The files and the card of a finished run, with no local path in them."""

    def __init__(
        self, folder: Path, repo_id: str, license: str | None, *, withholds_lm: bool = False
    ) -> None:
        recipe = _without_local_paths(load_recipe(folder / RECIPE_NAME))
        settings = without_paths(_without_names(yaml.safe_load(to_yaml(recipe))))
        recipe_yaml = yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)
        results = _shareable_results(_read_json(folder / RESULTS_NAME))
        self._license = license
        self._files: dict[str, Path | bytes] = {
            file.name: _shareable_file(file) for file in existing(folder, _UPLOADED_PATTERNS)
        }
        self._files |= {RECIPE_NAME: recipe_yaml.encode(), RESULTS_NAME: as_json(results).encode()}
        sends_lm = has_own_lm(folder) and not withholds_lm
        if sends_lm:
            self._files[LM_NAME] = folder / LM_NAME
        elif withholds_lm or results.get("lm_used"):
            self._files.pop(LM_WEIGHTS_NAME, None)
            self._files |= _without_lm(without_paths(_read_json(folder / MODEL_CONFIG_NAME)), results)
        rates = SCORES_BY_TASK[recipe.task].main_rates
        self._model_card = partial(
            model_card,
            repo_id,
            base_model=recipe.model_name_or_path,
            results=_corpus_results(results, "eval_", rates),
            lm_results=_corpus_results(results, "lm_eval_", rates) if sends_lm else None,
            labels=_read_labels(folder, recipe) if recipe.task_keys.label_column else None,
            notes=list(_notes(folder, results)),
            teachers=_read_teachers(folder),
            normalization=ScoringRules(recipe.protocol, recipe.normalization).for_scoring.name,
            recipe_yaml=recipe_yaml,
        )
        self.card = self._make_card(EarlierCard("", repo_id))

    @property
    def sizes(self) -> dict[str, int]:
        """The approximate bytes of each file but the card."""
        return {
            name: file.stat().st_size if isinstance(file, Path) else len(file)
            for name, file in self._files.items()
        }

    def send(self, destination: Repository) -> None:
        """Send everything in one commit, so that weights never stand beside another run's vocabulary."""
        stale = sorted(destination.files().intersection(_OPTIONAL_NAMES).difference(self._files))
        card = self._make_card(EarlierCard(destination.read_text(CARD_NAME), destination.repo_id))
        destination.commit("Add the model", {**self._files, CARD_NAME: card.encode()}, delete=stale)

    def _make_card(self, earlier: EarlierCard) -> str:
        card = self._model_card(license=self._license or earlier.license)
        return earlier.updated(card, forced_keys=("license",) if self._license else ())


def _read_json(file: Path) -> dict[str, Any]:
    return read_json(file, "restore it, or train again")


def _shareable_file(file: Path) -> Path | bytes:
    if file.suffix != ".json" or file.name in _TOKEN_FILES:
        return file
    content = _read_json(file)
    shareable = without_paths(content)
    return file if shareable == content else as_json(shareable).encode()


def _shareable_results(results: dict[str, Any]) -> dict[str, Any]:
    """Return the results without those of groups, named <column>/<value>, whose value may be a person."""
    columns = {key: key.partition("/")[0].removeprefix("eval_") for key in results if "/" in key}
    return {key: value for key, value in results.items() if key not in columns or is_category(columns[key])}


def _without_names(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a recipe's settings, or a corpus's, without the values that it lists of a column of names."""
    settings = dict(settings)
    conditions = read_where(settings.get("where"))
    is_shown = [condition.is_threshold or is_category(condition.column) for condition in conditions]
    if not all(is_shown):
        pairs = zip(conditions, is_shown, strict=True)
        settings["where"] = [
            str(test) if shown else f"{test.column}{test.operator}..." for test, shown in pairs
        ]
    balance = read_balance(settings.get("balance_by"))
    if balance and not is_category(balance.column):
        settings["balance_by"] = balance.column
    return settings | {
        name: list(map(_without_names, settings[name])) for name in CORPUS_LISTS if name in settings
    }


def _notes(folder: Path, results: dict[str, Any]) -> Iterator[str]:
    """Yield what a reader of the scores must know."""
    if change := describe_change(results):
        yield change
    if overlapping := results.get("overlapping_clips"):
        yield f"Training clips left out, since they overlap dev or test audio: {overlapping:,}"
    metrics = _read_json(folder / METRICS_NAME) if (folder / METRICS_NAME).is_file() else {}
    if selected := metrics.get("selection"):
        yield f"Only the clips that the recipe selects were scored, of {', '.join(selected)}"
    if "corrected_rows" in metrics:
        yield describe_corrections(metrics)
    if unheard := metrics.get("missing_audio_rows"):
        yield f"Rows whose audio is missing or damaged, which count as errors: {len(unheard):,}"


def _without_lm(config: dict[str, Any], run_results: dict[str, Any]) -> dict[str, bytes]:
    """Return config.json and all_results.json as they are for the model without its language model."""
    config["klaam_pipeline"].pop(OWN_LM_KEY, None)
    results = {key: value for key, value in run_results.items() if not key.startswith("lm_")}
    contents = {MODEL_CONFIG_NAME: config, RESULTS_NAME: results | {"lm_used": False}}
    return {
        name: json.dumps(value, ensure_ascii=False, indent=2).encode() for name, value in contents.items()
    }


def _corpus_results(run_results: dict[str, Any], prefix: str, rates: tuple[str, ...]) -> list[CorpusResult]:
    """Return the rates of each corpus and group, from the keys <prefix><name>_<rate>."""
    return [
        CorpusResult(name=name, rates={rate: run_results[f"{prefix}{name}_{rate}"] for rate in rates})
        for name in evaluated_names(run_results, rates[-1], prefix)
    ]


def _read_teachers(folder: Path) -> list[str]:
    corpora = _read_json(folder / PLAN_NAME)["corpora"] if is_run(folder) else []
    return sorted({teacher for corpus in corpora for teacher in corpus.get("teachers", ())})


def _read_labels(folder: Path, recipe: Recipe) -> list[str]:
    """Return a classifier's labels, unless they may be people."""
    entries = recipe.train or filter(None, [recipe.dataset_entry()])
    is_shown = all(is_category(recipe.label_column_of(entry) or "") for entry in entries)
    return list(_read_json(folder / MODEL_CONFIG_NAME)["label2id"]) if is_shown else []


def _without_local_paths(recipe: Recipe) -> Recipe:
    """Return the recipe without the settings that only say where the user keeps things."""
    arguments = {
        key: value for key, value in recipe.training_arguments.items() if key not in _UNSHARED_ARGUMENTS
    }
    model = recipe.model_name_or_path
    return replace(
        recipe,
        training_arguments=arguments,
        data_root=".",
        cache_dir=None,
        model_name_or_path=model if is_hub_id(model) else Path(model).name,
    )
