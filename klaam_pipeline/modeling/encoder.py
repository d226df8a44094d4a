"""The forward pass of training and decoding, by any of three paths that compute the same function."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from enum import StrEnum
from types import MethodType

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from klaam_pipeline.frames import convolved_frames
from klaam_pipeline.modeling import families
from klaam_pipeline.modeling.adapter import run_adapter, without_adapter
from klaam_pipeline.modeling.devices import upload
from klaam_pipeline.modeling.families import EncoderParts, first_output, parts_of
from klaam_pipeline.modeling.fast import encoder as fast
from klaam_pipeline.modeling.masked_group_norm import mask_group_norm
from klaam_pipeline.modeling.masking import spec_augment, valid_frames
from klaam_pipeline.modeling.precision import computing_in


class ForwardPath(StrEnum):
    """Whose code runs the encoder."""

    FAST = "fast"
    FEATURE_ENCODER = "fast feature encoder"  # our feature encoder, and the layers of transformers
    TRANSFORMERS = "transformers"


# Turns the encoder's output into logits, given each clip's frames in the encoder's layers.
HeadFunction = Callable[[PreTrainedModel, Tensor, Sequence[int]], Tensor]


def frame_head(model: PreTrainedModel, encoded: Tensor, _frames: Sequence[int]) -> Tensor:
    """Return logits for each frame, as (clips, frames, tokens)."""
    if hasattr(model, "dropout"):
        encoded = model.dropout(encoded)
    return parts_of(model).head(encoded)


def pooled_head(model: PreTrainedModel, encoded: Tensor, frames: Sequence[int]) -> Tensor:
    """Return logits for each clip, as (clips, classes)."""
    # transformers projects each frame and then pools, which is the same at more cost.
    return model.classifier(model.projector(_mean_over_frames(encoded, frames)))


def install_forward(model: PreTrainedModel, head: HeadFunction | None) -> None:
    """Replace `forward` on the model itself, since that is what DDP, FSDP and autocast wrap.

    Without a `head`, each call must bring one.
    """
    mask_group_norm(model)
    model.forward = MethodType(_logits, model)
    model.forward_head = head
    model.forward_path = ForwardPath.TRANSFORMERS


def set_path(model: PreTrainedModel, path: ForwardPath) -> None:
    """Switch a model to `path`. Its forward pass must come from `install_forward`."""
    fast.revert(model)
    if path is ForwardPath.FAST:
        fast.convert(model)
    model.forward_path = path


def lower_layers_output(
    model: PreTrainedModel,
    features: Tensor,
    lengths: Sequence[int],
    frames: Sequence[int],
    depths: Sequence[int],
) -> list[list[Tensor]]:
    """Return, for each of the ascending `depths`, each clip's output of so many layers: (frames, width)."""
    outputs: list[Tensor] = []

    def keep(_layer: nn.Module, _inputs: object, output: Tensor) -> None:
        outputs.append(first_output(output))
        if len(outputs) == len(depths):
            raise _LayerReached

    parts = parts_of(model)
    with ExitStack() as hooks, suppress(_LayerReached):
        for depth in depths:
            hooks.enter_context(parts.layers[depth - 1].register_forward_hook(keep))
        _encode(model, parts, features, lengths, None)
    return [_split_into_clips(hidden, frames) for hidden in outputs]


def _split_into_clips(hidden: Tensor, frames: Sequence[int]) -> list[Tensor]:
    if len(hidden) < len(frames):  # the clips are packed into one row
        return list(hidden[0].split(list(frames)))
    return [padded[:length] for padded, length in zip(hidden, frames, strict=True)]


class _LayerReached(Exception):
    """An early end of a forward pass."""


def _logits(
    model: PreTrainedModel,
    features: Tensor,
    lengths: Sequence[int],
    time_mask: Tensor | None = None,
    *,
    first_layer: int = 0,
    head_only: bool = False,
    adapter_only: bool = False,
    adapter_mask_prob: float = 0.0,
    float32: bool = False,
    head: HeadFunction | None = None,
) -> Tensor:
    """Return the logits of the model's head.

    Args:
        features: The model's padded input, or with `first_layer` the cached output of the layers below it.
        lengths: Each clip's length in `features`.
        time_mask: The frames that SpecAugment hides.
        head_only: Compute no gradient for the encoder.
        adapter_only: Run what is below the adapter as for the layer cache: with no gradient or dropout.
        adapter_mask_prob: The share of channels that is hidden from the adapter.
        float32: Use true float32, although accelerate has wrapped this function in autocast.
        head: Used in place of the model's own, as for a decoder with this batch's tokens.
    """
    parts = parts_of(model)
    # FSDP's mixed precision converts the weights themselves.
    forces_float32 = float32 and parts.head.weight.dtype == torch.float32
    with computing_in(torch.float32, features.device) if forces_float32 else nullcontext():
        with torch.no_grad() if head_only else nullcontext():
            if adapter_only:
                with _frozen(parts.base):
                    encoded = _encode(model, parts, features, lengths, None, first_layer)
                encoded = spec_augment(parts.base, encoded, time_mask, use_embedding=False)
            else:
                encoded = _encode(model, parts, features, lengths, time_mask, first_layer)
            encoded = run_adapter(
                parts.base, encoded, lengths, None if first_layer else features, adapter_mask_prob
            )
        is_waveform = features.ndim == 2
        if is_waveform:
            lengths = convolved_frames(lengths, parts.config.conv_kernel, parts.config.conv_stride).tolist()
        return (head or model.forward_head)(model, encoded, lengths)


@contextmanager
def _frozen(module: nn.Module) -> Iterator[None]:
    """Compute no gradient and apply no dropout. The weights keep requires_grad, by which DDP found them."""
    was_training = module.training
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        module.train(was_training)


def _mean_over_frames(encoded: Tensor, frames: Sequence[int]) -> Tensor:
    """Return each clip's mean, as (clips, hidden size), without its padding."""
    valid = upload(valid_frames(frames, encoded.shape[1]), encoded.device)[..., None]
    mean = encoded.masked_fill(~valid, 0).sum(1, dtype=torch.float32) / valid.sum(1)
    return mean.to(encoded.dtype)


def _encode(
    model: PreTrainedModel,
    parts: EncoderParts,
    features: Tensor,
    lengths: Sequence[int],
    time_mask: Tensor | None,
    first_layer: int = 0,
) -> Tensor:
    """Return the encoder's output below any adapter, on the model's current path."""
    if first_layer:
        return _encode_cached(model, parts, features, lengths, time_mask, first_layer)
    if model.forward_path is not ForwardPath.FAST:
        with without_adapter(parts.base):
            return _encode_with_transformers(model, parts, features, lengths, time_mask)
    hidden, frames = fast.embed(parts, features, lengths, time_mask)
    hidden = fast.run_layers(parts, hidden, frames, 0)
    return families.run_above_layers(parts, hidden)


def _encode_cached(
    model: PreTrainedModel,
    parts: EncoderParts,
    cached: Tensor,
    frames: Sequence[int],
    time_mask: Tensor | None,
    first_layer: int,
) -> Tensor:
    """Return the encoder's output, given the cached output of the layers below `first_layer`."""
    # The mask embedding was learnt for the input of the first layer, and means nothing here.
    hidden = spec_augment(parts.base, cached.float(), time_mask, use_embedding=False)
    run_layers = fast.run_layers if model.forward_path is ForwardPath.FAST else families.run_layers
    hidden = run_layers(parts, hidden, frames, first_layer)
    return families.run_above_layers(parts, hidden)


def _encode_with_transformers(
    model: PreTrainedModel,
    parts: EncoderParts,
    features: Tensor,
    lengths: Sequence[int],
    time_mask: Tensor | None,
) -> Tensor:
    """Run the transformers forward pass, with our feature encoder if the model's path has it."""
    family = parts.family
    positions = torch.arange(features.shape[1], device=features.device)
    mask = (positions < upload(torch.tensor(lengths), features.device)[:, None]).int()
    with ExitStack() as patches:
        if model.forward_path is ForwardPath.FEATURE_ENCODER:
            convolved, _ = fast.encode_features(parts, features, lengths)
            output = family.as_feature_encoder_output(parts, convolved)
            patches.enter_context(_with_fixed_output(parts.feature_encoder, output))  # type: ignore[arg-type]
        return family.encode(parts, features, mask, time_mask)


@contextmanager
def _with_fixed_output(module: nn.Module, output: Tensor) -> Iterator[None]:
    """Make `module` return `output` instead of computing it."""
    module.forward = lambda _: output
    try:
        yield
    finally:
        del module.forward
