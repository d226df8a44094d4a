"""Find the language model that decoding uses: the one that is asked for, or else the model's own."""

import logging
from pathlib import Path

from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.inference import beam_search
from klaam_pipeline.inference.lm_weights import locate_file
from klaam_pipeline.modeling import pretrained
from klaam_pipeline.run_layout import LM_NAME, OWN_LM_KEY

logger = logging.getLogger(__name__)


def has_own_lm(model: str) -> bool:
    """Return whether a model's configuration says that it comes with a language model.

    A file alone does not count: it may be left from other weights.
    """
    return bool(getattr(pretrained.load_config(model), "klaam_pipeline", {}).get(OWN_LM_KEY))


def choose_lm(model: str, options: DecodingOptions) -> Path | None:
    """Return the ARPA file to decode with, or None for greedy decoding."""
    if options.lm is not None:
        return Path(options.lm) if options.lm else None
    if not has_own_lm(model):
        return None
    if reason := beam_search.missing_decoder():
        logger.warning("%s: is decoded greedily, without its language model, since %s", model, reason)
        return None
    file = locate_file(model, LM_NAME)
    if file is None:
        logger.warning(
            "%s: lacks its language model, %s, so it is decoded greedily; --no_lm says that this is meant",
            model,
            LM_NAME,
        )
    return file
