"""Our trainer, as `train` builds it."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp

from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.training.arguments import make_arguments
from klaam_pipeline.training.run import build_trainer
from klaam_pipeline.training.trainer import SpeechTrainer


def make_trainer(scratch: Path, flags: Sequence[str], recipe_file: Path | None = None) -> SpeechTrainer:
    quiet = [f"--output_dir={mkdtemp(dir=scratch)}", "--save_strategy=no", "--disable_tqdm"]
    recipe = load_recipe(recipe_file, [*flags, *quiet, f"--cache_dir={scratch}"])
    trainer = build_trainer(recipe, make_arguments(recipe))
    assert trainer, "a new folder holds no finished run"
    return trainer
