"""Reading a checkpoint, from a folder or from the Hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from accelerate.utils import patch_environment
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import (
    AutoFeatureExtractor,
    AutoModelForCTC,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    SequenceFeatureExtractor,
)

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling.families import FAMILIES, family_of
from klaam_pipeline.modeling.model_source import expand_home, explain_hub_error, has_any_file, require_model
from klaam_pipeline.run_layout import MODEL_CONFIG_NAME
from klaam_pipeline.storage.records import require_readable_version

logger = logging.getLogger(__name__)

MODEL_FORMAT_VERSION = 1  # of the settings under `klaam_pipeline` in a saved model's configuration
LORA_BASE_KEY = "lora_base"  # under `klaam_pipeline` too, until a checkpoint's LoRA is merged
_VOCABULARY_FILES = ("vocab.json", "tokenizer.json")
_TOKENIZER_CONFIG_FILES = ("tokenizer_config.json",)
_TOKENIZER_EXTRAS = ("special_tokens_map.json", "added_tokens.json", "merges.txt", "normalizer.json")
_EXTRACTOR_FILES = ("preprocessor_config.json", "processor_config.json")


def load_config(name: str) -> PreTrainedConfig:
    """Return the configuration of the model in the folder `name`, or with that id on the Hub."""
    require_model(name)
    with _loading(name):
        if not all(model_type in transformers.CONFIG_MAPPING for model_type in FAMILIES):
            _require_installed_family(name)
        config = transformers.AutoConfig.from_pretrained(expand_home(name), trust_remote_code=False)
    recorded = getattr(config, "klaam_pipeline", {})
    version = recorded.get("format_version", MODEL_FORMAT_VERSION)
    require_readable_version(f"{name}/{MODEL_CONFIG_NAME}", version, MODEL_FORMAT_VERSION)
    if LORA_BASE_KEY in recorded:
        raise InputError(
            f"{name}: is a LoRA checkpoint, which holds only the trained weights; let its run finish, and "
            "give the run's folder"
        )
    config.vocab_size = getattr(config, "vocab_size", None) or 32  # a placeholder where there is no head
    vars(config).pop("gradient_checkpointing", None)  # old checkpoints have it, and it would slow training
    return config


def describes_classifier(config: PreTrainedConfig) -> bool:
    """Return whether a checkpoint was saved with a head that labels a whole clip."""
    endings = ("ForSequenceClassification", "ForAudioClassification")
    return any(architecture.endswith(endings) for architecture in config.architectures or ())


def load_model(
    name: str, config: PreTrainedConfig, auto_class: Any = AutoModelForCTC, *, resizes_head: bool = False
) -> tuple[PreTrainedModel, set[str]]:
    """Return the model, and the names of the weights that the checkpoint lacks."""
    # Where a model has only pytorch_model.bin, as XLS-R does, each rank would fetch a converted copy too.
    with _loading(name), patch_environment(DISABLE_SAFETENSORS_CONVERSION="1"):
        model, report = auto_class.from_pretrained(
            expand_home(name),
            config=config,
            dtype=torch.float32,  # or else a half-precision checkpoint would run in half precision
            ignore_mismatched_sizes=resizes_head,
            output_loading_info=True,
            trust_remote_code=False,
            use_kernels=False,  # on a GPU, transformers would fetch code from the Hub and run it
        )
    resized = {key for key, *_ in report["mismatched_keys"]}
    return model, resized.union(report["missing_keys"])


def load_tokenizer(name: str) -> PreTrainedTokenizerBase | None:
    """Return the model's tokenizer, or None if it has none, as an encoder that is only pretrained.

    A tokenizer that is damaged or cannot be downloaded raises InputError, or its head would be thrown away.
    """
    has_vocabulary = has_any_file(name, _VOCABULARY_FILES, _TOKENIZER_EXTRAS)
    has_config = has_any_file(name, _TOKENIZER_CONFIG_FILES)
    if not (has_vocabulary or has_config):
        return None
    with _loading_part(name, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(expand_home(name), trust_remote_code=False)
        if not set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens) - {"|"}:
            raise ValueError("its vocabulary is empty")
    return tokenizer


def load_feature_extractor(name: str, config: PreTrainedConfig) -> SequenceFeatureExtractor:
    """Return the model's feature extractor, or the default one of its family if it has none."""
    if has_any_file(name, _EXTRACTOR_FILES):
        with _loading_part(name, "preprocessor configuration"):
            extractor = AutoFeatureExtractor.from_pretrained(expand_home(name), trust_remote_code=False)
    else:
        logger.warning("%s: has no preprocessor configuration; using the default for its family", name)
        extractor = getattr(transformers, family_of(config).extractor_class)()
    if extractor.sampling_rate != SAMPLE_RATE:
        raise InputError(
            f"{name}: expects {extractor.sampling_rate} Hz audio; give a model for {SAMPLE_RATE} Hz"
        )
    return extractor


def _require_installed_family(name: str) -> None:
    """Explain that a model of one of our families needs a newer transformers. Any other model passes."""
    model_type = PreTrainedConfig.get_config_dict(expand_home(name))[0].get("model_type")
    if model_type in FAMILIES and model_type not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{name}: is {FAMILIES[model_type].description}, and transformers {transformers.__version__} is "
            "too old for it; run pip install --upgrade transformers"
        )


@contextmanager
def _loading_part(name: str, part: str) -> Iterator[None]:
    """Turn a failure to read files that the model has into one InputError."""
    try:
        yield
    except ImportError as error:
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{name}: needs another package: {cause}") from error
    except Exception as error:  # a file of the wrong shape can raise anything
        if hub_error := explain_hub_error(name, error):
            raise hub_error from error
        cause = str(error).partition("\n")[0][:200]
        raise InputError(
            f"{name}: its {part} is damaged or incomplete ({cause}); copy or download the model again"
        ) from error


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Turn a failure to load into one InputError.

    The table of unused and missing weights is hidden, since callers check those that matter.
    """
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError, StrictDataclassError) as error:
        if hub_error := explain_hub_error(name, error):
            raise hub_error from error
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{name}: cannot be loaded ({cause}); give a model's folder or its id on the Hub"
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
