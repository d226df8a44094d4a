"""Making a pretrained encoder ready for fine-tuning."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, fields

from torch import nn
from transformers import (
    PreTrainedConfig,
    PreTrainedModel,
    ProcessorMixin,
    SequenceFeatureExtractor,
    Wav2Vec2BertProcessor,
    Wav2Vec2Processor,
)

from klaam_pipeline.errors import InputError, require_choice
from klaam_pipeline.modeling import adapters, loading
from klaam_pipeline.modeling.forward import use_own_forward
from klaam_pipeline.modeling.freezing import freeze
from klaam_pipeline.modeling.head import copy_rows
from klaam_pipeline.modeling.vocabulary import BLANK, make_tokenizer, read_rows
from klaam_pipeline.recipe.settings import Recipe
from klaam_pipeline.text.buckwalter import has_arabic_letters

logger = logging.getLogger(__name__)

MODEL_FORMAT_VERSION = 1


@dataclass(frozen=True)
class Checkpoint:
    model: PreTrainedModel
    head_rows: dict[str, int]  # the row of each token in the model's head; empty where it has no trained one
    feature_extractor: SequenceFeatureExtractor


def load_checkpoint(recipe: Recipe) -> Checkpoint:
    require_choice("init_head", recipe.init_head, ("checkpoint", "random"))
    require_choice("checkpoint_script", recipe.checkpoint_script, ("auto", "buckwalter", "native"))
    name = recipe.model_name_or_path
    model, missing = loading.load_model(name, _config(recipe))
    _start_missing_weights(model, missing, recipe)
    head_rows = {}
    if "lm_head.weight" not in missing:
        tokenizer = loading.load_tokenizer(name)
        adapters.select_language(model, tokenizer, recipe.target_lang)
        if tokenizer is None:
            logger.warning("%s: has a CTC head, but no tokenizer that says what its rows are", name)
        elif recipe.init_head == "checkpoint":
            rows = read_rows(tokenizer, model.config.pad_token_id, recipe.checkpoint_script)
            head_rows = {token: row for token, row in rows.items() if row < model.lm_head.out_features}

    if getattr(model.base_model, "adapter", None):
        model.base_model.adapter.layerdrop = 0  # skipping a strided layer would change the frame rate
    freeze(model, recipe)
    use_own_forward(model)
    extractor = loading.load_feature_extractor(name, model.config)
    # The model is trained with a mask, so whoever loads it should pass one too.
    extractor.return_attention_mask = True
    return Checkpoint(model, head_rows, extractor)


def fit_to_vocabulary(checkpoint: Checkpoint, vocabulary: Mapping[str, int]) -> ProcessorMixin:
    """Give the model a head for `vocabulary`, and return the processor that goes with it."""
    model, old_rows = checkpoint.model, checkpoint.head_rows
    # Always a new layer: transformers keeps the old head whenever the sizes happen to match.
    head = nn.Linear(model.lm_head.in_features, len(vocabulary))
    nn.init.normal_(head.weight, std=model.config.initializer_range)
    nn.init.zeros_(head.bias)
    copy_rows(head, vocabulary, model.lm_head, old_rows)
    model.lm_head = head
    model.config.update(
        {
            "vocab_size": len(vocabulary),
            "pad_token_id": vocabulary[BLANK],
            "bos_token_id": None,
            "eos_token_id": None,
        }
    )
    if has_arabic_letters(old_rows):
        added = " ".join(token for token in vocabulary if token not in old_rows) or "nothing"
        logger.info("The checkpoint's Arabic head keeps its %d tokens, and gains %s", len(old_rows), added)
    else:
        start = "the checkpoint's own" if old_rows else "random weights"
        logger.info("The vocabulary has %d tokens; the CTC head starts from %s", len(vocabulary), start)
    kind = Wav2Vec2BertProcessor if model.config.model_type == loading.W2V_BERT else Wav2Vec2Processor
    return kind(feature_extractor=checkpoint.feature_extractor, tokenizer=make_tokenizer(vocabulary))


def _config(recipe: Recipe) -> PreTrainedConfig:
    name = recipe.model_name_or_path
    config = loading.load_config(name)
    if config.model_type not in loading.TRAINABLE:
        raise InputError(
            f"{name}: is a {config.model_type} model; give wav2vec2, XLS-R, MMS, HuBERT, WavLM or w2v-BERT"
        )
    if (recipe.num_hidden_layers or 0) > config.num_hidden_layers:
        raise InputError(
            f"{name}: has {config.num_hidden_layers} layers; set num_hidden_layers to that or fewer"
        )
    if adapters.has_adapters(config) and recipe.adapter_attn_dim not in (None, config.adapter_attn_dim):
        raise InputError(f"{name}: has adapters of width {config.adapter_attn_dim}; drop adapter_attn_dim")
    overrides = {
        field.name: getattr(recipe, field.name) for field in fields(recipe) if field.metadata.get("in_config")
    }
    config.update({key: value for key, value in overrides.items() if value is not None})
    if recipe.mask_time_prob or recipe.mask_feature_prob:
        config.apply_spec_augment = True  # w2v-BERT comes with it off
    config.mask_feature_min_masks = 0  # WavLM reads it, and its configuration lacks it
    config.klaam_pipeline = {"format_version": MODEL_FORMAT_VERSION, "normalization": recipe.normalization}
    if recipe.chars_to_ignore:
        config.klaam_pipeline["chars_to_ignore"] = "".join(recipe.chars_to_ignore)
    return config


def _start_missing_weights(model: PreTrainedModel, missing: set[str], recipe: Recipe) -> None:
    name = recipe.model_name_or_path
    if lost := sorted(k for k in missing if not adapters.is_per_language(k) and "masked_spec_embed" not in k):
        raise InputError(
            f"{name}: lacks {len(lost)} of the encoder's weights, such as {lost[0]}; download it again"
        )
    if recipe.adapter_attn_dim and not any(".adapter_layer" in key for key, _ in model.named_modules()):
        raise InputError(f"{name}: has no place for adapters; give MMS or XLS-R, or drop adapter_attn_dim")
    if any("masked_spec_embed" in key for key in missing):
        # base-960h lacks it, and some releases of transformers leave it as uninitialised memory.
        nn.init.uniform_(model.base_model.masked_spec_embed)
    adapters.start_new_adapters(model, missing)
