"""Choose the precision that a run trains in."""

import logging
import os
from typing import Any

import torch
from transformers import TrainingArguments

from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling.precision import has_native_bfloat16

logger = logging.getLogger(__name__)

_LAUNCHER_VARIABLE = "ACCELERATE_MIXED_PRECISION"
_MIXED_PRECISION = {"float32": "no", "bfloat16": "bf16", "float16": "fp16"}  # as accelerate names them


def precision_arguments(
    dtype: str | None, training_arguments: dict[str, Any], device: torch.device
) -> dict[str, bool]:
    """Return the bf16 and fp16 of TrainingArguments, and override accelerate's config with them.

    Args:
        dtype: The recipe's key.
        training_arguments: The recipe's, which may hold bf16 and fp16.
        device: The device that will train.
    """
    flags = {key: value for key, value in training_arguments.items() if key in ("bf16", "fp16")}
    if flags.get("bf16") and flags.get("fp16"):
        raise InputError("bf16 and fp16 are both set; remove one")
    chosen = _choose_mixed_precision(dtype, flags, device)
    if chosen == "fp16" and device.type == "cpu":
        logger.warning("fp16 needs a GPU; training in full precision")
        chosen = "no"
    if chosen == "bf16" and device.type == "cpu" and not has_native_bfloat16(device):
        logger.warning("This CPU emulates bfloat16, which is slower than float32; try --dtype float32")
    if _LAUNCHER_VARIABLE in os.environ:  # transformers lets it win over bf16=False
        os.environ[_LAUNCHER_VARIABLE] = chosen
    return {"bf16": chosen == "bf16", "fp16": chosen == "fp16"}


def training_dtype(args: TrainingArguments) -> torch.dtype:
    """Return the type that the forward pass computes in. The weights stay in float32."""
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.mixed_precision, torch.float32)


def _choose_mixed_precision(dtype: str | None, flags: dict[str, bool], device: torch.device) -> str:
    """Return no, bf16 or fp16. dtype decides first, then the flags, the launcher's config and the device."""
    if dtype in _MIXED_PRECISION:
        chosen = _MIXED_PRECISION[dtype]
        for flag, is_on in flags.items():
            should_be_on = flag == chosen
            if is_on != should_be_on:
                raise InputError(f"dtype is {dtype}, but {flag} is {str(is_on).lower()}; remove one")
        return chosen
    for flag, is_on in flags.items():
        if is_on:
            return flag
    launched_with = os.environ.get(_LAUNCHER_VARIABLE, "no")
    if launched_with != "no" and launched_with not in flags:
        return launched_with
    if flags:
        return "no"
    if device.type == "cuda":
        return "bf16" if has_native_bfloat16(device) else "fp16"
    return "bf16" if dtype == "auto" and has_native_bfloat16(device) else "no"
