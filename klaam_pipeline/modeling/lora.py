"""LoRA, through peft: a low-rank update is trained beside each frozen matrix, and merged at the end.

The model stays transformers' own class, so its forward paths and Trainer need not know of peft.
"""

import xxhash
from torch import nn
from transformers import PreTrainedModel

from klaam_pipeline.config.model_settings import ModelSettings
from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling.families import family_of, parts_of
from klaam_pipeline.modeling.mms_adapters import is_per_language
from klaam_pipeline.modeling.pretrained import LORA_BASE_KEY

_SCALE = 2  # lora_alpha over the rank


def add_lora(model: PreTrainedModel, settings: ModelSettings) -> None:
    """Give LoRA to the layers that would be trained, and freeze the pretrained weights.

    A head and any adapter are still trained whole. Only the trained weights are saved until `merge_lora`.
    """
    from peft import LoraConfig, inject_adapter_in_model  # it takes a second to import

    assert settings.lora_rank, "the caller has checked it"
    family = family_of(model.config)
    matrices = {
        module
        for layer in family.transformer_layers(model)
        for name, module in layer.named_modules()
        if isinstance(module, nn.Linear) and module.weight.requires_grad and family.takes_lora(name)
    }
    names = [
        name for name, module in model.named_modules() if module in matrices and not is_per_language(name)
    ]
    if not names:
        raise InputError(
            f"{settings.model_name_or_path}: all its layers are frozen, so lora_rank has nothing to train; "
            "lower freeze_layers, or drop adapters_only"
        )
    trained_whole = [parameter for parameter in _task_parameters(model) if parameter.requires_grad]
    config = LoraConfig(r=settings.lora_rank, lora_alpha=_SCALE * settings.lora_rank, target_modules=names)
    inject_adapter_in_model(config, model)  # it freezes all else
    for parameter in trained_whole:
        parameter.requires_grad = True

    parameters = model.named_parameters(remove_duplicate=False)
    frozen = {name: parameter for name, parameter in parameters if not parameter.requires_grad}
    digest = xxhash.xxh3_64()
    for name, parameter in frozen.items():
        if "masked_spec_embed" not in name:  # it may have been drawn at random
            digest.update(parameter.detach().contiguous().numpy().data)
    model.config.klaam_pipeline[LORA_BASE_KEY] = digest.hexdigest()
    model._keys_to_ignore_on_save = set(frozen)


def merge_lora(model: PreTrainedModel) -> None:
    """Add each update to its matrix, which leaves a plain transformers model."""
    from peft.tuners.lora import LoraLayer

    for name, module in list(model.named_modules()):
        if isinstance(module, LoraLayer):
            module.merge()
            model.set_submodule(name, module.get_base_layer())
    del model.peft_config
    del model.config.klaam_pipeline[LORA_BASE_KEY]
    model._keys_to_ignore_on_save = set()


def lora_base(model: PreTrainedModel) -> str | None:
    """Return a hash of the weights that the model's checkpoints leave out, if it has LoRA."""
    return model.config.klaam_pipeline.get(LORA_BASE_KEY)


def _task_parameters(model: PreTrainedModel) -> list[nn.Parameter]:
    """Return the parameters that belong to the task, and not to the pretrained layers."""
    if family_of(model.config).has_decoder(model):
        return []  # its head is its embeddings
    in_encoder = {parameter: name for name, parameter in parts_of(model).base.named_parameters()}
    return [
        parameter
        for parameter in model.parameters()
        if parameter not in in_encoder
        or any(word in in_encoder[parameter] for word in ("adapter", "masked_"))
    ]
