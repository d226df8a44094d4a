"""Describing a checkpoint from its small files, without importing torch or fetching its weights."""

import json
import logging
import string
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.config.defaults import KNOWN_MODELS, WHISPER_SECONDS, Head, ModelFacts
from klaam_pipeline.config.model_settings import ModelSettings
from klaam_pipeline.errors import InputError
from klaam_pipeline.frames import Counts, DecoderWindow, convolved_frames, w2v_bert_frames, wav2vec2_frames
from klaam_pipeline.modeling.model_source import expand_home, explain_hub_error, has_any_file, require_model
from klaam_pipeline.run_layout import MODEL_CONFIG_NAME
from klaam_pipeline.text.buckwalter import has_arabic_letters, to_arabic

logger = logging.getLogger(__name__)

_VOCABULARY_NAME = "vocab.json"
_BUCKWALTER_SIGNS = frozenset("$*<>}&")  # letters in Buckwalter, and punctuation elsewhere
_MIN_BUCKWALTER_SIGNS = 5
_BYTES_PER_TOKEN = 4  # Whisper's, in Arabic and in English


def describe_model(name: str, script: str = "auto") -> ModelFacts:
    """Return the facts of the model in the folder `name`, or with that id on the Hub.

    Args:
        script: How its vocabulary writes Arabic: native, buckwalter, or auto to detect it.
    """
    if name in KNOWN_MODELS and not Path(name).exists():
        return KNOWN_MODELS[name]
    require_model(name)
    config = _read_json(name, MODEL_CONFIG_NAME)
    if config.get("model_type") == "whisper":
        return _describe_whisper(config)
    encoder = config.get("audio_config") or config  # omniASR's is nested
    has_mms_adapters = bool(config.get("adapter_attn_dim") and config.get("do_stable_layer_norm"))
    head: Head
    if config.get("model_type") == "omniasr_ctc":
        head = "arabic"
    elif any(architecture.endswith("ForCTC") for architecture in config.get("architectures") or ()):
        head = _script_of_head(_read_json(name, _VOCABULARY_NAME), script)
    else:
        head = "none"
    return ModelFacts(
        is_w2v_bert=config.get("model_type") == "wav2vec2-bert",
        layers=encoder.get("num_hidden_layers", ModelFacts.layers),
        width=encoder.get("hidden_size", ModelFacts.width),
        attention_heads=encoder.get("num_attention_heads", ModelFacts.attention_heads),
        head=head,
        has_adapter=bool(config.get("add_adapter")),
        adapter_kernel_size=config.get("adapter_kernel_size", ModelFacts.adapter_kernel_size),
        adapter_stride=config.get("adapter_stride", ModelFacts.adapter_stride),
        has_mms_adapters=has_mms_adapters,
    )


def _describe_whisper(config: dict[str, Any]) -> ModelFacts:
    return ModelFacts(
        layers=config.get("encoder_layers", ModelFacts.layers),
        width=config.get("d_model", ModelFacts.width),
        decoder_layers=config.get("decoder_layers", ModelFacts.layers),
        decoder_positions=config.get("max_target_positions", ModelFacts.decoder_positions),
    )


def assume_window(model: ModelFacts) -> DecoderWindow | None:
    """Return Whisper's window for a plan, which estimates a text's tokens without the tokenizer."""
    if not model.is_whisper:
        return None
    return DecoderWindow(
        seconds=WHISPER_SECONDS,
        samples=WHISPER_SECONDS * SAMPLE_RATE,
        positions=model.decoder_positions,
        count_tokens=_estimate_tokens,
    )


def _estimate_tokens(text: str) -> int:
    return len(text.encode()) // _BYTES_PER_TOKEN + 1


def assume_model(settings: ModelSettings) -> ModelFacts:
    """Return the facts of a recipe's model. A plan can be made without the model, as for XLS-R."""
    try:
        return describe_model(settings.model_name_or_path, settings.checkpoint_script)
    except InputError as error:
        logger.warning("%s. This plan assumes a wav2vec2 of XLS-R's size, with no CTC head", error)
        return ModelFacts()


def frame_counter(settings: ModelSettings, model: ModelFacts) -> Callable[[Counts], Counts]:
    """Return what turns samples into frames for a model of the usual frame rate, without loading it."""
    if model.is_whisper:
        return lambda samples: np.full_like(samples, wav2vec2_frames(WHISPER_SECONDS * SAMPLE_RATE))
    if not model.is_w2v_bert:
        return wav2vec2_frames
    layers = (settings.num_adapter_layers or 1) if settings.add_adapter or model.has_adapter else 0
    kernel = settings.adapter_kernel_size or model.adapter_kernel_size
    stride = settings.adapter_stride or model.adapter_stride

    def count_frames(samples: Counts) -> Counts:
        return convolved_frames(w2v_bert_frames(samples), [kernel] * layers, [stride] * layers, stride // 2)

    return count_frames


def is_buckwalter_vocabulary(tokens: Collection[str]) -> bool:
    """Return whether the tokens write Arabic in Buckwalter transliteration.

    Such a vocabulary has Latin letters of both cases. It also either lacks the letters that Buckwalter does
    not use, or has most of the signs that Buckwalter uses as letters.
    """
    if has_arabic_letters(tokens):
        return False
    letters = {token for token in tokens if len(token) == 1 and token in string.ascii_letters}
    has_both_cases = any(map(str.isupper, letters)) and any(map(str.islower, letters))
    has_only_buckwalter_letters = all(to_arabic(letter) != letter for letter in letters)
    has_signs = len(_BUCKWALTER_SIGNS.intersection(tokens)) >= _MIN_BUCKWALTER_SIGNS
    return has_both_cases and (has_only_buckwalter_letters or has_signs)


def _script_of_head(vocabulary: dict[str, Any], script: str) -> Head:
    if not vocabulary:
        return "none"
    tokens = vocabulary["ara"] if isinstance(vocabulary.get("ara"), dict) else vocabulary  # as in MMS
    is_buckwalter = script == "buckwalter" or (script == "auto" and is_buckwalter_vocabulary(tokens))
    return "arabic" if is_buckwalter or has_arabic_letters(tokens) else "other script"


def _read_json(name: str, file_name: str) -> dict[str, Any]:
    """Return one of a model's files, or nothing if it has no such file."""
    if not has_any_file(name, [file_name]):
        return {}
    folder = Path(expand_home(name))
    try:
        file = folder / file_name if folder.is_dir() else Path(hf_hub_download(name, file_name))
        return dict(json.loads(file.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        unreadable = InputError(f"{name}: cannot be loaded ({file_name}: {cause}); download or copy it again")
        raise explain_hub_error(name, error) or unreadable from error
