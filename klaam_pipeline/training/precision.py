"""The precision that a run trains in."""

import logging
import os
from typing import Any

import torch
from transformers import TrainingArguments

from klaam_pipeline.config.options import DTYPES
from klaam_pipeline.errors import InputError, require_choice
from klaam_pipeline.modeling.precision import has_native_bfloat16

logger = logging.getLogger(__name__)

_LAUNCHER_VARIABLE = "ACCELERATE_MIXED_PRECISION"
_MIXED_PRECISION = {"float32": "no", "bfloat16": "bf16", "float16": "fp16"}  # as accelerate names them


def precision_arguments(dtype: str | None, given: dict[str, Any], device: torch.device) -> dict[str, bool]:
    """Return the bf16 and fp16 of TrainingArguments, and override accelerate's config with them.

    Args:
        dtype: The recipe's key.
        given: The recipe's training arguments, which may hold bf16 and fp16.
    """
    if given.get("bf16") and given.get("fp16"):
        raise InputError("bf16 and fp16 are both set; remove one")
    chosen = _choose(dtype, given, device)
    if chosen == "fp16" and device.type == "cpu":
        logger.warning("fp16 needs a GPU; training in full precision")
        chosen = "no"
    if chosen == "bf16" and device.type == "cpu" and not has_native_bfloat16(device):
        logger.warning("This CPU emulates bfloat16, which is slower than float32; try --dtype float32")
    if _LAUNCHER_VARIABLE in os.environ:  # transformers lets it win over bf16=False
        os.environ[_LAUNCHER_VARIABLE] = chosen
    return {"bf16": chosen == "bf16", "fp16": chosen == "fp16"}


def training_dtype(args: TrainingArguments) -> torch.dtype:
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.mixed_precision, torch.float32)


def _choose(dtype: str | None, given: dict[str, Any], device: torch.device) -> str:
    flags = {key: given[key] for key in ("bf16", "fp16") if key in given}
    if dtype is not None:
        require_choice("dtype", dtype, DTYPES)
    if dtype in _MIXED_PRECISION:
        for key, value in flags.items():
            if value != (key == _MIXED_PRECISION[dtype]):
                raise InputError(f"dtype is {dtype}, but {key} is {str(value).lower()}; remove one")
        return _MIXED_PRECISION[dtype]
    for key, value in flags.items():
        if value:
            return key
    launched_with = os.environ.get(_LAUNCHER_VARIABLE, "no")
    if launched_with != "no" and launched_with not in flags:
        return launched_with
    if flags:
        return "no"
    if device.type == "cuda":
        return "bf16" if has_native_bfloat16(device) else "fp16"
    return "bf16" if dtype == "auto" and has_native_bfloat16(device) else "no"
