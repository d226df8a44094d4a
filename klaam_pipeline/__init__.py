"""Fine-tune wav2vec2 on long, timestamped Arabic recordings."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from klaam_pipeline.clips.build import build_dataset
    from klaam_pipeline.data.interleave import interleave
    from klaam_pipeline.errors import InputError
    from klaam_pipeline.inference.recognizer import Recognizer
    from klaam_pipeline.sampling.bucketing import BucketBatchSampler

__all__ = ["BucketBatchSampler", "InputError", "Recognizer", "build_dataset", "interleave"]

# Imported on first use, so that the command line starts at once.
_MODULES = {
    "BucketBatchSampler": "sampling.bucketing",
    "InputError": "errors",
    "Recognizer": "inference.recognizer",
    "build_dataset": "clips.build",
    "interleave": "data.interleave",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
