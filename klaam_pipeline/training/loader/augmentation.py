"""Data augmentation: speed, reverberation, noise, telephone speech, gain and SpecAugment masks."""

import logging
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray

from klaam_pipeline import audio
from klaam_pipeline.audio import SAMPLE_RATE, Samples, change_speed
from klaam_pipeline.config.recipe import AugmentationSettings, Recipe
from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.storage.cache import InUse, cache_folder, compute_once
from klaam_pipeline.storage.fingerprints import digest_bytes, file_state

logger = logging.getLogger(__name__)

_STORED_DTYPE = np.dtype("<f2")  # it keeps the faint tail of an impulse response, in half the space
_LENGTH_DTYPE = np.dtype("<i8")
MAX_MASK_SHARE = 0.2  # of a clip that one SpecAugment mask may hide
_TELEPHONE_RATE = 8_000
_TELEPHONE_BAND = (300, 3_400)  # Hz
_MU_LAW_LEVELS = 256


class NoiseBank:
    """The recordings of a folder, laid end to end in one cached file of raw samples."""

    def __init__(self, folder: Path, cache: Path, channel: int | None = None) -> None:
        if not folder.is_dir():
            raise InputError(f"{folder}: folder not found; give a folder that holds audio files")
        files = audio.files_in(folder)
        listing = [(file.relative_to(folder).as_posix(), file.stat().st_size) for file in files]
        self.fingerprint = _digest(listing)  # the same for a copy of the folder
        entry = cache / f"sounds-{_digest([listing, channel, list(map(file_state, files))])}"
        self._in_use = InUse(entry)
        self._file = entry / "samples.f16"
        compute_once(self._file, partial(_write_bank, files, channel))
        lengths_start = self._file.stat().st_size - len(files) * _LENGTH_DTYPE.itemsize
        self.lengths = np.fromfile(self._file, _LENGTH_DTYPE, offset=lengths_start)  # samples
        self._starts = self.lengths.cumsum() - self.lengths

    def read(self, index: int, start: int = 0, max_samples: int | None = None) -> audio.Samples:
        """Return one recording's samples from `start` on."""
        remaining = int(self.lengths[index]) - start
        count = min(max_samples or remaining, remaining)
        offset = (int(self._starts[index]) + start) * _STORED_DTYPE.itemsize
        return np.fromfile(self._file, _STORED_DTYPE, count, offset=offset).astype(np.float32)


def _write_bank(files: list[Path], channel: int | None, bank: Path) -> None:
    """Write the samples of all the files, and then the length of each."""
    with bank.open("wb") as output:
        lengths = [_append_recording(file, channel, output) for file in files]
        output.write(np.array(lengths, _LENGTH_DTYPE).tobytes())


def _append_recording(file: Path, channel: int | None, output: BinaryIO) -> int:
    """Decode `file` into `output`, and return its number of samples."""
    length = 0
    is_audible = False
    try:
        with closing(audio.stream(file, channel)) as blocks:
            for block in blocks:
                if not (np.abs(block) <= np.finfo(_STORED_DTYPE).max).all():
                    raise audio.AudioError("it holds NaN or infinite samples")
                samples = block.astype(_STORED_DTYPE)
                length += len(samples)
                is_audible = is_audible or bool(samples.any())
                output.write(samples.tobytes())
    except audio.AudioError as error:
        raise InputError(f"{file}: cannot be decoded ({error}); repair or remove it") from error
    if not is_audible:
        raise InputError(f"{file}: is silent; remove it")
    return length


def _digest(value: object) -> str:
    return digest_bytes(ascii(value).encode())[:16]


@dataclass(frozen=True)
class Augmentation:
    """The waveform augmentations that a recipe asks for."""

    settings: AugmentationSettings
    noises: NoiseBank | None = None
    rooms: NoiseBank | None = None  # impulse responses

    @classmethod
    def of(cls, recipe: Recipe) -> "Augmentation":
        """Return the recipe's augmentation. Noises and impulse responses are decoded unless cached."""
        return cls(
            recipe,
            noises=_open_bank(recipe, recipe.noise_dir, channel=None),
            # Mixing the microphones of an impulse response would add a comb filter.
            rooms=_open_bank(recipe, recipe.reverb_dir, channel=1),
        )

    def __call__(self, clip: Samples, speed: float, rng: Generator) -> Samples:
        """Return the clip at `speed`, with each other augmentation applied at its probability."""
        settings = self.settings
        clip = change_speed(clip, speed)
        if self.rooms and rng.random() < settings.reverb_prob:
            room = int(rng.integers(len(self.rooms.lengths)))
            clip = reverberate(clip, self.rooms.read(room))
        if self.noises and rng.random() < settings.noise_prob:
            noise = _draw_noise(self.noises, len(clip), rng)
            snr_db = rng.uniform(settings.noise_min_snr_db, settings.noise_max_snr_db)
            clip = add_noise(clip, noise, snr_db)
        if settings.telephone_prob and rng.random() < settings.telephone_prob:
            clip = through_telephone(clip)
        return clip

    def draw_gain(self, rng: Generator) -> float:
        """Return an amplitude factor that is uniform in decibels, within `gain_db` either way."""
        return 10 ** (rng.uniform(-1, 1) * self.settings.gain_db / 20)


def check_gain(recipe: Recipe, featurizer: Featurizer) -> None:
    """Refuse or warn of a gain_db that cannot reach the model's layers."""
    if not recipe.gain_db:
        return
    name = recipe.model_name_or_path
    config = featurizer.config
    if not featurizer.takes_waveform:
        raise InputError(f"{name}: has features that no gain changes; drop gain_db")
    if getattr(config, "feat_extract_norm", None) == "group" or not config.conv_bias:
        logger.warning(
            "%s: the norm after its first convolution undoes any gain, so gain_db has no effect", name
        )


def reverberate(clip: Samples, response: Samples) -> Samples:
    """Convolve a clip with an impulse response, and keep its length, timing and power."""
    delay = int(np.abs(response).argmax())  # of the direct sound
    fft_size = 1 << (len(clip) + len(response)).bit_length()
    spectrum = np.fft.rfft(clip, fft_size) * np.fft.rfft(response, fft_size)
    wet = np.fft.irfft(spectrum)[delay : delay + len(clip)]
    if not wet.any():
        return clip
    return (wet * np.sqrt(_power(clip) / _power(wet))).astype(np.float32)


def add_noise(clip: Samples, noise: Samples, snr_db: float) -> Samples:
    """Mix in noise of the same length, at a signal-to-noise ratio in decibels."""
    from torchaudio import functional

    if not noise.any():  # no gain makes a silent stretch loud enough
        return clip
    return functional.add_noise(torch.from_numpy(clip), torch.from_numpy(noise), torch.tensor(snr_db)).numpy()


def through_telephone(clip: Samples) -> Samples:
    """Pass a clip through a telephone line's band, sampling rate and mu-law code. It keeps its length."""
    from torchaudio import functional

    if not clip.any():
        return clip
    full_scale = 2 * float(np.abs(clip).max())  # the filters overshoot, and clip at 1
    low, high = _TELEPHONE_BAND
    signal = functional.highpass_biquad(torch.from_numpy(clip) / full_scale, SAMPLE_RATE, low)
    signal = functional.lowpass_biquad(signal, SAMPLE_RATE, high)
    signal = functional.resample(signal, SAMPLE_RATE, _TELEPHONE_RATE)
    codes = functional.mu_law_encoding(signal.clamp(-1, 1), _MU_LAW_LEVELS)
    signal = functional.mu_law_decoding(codes, _MU_LAW_LEVELS)
    signal = functional.resample(signal, _TELEPHONE_RATE, SAMPLE_RATE)
    return (signal[: len(clip)] * full_scale).numpy()


def draw_time_mask(frames: int, share: float, length: int, rng: Generator) -> NDArray[np.bool_]:
    """Return a SpecAugment mask that hides the same share of a clip of any length.

    Spans of `length` frames may overlap, as in fairseq. They are shorter in a very short clip.
    """
    length = max(min(length, int(frames * MAX_MASK_SHARE)), 1)
    possible_starts = frames - length + 1
    spans = int(share * frames / length + rng.random())  # rounded at random, to be right on average
    starts = rng.choice(possible_starts, min(spans, possible_starts), replace=False)
    mask = np.zeros(frames, bool)
    mask[starts[:, None] + np.arange(length)] = True
    return mask


def _open_bank(recipe: Recipe, folder: str | None, channel: int | None) -> NoiseBank | None:
    if not folder:
        return None
    path = Path(recipe.data_root).expanduser() / Path(folder).expanduser()
    return NoiseBank(path, cache_folder(recipe.cache_dir), channel)


def _draw_noise(noises: NoiseBank, samples: int, rng: Generator) -> Samples:
    """Return a random stretch of a random recording. A recording that is too short loops."""
    index = int(rng.integers(len(noises.lengths)))
    latest_start = max(noises.lengths[index] - samples, 0)
    start = int(rng.integers(latest_start + 1))
    return np.resize(noises.read(index, start, samples), samples)


def _power(samples: NDArray[np.floating]) -> float:
    return float(np.square(samples, dtype=np.float64).mean())
