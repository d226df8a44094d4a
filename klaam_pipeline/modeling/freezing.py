"""Freezing the weights that a run does not train."""

from transformers import PreTrainedModel

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling.families import WHISPER, parts_of
from klaam_pipeline.modeling.masking import masks_time
from klaam_pipeline.modeling.mms_adapters import has_adapters, is_per_language


def freeze(model: PreTrainedModel, recipe: Recipe) -> None:
    """Freeze the feature encoder, the lowest layers or all but the MMS adapters, as the recipe asks."""
    parts = parts_of(model)
    name = recipe.model_name_or_path
    if recipe.freeze_layers > len(parts.layers):
        raise InputError(f"{name}: has {len(parts.layers)} layers; set freeze_layers to that or fewer")
    if recipe.adapters_only and not has_adapters(model.config):
        raise InputError(f"{name}: has no adapters; add them with adapter_attn_dim, or drop adapters_only")
    adapters_only = has_adapters(model.config) and recipe.adapters_only is not False

    if recipe.freeze_layers:
        for module in [*parts.below_layers(), *parts.layers[: recipe.freeze_layers]]:
            module.requires_grad_(False)
    if recipe.freeze_feature_encoder or recipe.freeze_layers or adapters_only:
        _freeze_feature_encoder(model)
    # DDP would wait for the gradient of a mask embedding that is never used.
    trains_mask = masks_time(model.config) and not recipe.freeze_layers
    for key, parameter in parts.base.named_parameters():
        if key == "masked_spec_embed" and not trains_mask:
            parameter.requires_grad = False
        if adapters_only and not is_per_language(key):
            parameter.requires_grad = False


def _freeze_feature_encoder(model: PreTrainedModel) -> None:
    parts = parts_of(model)
    if model.config.model_type == WHISPER:
        for convolution in parts.projection:
            convolution.requires_grad_(False)
    elif parts.feature_encoder:
        parts.conv_layers.requires_grad_(False)
        if hasattr(model, "freeze_feature_encoder"):
            model.freeze_feature_encoder()  # or else transformers asks for the gradient of the waveform
