"""Where each family of transformers' speech encoders keeps its parts."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

W2V_BERT = "wav2vec2-bert"
OMNIASR = "omniasr_ctc"
WHISPER = "whisper"
TRAINABLE = ("wav2vec2", "hubert", "wavlm", W2V_BERT, OMNIASR)
CLASSIFIERS = ("wav2vec2", "hubert", "wavlm", W2V_BERT, WHISPER)  # the families that have one


@dataclass(frozen=True, kw_only=True)
class EncoderParts:
    """The modules of a CTC model or a classifier, in the order in which they run."""

    base: PreTrainedModel  # the whole encoder
    feature_encoder: nn.Module | None  # w2v-BERT and Whisper take filterbanks instead
    projection: list[nn.Module]
    positional_conv: Any  # a module with conv and activation; None in w2v-BERT
    before_layers: list[nn.Module]
    layers: nn.ModuleList
    after_layers: list[nn.Module]
    head: nn.Linear

    @property
    def config(self) -> PreTrainedConfig:
        """The encoder's configuration. In omniASR it is not the whole model's."""
        return self.base.config

    @property
    def conv_layers(self) -> Any:
        """The feature encoder's list of layers, each with conv, activation and perhaps layer_norm."""
        return getattr(self.feature_encoder, "conv_layers", nn.ModuleList())

    def project(self, features: Tensor) -> Tensor:
        """Map (clips, frames, channels) to (clips, frames, hidden size)."""
        for module in self.projection:
            features = first_output(module(features))
        return features

    def set_layerdrop(self, probability: float) -> None:
        self.config.layerdrop = probability
        if hasattr(self.base, "layerdrop"):  # omniASR and Whisper keep a copy
            self.base.layerdrop = probability

    def below_layers(self) -> list[nn.Module]:
        """Return every module that runs before the first layer."""
        modules = [self.feature_encoder, *self.projection, self.positional_conv, *self.before_layers]
        return [module for module in modules if module is not None]


def parts_of(model: PreTrainedModel) -> EncoderParts:
    """Return the modules of a model of any family in TRAINABLE or CLASSIFIERS."""
    if model.config.model_type == WHISPER:
        encoder = model.encoder
        return EncoderParts(
            base=encoder,
            feature_encoder=None,
            projection=[encoder.conv1, encoder.conv2],
            positional_conv=None,
            before_layers=[encoder.embed_positions],
            layers=encoder.layers,
            after_layers=[encoder.layer_norm],
            head=model.classifier,
        )
    if model.config.model_type == OMNIASR:
        tower = model.base_model.audio_tower
        return EncoderParts(
            base=tower,
            feature_encoder=tower.subsampling,
            projection=[tower.subsampling.layer_norm, tower.subsampling.projection],
            positional_conv=tower.encode_positions,
            before_layers=[],
            layers=tower.layers,
            after_layers=[tower.layer_norm, nn.Dropout(tower.hidden_dropout).train(tower.training)],
            head=model.ctc_head,
        )
    base = model.base_model
    encoder = base.encoder
    norms = [encoder.layer_norm] if hasattr(encoder, "layer_norm") else []
    norm_comes_last = getattr(base.config, "do_stable_layer_norm", False)
    return EncoderParts(
        base=base,
        feature_encoder=getattr(base, "feature_extractor", None),
        projection=[base.feature_projection],
        positional_conv=getattr(encoder, "pos_conv_embed", None),
        before_layers=[encoder.dropout] if norm_comes_last else [*norms, encoder.dropout],
        layers=encoder.layers,
        after_layers=norms if norm_comes_last else [],
        head=model.classifier if is_classifier(model) else model.lm_head,
    )


def is_classifier(model: PreTrainedModel) -> bool:
    """Return whether the model gives one row of logits for a whole clip."""
    return hasattr(model, "classifier")


def encoder_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return the part of a CTC model's configuration that describes its encoder."""
    return config.audio_config if config.model_type == OMNIASR else config


def blank_id(config: PreTrainedConfig) -> int:
    """Return the token id of the CTC blank. Most families use the padding token for it."""
    return config.blank_token_id if config.model_type == OMNIASR else config.pad_token_id


def first_output(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Return the hidden states of a module that may return more."""
    return output[0] if isinstance(output, tuple) else output
