"""A pretrained encoder with a CTC head: loading it, fitting the head to a vocabulary, and its loss."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from torch import Tensor, nn
from transformers import (
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    SequenceFeatureExtractor,
)

from klaam_pipeline.config.model_settings import ModelSettings
from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling import mms_adapters, pretrained
from klaam_pipeline.modeling.ctc.blank import move_blank_to_pad
from klaam_pipeline.modeling.ctc.vocabulary import BLANK, UNKNOWN, make_tokenizer, read_token_to_id
from klaam_pipeline.modeling.encoder import frame_head, install_forward
from klaam_pipeline.modeling.families import blank_id, family_of, parts_of
from klaam_pipeline.modeling.model_config import configure, freeze, initialize_missing_weights
from klaam_pipeline.text.buckwalter import has_arabic_letters

logger = logging.getLogger(__name__)

# For each character, those that sound most like it, nearest first: Arabic ones, then Latin.
_SOUNDS_LIKE = {
    "ء": "أ'a", "آ": "اa", "أ": "اa", "ؤ": "ءوo", "إ": "اei", "ئ": "ءيi", "ا": "a", "ب": "b", "ة": "هa",
    "ت": "t", "ث": "سt", "ج": "j", "ح": "h", "خ": "k", "د": "d", "ذ": "زd", "ر": "r", "ز": "z", "س": "s",
    "ش": "s", "ص": "s", "ض": "d", "ط": "t", "ظ": "ضz", "ع": "a", "غ": "g", "ف": "f", "ق": "k", "ك": "k",
    "ل": "l", "م": "m", "ن": "n", "ه": "h", "و": "w", "ى": "اa", "ي": "y",
    "پ": "بp", "چ": "جc", "ژ": "زj", "ڤ": "فv", "ڥ": "فv", "گ": "كg", "ڨ": "قg", "ڭ": "كg", "ݣ": "كg",
    "\u064b": "نn", "\u064c": "نn", "\u064d": "نn", "\u064e": "اa", "\u064f": "وu", "\u0650": "يi",
    "\u0670": "اa",
}  # fmt: skip
_DEVICES_WITHOUT_CTC = ("mps",)  # torch 2.11 has no kernel for a Mac's GPU


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A pretrained model, configured and frozen as a recipe asks, that still has its old head."""

    model: PreTrainedModel
    head_rows: dict[str, int]  # the id of each token in the head; empty if no trained head is reused
    feature_extractor: SequenceFeatureExtractor
    tokenizer: PreTrainedTokenizerBase | None


def load_checkpoint(settings: ModelSettings) -> Checkpoint:
    """Load the recipe's model, and refuse the settings that it cannot honour."""
    name = settings.model_name_or_path
    config = pretrained.load_config(name)
    adds_adapter = bool(settings.add_adapter) and not getattr(config, "add_adapter", False)
    configure(config, settings)
    model, missing = pretrained.load_model(name, config, resizes_head=adds_adapter)
    if adds_adapter:
        missing = {key for key in missing if ".adapter." not in key}
    initialize_missing_weights(model, missing, settings)

    extractor = pretrained.load_feature_extractor(name, config)
    tokenizer = None
    token_to_id = {}
    # A new adapter changes what the head receives, so the old head is of no use.
    if not (adds_adapter or "lm_head.weight" in missing):
        tokenizer = pretrained.load_tokenizer(name)
        mms_adapters.select_language(model, tokenizer, settings.target_lang)
        token_to_id = _read_head_tokens(model, tokenizer, settings)
    if tokenizer is not None and token_to_id:
        move_blank_to_pad(model, tokenizer, extractor)

    encoder = parts_of(model).base
    if getattr(encoder, "adapter", None):
        encoder.adapter.layerdrop = 0  # skipping a strided layer would change the frame rate
    freeze(model, settings)
    install_forward(model, frame_head)
    # The model is trained with a mask, so whoever loads it should pass one too.
    extractor.return_attention_mask = True
    return Checkpoint(model=model, head_rows=token_to_id, feature_extractor=extractor, tokenizer=tokenizer)


def fit_to_vocabulary(checkpoint: Checkpoint, vocabulary: Mapping[str, int]) -> ProcessorMixin:
    """Give the model a head for `vocabulary`, and return the processor that goes with it."""
    model = checkpoint.model
    family = family_of(model.config)
    processor_class = getattr(transformers, family.processor_class)
    old_token_to_id = checkpoint.head_rows
    new_tokens = [token for token in vocabulary if token not in old_token_to_id]
    if has_arabic_letters(old_token_to_id) or family.keeps_tokenizer:
        logger.info(
            "The checkpoint's Arabic head keeps its %d tokens, and gains %s",
            len(old_token_to_id),
            " ".join(new_tokens) or "nothing",
        )
    else:
        origin = "the checkpoint's own" if old_token_to_id else "random weights"
        logger.info("The vocabulary has %d tokens; the CTC head starts from %s", len(vocabulary), origin)
    if family.keeps_tokenizer:
        _append_tokens(checkpoint, new_tokens)
        return processor_class(checkpoint.feature_extractor, checkpoint.tokenizer)

    # Always a new layer: transformers keeps the old head whenever the sizes happen to match.
    head = _new_head(model, len(vocabulary))
    copy_nearest_weights(head, vocabulary, model.lm_head, old_token_to_id)
    model.lm_head = head
    model.config.update({"pad_token_id": vocabulary[BLANK], "bos_token_id": None, "eos_token_id": None})
    tokenizer = make_tokenizer(vocabulary)
    return processor_class(feature_extractor=checkpoint.feature_extractor, tokenizer=tokenizer)


def save_processor(processor: ProcessorMixin, folder: Path) -> None:
    """Save the tokenizer and the feature extractor in files of their own, which transformers 4 needs.

    `processor.save_pretrained` would nest the feature extractor in processor_config.json.
    """
    processor.tokenizer._set_processor_class(type(processor).__name__)  # AutoProcessor reads it
    processor.tokenizer.save_pretrained(folder)
    processor.feature_extractor.save_pretrained(folder)


def _read_head_tokens(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None, settings: ModelSettings
) -> dict[str, int]:
    """Return the id of each token in the checkpoint's head, or nothing if that head is not to be reused."""
    name = settings.model_name_or_path
    token_to_id = {}
    if tokenizer is not None and settings.init_head == "checkpoint":
        all_tokens = read_token_to_id(tokenizer, blank_id(model.config), settings.checkpoint_script)
        head_size = parts_of(model).head.out_features  # MMS has a head for each language
        token_to_id = {token: token_id for token, token_id in all_tokens.items() if token_id < head_size}
    family = family_of(model.config)
    if family.keeps_tokenizer and not token_to_id:
        raise InputError(
            f"{name}: is {family.description}, which trains with its own tokenizer and head; put its "
            "tokenizer files beside it, and drop init_head"
        )
    if tokenizer is None:
        logger.warning("%s: has a CTC head but no tokenizer, so the head cannot be reused", name)
    return token_to_id


def _new_head(model: PreTrainedModel, vocab_size: int) -> nn.Linear:
    """Return a random head, and record its size in the model's configuration."""
    old_head = parts_of(model).head
    head = nn.Linear(old_head.in_features, vocab_size)
    nn.init.normal_(head.weight, std=model.config.initializer_range)
    nn.init.zeros_(head.bias)
    model.config.vocab_size = vocab_size
    return head.to(old_head.weight.device)


def _append_tokens(checkpoint: Checkpoint, new_tokens: list[str]) -> None:
    """Append the new characters to the checkpoint's own tokenizer and head. Every old token keeps its id."""
    model = checkpoint.model
    tokenizer = checkpoint.tokenizer
    assert tokenizer is not None, "load_checkpoint refuses this family without one"
    characters = [token for token in new_tokens if len(token) == 1]
    tokenizer.add_tokens(characters)
    old_head = model.ctc_head
    model.ctc_head = _new_head(model, max(len(tokenizer), old_head.out_features))
    model.ctc_head.weight.data[: old_head.out_features] = old_head.weight.data
    model.ctc_head.bias.data[: old_head.out_features] = old_head.bias.data
    character_to_id = {character: tokenizer.convert_tokens_to_ids(character) for character in characters}
    copy_nearest_weights(model.ctc_head, character_to_id, old_head, checkpoint.head_rows)


# A random head first teaches the model to emit only blanks, and it takes hundreds of steps to leave that
# state. A head that already emits roughly the right characters never enters it.
def nearest_token(token: str, known: Mapping[str, int]) -> str | None:
    """Return the token itself if it is known in either case, or else the known one that sounds closest."""
    for similar in [token, *_SOUNDS_LIKE.get(token, "")]:
        for candidate in (similar, similar.upper()):
            if candidate in known:
                return candidate
    return None


@torch.no_grad()
def copy_nearest_weights(
    head: nn.Linear, token_to_id: Mapping[str, int], old_head: nn.Linear, old_token_to_id: Mapping[str, int]
) -> None:
    """Give each token the weights of the nearest token in the old head.

    A character with no near one starts from the unknown token, which a model has learnt not to emit.
    """
    was_arabic = has_arabic_letters(old_token_to_id)
    for token, token_id in token_to_id.items():
        source = nearest_token(token, old_token_to_id) or nearest_token(UNKNOWN, old_token_to_id)
        if source is None:
            continue
        head.weight[token_id] = old_head.weight[old_token_to_id[source]]
        head.bias[token_id] = old_head.bias[old_token_to_id[source]]
        if was_arabic and source != token and source in token_to_id:
            head.bias[token_id] -= 1  # so that, until it is trained, the model writes what it wrote before


def clip_losses(
    logits: Tensor, frames: list[int], labels: Tensor, token_counts: list[int], config: PreTrainedConfig
) -> Tensor:
    """Return each clip's CTC loss. transformers gives only their sum, which hides the clip at fault.

    The lengths are lists, since torch needs them on the host and would wait to copy them back.
    """
    device = torch.device("cpu") if logits.device.type in _DEVICES_WITHOUT_CTC else logits.device
    losses = nn.functional.ctc_loss(
        logits.log_softmax(-1, dtype=torch.float32).transpose(0, 1).to(device),
        labels.clamp(min=0).to(device),
        frames,  # type: ignore[arg-type]
        token_counts,  # type: ignore[arg-type]
        blank=blank_id(config),
        reduction="none",
        zero_infinity=config.ctc_zero_infinity,
    )
    return losses.to(logits.device)
