"""Loading any audio classifier, and scoring recordings of any length window by window."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray
from transformers import AutoModelForAudioClassification

from klaam_pipeline.audio import SAMPLE_RATE, AudioError, Samples
from klaam_pipeline.config.options import DEFAULT_LABEL_COLUMN, DecodingOptions
from klaam_pipeline.config.tasks import DEFAULT_CROP_SECONDS
from klaam_pipeline.errors import InputError
from klaam_pipeline.inference.runner import ModelRunner
from klaam_pipeline.modeling import fast_path, pretrained
from klaam_pipeline.modeling.encoder import pooled_head
from klaam_pipeline.modeling.families import family_of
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


class ClassifierModel(ModelRunner):
    """A classifier on its device.

    Attributes:
        labels: What the logits stand for.
        label_column: The column that it was trained to predict.
    """

    def __init__(self, name: str, options: DecodingOptions) -> None:
        super().__init__(name, options)
        config = self._config
        if not pretrained.describes_classifier(config):
            raise InputError(f"{name}: is not a classifier; train one with --task classification")
        if lacking := self._load(AutoModelForAudioClassification):
            raise InputError(f"{name}: lacks weights such as {lacking[0]}; download it again")
        self._load_extractor()
        self.labels = [str(config.id2label[number]) for number in range(config.num_labels)]
        self.label_column: str = self.recorded.get("label_column", DEFAULT_LABEL_COLUMN)
        self._window_samples = self._choose_window(
            options.window_seconds, self.recorded.get("window_seconds")
        )

        is_ours = family_of(config).has_classifier and not config.use_weighted_layer_sum
        self._set_up_forward_pass(
            pooled_head if is_ours and padding_is_neutral(config) else None, options.fast_path
        )
        logger.info("Classifying on %s", fast_path.describe_setup(self.module, self.dtype))

    def score_each(self, recordings: Iterable[Iterable[Samples]]) -> Iterator[ScoredRecording]:
        """Yield each recording's logits, in order. Only one batch of audio is held at a time."""
        unfinished: deque[ScoredRecording] = deque()

        def all_windows() -> Iterator[_Window]:
            for blocks in recordings:
                unfinished.append(ScoredRecording(summed_logits=np.zeros(len(self.labels))))
                yield from self._windows(blocks, unfinished[-1])

        for windows, inputs in self._prepared_batches(all_windows(), attrgetter("samples"), self._prepare):
            logits = self._logits(inputs).float().cpu().numpy()
            self._require_finite(logits)
            for window, row in zip(windows, logits, strict=True):
                window.recording.summed_logits += row.astype(np.float64) * window.new_samples
                window.recording.samples += window.new_samples
            while unfinished[0] is not windows[-1].recording:
                yield unfinished.popleft()
        yield from unfinished

    def _choose_window(self, given: float | None, trained_on: float | None) -> int:
        longest = self._fixed_samples / SAMPLE_RATE or _MAX_WINDOW_SECONDS
        if given is not None and not _MIN_WINDOW_SECONDS <= given <= longest:
            raise InputError(f"window_seconds is {given:g}; give {_MIN_WINDOW_SECONDS:g} to {longest:g}")
        default = longest if self._fixed_samples else DEFAULT_CROP_SECONDS
        return round((given or trained_on or default) * SAMPLE_RATE)

    def _windows(self, blocks: Iterable[Samples], recording: ScoredRecording) -> Iterator[_Window]:
        """Yield the windows that `place_windows` gives, without knowing the recording's length."""
        length = self._window_samples
        previous = rest = np.empty(0, np.float32)
        try:
            for block in blocks:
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
