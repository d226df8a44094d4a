"""Applying a recipe's settings to a checkpoint's configuration."""

from dataclasses import fields
from typing import Any

from transformers import PreTrainedConfig

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.config.options import DEFAULT_LABEL_COLUMN
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.errors import InputError
from klaam_pipeline.frames import wav2vec2_frames
from klaam_pipeline.modeling import mms_adapters, pretrained
from klaam_pipeline.modeling.families import (
    CLASSIFIERS,
    OMNIASR,
    TRAINABLE,
    W2V_BERT,
    WHISPER,
    encoder_config,
)
from klaam_pipeline.modeling.features import count_adapter_frames

_ADAPTER_SIZES = ("output_hidden_size", "num_adapter_layers", "adapter_kernel_size", "adapter_stride")
_NOT_IN_OMNIASR_OR_WHISPER = ("feat_proj_dropout", "final_dropout", "adapter_attn_dim")
_WHISPER_KEYS = {"layerdrop": "encoder_layerdrop", "hidden_dropout": "dropout"}
# omniASR comes without SpecAugment. These are wav2vec2's mask lengths.
_OMNIASR_MASKING = {
    "mask_time_prob": 0.0,
    "mask_time_length": 10,
    "mask_feature_prob": 0.0,
    "mask_feature_length": 10,
}


def configure(config: PreTrainedConfig, recipe: Recipe) -> None:
    """Apply the recipe's keys to `config`, and refuse those that the model cannot honour."""
    name = recipe.model_name_or_path
    encoder = encoder_config(config)
    if config.model_type not in (CLASSIFIERS if recipe.classifies else TRAINABLE):
        families = f"{pretrained.FAMILIES}. Whisper trains only as a classifier, since recognition needs CTC"
        raise InputError(f"{name}: is a {config.model_type} model; give {families}")
    overrides = {
        field.name: getattr(recipe, field.name)
        for field in fields(recipe)
        if field.metadata.get("in_config") and getattr(recipe, field.name) is not None
    }
    if (recipe.num_hidden_layers or 0) > encoder.num_hidden_layers:
        raise InputError(
            f"{name}: has {encoder.num_hidden_layers} layers; set num_hidden_layers to that or fewer"
        )
    if mms_adapters.has_adapters(config) and recipe.adapter_attn_dim not in (None, config.adapter_attn_dim):
        raise InputError(f"{name}: has adapters of width {config.adapter_attn_dim}; drop adapter_attn_dim")
    _require_possible_adapter(name, config, overrides)
    if config.model_type == OMNIASR:
        _drop_absent_keys(overrides, f"{name}: is an omniASR model")
        encoder.update({key: getattr(encoder, key, default) for key, default in _OMNIASR_MASKING.items()})
    if config.model_type == WHISPER:
        _drop_absent_keys(overrides, f"{name}: is a Whisper model")
        overrides.setdefault("layerdrop", config.encoder_layerdrop)
        overrides |= {
            whisper_key: overrides[key] for key, whisper_key in _WHISPER_KEYS.items() if key in overrides
        }

    config.ctc_zero_infinity = overrides.pop("ctc_zero_infinity")
    encoder.update(overrides)
    if recipe.mask_time_prob or recipe.mask_feature_prob:
        encoder.apply_spec_augment = True  # w2v-BERT comes with it off
    encoder.mask_feature_min_masks = 0  # WavLM reads it, and its configuration lacks it
    _require_feature_mask_fits(encoder, recipe)
    if recipe.add_adapter:
        _require_adapter_leaves_frames(encoder)
    config.klaam_pipeline = _label_settings(recipe) if recipe.classifies else _text_settings(recipe)


def _drop_absent_keys(overrides: dict[str, Any], model_is: str) -> None:
    for key in _NOT_IN_OMNIASR_OR_WHISPER:
        if overrides.pop(key, None):
            raise InputError(f"{model_is}, which has no {key}; drop that key")


def _label_settings(recipe: Recipe) -> dict[str, Any]:
    """Return what a saved classifier records, so that it is scored as it was in training."""
    return {
        "format_version": pretrained.MODEL_FORMAT_VERSION,
        "label_column": recipe.label_column or DEFAULT_LABEL_COLUMN,
        "window_seconds": recipe.window_seconds,
    }


def _text_settings(recipe: Recipe) -> dict[str, Any]:
    """Return what a saved model records, so that it is scored on text as it was trained on."""
    settings: dict[str, Any] = {
        "format_version": pretrained.MODEL_FORMAT_VERSION,
        "normalization": recipe.normalization,
    }
    if recipe.chars_to_ignore:
        settings["chars_to_ignore"] = "".join(recipe.chars_to_ignore)
    if recipe.replacements:
        settings["replacements"] = recipe.replacements
    return settings


def _require_feature_mask_fits(encoder: PreTrainedConfig, recipe: Recipe) -> None:
    """Refuse a SpecAugment mask of more channels than the model has."""
    masks_features = getattr(encoder, "apply_spec_augment", False) and encoder.mask_feature_prob
    if not (masks_features or recipe.mask_feature_length):
        return
    if encoder.mask_feature_length > encoder.hidden_size:
        raise InputError(
            f"mask_feature_length is {encoder.mask_feature_length}, and {recipe.model_name_or_path} has "
            f"{encoder.hidden_size} channels; set mask_feature_length to that or fewer"
        )


def _require_adapter_leaves_frames(encoder: PreTrainedConfig) -> None:
    """Refuse an adapter whose convolutions cannot run on a clip of one second."""
    encoder_frames = wav2vec2_frames(SAMPLE_RATE)  # w2v-BERT has as many
    if count_adapter_frames(encoder, encoder_frames) == 0:
        raise InputError(
            f"adapter_kernel_size is {encoder.adapter_kernel_size}, and with adapter_stride "
            f"{encoder.adapter_stride} and num_adapter_layers {encoder.num_adapter_layers} the adapter "
            f"leaves none of the {encoder_frames} frames of a 1 s clip; give a smaller kernel or fewer layers"
        )


def _require_possible_adapter(name: str, config: PreTrainedConfig, overrides: dict[str, Any]) -> None:
    """Check the keys of the convolutional adapter, which follows the top layer."""
    adapter_keys = [key for key in ("add_adapter", *_ADAPTER_SIZES) if key in overrides]
    if getattr(config, "add_adapter", False):
        for key in adapter_keys:
            if overrides[key] != getattr(config, key):
                raise InputError(
                    f"{name}: has a trained adapter, whose {key} is {getattr(config, key)}; drop {key}"
                )
    elif not overrides.get("add_adapter"):
        for key in _ADAPTER_SIZES:
            if key in overrides:
                raise InputError(f"{key} sizes an adapter, and {name} has none; set add_adapter too")
    elif config.model_type != W2V_BERT:
        raise InputError(f"{name}: is a {config.model_type} model; add_adapter is for w2v-BERT, so drop it")
    elif overrides.get("output_hidden_size", config.output_hidden_size) % config.num_attention_heads:
        raise InputError(
            f"output_hidden_size is {overrides['output_hidden_size']}; give a multiple of "
            f"{config.num_attention_heads}, the number of attention heads of {name}"
        )
