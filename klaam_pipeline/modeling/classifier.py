"""Loading a pretrained encoder as a classifier, and giving it a head for new labels."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

import transformers
from torch import nn
from transformers import (
    AutoModelForAudioClassification,
    PreTrainedConfig,
    PreTrainedModel,
    SequenceFeatureExtractor,
)

from klaam_pipeline.config.model_settings import ModelSettings
from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling import pretrained
from klaam_pipeline.modeling.encoder import install_forward, pooled_head
from klaam_pipeline.modeling.families import family_of
from klaam_pipeline.modeling.model_config import configure, freeze, initialize_missing_weights

logger = logging.getLogger(__name__)

_HEAD_MODULES = ("projector", "classifier")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A pretrained model, configured and frozen as a recipe asks, that still has any old head."""

    model: PreTrainedModel
    feature_extractor: SequenceFeatureExtractor
    head_rows: dict[str, int]  # the id of each label in the head; empty if no trained head is reused


def load_checkpoint(settings: ModelSettings, window_seconds: float) -> Checkpoint:
    """Load the recipe's model as transformers' audio classifier of its family."""
    name = settings.model_name_or_path
    if settings.add_adapter:
        raise InputError("add_adapter is set, and transformers' classifiers take no adapter; drop it")
    stored_config = pretrained.load_config(name)
    weights_layers = getattr(stored_config, "use_weighted_layer_sum", False)
    reuses_head = settings.init_head == "checkpoint" and not weights_layers
    config = family_of(stored_config).classifier_config(stored_config)
    _configure(config, settings)
    if config is stored_config:
        model, missing = pretrained.load_model(name, config, AutoModelForAudioClassification)
        extractor = pretrained.load_feature_extractor(name, config)
    else:
        model, missing = _convert_ctc_model(name, stored_config, config)
        extractor = getattr(transformers, family_of(config).extractor_class)()
    missing_in_head = {key for key in missing if key.partition(".")[0] in _HEAD_MODULES}
    initialize_missing_weights(model, missing - missing_in_head, settings)
    reuses_head = reuses_head and not missing_in_head
    if not reuses_head:
        for module in _HEAD_MODULES:
            getattr(model, module).reset_parameters()

    extractor = family_of(config).fit_to_window(model, extractor, window_seconds)
    freeze(model, settings)
    install_forward(model, pooled_head)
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


def _configure(config: PreTrainedConfig, settings: ModelSettings) -> None:
    config.use_weighted_layer_sum = False  # only the top layer's output is pooled
    if getattr(config, "add_adapter", False):  # a recogniser's
        config.add_adapter = False
    configure(config, settings)


def _convert_ctc_model(
    name: str, ctc_config: PreTrainedConfig, config: PreTrainedConfig
) -> tuple[PreTrainedModel, set[str]]:
    """Return a classifier with a CTC checkpoint's encoder, and the names of the weights that it lacks."""
    original, missing = pretrained.load_model(name, ctc_config)
    model = family_of(ctc_config).as_classifier(original, config)
    new_keys = {
        key
        for key in model.state_dict()
        if ".adapter_layer." in key or key.partition(".")[0] in _HEAD_MODULES
    }
    return model, new_keys | {key for key in missing if not key.startswith("ctc_head.")}
