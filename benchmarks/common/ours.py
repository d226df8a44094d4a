"""Our trainer, on the whole of the model and the clips that a peer gets."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import mkdtemp

from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.training.arguments import make_arguments
from klaam_pipeline.training.run import build_trainer
from klaam_pipeline.training.trainer import SpeechTrainer

_LIKE_A_PEER = ["--no_auto_dev", "--join_share=0", "--no_build_lm", "--eval_strategy=no"]


def make_trainer(scratch: Path, flags: Sequence[str], recipe_file: Path | None = None) -> SpeechTrainer:
    quiet = [f"--output_dir={mkdtemp(dir=scratch)}", "--save_strategy=no", "--disable_tqdm"]
    recipe = load_recipe(recipe_file, [*_LIKE_A_PEER, *flags, *quiet, f"--cache_dir={scratch}"])
    trainer = build_trainer(recipe, make_arguments(recipe))
    assert trainer, "a new folder holds no finished run"
    return trainer
