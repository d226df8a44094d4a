"""Uploading a finished run to the Hub as a model."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from klaam_pipeline.config.load import load_recipe, to_yaml, with_metadata_files
from klaam_pipeline.config.recipe import CorpusEntry, Recipe
from klaam_pipeline.corpora.hub_listing import is_hub_id
from klaam_pipeline.hub.cards import CARD_NAME, CorpusResult, model_card
from klaam_pipeline.hub.repository import Repository
from klaam_pipeline.run_layout import (
    LM_NAME,
    LM_WEIGHTS_NAME,
    MODEL_CONFIG_NAME,
    NESTED_PROCESSOR_NAME,
    OWN_LM_KEY,
    PLAN_NAME,
    RECIPE_NAME,
    RESULTS_NAME,
    is_run,
)

# This leaves out checkpoints, the pickled arguments, and transcripts of a corpus that may not be shared.
_UPLOADED_PATTERNS = (
    "model*.safetensors*",
    "adapter.*.safetensors",
    "*config.json",
    "vocab.json",
    "tokenizer.json",
    "added_tokens.json",
    "special_tokens_map.json",
    LM_WEIGHTS_NAME,
    RESULTS_NAME,
)
_UNSHARED_ARGUMENTS = ("output_dir", "resume_from_checkpoint", "push_to_hub", "hub_model_id")
# An earlier model may have left these, and they would be used with the new one.
_OPTIONAL_NAMES = (NESTED_PROCESSOR_NAME, LM_NAME, LM_WEIGHTS_NAME)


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
        recipe = _without_local_paths(with_metadata_files(load_recipe(folder / RECIPE_NAME), _shareable_path))
        recipe_yaml = to_yaml(recipe)
        self._files: dict[str, Path | bytes] = {}
        for pattern in _UPLOADED_PATTERNS:
            self._files |= {file.name: file for file in sorted(folder.glob(pattern))}
        self._files[RECIPE_NAME] = recipe_yaml.encode()
        run_results = _read_json(folder / RESULTS_NAME)
        sends_lm = has_own_lm(folder) and not withholds_lm
        if sends_lm:
            self._files[LM_NAME] = folder / LM_NAME
        elif withholds_lm or run_results.get("lm_used"):
            self._files.pop(LM_WEIGHTS_NAME, None)
            self._files |= _without_lm(_read_json(folder / MODEL_CONFIG_NAME), run_results)
        rates = ("accuracy",) if recipe.classifies else ("wer", "cer")
        self.card = model_card(
            repo_id,
            base_model=recipe.model_name_or_path,
            results=_corpus_results(run_results, "eval_", rates),
            lm_results=_corpus_results(run_results, "lm_eval_", rates) if sends_lm else None,
            labels=_read_labels(folder) if recipe.classifies else (),
            teachers=_read_teachers(folder),
            normalization=recipe.protocol or recipe.normalization,
            recipe_yaml=recipe_yaml,
            license=license,
        )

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
        destination.commit("Add the model", {**self._files, CARD_NAME: self.card.encode()}, delete=stale)


def _read_json(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes())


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
    ending = f"_{rates[-1]}"
    keys = [key.removeprefix(prefix) for key in run_results if key.startswith(prefix)]
    names = [key.removesuffix(ending) for key in keys if key.endswith(ending)]
    return [
        CorpusResult(name=name, rates={rate: run_results[f"{prefix}{name}_{rate}"] for rate in rates})
        for name in names
    ]


def _read_teachers(folder: Path) -> list[str]:
    corpora = json.loads((folder / PLAN_NAME).read_bytes())["corpora"] if is_run(folder) else []
    return sorted({teacher for corpus in corpora for teacher in corpus.get("teachers", ())})


def _read_labels(folder: Path) -> list[str]:
    return list(json.loads((folder / MODEL_CONFIG_NAME).read_bytes())["label2id"])


def _without_local_paths(recipe: Recipe) -> Recipe:
    """Return the recipe with nothing in it that shows the user's folders."""
    training_arguments = {
        key: _shareable_path(value) if isinstance(value, str) else value
        for key, value in recipe.training_arguments.items()
        if key not in _UNSHARED_ARGUMENTS
    }
    model = recipe.model_name_or_path
    return replace(
        recipe,
        train=tuple(map(_shareable_entry, recipe.train)),
        eval=tuple(map(_shareable_entry, recipe.eval)),
        training_arguments=training_arguments,
        dataset_name=recipe.dataset_name and _shareable_path(recipe.dataset_name),
        data_root=".",
        cache_dir=None,
        vocabulary_file=recipe.vocabulary_file and _shareable_path(recipe.vocabulary_file),
        lm_text=recipe.lm_text and [_shareable_path(source) for source in recipe.lm_text],
        noise_dir=recipe.noise_dir and _shareable_path(recipe.noise_dir),
        reverb_dir=recipe.reverb_dir and _shareable_path(recipe.reverb_dir),
        model_name_or_path=model if is_hub_id(model) else Path(model).name,
    )


def _shareable_entry(entry: CorpusEntry) -> CorpusEntry:
    word_times = entry.word_times and _shareable_path(entry.word_times)
    return replace(entry, path=_shareable_path(entry.path), word_times=word_times)


def _shareable_path(location: str) -> str:
    """Return a Hub id or a path below data_root as it is, and of any other path only the last name."""
    path = Path(location)
    return path.name if path.is_absolute() or location.startswith(("~", "..")) else location
