"""What kind of model a name stands for, and which files it decodes with. An export needs no torch here."""

import logging
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.errors import InputError
from klaam_pipeline.inference import beam_search
from klaam_pipeline.inference.exported_model import ExportRecord
from klaam_pipeline.inference.hotwords import read_hotwords
from klaam_pipeline.inference.lm_weights import locate_file
from klaam_pipeline.run_layout import (
    EXPORT_NAME,
    LM_NAME,
    LM_WEIGHTS_NAME,
    MODEL_CONFIG_NAME,
    MODEL_FILES,
    OWN_LM_KEY,
    is_export,
)
from klaam_pipeline.storage.fingerprints import digest_file, digest_value
from klaam_pipeline.storage.outputs import existing

logger = logging.getLogger(__name__)


# Other people's models may have these too.
_OTHER_FILES = (
    "pytorch_model*.bin",
    "adapter.*.bin",
    "generation_config.json",
    "merges.txt",
    "normalizer.json",
)


def is_classifier(model: str) -> bool:
    if is_export(model):
        return False
    from klaam_pipeline.modeling import pretrained

    return pretrained.describes_classifier(pretrained.load_config(model))


def generates_text(model: str) -> bool:
    """Return whether a model transcribes with a decoder, as Whisper does."""
    if is_export(model) or is_classifier(model):
        return False
    from klaam_pipeline.modeling import families, pretrained

    return families.family_of(pretrained.load_config(model)).generates_text


def _read_recorded(model: str) -> dict[str, Any]:
    """Return the settings that training stored with a model."""
    if is_export(model):
        return ExportRecord.read(model).recorded
    from klaam_pipeline.modeling import pretrained

    return getattr(pretrained.load_config(model), "klaam_pipeline", {})


def has_own_lm(model: str) -> bool:
    """Return whether a model's configuration says that it comes with a language model.

    A file alone does not count: it may be left from other weights.
    """
    return bool(_read_recorded(model).get(OWN_LM_KEY))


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


def identify_model(name: str) -> str:
    """Return a hash of a folder's weights, vocabulary and settings, or a Hub model's commit."""
    _read_recorded(name)  # this refuses a mistyped name, and finds the commit
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return Path(str(try_to_load_from_cache(name, MODEL_CONFIG_NAME))).parent.name
    files = filter(Path.is_file, existing(folder, (*MODEL_FILES, *_OTHER_FILES, EXPORT_NAME)))
    return digest_value({file.name: digest_file(file) for file in files})[:16]


def identify_hotwords(options: DecodingOptions) -> str | None:
    """Return a hash of the names that are favoured, if any are."""
    return digest_value([*read_hotwords(options.hotwords).values()])[:16] if options.hotwords else None


def language_model_files(name: str, options: DecodingOptions) -> list[Path]:
    """Return the language model that decoding will use, if any, and then any weights tuned for one."""
    if options.lm and not Path(options.lm).is_file():
        raise InputError(f"{options.lm}: file not found; give an ARPA language model")
    lm = choose_lm(name, options)
    return list(filter(None, [lm, locate_file(name, LM_WEIGHTS_NAME)])) if lm else []
