"""Find the file of a recipe."""

import os
from pathlib import Path


def find_recipe(recipe: str | os.PathLike[str]) -> Path:
    """Return the file that `--recipe` names."""
    return Path(recipe)
