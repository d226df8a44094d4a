"""The characters or labels that vocabulary_file adds to a model's head."""

import logging
from collections.abc import Sequence
from pathlib import Path

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.corpora.parsing.json_lines import read_document
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.targets import target_kind
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import read_lines

logger = logging.getLogger(__name__)


def read_vocabulary_file(recipe: Recipe) -> list[str]:
    """Return the file's labels, or its text as the model is to write it."""
    if not recipe.vocabulary_file:
        return []
    file = Path(recipe.vocabulary_file).expanduser()
    if file.suffix.lower() == ".json":
        tokens = read_document(file, None)
        if not isinstance(tokens, dict | list) or not all(isinstance(token, str) for token in tokens):
            raise InputError(
                f"{file}: is no vocab.json or list of strings; give one of those, or a text file"
            )
        lines = list(tokens)
    else:
        lines = read_lines(file)
    targets = target_kind(recipe).listed(lines, are_tokens=file.suffix.lower() == ".json")
    if not (targets and any(map(str.strip, lines))):
        raise InputError(f"{file}: lists no characters or labels; fill it in, or remove vocabulary_file")
    return targets


def warn_of_unread_targets(corpora: Sequence[ClipSet], recipe: Recipe) -> None:
    """Warn if the head is made from a sample, because a corpus's targets lie among its audio."""
    for corpus in corpora:
        if corpus.known_columns is None and not recipe.vocabulary_file:
            logger.warning(
                "%s: the model's outputs come from a sample of %d clips, and a clip that needs another will "
                "be left out; list them all in a vocabulary_file",
                corpus.name,
                len(corpus.seconds),
            )
