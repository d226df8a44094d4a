"""The folder that `export` writes, and running its model in onnxruntime, without torch."""

import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as onnx_errors

from klaam_pipeline.audio import SAMPLE_RATE, Samples
from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.errors import InputError
from klaam_pipeline.inference.acoustic_model import AcousticModel, Item
from klaam_pipeline.inference.alphabet import Alphabet, Emissions
from klaam_pipeline.modeling.inputs import Filterbank, normalize_waveform
from klaam_pipeline.run_layout import EXPORT_NAME, ONNX_NAME
from klaam_pipeline.storage import atomic
from klaam_pipeline.storage.records import read_record, reporting_damage

FORMAT_VERSION = 1
_EXPORT_AGAIN = "copy the whole folder again, or export the model again"
_LOAD_ERRORS = (
    onnx_errors.Fail,
    onnx_errors.InvalidArgument,
    onnx_errors.InvalidGraph,
    onnx_errors.InvalidProtobuf,
    onnx_errors.NoSuchFile,
    onnx_errors.NotImplemented,
    onnx_errors.RuntimeException,
)
_ONLY_FATAL = 4  # onnxruntime's log level; it would print each error before it raises it


@dataclass(frozen=True, kw_only=True)
class ExportRecord:
    """The content of klaam_export.json: all that decoding needs besides the graph."""

    dtype: str
    checksums: dict[str, str]  # of the graph and its weights, so that a new export makes transcripts stale
    recorded: dict[str, Any]  # by training
    token_to_id: dict[str, int]
    token_count: int
    frame_samples: int
    min_samples: int  # for one frame
    variance_epsilon: float | None  # with which a waveform is normalised, if it is
    filterbank: dict[str, Any] | None  # its settings, if the model takes no waveform

    @classmethod
    def read(cls, model: str) -> "ExportRecord":
        file = Path(model).expanduser() / EXPORT_NAME
        stored = read_record(file, FORMAT_VERSION, _EXPORT_AGAIN)
        del stored["format_version"]
        with reporting_damage(file, _EXPORT_AGAIN):
            return cls(**stored)

    def write(self, folder: Path) -> None:
        atomic.write_json(folder / EXPORT_NAME, {"format_version": FORMAT_VERSION, **asdict(self)})


class ExportedModel(AcousticModel):
    """An exported model on the CPU. It hears one clip at a time, so no clip's text depends on another."""

    reader_threads = 2

    def __init__(self, name: str, options: DecodingOptions) -> None:
        _refuse_checkpoint_options(name, options)
        folder = Path(name).expanduser()
        self._record = record = ExportRecord.read(name)
        self.name = name
        self.recorded = record.recorded
        self.dtype_name = record.dtype
        self.frame_samples = record.frame_samples
        with reporting_damage(folder / EXPORT_NAME, _EXPORT_AGAIN):
            frame_seconds = record.frame_samples / SAMPLE_RATE
            self.alphabet = Alphabet(record.token_to_id, record.token_count, frame_seconds)
            self._filterbank = Filterbank(SimpleNamespace(**record.filterbank)) if record.filterbank else None
        self._session = _open_session(folder / ONNX_NAME)

    def emit_each(
        self, items: Iterable[Item], audio_of: Callable[[Item], Samples]
    ) -> Iterator[tuple[Item, Emissions]]:
        for item in items:
            yield item, self._emit(audio_of(item))

    def _emit(self, clip: Samples) -> Emissions:
        missing_samples = self._record.min_samples - len(clip)
        padded = np.pad(clip, (0, max(missing_samples, 0))).astype(np.float32, copy=False)
        if self._filterbank:
            features, lengths = self._filterbank([padded])
            inputs = {"input_features": features, "input_lengths": np.array(lengths, np.int64)}
            (emissions,), (frames,) = self._session.run(None, inputs)
            emissions = emissions[:frames]
        else:
            if self._record.variance_epsilon is not None:
                normalize_waveform(padded, self._record.variance_epsilon)
            ((emissions,),) = self._session.run(None, {"input_values": padded[None]})
        return emissions[:0] if missing_samples > 0 else emissions


def _refuse_checkpoint_options(name: str, options: DecodingOptions) -> None:
    """Refuse what an export cannot honour. It always computes in the precision that it was exported in."""
    if options.device not in (None, "cpu"):
        raise InputError(f"{name}: is an export, which runs on the CPU; for {options.device}, give its run")
    if options.dtype not in ("auto", "float32"):
        raise InputError(f"{name}: is an export, whose precision is fixed; leave out dtype")
    if options.target_lang:
        raise InputError(f"{name}: is an export, whose language is fixed; give target_lang to export")


def _open_session(file: Path) -> onnxruntime.InferenceSession:
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = _ONLY_FATAL
    settings.intra_op_num_threads = _count_threads()
    settings.enable_mem_pattern = False  # it would plan, and keep, memory for each length of clip
    try:
        return onnxruntime.InferenceSession(str(file), settings, providers=["CPUExecutionProvider"])
    except _LOAD_ERRORS as error:
        cause = " ".join(str(error).split())[-200:]
        raise InputError(f"{file}: cannot be loaded ({cause}); {_EXPORT_AGAIN}") from None


def _count_threads() -> int:
    """Return OMP_NUM_THREADS, or else the cores that this process may use. onnxruntime heeds neither."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdigit():
        return int(requested)
    from joblib import cpu_count

    return cpu_count(only_physical_cores=True)
