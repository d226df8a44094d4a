"""Random changes to a clip.

They use numpy and soxr, which give the same bits on any number of threads. torchaudio's do not, and a loader
worker has fewer threads than the main process.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soxr
from numpy.random import Generator
from numpy.typing import NDArray

from klaam_pipeline.audio import SAMPLE_RATE, Samples
from klaam_pipeline.clips.build import cache_folder
from klaam_pipeline.recipe.settings import Recipe
from klaam_pipeline.training.sounds import Sounds

MAX_MASK_SHARE = 0.2  # of a clip that one SpecAugment mask may hide


@dataclass(frozen=True)
class Augmentation:
    recipe: Recipe
    noises: Sounds | None = None
    rooms: Sounds | None = None

    @classmethod
    def of(cls, recipe: Recipe) -> "Augmentation":
        def sounds(folder: str | None, channel: int | None) -> Sounds | None:
            root, cache = Path(recipe.data_root).expanduser(), cache_folder(recipe.cache_dir)
            return Sounds(root / Path(folder).expanduser(), cache, channel) if folder else None

        # Mixing the microphones of an impulse response would add a comb filter.
        return cls(recipe, sounds(recipe.noise_dir, None), sounds(recipe.reverb_dir, 1))

    def __call__(self, clip: Samples, speed: float, rng: Generator) -> Samples:
        recipe = self.recipe
        clip = change_speed(clip, speed)
        if self.rooms and rng.random() < recipe.reverb_prob:
            clip = reverberate(clip, self.rooms.read(int(rng.integers(len(self.rooms.lengths)))))
        if self.noises and rng.random() < recipe.noise_prob:
            number = int(rng.integers(len(self.noises.lengths)))
            first = int(rng.integers(max(self.noises.lengths[number] - len(clip), 0) + 1))
            noise = np.resize(self.noises.read(number, first, len(clip)), len(clip))  # a short one loops
            clip = add_noise(clip, noise, rng.uniform(recipe.noise_min_snr_db, recipe.noise_max_snr_db))
        return clip

    def draw_gain(self, rng: Generator) -> float:
        return 10 ** (rng.uniform(-1, 1) * self.recipe.gain_db / 20)


def change_speed(clip: Samples, speed: float) -> Samples:
    """Tempo and pitch together, as in Kaldi. The length is the one that the schedule reckons with."""
    if speed == 1:
        return clip
    return soxr.resample(clip, SAMPLE_RATE * speed, SAMPLE_RATE)[: int(len(clip) / speed)]


def reverberate(clip: Samples, response: Samples) -> Samples:
    """With the clip's own length, timing and power."""
    delay = int(np.abs(response).argmax())  # of the direct sound
    size = 1 << (len(clip) + len(response)).bit_length()
    wet = np.fft.irfft(np.fft.rfft(clip, size) * np.fft.rfft(response, size))[delay : delay + len(clip)]
    return _with_power(wet, _power(clip))


def add_noise(clip: Samples, noise: Samples, snr_db: float) -> Samples:
    return clip + _with_power(noise, _power(clip) / 10 ** (snr_db / 10))


def draw_time_mask(frames: int, share: float, length: int, rng: Generator) -> NDArray[np.bool_]:
    """SpecAugment that hides the same share of a clip of any length. Masks may overlap, as in fairseq."""
    length = max(min(length, int(frames * MAX_MASK_SHARE)), 1)
    places = frames - length + 1
    starts = rng.choice(places, min(int(share * frames / length + rng.random()), places), replace=False)
    mask = np.zeros(frames, bool)
    mask[starts[:, None] + np.arange(length)] = True
    return mask


def _power(samples: NDArray[np.floating]) -> float:
    return float(np.square(samples, dtype=np.float64).mean())


def _with_power(samples: NDArray[np.floating], power: float) -> Samples:
    own = _power(samples)
    return (samples * (np.sqrt(power / own) if own else 0.0)).astype(np.float32)
