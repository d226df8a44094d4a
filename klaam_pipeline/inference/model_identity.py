"""Tell whether a stored transcript came from the same model as the one at hand."""

from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.errors import InputError
from klaam_pipeline.inference.lm_weights import locate_file
from klaam_pipeline.inference.own_lm import choose_lm
from klaam_pipeline.modeling import pretrained
from klaam_pipeline.run_layout import LM_WEIGHTS_NAME, MODEL_CONFIG_NAME, MODEL_FILES
from klaam_pipeline.storage.fingerprints import digest_file, digest_value
from klaam_pipeline.storage.outputs import existing

# Other people's models may have these too.
_OTHER_FILES = (
    "pytorch_model*.bin",
    "adapter.*.bin",
    "generation_config.json",
    "merges.txt",
    "normalizer.json",
)


def identify_model(name: str) -> str:
    """Return a hash of a folder's weights, vocabulary and settings, or a Hub model's commit."""
    pretrained.load_config(name)  # this refuses a mistyped name, and finds the commit
    folder = Path(name).expanduser()
    if not folder.is_dir():
        return Path(str(try_to_load_from_cache(name, MODEL_CONFIG_NAME))).parent.name
    files = filter(Path.is_file, existing(folder, (*MODEL_FILES, *_OTHER_FILES)))
    return digest_value({file.name: digest_file(file) for file in files})[:16]


def language_model_files(name: str, options: DecodingOptions) -> list[Path]:
    """Return the language model that decoding will use, if any, and then any weights tuned for one."""
    if options.lm and not Path(options.lm).is_file():
        raise InputError(f"{options.lm}: file not found; give an ARPA language model")
    lm = choose_lm(name, options)
    return list(filter(None, [lm, locate_file(name, LM_WEIGHTS_NAME)])) if lm else []
