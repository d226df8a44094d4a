"""The Python interface for transcribing and aligning recordings of any length."""

import logging
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Literal

import numpy as np

from klaam_pipeline.audio import SAMPLE_RATE, AudioError, Samples, files_in
from klaam_pipeline.audio.ffmpeg import track_specifier
from klaam_pipeline.audio.inputs import AudioInput, Recording, as_recording
from klaam_pipeline.config.options import MIN_SPOKEN_SCORE, CorpusOptions, DecodingOptions, DType, PathLike
from klaam_pipeline.errors import InputError
from klaam_pipeline.inference.aligner import Aligner
from klaam_pipeline.inference.chunking import stream_each
from klaam_pipeline.inference.decoder import Decoder, load_decoder
from klaam_pipeline.inference.transcript import Alignment, Transcript, join_channels
from klaam_pipeline.inference.whisper_decoder import WhisperTranscript
from klaam_pipeline.prepare.model_pass import UnalignableError
from klaam_pipeline.prepare.slicing import DEFAULT_MAX_SECONDS, DEFAULT_MIN_SECONDS, Bounds

logger = logging.getLogger(__name__)


class Recognizer:
    """A CTC model or Whisper, which transcribes recordings of any length. A CTC model also aligns text.

    The keywords are the flags of `klaam-pipeline transcribe`. Threads may share one, and take turns at it.

    Args:
        model: A checkpoint fine-tuned for CTC, or of Whisper: a folder, or an id on the Hugging Face Hub.
            Or a folder that `export` wrote, which runs on the CPU without torch.
        lm: A language model for beam search: ARPA, plain or gzipped, or a KenLM binary. By default the
            model's own, if training kept one. With False, or with neither, decoding is greedy.
        lm_weight: The weight of the language model's log probability. By default as tuned, or 0.5.
        word_bonus: What each word adds to a hypothesis's score. By default as tuned, or 1.
        unknown_penalty: The cost of a word that the language model lacks. By default as tuned, or 6.
        hotwords: A text file of names and phrases to favour, one on each line. They are Whisper's prompt.
        beam_size: The number of hypotheses that beam search keeps.
        device: A torch device, such as "cpu" or "cuda:1". By default a GPU if there is one.
        dtype: "float32", "bfloat16", "float16", or "auto" for half precision where the hardware has it.
        batch_seconds: The audio in one batch. By default 240 on a GPU and 20 on a CPU.
        window_seconds: The length, from 4 to 120, of the overlapping windows that long audio is cut into.
            By default that of the model's longest training clip, kept between 6 and 20.
        vad: Whether to cut long audio at its pauses and changes of speaker. Without it, all of it goes
            through plain windows, and Whisper also hears what is not speech.
        target_lang: The language adapter of an MMS model, or Whisper's language. By default Arabic.
        fast_path: Whether to use the faster forward pass, which gives the same output. By default it is
            used where it applies.
        audio_track: The track of a video that has several, counted from 1. By default the Arabic one.
        channel: The channel to hear, counted from 1. By default each side of a call is heard by itself, and
            other stereo is mixed.

    Raises:
        InputError: If the model or the language model cannot be loaded, or a keyword has a wrong value.
        OutOfMemoryError: If the model does not fit on the device.

    Example:
        >>> recognizer = Recognizer("runs/egyptian")
        >>> print(recognizer.transcribe("episode.mp3").text)
    """

    def __init__(
        self,
        model: PathLike,
        *,
        lm: PathLike | Literal[False] | None = None,
        lm_weight: float | None = None,
        word_bonus: float | None = None,
        unknown_penalty: float | None = None,
        hotwords: PathLike | None = None,
        beam_size: int = 50,
        device: str | None = None,
        dtype: DType = "auto",
        batch_seconds: float | None = None,
        window_seconds: float | None = None,
        vad: bool = True,
        target_lang: str | None = None,
        fast_path: bool | None = None,
        audio_track: int | None = None,
        channel: int | None = None,
    ) -> None:
        reading = CorpusOptions(audio_track=audio_track, channel=channel)
        self._track = track_specifier(reading.audio_track)
        self._channel = reading.channel
        self._lock = threading.Lock()
        self._options = DecodingOptions(
            lm=os.fspath(lm) if isinstance(lm, os.PathLike) else lm,
            lm_weight=lm_weight,
            word_bonus=word_bonus,
            unknown_penalty=unknown_penalty,
            hotwords=os.fspath(hotwords) if isinstance(hotwords, os.PathLike) else hotwords,
            beam_size=beam_size,
            device=device,
            dtype=dtype,
            batch_seconds=batch_seconds,
            window_seconds=window_seconds,
            vad=vad,
            target_lang=target_lang,
            fast_path=fast_path,
        )
        self._decoder = load_decoder(os.fspath(model), self._options)

    def transcribe(self, audio: AudioInput, sampling_rate: int = SAMPLE_RATE) -> Transcript:
        """Transcribe one recording of any length.

        Args:
            audio: The recording, in one of these forms, at any sample rate.

                - The path of an audio file, its bytes, or the file opened in binary mode.
                - An array of floats or signed PCM integers, with or without an axis of channels.
                - `{"array": ..., "sampling_rate": ...}`.
                - `{"bytes": ..., "path": ...}`, the `audio` of a prepared dataset's row. The bytes are
                  those of an audio file in any format. Without them, the path is read.
                - The decoder that `datasets` gives for an `Audio` column.
            sampling_rate: The rate of a bare array, in Hz. The other forms carry their rate.

        Returns:
            The words, with their times and confidences.

        Raises:
            InputError: If `audio` has none of these forms, or cannot be decoded to its end.
            OutOfMemoryError: If a batch does not fit on the device.

        Example:
            >>> transcript = recognizer.transcribe("episode.mp3")
            >>> for word in transcript.words:
            ...     print(word.start, word.end, word.text)
            >>> recognizer.transcribe(samples, sampling_rate=44_100)
            >>> recognizer.transcribe(clips["dev"][0]["audio"])
        """
        (result,) = self._transcribe_each([as_recording(audio, sampling_rate, self._track)])
        if isinstance(result, InputError):
            raise result
        return result

    def transcribe_all(
        self, paths: PathLike | Iterable[PathLike]
    ) -> Iterator[tuple[Path, Transcript | InputError]]:
        """Transcribe many files. Short ones share batches, and a bad one does not stop the rest.

        Args:
            paths: One or more audio files or folders. A folder stands for all the audio files below it.

        Returns:
            An iterator that transcribes as it goes. It gives each file with its transcript, or with the
            InputError that says why the file cannot be read.

        Raises:
            InputError: If a folder holds no audio files.
            OutOfMemoryError: If a batch does not fit on the device.

        Example:
            >>> for file, result in recognizer.transcribe_all("archive"):
            ...     print(file, result if isinstance(result, InputError) else result.text)
        """
        if isinstance(paths, str | os.PathLike):
            paths = [paths]
        files = [file for path in paths for file in files_in(Path(path))]
        recordings = [as_recording(file, SAMPLE_RATE, self._track) for file in files]
        return zip(files, self._transcribe_each(recordings), strict=True)

    def align(
        self,
        audio: AudioInput,
        text: str,
        sampling_rate: int = SAMPLE_RATE,
        *,
        max_seconds: float = DEFAULT_MAX_SECONDS,
        min_score: float = MIN_SPOKEN_SCORE,
    ) -> Alignment:
        """Find when each word of a known transcript is spoken, by forced alignment.

        Args:
            audio: The recording, in any form that `transcribe` takes.
            text: Its transcript. A line break ends an utterance that has lasted a second.
            sampling_rate: The rate of a bare array, in Hz.
            max_seconds: The greatest length of an utterance.
            min_score: The lowest score at which an utterance `is_spoken`.

        Returns:
            Every word of `text` with its times, and the words grouped into utterances to train on.

        Raises:
            InputError: If the audio cannot be read or is too short for the text, or if the model can
                spell none of the words.
            OutOfMemoryError: If a batch does not fit on the device.

        Example:
            >>> alignment = recognizer.align("lecture.mp3", Path("lecture.txt").read_text("utf-8"))
            >>> for utterance in alignment.utterances:
            ...     print(utterance.start, utterance.end, utterance.score, utterance.text)
        """
        recording = as_recording(audio, sampling_rate, self._track)
        bounds = Bounds(min(DEFAULT_MIN_SECONDS, max_seconds), max_seconds)
        decoder = self._decoder
        if not isinstance(decoder, Decoder):
            raise InputError(f"{decoder.model.name}: is a Whisper model, and aligning needs a CTC model")
        channels = recording.choose_channels(self._channel)
        samples = recording.read(channels[0] if len(channels) == 1 else None)  # a call's text has both sides
        try:
            with self._lock:
                stream = next(stream_each(decoder.model, [samples], decoder.window_seconds, vad=False))
                emissions = np.concatenate(list(stream))
            return Aligner(decoder.model).align(emissions, stream.seconds, text, bounds, min_score)
        except AudioError as error:
            raise recording.explain(error) from None
        except UnalignableError as error:
            raise InputError(f"{recording.name}: {error}") from None

    def _transcribe_each(self, recordings: Sequence[Recording]) -> Iterator[Transcript | InputError]:
        chosen: deque[list[int | None]] = deque()  # of the recordings that the decoder has begun

        def all_channels() -> Iterator[Iterator[Samples]]:
            for recording in recordings:
                channels = recording.choose_channels(self._channel)
                chosen.append(channels)
                yield from map(recording.read, channels)

        results = self._decoder.transcribe_each(all_channels(), vad=self._options.vad)
        for recording in recordings:
            with self._lock:
                sides = [next(results)]
                channels = chosen.popleft()
                sides += islice(results, len(channels) - 1)
            yield _join(recording, dict(zip(channels, sides, strict=True)))
        next(results, None)  # so that the decoder's threads end


def _join(recording: Recording, sides: dict[int | None, Transcript | AudioError]) -> Transcript | InputError:
    by_channel = {}
    for channel, side in sides.items():
        if isinstance(side, AudioError):
            return recording.explain(side)
        if isinstance(side, WhisperTranscript) and side.loop_starts:
            message = "%s: Whisper repeats itself after %s s; that is cut out, and words may be missing"
            logger.warning(message, recording.name, ", ".join(f"{start:.0f}" for start in side.loop_starts))
        if channel is None:
            return side
        by_channel[channel] = side
    return join_channels(by_channel)
