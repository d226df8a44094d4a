"""Loading any audio classifier, and scoring recordings of any length window by window."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoModelForAudioClassification

from klaam_pipeline.audio import SAMPLE_RATE, AudioError, Samples
from klaam_pipeline.config.options import DEFAULT_LABEL_COLUMN, DecodingOptions
from klaam_pipeline.config.recipe import DEFAULT_CROP_SECONDS
from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling import devices, fast_path, precision, pretrained
from klaam_pipeline.modeling.encoder import install_forward
from klaam_pipeline.modeling.families import CLASSIFIERS, WHISPER
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.modeling.masked_group_norm import padding_is_neutral

logger = logging.getLogger(__name__)

_MIN_WINDOW_SECONDS = 0.5
_MAX_WINDOW_SECONDS = 120.0


@dataclass(kw_only=True)
class ScoredRecording:
    """A recording's logits, summed over its windows by the samples that each adds."""

    summed_logits: NDArray[np.float64]
    samples: int = 0
    error: AudioError | None = None

    @property
    def logits(self) -> NDArray[np.float64]:
        return self.summed_logits / self.samples


@dataclass(frozen=True)
class _Window:
    samples: Samples
    new_samples: int  # fewer than its length where it overlaps the one before
    recording: ScoredRecording


class ClassifierModel:
    """A classifier on its device. In float32, a recording's result does not depend on its batch.

    Attributes:
        labels: What the logits stand for.
        label_column: The column that it was trained to predict.
    """

    def __init__(self, name: str, options: DecodingOptions) -> None:
        self.name = name
        self._device = devices.choose_device(options.device)
        self.dtype = precision.choose_dtype(options.dtype, self._device)
        batch_seconds = options.batch_seconds or devices.inference_batch_seconds(self._device)
        self._batch_samples = batch_seconds * SAMPLE_RATE

        config = pretrained.load_config(name)
        if not pretrained.describes_classifier(config):
            raise InputError(f"{name}: is not a classifier; train one with --task classification")
        model, missing_keys = pretrained.load_model(name, config, AutoModelForAudioClassification)
        if lacking := sorted(key for key in missing_keys if "masked_spec_embed" not in key):
            raise InputError(f"{name}: lacks weights such as {lacking[0]}; download it again")
        with devices.explaining_out_of_memory(self._device, "free memory, or use another device"):
            self._model = model.to(self._device).eval().requires_grad_(False)
        self.labels = [str(config.id2label[number]) for number in range(config.num_labels)]
        settings = getattr(config, "klaam_pipeline", {})
        self.label_column: str = settings.get("label_column", DEFAULT_LABEL_COLUMN)

        self._extractor = pretrained.load_feature_extractor(name, config)
        # Any other architecture runs the transformers forward pass, unpadded.
        is_known = config.model_type in CLASSIFIERS and not config.use_weighted_layer_sum
        self._featurizer = (
            Featurizer(config, self._extractor) if is_known and padding_is_neutral(config) else None
        )
        self._fixed_samples = self._extractor.n_samples if config.model_type == WHISPER else 0
        self._window_samples = self._choose_window(options.window_seconds, settings.get("window_seconds"))
        self._set_up_forward_pass(options.fast_path)

    def score_each(self, recordings: Iterable[Iterable[Samples]]) -> Iterator[ScoredRecording]:
        """Yield each recording's logits, in order. Only one batch of audio is held at a time."""
        waiting: deque[ScoredRecording] = deque()
        batch: list[_Window] = []
        for blocks in recordings:
            recording = ScoredRecording(summed_logits=np.zeros(len(self.labels)))
            waiting.append(recording)
            for window in self._windows(blocks, recording):
                if batch and not self._can_share_batch([*batch, window]):
                    self._score_batch(batch)
                    batch = []
                    while waiting[0] is not recording:
                        yield waiting.popleft()
                batch.append(window)
        if batch:
            self._score_batch(batch)
        yield from waiting

    def _choose_window(self, given: float | None, trained_on: float | None) -> int:
        longest = self._fixed_samples / SAMPLE_RATE or _MAX_WINDOW_SECONDS
        if given is not None and not _MIN_WINDOW_SECONDS <= given <= longest:
            raise InputError(f"window_seconds is {given:g}; give {_MIN_WINDOW_SECONDS:g} to {longest:g}")
        default = longest if self._fixed_samples else DEFAULT_CROP_SECONDS
        return round((given or trained_on or default) * SAMPLE_RATE)

    def _set_up_forward_pass(self, use_fast_path: bool | None) -> None:
        devices.disable_cudnn_attention()
        if self._featurizer:
            candidates = fast_path.candidate_paths(self._model, self._device, use_fast_path)
            install_forward(self._model)
            fast_path.enable_fast_path(self._model, self._featurizer, candidates, self.dtype)
        elif use_fast_path:
            raise InputError(
                f"{self.name}: the fast path does not apply to this architecture; drop fast_path"
            )
        precision.round_matrices(self._model, self.dtype)
        logger.info("Classifying on %s", fast_path.describe_setup(self._model, self.dtype))

    def _windows(self, blocks: Iterable[Samples], recording: ScoredRecording) -> Iterator[_Window]:
        """Yield the windows that `place_windows` gives, without knowing the recording's length."""
        length = self._window_samples
        previous = rest = np.empty(0, np.float32)
        try:
            for block in blocks:
                if not np.isfinite(block).all():
                    raise AudioError("it holds NaN or infinite samples", "export it again")
                rest = np.concatenate([rest, block])
                while len(rest) >= length:
                    previous, rest = rest[:length], rest[length:]
                    yield _Window(previous, length, recording)
        except AudioError as error:
            recording.error = error
            return
        if len(rest):
            yield _Window(np.concatenate([previous, rest])[-length:], len(rest), recording)
        elif not len(previous):
            recording.error = AudioError("it is empty")

    def _can_share_batch(self, windows: Sequence[_Window]) -> bool:
        lengths = [self._fixed_samples or len(window.samples) for window in windows]
        fits = max(lengths) * len(lengths) <= self._batch_samples
        return fits and (self._featurizer is not None or len(set(lengths)) == 1)

    @torch.inference_mode()
    def _score_batch(self, windows: Sequence[_Window]) -> None:
        clips = [window.samples for window in windows]
        if self._featurizer:
            features, lengths = self._featurizer(clips)
            arguments = {"features": features, "lengths": lengths}
        else:
            shortest = round(_MIN_WINDOW_SECONDS * SAMPLE_RATE)
            padded = [np.pad(clip, (0, max(shortest - len(clip), 0))) for clip in clips]
            arguments = dict(self._extractor(padded, sampling_rate=SAMPLE_RATE, return_tensors="pt"))
        with (
            devices.explaining_out_of_memory(self._device, "lower batch_seconds"),
            precision.computing_in(self.dtype, self._device),
        ):
            output = self._model(**devices.to_device(arguments, self._device))
        logits = output if self._featurizer else output.logits
        for window, row in zip(windows, logits.float().cpu().numpy(), strict=True):
            window.recording.summed_logits += row.astype(np.float64) * window.new_samples
            window.recording.samples += window.new_samples


def to_probabilities(logits: NDArray[np.float64], labels: Sequence[str]) -> dict[str, float]:
    exponentials = np.exp(logits - logits.max())
    return dict(zip(labels, (exponentials / exponentials.sum()).tolist(), strict=True))
