"""The weights that a run leaves as they are."""

from transformers import PreTrainedModel

from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling.adapters import has_adapters, is_per_language
from klaam_pipeline.recipe.settings import Recipe


def freeze(model: PreTrainedModel, recipe: Recipe) -> None:
    config, base, name = model.config, model.base_model, recipe.model_name_or_path
    if recipe.freeze_layers > config.num_hidden_layers:
        raise InputError(f"{name}: has {config.num_hidden_layers} layers; set freeze_layers to that or fewer")
    if recipe.adapters_only and not has_adapters(config):
        raise InputError(f"{name}: has no adapters; add them with adapter_attn_dim, or drop adapters_only")
    adapters_only = has_adapters(config) and recipe.adapters_only is not False

    frozen = [f"encoder.layers.{number}." for number in range(recipe.freeze_layers)]
    if recipe.freeze_layers:
        frozen += ["feature_projection.", "masked_spec_embed", "encoder.pos_conv_embed.", "encoder.embed_pos"]
        if not getattr(config, "do_stable_layer_norm", False):
            frozen.append("encoder.layer_norm.")  # it comes before the layers here
    if not masks_time(model):
        frozen.append("masked_spec_embed")  # DDP would wait for its gradient
    for key, parameter in base.named_parameters():
        if key.startswith(tuple(frozen)) or (adapters_only and not is_per_language(key)):
            parameter.requires_grad = False
    front_end_stays = recipe.freeze_feature_encoder or recipe.freeze_layers or adapters_only
    if front_end_stays and hasattr(model, "freeze_feature_encoder"):
        model.freeze_feature_encoder()


def masks_time(model: PreTrainedModel) -> bool:
    return bool(model.config.apply_spec_augment and model.config.mask_time_prob)
