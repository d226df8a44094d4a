"""The convolutional adapter above the top layer, made to ignore a batch's padding."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from klaam_pipeline.modeling.devices import upload
from klaam_pipeline.modeling.families import family_of
from klaam_pipeline.modeling.masking import mask_channels, valid_frames

_MASK_CHANNELS = 10  # in one mask


def ignores_padding(config: PreTrainedConfig) -> bool:
    """Return whether `run_adapter` gives a clip the same output in any batch."""
    if not getattr(config, "add_adapter", False):
        return True
    if not family_of(config).is_conformer or config.num_adapter_layers != 1:
        return False
    # Otherwise transformers miscounts the frames, and attends to some of the padding.
    return config.adapter_kernel_size // 2 == config.adapter_stride // 2


def run_adapter(
    base: PreTrainedModel,
    hidden: Tensor,
    frames: Sequence[int],
    features: Tensor | None,
    mask_prob: float = 0.0,
) -> Tensor:
    """Run the encoder's adapter, if it has one.

    Args:
        features: The model's input, or None if `hidden` comes from cached layers.
        mask_prob: The share of channels that is hidden from the adapter.
    """
    if not getattr(base, "adapter", None):
        return hidden
    if not family_of(base.config).is_conformer:
        return base.adapter(hidden)
    if mask_prob:
        hidden = mask_channels(hidden, mask_prob, min(_MASK_CHANNELS, hidden.shape[2]))
    valid = upload(valid_frames(frames, hidden.shape[1]), hidden.device)
    return run_conformer_adapter(base, hidden, valid, features)


def run_conformer_adapter(
    base: PreTrainedModel, hidden: Tensor, valid: Tensor, features: Tensor | None
) -> Tensor:
    """Run w2v-BERT's adapter. `valid` is (clips, frames), and False in the padding."""
    # A clip may end with a frame that is half padding. transformers masks it, but convolves it.
    is_read = valid if features is None else valid | (features != features[..., -1:]).any(-1)

    def zero_padding(_convolution: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0].masked_fill(~is_read[:, None], 0)  # as a clip that is alone is padded

    layer = base.adapter.layers[0]
    with ExitStack() as hooks:
        if ignores_padding(base.config):
            for convolution in (layer.residual_conv, layer.self_attn_conv):
                hooks.enter_context(convolution.register_forward_pre_hook(zero_padding))
        return base.adapter(hidden, attention_mask=valid)


@contextmanager
def without_adapter(base: PreTrainedModel) -> Iterator[None]:
    """Make transformers' forward pass end below the adapter."""
    adapter = getattr(base, "adapter", None)
    if adapter is None:
        yield
        return
    base.adapter = None
    try:
        yield
    finally:
        base.adapter = adapter
