"""Apply a recipe's model settings: to the configuration, the missing weights and the frozen ones."""

from dataclasses import fields
from typing import Any

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.config.model_settings import ModelSettings
from klaam_pipeline.errors import InputError
from klaam_pipeline.frames import wav2vec2_frames
from klaam_pipeline.modeling import mms_adapters, pretrained
from klaam_pipeline.modeling.families import family_of, parts_of
from klaam_pipeline.modeling.features import count_adapter_frames, masks_time
from klaam_pipeline.modeling.lora import add_lora
from klaam_pipeline.modeling.mms_adapters import has_adapters, is_per_language

_ADAPTER_SIZES = ("output_hidden_size", "num_adapter_layers", "adapter_kernel_size", "adapter_stride")


def configure(config: PreTrainedConfig, settings: ModelSettings) -> None:
    """Apply the recipe's keys to `config`, and refuse those that the model cannot honour."""
    name = settings.model_name_or_path
    family = family_of(config)
    encoder = family.encoder_config(config)
    overrides = {
        field.name: getattr(settings, field.name)
        for field in fields(settings)
        if field.metadata.get("in_config") and getattr(settings, field.name) is not None
    }
    if (settings.num_hidden_layers or 0) > encoder.num_hidden_layers:
        raise InputError(
            f"{name}: has {encoder.num_hidden_layers} layers; set num_hidden_layers to that or fewer"
        )
    if mms_adapters.has_adapters(config) and settings.adapter_attn_dim not in (None, config.adapter_attn_dim):
        raise InputError(f"{name}: has adapters of width {config.adapter_attn_dim}; drop adapter_attn_dim")
    _require_possible_adapter(name, config, overrides)
    for key in family.absent_keys:
        if overrides.pop(key, None):
            raise InputError(f"{name}: is {family.description}, which has no {key}; drop that key")
    config.ctc_zero_infinity = overrides.pop("ctc_zero_infinity")
    family.configure(encoder, overrides)
    if settings.mask_time_prob or settings.mask_feature_prob:
        encoder.apply_spec_augment = True  # w2v-BERT comes with it off
    encoder.mask_feature_min_masks = 0  # WavLM reads it, and its configuration lacks it
    _require_feature_mask_fits(encoder, settings)
    if settings.add_adapter:
        _require_adapter_leaves_frames(encoder)
    config.klaam_pipeline = {"format_version": pretrained.MODEL_FORMAT_VERSION}  # the task adds its own


def _require_feature_mask_fits(encoder: PreTrainedConfig, settings: ModelSettings) -> None:
    """Refuse a SpecAugment mask of more channels than the model has."""
    masks_features = getattr(encoder, "apply_spec_augment", False) and encoder.mask_feature_prob
    if not (masks_features or settings.mask_feature_length):
        return
    if encoder.mask_feature_length > encoder.hidden_size:
        raise InputError(
            f"mask_feature_length is {encoder.mask_feature_length}, and {settings.model_name_or_path} has "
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
    elif not family_of(config).is_conformer:
        raise InputError(f"{name}: is a {config.model_type} model; add_adapter is for w2v-BERT, so drop it")
    elif overrides.get("output_hidden_size", config.output_hidden_size) % config.num_attention_heads:
        raise InputError(
            f"output_hidden_size is {overrides['output_hidden_size']}; give a multiple of "
            f"{config.num_attention_heads}, the number of attention heads of {name}"
        )


def initialize_missing_weights(model: PreTrainedModel, missing: set[str], settings: ModelSettings) -> None:
    """Initialise the mask embedding and new adapters. Refuse a checkpoint that lacks other weights."""
    name = settings.model_name_or_path
    required = sorted(
        key for key in missing if not mms_adapters.is_per_language(key) and "masked_spec_embed" not in key
    )
    if required:
        raise InputError(
            f"{name}: lacks {len(required)} of its pretrained weights, such as {required[0]}; "
            "download it again"
        )
    if settings.adapter_attn_dim and not any(".adapter_layer" in key for key, _ in model.named_modules()):
        raise InputError(f"{name}: has no place for adapters; give MMS or XLS-R, or drop adapter_attn_dim")
    if any("masked_spec_embed" in key for key in missing):
        # base-960h lacks it, and some releases of transformers leave it as uninitialised memory.
        nn.init.uniform_(model.base_model.masked_spec_embed)
    mms_adapters.initialize_new_adapters(model, missing)


def freeze(model: PreTrainedModel, settings: ModelSettings) -> None:
    """Freeze the feature encoder, the lowest layers, or all but the MMS adapters or LoRA, as asked."""
    parts = parts_of(model)
    name = settings.model_name_or_path
    if settings.freeze_layers > len(parts.layers):
        raise InputError(f"{name}: has {len(parts.layers)} layers; set freeze_layers to that or fewer")
    if settings.adapters_only and not has_adapters(model.config):
        raise InputError(f"{name}: has no adapters; add them with adapter_attn_dim, or drop adapters_only")
    adapters_only = has_adapters(model.config) and settings.trains_only_adapters

    if settings.freeze_layers:
        for module in [*parts.below_layers(), *parts.layers[: settings.freeze_layers]]:
            module.requires_grad_(False)
    if settings.freeze_feature_encoder or settings.freeze_layers or adapters_only:
        family_of(model.config).freeze_feature_encoder(model)
    # DDP would wait for the gradient of a mask embedding that is never used.
    trains_mask = masks_time(model.config) and not settings.freeze_layers
    for key, parameter in parts.base.named_parameters():
        if key == "masked_spec_embed" and not trains_mask:
            parameter.requires_grad = False
        if adapters_only and not is_per_language(key):
            parameter.requires_grad = False
    if settings.lora_rank:
        add_lora(model, settings)
