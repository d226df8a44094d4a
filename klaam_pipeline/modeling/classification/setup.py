"""Loading a pretrained encoder as a classifier, and giving it a head for new labels."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn
from transformers import (
    AutoModelForAudioClassification,
    PreTrainedConfig,
    PreTrainedModel,
    SequenceFeatureExtractor,
    Wav2Vec2FeatureExtractor,
)

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling import pretrained
from klaam_pipeline.modeling.classification import omniasr, whisper
from klaam_pipeline.modeling.encoder import install_forward
from klaam_pipeline.modeling.families import OMNIASR, WHISPER
from klaam_pipeline.modeling.freezing import freeze
from klaam_pipeline.modeling.missing_weights import initialize_missing_weights
from klaam_pipeline.modeling.model_config import configure

logger = logging.getLogger(__name__)

_HEAD_MODULES = ("projector", "classifier")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A pretrained model, configured and frozen as a recipe asks, that still has any old head."""

    model: PreTrainedModel
    feature_extractor: SequenceFeatureExtractor
    head_rows: dict[str, int]  # the id of each label in the head; empty if no trained head is reused


def load_checkpoint(recipe: Recipe) -> Checkpoint:
    """Load the recipe's model as transformers' audio classifier of its family."""
    name = recipe.model_name_or_path
    if recipe.add_adapter:
        raise InputError("add_adapter is set, and transformers' classifiers take no adapter; drop it")
    config = pretrained.load_config(name)
    reuses_head = recipe.init_head == "checkpoint" and not getattr(config, "use_weighted_layer_sum", False)
    if config.model_type == OMNIASR:
        wav2vec2_config = omniasr.as_wav2vec2_config(config)
        _configure(wav2vec2_config, recipe)
        model, missing = omniasr.load_as_wav2vec2(name, config, wav2vec2_config)
        extractor = Wav2Vec2FeatureExtractor()
    else:
        _configure(config, recipe)
        model, missing = pretrained.load_model(name, config, AutoModelForAudioClassification)
        extractor = pretrained.load_feature_extractor(name, config)
    missing_in_head = {key for key in missing if key.partition(".")[0] in _HEAD_MODULES}
    initialize_missing_weights(model, missing - missing_in_head, recipe)
    reuses_head = reuses_head and not missing_in_head
    if not reuses_head:
        for module in _HEAD_MODULES:
            getattr(model, module).reset_parameters()

    if config.model_type == WHISPER:
        extractor = whisper.shorten_window(model, extractor, recipe)
    else:
        extractor.return_attention_mask = True  # whoever loads the model should ignore padding too
    freeze(model, recipe)
    install_forward(model)
    head_rows = {label: row for row, label in model.config.id2label.items()} if reuses_head else {}
    return Checkpoint(model=model, feature_extractor=extractor, head_rows=head_rows)


def fit_to_labels(checkpoint: Checkpoint, labels: Sequence[str]) -> None:
    """Give the model a head for `labels`. A label that its old head knew keeps its weights."""
    model = checkpoint.model
    old_head = model.classifier
    head = nn.Linear(old_head.in_features, len(labels)).to(old_head.weight.device)
    known = [
        (row, checkpoint.head_rows[label])
        for row, label in enumerate(labels)
        if label in checkpoint.head_rows
    ]
    for row, old_row in known:
        head.weight.data[row] = old_head.weight.data[old_row]
        head.bias.data[row] = old_head.bias.data[old_row]
    model.classifier = head
    model.config.id2label = dict(enumerate(labels))
    model.config.label2id = {label: row for row, label in enumerate(labels)}
    logger.info("There are %d classes, of which the checkpoint knows %d", len(labels), len(known))


def _configure(config: PreTrainedConfig, recipe: Recipe) -> None:
    config.use_weighted_layer_sum = False  # only the top layer's output is pooled
    if getattr(config, "add_adapter", False):  # a recogniser's
        config.add_adapter = False
    configure(config, recipe)
