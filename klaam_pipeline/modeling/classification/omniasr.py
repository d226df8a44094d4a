"""omniASR's encoder as the wav2vec2 that it is, since transformers has no omniASR classifier."""

from transformers import PreTrainedConfig, PreTrainedModel, Wav2Vec2Config, Wav2Vec2ForSequenceClassification

from klaam_pipeline.modeling import pretrained
from klaam_pipeline.modeling.families import parts_of

_SHARED_KEYS = (
    "activation_dropout", "attention_dropout", "conv_bias", "conv_dim", "conv_kernel", "conv_stride",
    "hidden_act", "hidden_dropout", "hidden_size", "initializer_range", "intermediate_size", "layer_norm_eps",
    "layerdrop", "num_attention_heads", "num_conv_pos_embedding_groups", "num_conv_pos_embeddings",
    "num_hidden_layers",
)  # fmt: skip


def as_wav2vec2_config(config: PreTrainedConfig) -> Wav2Vec2Config:
    encoder = config.audio_config
    return Wav2Vec2Config(
        **{key: getattr(encoder, key) for key in _SHARED_KEYS},
        feat_extract_activation=encoder.hidden_act,
        feat_extract_norm="layer",
        do_stable_layer_norm=True,
        mask_time_prob=0.0,
    )


def load_as_wav2vec2(
    name: str, config: PreTrainedConfig, wav2vec2_config: Wav2Vec2Config
) -> tuple[PreTrainedModel, set[str]]:
    """Return a classifier with the checkpoint's encoder, and the names of the weights that it lacks."""
    original, missing = pretrained.load_model(name, config)
    model = Wav2Vec2ForSequenceClassification(wav2vec2_config)
    source = parts_of(original)
    target = parts_of(model)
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
    new_keys = {
        key for key in model.state_dict() if ".adapter_layer." in key or not key.startswith("wav2vec2.")
    }
    return model, new_keys | {key for key in missing if not key.startswith("ctc_head.")}
