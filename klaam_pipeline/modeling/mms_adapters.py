"""The weights that MMS has for each language: a small adapter in every layer, and a CTC head."""

from collections.abc import Collection
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from klaam_pipeline.errors import InputError, suggestion
from klaam_pipeline.modeling.model_source import has_any_file

ARABIC = "ara"


def has_adapters(config: PreTrainedConfig) -> bool:
    """Return whether the layers have MMS adapters. transformers builds them only in pre-norm layers."""
    return bool(getattr(config, "adapter_attn_dim", None) and config.do_stable_layer_norm)


def is_per_language(key: str) -> bool:
    """Return whether the weight called `key` belongs to an adapter or to the head."""
    return ".adapter_layer." in key or key.startswith("lm_head.")


def initialize_new_adapters(model: PreTrainedModel, missing: Collection[str]) -> None:
    """Initialise the adapters that the checkpoint lacks, so that they add nothing until they are trained.

    `init_adapter_layers` in transformers can leave them as they were.
    """
    for key, module in model.named_modules():
        if key.endswith(".adapter_layer") and f"{key}.linear_2.weight" in missing:
            module.norm.reset_parameters()
            module.linear_1.reset_parameters()
            nn.init.zeros_(module.linear_2.weight)
            nn.init.zeros_(module.linear_2.bias)


def select_language(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, language: str | None
) -> None:
    """Switch a checkpoint of many languages to `language`, or to Arabic."""
    if tokenizer is None or not getattr(tokenizer, "target_lang", None):
        return
    known = list(tokenizer.vocab)
    if not language and ARABIC not in known:
        return
    language = language or ARABIC
    if language not in known:
        raise InputError(f"{model.name_or_path}: has no adapter {language!r}; {suggestion(language, known)}")
    file = f"adapter.{language}.safetensors"
    if not has_any_file(model.name_or_path, [file]):
        raise InputError(f"{model.name_or_path}: has no {file}; copy or download the model again")
    try:
        model.load_adapter(language, use_safetensors=True)
    except (OSError, ValueError) as error:
        raise InputError(f"{model.name_or_path}: {file} cannot be loaded; download it again") from error
    model.target_lang = None  # or else tying the weights loads the adapter again, over the trained one
    tokenizer.set_target_lang(language)


def write_adapter(folder: Path, language: str) -> None:
    """Write the file that `load_adapter` reads, beside the saved model in `folder`."""
    tensors: dict[str, Tensor] = {}
    for shard in folder.glob("model*.safetensors"):
        with safe_open(shard, "pt") as file:
            for key in filter(is_per_language, file.keys()):
                tensors[key] = file.get_tensor(key)
    save_file(tensors, folder / f"adapter.{language}.safetensors", metadata={"format": "pt"})
