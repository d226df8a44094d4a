"""Reading a CTC checkpoint, from a folder or from the Hub."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import transformers
from safetensors import SafetensorError
from transformers import (
    AutoFeatureExtractor,
    AutoModelForCTC,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    SeamlessM4TFeatureExtractor,
    SequenceFeatureExtractor,
    Wav2Vec2FeatureExtractor,
)

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.errors import InputError

logger = logging.getLogger(__name__)

W2V_BERT = "wav2vec2-bert"
TRAINABLE = ("wav2vec2", "hubert", "wavlm", W2V_BERT)


def load_config(name: str) -> PreTrainedConfig:
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    config.vocab_size = getattr(config, "vocab_size", None) or 32  # a placeholder where there is no head
    return config


def load_model(name: str, config: PreTrainedConfig) -> tuple[PreTrainedModel, set[str]]:
    """The model, and the names of the weights that the checkpoint lacks."""
    with _loading(name):
        # Without a dtype, a half-precision checkpoint would run in half precision.
        model, report = AutoModelForCTC.from_pretrained(
            name, config=config, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
        )
    return model, set(report["missing_keys"])


def load_tokenizer(name: str) -> PreTrainedTokenizerBase | None:
    try:
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, TypeError):
        return None


def load_feature_extractor(name: str, config: PreTrainedConfig) -> SequenceFeatureExtractor:
    try:
        extractor = AutoFeatureExtractor.from_pretrained(name, trust_remote_code=False)
    except ImportError as error:
        raise InputError(f"{name}: needs another package: {' '.join(str(error).split())[:200]}") from error
    except (OSError, ValueError):
        logger.warning("%s: has no preprocessor configuration; using the usual one for its kind", name)
        extractor = (
            SeamlessM4TFeatureExtractor if config.model_type == W2V_BERT else Wav2Vec2FeatureExtractor
        )()
    if extractor.sampling_rate != SAMPLE_RATE:
        raise InputError(
            f"{name}: expects {extractor.sampling_rate} Hz audio; give a model for {SAMPLE_RATE} Hz"
        )
    return extractor


@contextmanager
def _loading(name: str) -> Iterator[None]:
    """Hides the table of unused and missing weights, since callers check those that matter."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"{name}: cannot be loaded ({cause}); give a model's folder or its id on the Hub"
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
