"""The weights that a model has and its checkpoint lacks."""

from torch import nn
from transformers import PreTrainedModel

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling import mms_adapters


def initialize_missing_weights(model: PreTrainedModel, missing: set[str], recipe: Recipe) -> None:
    """Initialise the mask embedding and new adapters. Refuse a checkpoint that lacks other weights."""
    name = recipe.model_name_or_path
    required = sorted(
        key for key in missing if not mms_adapters.is_per_language(key) and "masked_spec_embed" not in key
    )
    if required:
        raise InputError(
            f"{name}: lacks {len(required)} of the encoder's weights, such as {required[0]}; "
            "download it again"
        )
    if recipe.adapter_attn_dim and not any(".adapter_layer" in key for key, _ in model.named_modules()):
        raise InputError(f"{name}: has no place for adapters; give MMS or XLS-R, or drop adapter_attn_dim")
    if any("masked_spec_embed" in key for key in missing):
        # base-960h lacks it, and some releases of transformers leave it as uninitialised memory.
        nn.init.uniform_(model.base_model.masked_spec_embed)
    mms_adapters.initialize_new_adapters(model, missing)
