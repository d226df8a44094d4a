"""The weights that a run leaves as they are."""

from transformers import PreTrainedModel

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling.encoder_parts import parts_of
from klaam_pipeline.modeling.masking import masks_time
from klaam_pipeline.modeling.mms_adapters import has_adapters, is_per_language


def freeze(model: PreTrainedModel, recipe: Recipe) -> None:
    anatomy, name = parts_of(model), recipe.model_name_or_path
    if recipe.freeze_layers > len(anatomy.layers):
        raise InputError(f"{name}: has {len(anatomy.layers)} layers; set freeze_layers to that or fewer")
    if recipe.adapters_only and not has_adapters(model.config):
        raise InputError(f"{name}: has no adapters; add them with adapter_attn_dim, or drop adapters_only")
    adapters_only = has_adapters(model.config) and recipe.adapters_only is not False

    frozen = (
        [*anatomy.below_layers(), *anatomy.layers[: recipe.freeze_layers]] if recipe.freeze_layers else []
    )
    if anatomy.feature_encoder and (recipe.freeze_feature_encoder or frozen or adapters_only):
        frozen.append(anatomy.conv_layers)
        if hasattr(model, "freeze_feature_encoder"):
            model.freeze_feature_encoder()  # or else transformers asks for the gradient of the waveform
    for module in frozen:
        module.requires_grad_(False)
    # DDP would wait for the gradient of a mask embedding that is never used.
    trains_mask = masks_time(model.config) and not recipe.freeze_layers
    for key, parameter in anatomy.base.named_parameters():
        if (key == "masked_spec_embed" and not trains_mask) or (adapters_only and not is_per_language(key)):
            parameter.requires_grad = False
