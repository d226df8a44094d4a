"""The Python interface for labelling recordings of any length, such as by their dialect."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from klaam_pipeline.audio import SAMPLE_RATE, files_in
from klaam_pipeline.audio.ffmpeg import track_specifier
from klaam_pipeline.audio.inputs import AudioInput, Recording, as_recording
from klaam_pipeline.config.options import CorpusOptions, DecodingOptions, DType, PathLike
from klaam_pipeline.errors import InputError
from klaam_pipeline.inference.classifier_model import ClassifierModel, ScoredRecording
from klaam_pipeline.scoring.accuracy import to_probabilities


@dataclass(frozen=True, kw_only=True)
class Classification:
    """What a classifier makes of one recording.

    Attributes:
        label: The most probable class.
        probabilities: Each class's probability, the highest first. They add up to 1.
        seconds: The recording's length.
    """

    label: str
    probabilities: dict[str, float]
    seconds: float

    @classmethod
    def of(cls, scored: ScoredRecording, labels: Sequence[str]) -> "Classification":
        ranked = sorted(to_probabilities(scored.logits, labels).items(), key=lambda item: -item[1])
        return cls(label=ranked[0][0], probabilities=dict(ranked), seconds=scored.samples / SAMPLE_RATE)


class Classifier:
    """An audio classifier that labels recordings of any length, in bounded memory.

    A long recording is scored window by window, and the windows' logits are averaged. The keywords are the
    flags of `klaam-pipeline classify`.

    Args:
        model: A run of `train --task classification`, or any other folder or Hub id that
            `AutoModelForAudioClassification` opens.
        device: A torch device, such as "cpu" or "cuda:1". By default a GPU if there is one.
        dtype: "float32", "bfloat16", "float16", or "auto" for bfloat16 where the hardware has it.
        batch_seconds: The audio in one batch. By default 240 on a GPU and 20 on a CPU.
        window_seconds: The length of a window. By default the model's `crop_seconds`, or 10.
        fast_path: Whether to use the faster forward pass. By default it is used where it applies.
        audio_track: The track of a video that has several, counted from 1. By default the Arabic one.

    Attributes:
        labels: The classes that the model knows.

    Raises:
        InputError: If the model cannot be loaded or is no classifier, or a keyword has a wrong value.
        OutOfMemoryError: If the model does not fit on the device.

    Example:
        >>> Classifier("runs/adi5").classify("episode.mp3").label
        'EGY'
    """

    def __init__(
        self,
        model: PathLike,
        *,
        device: str | None = None,
        dtype: DType = "auto",
        batch_seconds: float | None = None,
        window_seconds: float | None = None,
        fast_path: bool | None = None,
        audio_track: int | None = None,
    ) -> None:
        self._track = track_specifier(CorpusOptions(audio_track=audio_track).audio_track)
        options = DecodingOptions(
            device=device,
            dtype=dtype,
            batch_seconds=batch_seconds,
            window_seconds=window_seconds,
            fast_path=fast_path,
        )
        self._model = ClassifierModel(os.fspath(model), options)
        self.labels = list(self._model.labels)

    def classify(self, audio: AudioInput, sampling_rate: int = SAMPLE_RATE) -> Classification:
        """Label one recording.

        Args:
            audio: A file's path, an array, or a dataset row's audio, as `Recognizer.transcribe` takes it.
            sampling_rate: The rate of a bare array, in Hz.

        Returns:
            The most probable label, and each label's probability.

        Raises:
            InputError: If the audio is empty, or cannot be decoded to its end.
            OutOfMemoryError: If a batch does not fit on the device.

        Example:
            >>> classifier.classify(samples, sampling_rate=44_100).probabilities["EGY"]
        """
        (result,) = classify_each(self._model, [as_recording(audio, sampling_rate, self._track)])
        if isinstance(result, InputError):
            raise result
        return result

    def classify_all(
        self, paths: PathLike | Iterable[PathLike]
    ) -> Iterator[tuple[Path, Classification | InputError]]:
        """Label many files. Short ones share batches, and a bad one does not stop the rest.

        Args:
            paths: One or more audio files or folders. A folder stands for all the audio files below it.

        Returns:
            An iterator of each file with its result, or with the InputError that says why it has none.

        Raises:
            InputError: If a folder holds no audio files.
            OutOfMemoryError: If a batch does not fit on the device.

        Example:
            >>> results = dict(classifier.classify_all("archive"))
        """
        if isinstance(paths, str | os.PathLike):
            paths = [paths]
        files = [file for path in paths for file in files_in(Path(path))]
        recordings = [as_recording(file, SAMPLE_RATE, self._track) for file in files]
        return zip(files, classify_each(self._model, recordings), strict=True)


def classify_each(
    model: ClassifierModel, recordings: Sequence[Recording]
) -> Iterator[Classification | InputError]:
    scored_recordings = model.score_each(recording.read() for recording in recordings)
    for recording, scored in zip(recordings, scored_recordings, strict=True):
        yield recording.explain(scored.error) if scored.error else Classification.of(scored, model.labels)
