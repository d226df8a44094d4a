"""A finished run as a model on the Hub."""

import json
from dataclasses import replace
from pathlib import Path

from klaam_pipeline.config.load import load_recipe, to_yaml
from klaam_pipeline.config.recipe import CorpusEntry, Recipe
from klaam_pipeline.corpora.hub_download import is_hub_id
from klaam_pipeline.hub.cards import model_card
from klaam_pipeline.hub.repository import Repository
from klaam_pipeline.run_layout import LM_WEIGHTS_NAME, NESTED_PROCESSOR_NAME, RECIPE_NAME, RESULTS_NAME

# Not checkpoints, the pickled arguments, or transcripts of a corpus that may not be shared.
_SENT = (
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


class ModelUpload:
    def __init__(self, folder: Path, repo_id: str, license: str | None) -> None:
        recipe = _without_local_paths(load_recipe(folder / RECIPE_NAME))
        results = json.loads((folder / RESULTS_NAME).read_bytes())
        names = [
            key[5:-4]
            for key in results
            if key.startswith("eval_") and key.endswith("_cer") and key != "eval_cer"
        ]
        rates = {name: (results[f"eval_{name}_wer"], results[f"eval_{name}_cer"]) for name in names}
        self._recipe = to_yaml(recipe)
        self._files = {file.name: file for pattern in _SENT for file in sorted(folder.glob(pattern))}
        self.card = model_card(
            repo_id,
            recipe.model_name_or_path,
            rates,
            recipe.protocol or recipe.normalization,
            self._recipe,
            license,
        )

    @property
    def sizes(self) -> dict[str, int]:
        return {name: file.stat().st_size for name, file in self._files.items()} | {
            RECIPE_NAME: len(self._recipe)
        }

    def send(self, destination: Repository) -> None:
        """In one commit, so that weights never stand beside another run's vocabulary."""
        written = {"README.md": self.card.encode(), RECIPE_NAME: self._recipe.encode()}
        # An earlier model's would be preferred by transformers 5, and make transformers 4 fail.
        stale = destination.files() & {NESTED_PROCESSOR_NAME} - self._files.keys()
        destination.commit("Add the model", {**self._files, **written}, delete=sorted(stale))


def _without_local_paths(recipe: Recipe) -> Recipe:
    def shared(location: str) -> str:
        """A Hub id or a path below data_root as it is, and of any other path the last name."""
        path = Path(location)
        return path.name if path.is_absolute() or location.startswith(("~", "..")) else location

    def entry(own: CorpusEntry) -> CorpusEntry:
        return replace(own, path=shared(own.path), word_times=own.word_times and shared(own.word_times))

    arguments = {
        key: shared(value) if isinstance(value, str) else value
        for key, value in recipe.training_arguments.items()
        if key not in ("output_dir", "resume_from_checkpoint", "push_to_hub", "hub_model_id")
    }
    model = recipe.model_name_or_path
    return replace(
        recipe,
        train=tuple(map(entry, recipe.train)),
        eval=tuple(map(entry, recipe.eval)),
        training_arguments=arguments,
        dataset_name=recipe.dataset_name and shared(recipe.dataset_name),
        data_root=".",
        cache_dir=None,
        noise_dir=recipe.noise_dir and shared(recipe.noise_dir),
        reverb_dir=recipe.reverb_dir and shared(recipe.reverb_dir),
        model_name_or_path=model if is_hub_id(model) else Path(model).name,
    )
