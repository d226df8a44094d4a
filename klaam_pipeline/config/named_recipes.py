"""Find the file of a recipe, which is given by its path or by the name of one in the package."""

import os
from difflib import get_close_matches
from pathlib import Path

from klaam_pipeline.errors import InputError

_FOLDER = Path(__file__).parents[1] / "recipes"


def recipe_names() -> list[str]:
    """Return the names of the recipes that come with the package."""
    return sorted(file.stem for file in _FOLDER.glob("*.yaml"))


def find_recipe(recipe: str | os.PathLike[str]) -> Path:
    """Return the file that `--recipe` names.

    A file in the working directory wins over a packaged recipe of the same name. A folder does not, since
    corpora and runs are often named after their recipe.
    """
    written = os.fspath(recipe)
    path = Path(written).expanduser()
    is_bare_name = written == path.stem
    if not is_bare_name or path.is_file():
        return path
    names = recipe_names()
    if written in names:
        return _FOLDER / f"{written}.yaml"
    found = "is a folder, and not a recipe's name" if path.is_dir() else "is no file, and no recipe's name"
    advice = f"give a YAML file, or one of {', '.join(names)}"
    if nearest := get_close_matches(written.lower().replace("-", ""), names, n=1):
        advice = f"did you mean {nearest[0]!r}? Or {advice}"
    raise InputError(f"{written}: {found}; {advice}")
