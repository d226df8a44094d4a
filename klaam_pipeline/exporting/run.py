"""`export` from top to bottom: write a model as ONNX, compare it with its source, and publish the folder."""

import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import as_file, files
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from klaam_pipeline import audio
from klaam_pipeline.audio import SAMPLE_RATE, Samples
from klaam_pipeline.config.options import DecodingOptions, ExportDType
from klaam_pipeline.data.overlap import find_trained_record
from klaam_pipeline.errors import InputError
from klaam_pipeline.exporting.graphs import ConformerGraph, WaveformGraph
from klaam_pipeline.exporting.onnx_files import write_graph
from klaam_pipeline.inference.acoustic_model import AcousticModel
from klaam_pipeline.inference.alphabet import Alphabet, Emissions, greedy_path
from klaam_pipeline.inference.ctc_checkpoint import CTCCheckpoint
from klaam_pipeline.inference.exported_model import ExportedModel, ExportRecord
from klaam_pipeline.inference.lm_weights import locate_file
from klaam_pipeline.inference.model_files import has_own_lm
from klaam_pipeline.modeling import pretrained
from klaam_pipeline.modeling.ctc.vocabulary import WORD_START
from klaam_pipeline.modeling.families import family_of
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.modeling.inputs import HOP_SAMPLES, Filterbank
from klaam_pipeline.run_layout import (
    EXPORT_FILES,
    EXPORT_NAME,
    LM_NAME,
    LM_WEIGHTS_NAME,
    MODEL_CONFIG_NAME,
    ONNX_NAME,
    ONNX_WEIGHTS_NAME,
    OWN_LM_KEY,
    TOKENS_NAME,
    TRAINED_CLIPS_NAME,
    is_run,
)
from klaam_pipeline.storage import atomic, outputs
from klaam_pipeline.storage.fingerprints import checksum_file

logger = logging.getLogger(__name__)

_SPEECH = "demo/corpora/programmes/wav/synthetic_01.opus"  # in this package
_CLIP_EDGES = (0.6, 3.91, 5.0, 16.0)  # seconds; no clip has the length that is traced
# The share of probability that may move to other tokens, in the frames where a letter is heard.
_TOLERANCE = {"float32": 0.005, "int8": 0.25}  # int8 can move 0.11 without raising the CER


@dataclass(frozen=True, kw_only=True)
class Export:
    """A model that has been exported. As a string, it is a summary for the terminal.

    Attributes:
        folder: What `Recognizer` and `--model` take.
        dtype: "float32" or "int8".
        megabytes: The size of the weights.
        difference: The share of probability that it gives to other tokens than its source does, on speech.
        has_lm: Whether the folder holds the model's language model.
    """

    folder: Path
    dtype: str
    megabytes: float
    difference: float
    has_lm: bool

    def __str__(self) -> str:
        lm = ", and the language model, whose n-grams are the corpus's text" if self.has_lm else ""
        return (
            f"{self.folder}: {self.megabytes:,.0f} MB of weights in {self.dtype}{lm}\n"
            f"On speech, its probabilities differ from the source's by {self.difference:.2%}, where "
            f"{_TOLERANCE[self.dtype]:.1%} is allowed; klaam-pipeline evaluate gives its error rates"
        )


def export_model(
    name: str, folder: Path, dtype: ExportDType, target_lang: str | None, *, overwrite: bool
) -> Export:
    """Export a CTC model. Nothing in `folder` changes unless the export agrees with the model."""
    _require_exportable(name)
    _require_free(folder, overwrite=overwrite)
    options = DecodingOptions(device="cpu", dtype="float32", fast_path=False, target_lang=target_lang)
    source = CTCCheckpoint(name, options)
    clips = _read_speech()
    expected = _emit_all(source, clips)  # now, since tracing changes the model
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder, prefix=".export-") as temporary, atomic.naming_full_disk(folder):
        draft = Path(temporary)
        logger.info("Writing ONNX, which takes a minute or two")
        _copy_companions(name, draft)
        _write_model(source, draft, dtype)
        found = _emit_all(ExportedModel(str(draft), DecodingOptions()), clips)
        difference = _measure_difference(expected, found, source.alphabet.blank)
        if not difference <= _TOLERANCE[dtype]:  # true for NaN too
            advice = "export it without --dtype int8" if dtype == "int8" else "please report this"
            raise InputError(
                f"{name}: its export differs from it by {difference:.1%} on speech, where "
                f"{_TOLERANCE[dtype]:.1%} is allowed, so nothing is written; {advice}"
            )
        _publish(draft, folder)
    return Export(
        folder=folder,
        dtype=dtype,
        megabytes=(folder / ONNX_WEIGHTS_NAME).stat().st_size / 1e6,
        difference=difference,
        has_lm=(folder / LM_NAME).is_file(),
    )


def _require_exportable(name: str) -> None:
    config = pretrained.load_config(name)
    family = family_of(config)
    if pretrained.describes_classifier(config):
        raise InputError(f"{name}: is a classifier, and only a CTC model is exported; give a recogniser")
    if family.generates_text:
        raise InputError(
            f"{name}: is {family.description}, and only a CTC model is exported; convert it for "
            "faster-whisper with CTranslate2's ct2-transformers-converter"
        )
    if not family.has_ctc:
        raise InputError(
            f"{name}: is a {config.model_type} model; only the families that train here are exported"
        )


def _require_free(folder: Path, *, overwrite: bool) -> None:
    if folder.is_file() or is_run(folder) or (folder / MODEL_CONFIG_NAME).exists():
        raise InputError(
            f"{folder}: is a file, a run or a model; give a folder of its own, such as {folder}-onnx"
        )
    outputs.require_replaceable((folder / name for name in EXPORT_FILES), overwrite=overwrite)


def _read_speech() -> list[Samples]:
    with as_file(files("klaam_pipeline") / _SPEECH) as file:
        samples = np.concatenate(list(audio.stream(file)))
    edges = [round(seconds * SAMPLE_RATE) for seconds in _CLIP_EDGES]
    return [samples[start:end] for start, end in pairwise(edges)]


def _emit_all(model: AcousticModel, clips: Sequence[Samples]) -> Emissions:
    return np.concatenate([emissions for _, emissions in model.emit_each(clips, lambda clip: clip)])


def _measure_difference(expected: Emissions, found: Emissions, blank: int) -> float:
    """Return the mean total variation distance. Frames in which both hear a blank would dilute it."""
    if expected.shape != found.shape:
        return 1.0
    distances = np.abs(np.exp(expected) - np.exp(found)).sum(axis=1) / 2
    has_letter = (greedy_path(expected) != blank) | (greedy_path(found) != blank)
    return float(distances.sum() / has_letter.sum() if has_letter.any() else distances.mean())


def _copy_companions(name: str, draft: Path) -> None:
    """Copy the language model, its weights, and the fingerprints by which `evaluate` knows trained clips."""
    has_lm = has_own_lm(name)
    companions = {
        LM_NAME: locate_file(name, LM_NAME) if has_lm else None,
        LM_WEIGHTS_NAME: locate_file(name, LM_WEIGHTS_NAME),
        TRAINED_CLIPS_NAME: find_trained_record(name),
    }
    for file_name, file in companions.items():
        if file:
            shutil.copyfile(file, draft / file_name)
    if has_lm and not companions[LM_NAME]:
        logger.warning("%s: lacks its language model, %s, so the export decodes greedily", name, LM_NAME)


def _write_model(source: CTCCheckpoint, draft: Path, dtype: str) -> None:
    featurizer = source.featurizer
    assert featurizer, "every family that trains here has one"
    if featurizer.takes_waveform:
        write_graph(WaveformGraph(source.module), draft, dtype, {})
    else:
        subsampling = source.frame_samples // (HOP_SAMPLES * featurizer.extractor.stride)
        for_sherpa = {
            "model_type": "w2v-bert-ctc",
            "version": "2",
            "vocab_size": str(source.alphabet.size),
            "subsampling_factor": str(subsampling),
        }
        write_graph(ConformerGraph(source.module), draft, dtype, for_sherpa)
    atomic.write_text(draft / TOKENS_NAME, _list_tokens(source.alphabet))
    normalizes = featurizer.takes_waveform and featurizer.extractor.do_normalize
    ExportRecord(
        dtype=dtype,
        checksums={name: checksum_file(draft / name) for name in (ONNX_NAME, ONNX_WEIGHTS_NAME)},
        recorded={**source.recorded, OWN_LM_KEY: (draft / LM_NAME).is_file()},
        token_to_id=source.token_to_id,
        token_count=source.alphabet.size,
        frame_samples=source.frame_samples,
        min_samples=featurizer.min_samples,
        variance_epsilon=featurizer.variance_epsilon if normalizes else None,
        filterbank=_filterbank_settings(featurizer),
    ).write(draft)


def _filterbank_settings(featurizer: Featurizer) -> dict[str, object] | None:
    if featurizer.takes_waveform:
        return None
    return {key: np.asarray(getattr(featurizer.extractor, key)).tolist() for key in Filterbank.SETTINGS}


def _list_tokens(alphabet: Alphabet) -> str:
    """Return tokens.txt as sherpa-onnx reads it: a token and its id on each line."""
    tokens = {token_id: token for token, token_id in alphabet.token_to_id.items()}
    tokens[alphabet.blank] = "<blk>"
    if alphabet.word_delimiter is not None:
        tokens[alphabet.word_delimiter] = WORD_START
    return "".join(f"{tokens.get(token_id, '<unk>')} {token_id}\n" for token_id in range(alphabet.size))


def _publish(draft: Path, folder: Path) -> None:
    """Move the files in. The record is removed first and written last, so a mixed folder never opens."""
    (folder / EXPORT_NAME).unlink(missing_ok=True)
    for name in EXPORT_FILES:
        if (draft / name).exists():
            outputs.publish(draft / name, folder / name)
        else:
            (folder / name).unlink(missing_ok=True)
