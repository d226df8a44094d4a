"""Fine-tune wav2vec2 on long, timestamped Arabic recordings.

Example:
    >>> import klaam_pipeline as kp
    >>> run = kp.train(dataset_name="corpora/mgb3", output_dir="runs/mgb3")
    >>> kp.Recognizer(run.output_dir).transcribe("episode.mp3").text
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from klaam_pipeline.api import audit as audit
    from klaam_pipeline.api import build_lm as build_lm
    from klaam_pipeline.api import evaluate as evaluate
    from klaam_pipeline.api import export as export
    from klaam_pipeline.api import label as label
    from klaam_pipeline.api import push as push
    from klaam_pipeline.api import score as score
    from klaam_pipeline.api import train as train
    from klaam_pipeline.data.interleave import interleave as interleave
    from klaam_pipeline.errors import DivergenceError as DivergenceError
    from klaam_pipeline.errors import HubUnreachableError as HubUnreachableError
    from klaam_pipeline.errors import InputError as InputError
    from klaam_pipeline.errors import OutOfMemoryError as OutOfMemoryError
    from klaam_pipeline.inference.classifier import Classification as Classification
    from klaam_pipeline.inference.classifier import Classifier as Classifier
    from klaam_pipeline.inference.recognizer import Recognizer as Recognizer
    from klaam_pipeline.inference.transcript import AlignedUtterance as AlignedUtterance
    from klaam_pipeline.inference.transcript import Alignment as Alignment
    from klaam_pipeline.inference.transcript import Transcript as Transcript
    from klaam_pipeline.modeling.ctc.collator import CTCCollator as CTCCollator
    from klaam_pipeline.prepare.build import build_dataset as build_dataset
    from klaam_pipeline.sampling.bucketing import BucketBatchSampler as BucketBatchSampler
    from klaam_pipeline.scoring.metric import ErrorRates as ErrorRates
    from klaam_pipeline.scoring.metrics_schema import ClassificationMetrics as ClassificationMetrics
    from klaam_pipeline.scoring.metrics_schema import Metrics as Metrics
    from klaam_pipeline.segment import Word as Word
    from klaam_pipeline.training.result import TrainingRun as TrainingRun

# onnxruntime finds speech and runs exports. By default it reports its use, with a device id, to Microsoft.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

# Each name is imported on first use, so that the command line starts at once.
_MODULES = {
    "AlignedUtterance": "inference.transcript",
    "Alignment": "inference.transcript",
    "BucketBatchSampler": "sampling.bucketing",
    "CTCCollator": "modeling.ctc.collator",
    "Classification": "inference.classifier",
    "ClassificationMetrics": "scoring.metrics_schema",
    "Classifier": "inference.classifier",
    "DivergenceError": "errors",
    "ErrorRates": "scoring.metric",
    "HubUnreachableError": "errors",
    "InputError": "errors",
    "Metrics": "scoring.metrics_schema",
    "OutOfMemoryError": "errors",
    "Recognizer": "inference.recognizer",
    "TrainingRun": "training.result",
    "Transcript": "inference.transcript",
    "Word": "segment",
    "audit": "api",
    "build_dataset": "prepare.build",
    "build_lm": "api",
    "evaluate": "api",
    "export": "api",
    "interleave": "data.interleave",
    "label": "api",
    "push": "api",
    "score": "api",
    "train": "api",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
