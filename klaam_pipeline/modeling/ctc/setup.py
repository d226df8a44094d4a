"""Making a pretrained encoder ready for fine-tuning."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import transformers
from torch import nn
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    SequenceFeatureExtractor,
    Wav2Vec2BertProcessor,
    Wav2Vec2Processor,
)

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.errors import InputError, require_choice
from klaam_pipeline.modeling import mms_adapters, pretrained
from klaam_pipeline.modeling.ctc.head_init import copy_rows
from klaam_pipeline.modeling.ctc.vocabulary import BLANK, make_tokenizer, read_token_to_id
from klaam_pipeline.modeling.encoder import install_forward
from klaam_pipeline.modeling.encoder_parts import OMNIASR, W2V_BERT, blank_id, parts_of
from klaam_pipeline.modeling.freezing import freeze
from klaam_pipeline.modeling.model_config import configure
from klaam_pipeline.text.buckwalter import has_arabic_letters

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Checkpoint:
    model: PreTrainedModel
    head_rows: dict[str, int]  # the row of each token in the model's head; empty where it has no trained one
    feature_extractor: SequenceFeatureExtractor
    tokenizer: PreTrainedTokenizerBase | None


def load_checkpoint(recipe: Recipe) -> Checkpoint:
    require_choice("init_head", recipe.init_head, ("checkpoint", "random"))
    require_choice("checkpoint_script", recipe.checkpoint_script, ("auto", "buckwalter", "native"))
    name = recipe.model_name_or_path
    config = pretrained.load_config(name)
    adds_adapter = bool(recipe.add_adapter) and not getattr(config, "add_adapter", False)
    configure(config, recipe)
    model, missing = pretrained.load_model(name, config, resizes_head=adds_adapter)
    if adds_adapter:
        missing = {key for key in missing if ".adapter." not in key}
    _start_missing_weights(model, missing, recipe)

    anatomy = parts_of(model)
    head_rows, tokenizer = {}, None
    # A new adapter changes what the head receives, so the old head is of no use.
    if not (adds_adapter or "lm_head.weight" in missing):
        tokenizer = pretrained.load_tokenizer(name)
        mms_adapters.select_language(model, tokenizer, recipe.target_lang)
        if tokenizer is not None and recipe.init_head == "checkpoint":
            rows = read_token_to_id(tokenizer, blank_id(config), recipe.checkpoint_script)
            size = parts_of(model).head.out_features  # MMS has a head for each language
            head_rows = {token: row for token, row in rows.items() if row < size}
        if config.model_type == OMNIASR and not head_rows:
            raise InputError(
                f"{name}: is an omniASR model, which trains with its own tokenizer and head; put its "
                "tokenizer files beside it, and drop init_head"
            )
        if tokenizer is None:
            logger.warning("%s: has a CTC head, but no tokenizer that says what its rows are", name)

    if getattr(anatomy.base, "adapter", None):
        anatomy.base.adapter.layerdrop = 0  # skipping a strided layer would change the frame rate
    freeze(model, recipe)
    install_forward(model)
    extractor = pretrained.load_feature_extractor(name, config)
    # The model is trained with a mask, so whoever loads it should pass one too.
    extractor.return_attention_mask = True
    return Checkpoint(model, head_rows, extractor, tokenizer)


def fit_to_vocabulary(checkpoint: Checkpoint, vocabulary: Mapping[str, int]) -> ProcessorMixin:
    """Give the model a head for `vocabulary`, and return the processor that goes with it."""
    model, old_rows = checkpoint.model, checkpoint.head_rows
    added = [token for token in vocabulary if token not in old_rows]
    if has_arabic_letters(old_rows) or model.config.model_type == OMNIASR:
        gained = " ".join(added) or "nothing"
        logger.info("The checkpoint's Arabic head keeps its %d tokens, and gains %s", len(old_rows), gained)
    else:
        start = "the checkpoint's own" if old_rows else "random weights"
        logger.info("The vocabulary has %d tokens; the CTC head starts from %s", len(vocabulary), start)
    if model.config.model_type == OMNIASR:
        return _extend_omniasr(checkpoint, added)

    # Always a new layer: transformers keeps the old head whenever the sizes happen to match.
    head = _new_head(model, len(vocabulary))
    copy_rows(head, vocabulary, model.lm_head, old_rows)
    model.lm_head = head
    model.config.update({"pad_token_id": vocabulary[BLANK], "bos_token_id": None, "eos_token_id": None})
    kind = Wav2Vec2BertProcessor if model.config.model_type == W2V_BERT else Wav2Vec2Processor
    return kind(feature_extractor=checkpoint.feature_extractor, tokenizer=make_tokenizer(vocabulary))


def save_processor(processor: ProcessorMixin, folder: Path) -> None:
    """Save the tokenizer and the feature extractor in files of their own, which transformers 4 needs.

    `processor.save_pretrained` would nest the feature extractor in processor_config.json.
    """
    processor.tokenizer._set_processor_class(type(processor).__name__)  # AutoProcessor reads it
    processor.tokenizer.save_pretrained(folder)
    processor.feature_extractor.save_pretrained(folder)


def _new_head(model: PreTrainedModel, tokens: int) -> nn.Linear:
    old = parts_of(model).head
    head = nn.Linear(old.in_features, tokens)
    nn.init.normal_(head.weight, std=model.config.initializer_range)
    nn.init.zeros_(head.bias)
    model.config.vocab_size = tokens
    return head.to(old.weight.device)


def _extend_omniasr(checkpoint: Checkpoint, added: list[str]) -> ProcessorMixin:
    """Keep every row of the tokenizer and the head in its place, and append the `added` characters."""
    model, tokenizer, old = checkpoint.model, checkpoint.tokenizer, checkpoint.model.ctc_head
    assert tokenizer is not None, "load_checkpoint refuses omniASR without one"
    characters = [token for token in added if len(token) == 1]
    tokenizer.add_tokens(characters)
    model.ctc_head = _new_head(model, max(len(tokenizer), old.out_features))
    model.ctc_head.weight.data[: old.out_features] = old.weight.data
    model.ctc_head.bias.data[: old.out_features] = old.bias.data
    new_rows = {character: tokenizer.convert_tokens_to_ids(character) for character in characters}
    copy_rows(model.ctc_head, new_rows, old, checkpoint.head_rows)
    return transformers.OmniASRCTCProcessor(checkpoint.feature_extractor, tokenizer)


def _start_missing_weights(model: PreTrainedModel, missing: set[str], recipe: Recipe) -> None:
    name = recipe.model_name_or_path
    if lost := sorted(
        k for k in missing if not mms_adapters.is_per_language(k) and "masked_spec_embed" not in k
    ):
        raise InputError(
            f"{name}: lacks {len(lost)} of the encoder's weights, such as {lost[0]}; download it again"
        )
    if recipe.adapter_attn_dim and not any(".adapter_layer" in key for key, _ in model.named_modules()):
        raise InputError(f"{name}: has no place for adapters; give MMS or XLS-R, or drop adapter_attn_dim")
    if any("masked_spec_embed" in key for key in missing):
        # base-960h lacks it, and some releases of transformers leave it as uninitialised memory.
        nn.init.uniform_(model.base_model.masked_spec_embed)
    mms_adapters.start_new_adapters(model, missing)
