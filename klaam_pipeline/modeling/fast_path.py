"""Choosing a model's forward path, and checking it against transformers' before it is trusted."""

import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling.devices import describe_device
from klaam_pipeline.modeling.encoder import ForwardPath, set_path
from klaam_pipeline.modeling.families import family_of, parts_of
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.modeling.precision import computing_in, dtype_name, without_tf32, zero_key_biases

logger = logging.getLogger(__name__)

_CHECK_SECONDS = (0.9, 0.5)
# How far a path may be from transformers' float32 result, as a share of that result's norm. In half precision
# it may also be three times as far as transformers itself is, since some models magnify rounding.
_FLOAT32_TOLERANCE = 0.01
_HALF_LOGITS_TOLERANCE = 0.1
_HALF_GRADIENT_TOLERANCE = 0.3
_ROUNDING_FACTOR = 3
_LOGITS = "its logits"

Fault = str | None  # what is wrong with a path, worded to follow "The fast path ..."


def candidate_paths(
    model: PreTrainedModel, device: torch.device, wanted: bool | None, *, sharded: bool = False
) -> list[ForwardPath]:
    """Return our paths that apply to `model`, fastest first. `wanted` is the fast_path setting."""
    if wanted is False:
        return []
    obstacle = _obstacle_to_any_path(model, device, sharded)
    paths = []
    if not obstacle:
        obstacle = family_of(model.config).obstacle_to_fast_layers(model.config)
        if not obstacle:
            paths.append(ForwardPath.FAST)
        if parts_of(model).feature_encoder:
            paths.append(ForwardPath.FEATURE_ENCODER)
    if wanted and obstacle:
        raise InputError(f"{model.name_or_path}: the fast path does not apply to {obstacle}; drop fast_path")
    return paths


def enable_fast_path(
    model: PreTrainedModel,
    featurizer: Featurizer,
    candidates: list[ForwardPath],
    dtype: torch.dtype,
    agree: Callable[[Fault], Fault] = lambda fault: fault,
) -> None:
    """Set the first of `candidates` that computes what transformers does, or else the transformers path.

    Args:
        model: On its device. The gradients of its trainable parameters are checked too.
        dtype: The precision that it will run in. For half precision, the biases of the keys are zeroed.
        agree: Returns any rank's fault, so that all ranks choose alike.
    """
    if dtype != torch.float32:
        zero_key_biases(model)
    if not candidates:
        return
    was_training = model.training
    check = _PathCheck(model, featurizer, dtype)
    for path, fallback in zip(candidates, [*candidates[1:], ForwardPath.TRANSFORMERS], strict=True):
        with torch.random.fork_rng(devices=[]):  # a new head is drawn afterwards
            fault = agree(check.find_fault(path))
        if not fault:
            break
        logger.warning(
            "The %s path %s; taking the %s path instead. Please report this", path, fault, fallback
        )
        set_path(model, fallback)
    model.train(was_training)


def describe_setup(model: PreTrainedModel, dtype: torch.dtype) -> str:
    """Return the device, the precision and the forward path, for logs."""
    path = getattr(model, "forward_path", ForwardPath.TRANSFORMERS)
    return f"{describe_device(model.device)}, in {dtype_name(dtype)}, with the {path} path"


def _obstacle_to_any_path(model: PreTrainedModel, device: torch.device, sharded: bool) -> str | None:
    """Return what rules out both the fast feature encoder and the fast layers, if anything."""
    if sharded:
        return "FSDP"
    if device.type not in ("cpu", "cuda"):
        return f"the device {device}"
    if not family_of(model.config).has_fast_path:
        return f"a {model.config.model_type} model"
    if _is_trained(parts_of(model).conv_layers):
        return "a feature encoder that is trained"
    return None


class _PathCheck:
    """A comparison of a path's logits and gradients with those of transformers, on a batch of noise."""

    def __init__(self, model: PreTrainedModel, featurizer: Featurizer, dtype: torch.dtype) -> None:
        self._model = model
        self._dtype = dtype
        rng = np.random.default_rng(0)
        samples = [int(seconds * SAMPLE_RATE) for seconds in _CHECK_SECONDS]
        clips = [rng.normal(0, 0.1, count).astype(np.float32) for count in samples]
        features, self._lengths = featurizer(clips)
        self._features = features.to(model.device)
        self._frames = featurizer.count_frames(samples).tolist()
        self._parameters = _parameters_to_check(model)
        self._expected: dict[str, Tensor] = {}
        self._tolerances: dict[torch.dtype, dict[str, float]] = {}

    def find_fault(self, path: ForwardPath) -> Fault:
        """Switch the model to `path`, and return what is wrong with that path, if anything."""
        try:
            if not self._tolerances:
                self._run_transformers()
            set_path(self._model, path)
            if self._parameters and path is ForwardPath.FAST:
                self._run(self._dtype, training=True)  # dropout takes other kernels, which may raise
            for dtype, tolerances in self._tolerances.items():
                for name, error in self._errors(self._run(dtype)).items():
                    if not error <= tolerances[name]:  # true for NaN too
                        return f"differs from transformers in {name}, by {error:.0%} in {dtype_name(dtype)}"
        except Exception as error:  # whatever a kernel raises, transformers' path may still work
            cause = " ".join(str(error).split())[:200]
            return f"raised {type(error).__name__} ({cause})"
        return None

    def _run_transformers(self) -> None:
        """Record the expected results and the tolerances.

        Both precisions are checked: float32 shows a small mistake, and half precision runs other kernels.
        """
        self._expected = self._run(torch.float32)
        tolerances = {torch.float32: dict.fromkeys(self._expected, _FLOAT32_TOLERANCE)}
        if self._dtype != torch.float32:
            tolerances[self._dtype] = self._half_precision_tolerances()
        self._tolerances = tolerances

    def _half_precision_tolerances(self) -> dict[str, float]:
        results = self._run(self._dtype)
        errors = self._errors({name: value.nan_to_num(0, 0, 0) for name, value in results.items()})
        # Which gradient rounding hits hardest is a matter of chance, so each is allowed the worst.
        gradient_tolerance = _HALF_GRADIENT_TOLERANCE + _ROUNDING_FACTOR * max(errors.values())
        tolerances = dict.fromkeys(errors, gradient_tolerance)
        tolerances[_LOGITS] = _HALF_LOGITS_TOLERANCE + _ROUNDING_FACTOR * errors[_LOGITS]
        return tolerances

    def _errors(self, results: dict[str, Tensor]) -> dict[str, float]:
        """Return each result's distance from what is expected, as a share of the expected norm."""
        norms = {name: float(value.norm()) for name, value in self._expected.items()}
        gradient_norms = [norm for name, norm in norms.items() if name != _LOGITS]
        # Some gradients, such as that of the keys' bias, are nothing but rounding.
        floor = 1e-3 * max(gradient_norms, default=1e-3)
        return {
            name: float((results[name] - value).norm()) / max(norms[name], floor)
            for name, value in self._expected.items()
        }

    def _run(self, dtype: torch.dtype, *, training: bool = False) -> dict[str, Tensor]:
        """Return the logits and the gradients on the current path, keyed by their names in a message."""
        model = self._model.train(training)
        with computing_in(dtype, model.device):
            logits = model(self._features, self._lengths).float()
        if logits.ndim == 3:  # each frame has its own, and those of the padding may differ
            logits = torch.cat([clip[:frames] for clip, frames in zip(logits, self._frames, strict=True)])
        results = {_LOGITS: logits.detach()}
        if self._parameters:
            direction = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
            objective = (logits * direction.to(logits.device)).sum() / logits.numel() ** 0.5
            with without_tf32():
                weights = list(self._parameters.values())
                gradients = torch.autograd.grad(objective, weights, materialize_grads=True)
            for name, gradient in zip(self._parameters, gradients, strict=True):
                results[f"the gradient of {name}"] = gradient
        return results


def _parameters_to_check(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    """Return the trained parameters, but of the layers only the lowest's.

    Its gradient has passed through the layers above, and so checks them too.
    """
    trained_layers = [layer for layer in parts_of(model).layers if _is_trained(layer)]
    skipped = set(nn.ModuleList(trained_layers[1:]).parameters())
    return {
        name: parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad and parameter not in skipped
    }


def _is_trained(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
