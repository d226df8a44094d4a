"""The families of speech encoders: where each keeps its parts, and how it differs from wav2vec2."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, SequenceFeatureExtractor
from transformers.masking_utils import create_bidirectional_mask

from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling.devices import upload
from klaam_pipeline.modeling.masking import spec_augment, valid_frames

_OMNIASR_KEYS_IN_WAV2VEC2 = (
    "activation_dropout", "attention_dropout", "conv_bias", "conv_dim", "conv_kernel", "conv_stride",
    "hidden_act", "hidden_dropout", "hidden_size", "initializer_range", "intermediate_size", "layer_norm_eps",
    "layerdrop", "num_attention_heads", "num_conv_pos_embedding_groups", "num_conv_pos_embeddings",
    "num_hidden_layers",
)  # fmt: skip
# omniASR comes without SpecAugment. These are wav2vec2's mask lengths.
_OMNIASR_MASKING = {
    "mask_time_prob": 0.0,
    "mask_time_length": 10,
    "mask_feature_prob": 0.0,
    "mask_feature_length": 10,
}
_WHISPER_KEYS = {"layerdrop": "encoder_layerdrop", "hidden_dropout": "dropout"}
_WHISPER_FRAMES_PER_SECOND = 50


@dataclass(frozen=True, kw_only=True)
class EncoderParts:
    """The modules of a model's encoder, and its head, in the order in which they run."""

    family: "Family"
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


class Family:
    """How wav2vec2 and HuBERT are built. Another family overrides what it does otherwise."""

    description = "a wav2vec2 model"  # for messages
    has_ctc = True  # whether it is fine-tuned with a CTC head here
    has_classifier = True
    generates_text = False  # whether it transcribes with a decoder
    has_fast_path = True
    is_conformer = False  # its layers take padded batches, and it may end in our adapter
    has_fixed_window = False  # whether every clip is padded to one length
    keeps_tokenizer = False  # whether new tokens are added to its own tokenizer and head
    absent_keys: tuple[str, ...] = ()  # the recipe keys that its configuration lacks
    variance_epsilon = 1e-7  # with which its extractor normalises a waveform
    # By name, since an older transformers lacks some of them.
    extractor_class = "Wav2Vec2FeatureExtractor"
    processor_class = "Wav2Vec2Processor"

    def parts(self, model: PreTrainedModel) -> EncoderParts:
        base = model.base_model
        encoder = base.encoder
        norms = [encoder.layer_norm] if hasattr(encoder, "layer_norm") else []
        norm_comes_last = getattr(base.config, "do_stable_layer_norm", False)
        return EncoderParts(
            family=self,
            base=base,
            feature_encoder=getattr(base, "feature_extractor", None),
            projection=[base.feature_projection],
            positional_conv=getattr(encoder, "pos_conv_embed", None),
            before_layers=[encoder.dropout] if norm_comes_last else [*norms, encoder.dropout],
            layers=encoder.layers,
            after_layers=norms if norm_comes_last else [],
            head=model.classifier if hasattr(model, "classifier") else model.lm_head,
        )

    def has_decoder(self, model: PreTrainedModel) -> bool:
        return False

    def transformer_layers(self, model: PreTrainedModel) -> list[nn.Module]:
        """Return the layers of the encoder, and of any decoder."""
        decoder_layers = model.get_decoder().layers if self.has_decoder(model) else []
        return [*self.parts(model).layers, *decoder_layers]

    def takes_lora(self, name: str) -> bool:
        """Tell whether LoRA works on the linear module with this name in a layer."""
        return True

    def encoder_config(self, config: PreTrainedConfig) -> PreTrainedConfig:
        return config

    def blank_id(self, config: PreTrainedConfig) -> int:
        return config.pad_token_id

    def configure(self, encoder: PreTrainedConfig, overrides: dict[str, Any]) -> None:
        """Apply recipe keys, which have wav2vec2's names, to the encoder's configuration."""
        encoder.update(overrides)

    def encode(
        self, parts: EncoderParts, features: Tensor, mask: Tensor | None, time_mask: Tensor | None
    ) -> Tensor:
        """Run transformers' forward pass of the encoder. `mask` is 0 in the padding."""
        return parts.base(features, attention_mask=mask, mask_time_indices=time_mask).last_hidden_state

    def as_feature_encoder_output(self, parts: EncoderParts, convolved: Tensor) -> Tensor:
        """Return what its feature encoder would, given the convolutions' (clips, frames, channels)."""
        return convolved.mT

    def layer_arguments(self, parts: EncoderParts, hidden: Tensor, valid: Tensor) -> dict[str, Tensor | None]:
        """Return the keywords that a layer takes with a padded batch."""
        mask = create_bidirectional_mask(config=parts.config, inputs_embeds=hidden, attention_mask=valid)
        return {"attention_mask": mask}

    def obstacle_to_fast_layers(self, config: PreTrainedConfig) -> str | None:
        """Return what rules out the fast layers, if anything."""
        has_adapter = getattr(config, "add_adapter", False)
        reads_padding = has_adapter or getattr(config, "conv_pos_batch_norm", False)
        return "a model with strided adapters or batch norm" if reads_padding else None

    def freeze_feature_encoder(self, model: PreTrainedModel) -> None:
        parts = self.parts(model)
        if parts.feature_encoder:
            parts.conv_layers.requires_grad_(False)
            if hasattr(model, "freeze_feature_encoder"):
                model.freeze_feature_encoder()  # or else transformers asks for the gradient of the waveform

    def classifier_config(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """Return the configuration of its classifier. If that is another one, `as_classifier` builds it."""
        return config

    def as_classifier(self, model: PreTrainedModel, config: PreTrainedConfig) -> PreTrainedModel:
        raise NotImplementedError

    def fit_to_window(
        self, model: PreTrainedModel, extractor: SequenceFeatureExtractor, seconds: float
    ) -> SequenceFeatureExtractor:
        """Make a classifier ready for windows of this length, and return the extractor to save with it."""
        extractor.return_attention_mask = True  # whoever loads the model should ignore padding too
        return extractor


class _WavLM(Family):
    def takes_lora(self, name: str) -> bool:
        return not name.startswith("attention.")  # it reads their weights, and never calls them

    def layer_arguments(self, parts: EncoderParts, hidden: Tensor, valid: Tensor) -> dict[str, Tensor | None]:
        # All layers share the position bias of the lowest.
        bias = parts.layers[0].attention.compute_bias(hidden.shape[1], hidden.shape[1])  # type: ignore[union-attr, operator]
        return {"attention_mask": valid, "position_bias": bias.repeat(len(hidden), 1, 1)}

    def obstacle_to_fast_layers(self, config: PreTrainedConfig) -> str | None:
        return "a wavlm model"


class _W2vBert(Family):
    is_conformer = True
    extractor_class = "SeamlessM4TFeatureExtractor"
    processor_class = "Wav2Vec2BertProcessor"

    def layer_arguments(self, parts: EncoderParts, hidden: Tensor, valid: Tensor) -> dict[str, Tensor | None]:
        embed_positions = parts.base.encoder.embed_positions
        return super().layer_arguments(parts, hidden, valid) | {
            "relative_position_embeddings": embed_positions(hidden) if embed_positions else None,
            "conv_attention_mask": valid,
        }

    def obstacle_to_fast_layers(self, config: PreTrainedConfig) -> str | None:
        positions = config.position_embeddings_type
        return None if positions == "relative_key" else f"{positions} position embeddings"


class _OmniASR(Family):
    """A wav2vec2 under other names. transformers has no classifier for it, so it becomes wav2vec2's."""

    description = "an omniASR model"
    keeps_tokenizer = True
    absent_keys = ("feat_proj_dropout", "final_dropout", "adapter_attn_dim")
    variance_epsilon = 1e-5
    extractor_class = "OmniASRFeatureExtractor"
    processor_class = "OmniASRCTCProcessor"

    def parts(self, model: PreTrainedModel) -> EncoderParts:
        tower = model.base_model.audio_tower
        return EncoderParts(
            family=self,
            base=tower,
            feature_encoder=tower.subsampling,
            projection=[tower.subsampling.layer_norm, tower.subsampling.projection],
            positional_conv=tower.encode_positions,
            before_layers=[],
            layers=tower.layers,
            after_layers=[tower.layer_norm, nn.Dropout(tower.hidden_dropout).train(tower.training)],
            head=model.ctc_head,
        )

    def encoder_config(self, config: PreTrainedConfig) -> PreTrainedConfig:
        return config.audio_config

    def blank_id(self, config: PreTrainedConfig) -> int:
        return config.blank_token_id

    def configure(self, encoder: PreTrainedConfig, overrides: dict[str, Any]) -> None:
        masking = {key: getattr(encoder, key, default) for key, default in _OMNIASR_MASKING.items()}
        encoder.update(masking | overrides)

    def encode(
        self, parts: EncoderParts, features: Tensor, mask: Tensor | None, time_mask: Tensor | None
    ) -> Tensor:
        def augment(_module: nn.Module, _inputs: object, hidden: Tensor) -> Tensor:
            return spec_augment(parts.base, hidden, time_mask, use_embedding=False)

        with parts.base.subsampling.register_forward_hook(augment):  # it has no SpecAugment of its own
            return parts.base(features[:, None], padding_mask=mask).last_hidden_state

    def as_feature_encoder_output(self, parts: EncoderParts, convolved: Tensor) -> Tensor:
        return parts.project(convolved)

    def classifier_config(self, config: PreTrainedConfig) -> PreTrainedConfig:
        encoder = config.audio_config
        return transformers.Wav2Vec2Config(
            **{key: getattr(encoder, key) for key in _OMNIASR_KEYS_IN_WAV2VEC2},
            feat_extract_activation=encoder.hidden_act,
            feat_extract_norm="layer",
            do_stable_layer_norm=True,
            mask_time_prob=0.0,
        )

    def as_classifier(self, model: PreTrainedModel, config: PreTrainedConfig) -> PreTrainedModel:
        classifier = transformers.Wav2Vec2ForSequenceClassification(config)
        source = self.parts(model)
        target = parts_of(classifier)
        projection = target.base.feature_projection
        modules = [
            (source.conv_layers, target.conv_layers),
            *zip(source.projection, [projection.layer_norm, projection.projection], strict=True),
            *zip(source.layers, target.layers, strict=False),  # num_hidden_layers may keep fewer
            (source.after_layers[0], target.after_layers[0]),
        ]
        for trained, new in modules:
            new.load_state_dict(trained.state_dict(), strict=False)  # only the new one may have MMS adapters
        # Assigning splits the weight into the norm and the direction that wav2vec2 stores.
        target.positional_conv.conv.weight = source.positional_conv.conv.weight.data
        target.positional_conv.conv.bias.data = source.positional_conv.conv.bias.data
        return classifier


class _Whisper(Family):
    """Whisper, whole or as a classifier. It takes no padding mask, since every clip fills its window."""

    description = "a Whisper model"
    has_ctc = False
    generates_text = True
    has_fast_path = False
    has_fixed_window = True
    absent_keys = ("feat_proj_dropout", "final_dropout", "adapter_attn_dim")
    extractor_class = "WhisperFeatureExtractor"

    def parts(self, model: PreTrainedModel) -> EncoderParts:
        encoder = model.base_model.encoder
        return EncoderParts(
            family=self,
            base=encoder,
            feature_encoder=None,
            projection=[encoder.conv1, encoder.conv2],
            positional_conv=None,
            before_layers=[encoder.embed_positions],
            layers=encoder.layers,
            after_layers=[encoder.layer_norm],
            head=model.proj_out if self.has_decoder(model) else model.classifier,
        )

    def has_decoder(self, model: PreTrainedModel) -> bool:
        return hasattr(model, "proj_out")

    def configure(self, encoder: PreTrainedConfig, overrides: dict[str, Any]) -> None:
        overrides = {"layerdrop": encoder.encoder_layerdrop} | overrides
        under_own_names = {own: overrides[key] for key, own in _WHISPER_KEYS.items() if key in overrides}
        encoder.update(overrides | under_own_names)

    def encode(
        self, parts: EncoderParts, features: Tensor, mask: Tensor | None, time_mask: Tensor | None
    ) -> Tensor:
        encoder = parts.base

        def augment(_module: nn.Module, _inputs: object, hidden: Tensor) -> Tensor:
            return spec_augment(encoder, hidden.mT, time_mask, use_embedding=False).mT

        spectrogram = features.reshape(len(features), -1, encoder.num_mel_bins).mT  # undoes the pairing
        with encoder.conv2.register_forward_hook(augment):  # it has no SpecAugment of its own
            return encoder(spectrogram).last_hidden_state

    def layer_arguments(self, parts: EncoderParts, hidden: Tensor, valid: Tensor) -> dict[str, Tensor | None]:
        return {"attention_mask": None}

    def freeze_feature_encoder(self, model: PreTrainedModel) -> None:
        for convolution in self.parts(model).projection:
            convolution.requires_grad_(False)

    def fit_to_window(
        self, model: PreTrainedModel, extractor: SequenceFeatureExtractor, seconds: float
    ) -> SequenceFeatureExtractor:
        """Keep only the positions that a window fills. Whisper costs as much for 1 s as for all 30."""
        whole_seconds = math.ceil(seconds)
        positions = whole_seconds * _WHISPER_FRAMES_PER_SECOND
        encoder = model.encoder
        if positions > encoder.max_source_positions:
            longest = encoder.max_source_positions / _WHISPER_FRAMES_PER_SECOND
            raise InputError(
                f"{model.name_or_path}: hears {longest:g} s at once; set crop_seconds to that or less"
            )
        kept = encoder.embed_positions.weight.data[:positions].clone()
        encoder.embed_positions = nn.Embedding.from_pretrained(kept, freeze=True)
        encoder.max_source_positions = positions
        model.config.max_source_positions = positions
        return transformers.WhisperFeatureExtractor(
            feature_size=extractor.feature_size,
            hop_length=extractor.hop_length,
            n_fft=extractor.n_fft,
            chunk_length=whole_seconds,
        )


class _Unknown(Family):
    """Any other architecture. It is not trained here, and decodes through transformers' own forward pass."""

    has_ctc = False
    has_classifier = False
    has_fast_path = False


# By the model_type of a checkpoint's configuration.
FAMILIES: dict[str, Family] = {
    "wav2vec2": Family(),
    "hubert": Family(),
    "wavlm": _WavLM(),
    "wav2vec2-bert": _W2vBert(),
    "omniasr_ctc": _OmniASR(),
    "whisper": _Whisper(),
}


def family_of(config: PreTrainedConfig) -> Family:
    return FAMILIES.get(config.model_type) or _Unknown()


def parts_of(model: PreTrainedModel) -> EncoderParts:
    """Return the modules of a model of any family in the table."""
    return family_of(model.config).parts(model)


def encoder_config(config: PreTrainedConfig) -> PreTrainedConfig:
    """Return the part of a model's configuration that describes its encoder."""
    return family_of(config).encoder_config(config)


def blank_id(config: PreTrainedConfig) -> int:
    """Return the token id of the CTC blank. Most families use the padding token for it."""
    return family_of(config).blank_id(config)


def first_output(output: Tensor | tuple[Tensor, ...]) -> Tensor:
    """Return the hidden states of a module that may return more."""
    return output[0] if isinstance(output, tuple) else output


def surviving_layers(parts: EncoderParts, first_layer: int) -> Iterator[nn.Module]:
    """Yield the layers from `first_layer` on that LayerDrop does not skip in this pass."""
    layerdrop = parts.config.layerdrop if parts.base.training else 0
    for layer in parts.layers[first_layer:]:
        if not (layerdrop and torch.rand([]) < layerdrop):
            yield layer


def run_layers(parts: EncoderParts, hidden: Tensor, frames: Sequence[int], first_layer: int) -> Tensor:
    """Run the layers from `first_layer` on, on a padded batch."""
    valid = upload(valid_frames(frames, hidden.shape[1]), hidden.device)
    arguments = parts.family.layer_arguments(parts, hidden, valid)
    for layer in surviving_layers(parts, first_layer):
        hidden = first_output(layer(hidden, **arguments))
    return hidden


def run_above_layers(parts: EncoderParts, hidden: Tensor) -> Tensor:
    """Run the modules between the top layer and the adapter or the head."""
    for module in parts.after_layers:
        hidden = module(hidden)
    if getattr(parts.base, "intermediate_ffn", None):
        hidden = hidden + 0.5 * parts.base.intermediate_ffn(hidden)
    return hidden
