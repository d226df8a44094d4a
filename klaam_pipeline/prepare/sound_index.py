"""Find the clips that hold the same sound as a fingerprint."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from klaam_pipeline import audio
from klaam_pipeline.audio import SAMPLE_RATE, Samples
from klaam_pipeline.prepare import sound_prints
from klaam_pipeline.prepare.sound_prints import Peaks

# With the columns of `sound_prints.SCHEMA`, these make a clip's fingerprint.
PLACE_COLUMNS = ("id", "corpus", "recording", "start", "seconds")
MIN_PEAKS = 10  # fewer agree by chance

_COPY_SHARE = 0.7  # of the peaks, which agree in a copy
# In a copy, half of the peaks are in the very same bin, and this many more. Two takes of a word come close.
_MORE_EQUAL_PEAKS = 3
_PHASES = 8  # an indexed clip is compared at this many shifts within a frame
_FINE_HOP = sound_prints.HOP // _PHASES
_MIN_SHARED_SECONDS = 0.05
_SPAN_SHARE = 0.5  # of the peaks, which confirm that one corpus's two recordings of one name are one
_PASSAGE_PEAKS = 40  # about two seconds, which are an overlap in clips of any length
_MAX_DELAY = 8  # in fine frames; a codec may shift a recording by some 50 ms
_MAX_NAMESAKES = 8  # if more clips have one name and time, that name is not a recording's

Fingerprint = dict[str, Any]


class Match(NamedTuple):
    """Counts of loud peaks, for each shift that was tried."""

    compared: np.ndarray  # those that lie within the other audio
    agreeing: np.ndarray
    equal: np.ndarray

    @classmethod
    def of(cls, found: Peaks, peaks: Peaks, is_compared: np.ndarray) -> "Match":
        """Compare each row of `found`, which is (shifts, peaks), with `peaks`."""
        masks = (is_compared, is_compared & agree(found, peaks), is_compared & (found == peaks))
        return cls(*(mask.sum(axis=1) for mask in masks))

    def is_copy(self, min_peaks: float = MIN_PEAKS) -> bool:
        return bool(
            np.any(
                (self.compared >= min_peaks)
                & (self.agreeing >= _COPY_SHARE * self.compared)
                & (self.equal >= self.compared / 2 + _MORE_EQUAL_PEAKS)
            )
        )


class SoundIndex:
    """Clips whose audio is at hand. Only those that may be a copy are decoded.

    Args:
        prints: The clips' fingerprints, and their `text`.
        read: Returns a row's samples.
    """

    def __init__(self, prints: pa.Table, read: Callable[[int], Samples]) -> None:
        self._read = read
        self._clips = prints.drop_columns(["text", "text_keys"]).to_pylist()
        self._starts = prints["start"].to_numpy()
        self._ends = self._starts + prints["seconds"].to_numpy()
        self._by_samples: dict[int, list[int]] = defaultdict(list)
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._by_text: dict[int, list[int]] = defaultdict(list)
        for row, (clip, text) in enumerate(zip(self._clips, prints["text"].to_pylist(), strict=True)):
            self._by_samples[clip["samples"]].append(row)
            self._by_name[_last_name(clip)].append(row)
            for key in sound_prints.search_keys(text or ""):
                self._by_text[key].append(row)
        self._fine_peaks: dict[int, Peaks] = {}
        self._bins: dict[int, int] = {}

    def id_of(self, row: int) -> str:
        return self._clips[row]["id"]

    def find_all(self, prints: pa.Table) -> Iterator[tuple[int, list[int]]]:
        """Yield the row of each of these fingerprints that overlaps any clips, and the rows of those."""
        names = pc.replace_substring_regex(prints["recording"], "(?s).*/", "")
        is_suspect = _is_among(names, self._by_name) | _is_among(prints["samples"], self._by_samples)
        keys = prints["text_keys"].combine_chunks()
        is_suspect[
            pc.list_parent_indices(keys).to_numpy()[_is_among(pc.list_flatten(keys), self._by_text)]
        ] = True
        rows = np.flatnonzero(is_suspect)
        suspects = (row for batch in prints.filter(is_suspect).to_batches(4096) for row in batch.to_pylist())
        for row, other in zip(rows.tolist(), suspects, strict=True):
            if found := self._find(other):
                yield row, found

    def find_clip(self, cells: dict[str, Any], samples: Samples) -> list[int]:
        """Return the rows that overlap a clip that has no fingerprint yet. `cells` are its columns."""
        keys = sound_prints.stored_keys(cells["text"] or "")
        is_suspect = _last_name(cells) in self._by_name or any(key in self._by_text for key in keys)
        hashed = sound_prints.hash_pcm(audio.to_pcm(samples))
        if not is_suspect:
            return self._by_samples.get(hashed, [])
        peaks = sound_prints.loud_peaks(samples).tobytes()
        return self._find(cells | {"samples": hashed, "text_keys": keys, "peaks": peaks})

    def _find(self, other: Fingerprint) -> list[int]:
        if other["peaks"] is None:  # a streamed clip, of which only the light columns were recorded
            namesakes = self._by_name.get(_last_name(other), ())
            return [row for row in namesakes if _is_same_row(self._clips[row], other)]
        peaks = sound_prints.unpack(other["peaks"])
        found = set(self._by_samples.get(other["samples"], ()))
        found.update(
            row for row in self._at_same_time(other) if row in found or self._shares_span(row, other, peaks)
        )
        same_text = {row for key in other["text_keys"] for row in self._by_text.get(key, ())} - found
        bins = _as_bits(peaks) if same_text else 0
        found.update(row for row in same_text if self._has_bins(row, bins) and self._is_copy(row, peaks))
        return sorted(found)

    def _at_same_time(self, other: Fingerprint) -> list[int]:
        rows = np.array(self._by_name.get(_last_name(other), ()), np.intp)
        end = other["start"] + other["seconds"]
        shared = np.minimum(self._ends[rows], end) - np.maximum(self._starts[rows], other["start"])
        rows = rows[shared > _MIN_SHARED_SECONDS]
        return rows.tolist() if np.count_nonzero(self._starts[rows] == 0) <= _MAX_NAMESAKES else []

    def _shares_span(self, row: int, other: Fingerprint, peaks: Peaks) -> bool:
        """Tell whether two recordings of one name are one. The sound decides, where there is enough of it."""
        clip = self._clips[row]
        shift = round((other["start"] - clip["start"]) * SAMPLE_RATE / _FINE_HOP)
        match = self._compare(row, peaks, shift + np.arange(-_MAX_DELAY, _MAX_DELAY + 1))
        has_times = bool(clip["start"] or other["start"])  # clips that come ready cut all start at 0
        if not (has_times and (clip["corpus"], clip["recording"]) == (other["corpus"], other["recording"])):
            return match.is_copy()
        compared = match.compared[match.agreeing.argmax()]
        return bool(compared < MIN_PEAKS or match.agreeing.max() >= _SPAN_SHARE * compared)

    def _has_bins(self, row: int, bins: int) -> bool:
        """Tell quickly whether a clip has enough peaks in or beside these bins, wherever they occur."""
        if row not in self._bins:
            self._bins[row] = _as_bits(sound_prints.unpack(self._clips[row]["peaks"]))
        own = self._bins[row]
        return 2 * (bins & (own | own << 1 | own >> 1)).bit_count() >= min(bins.bit_count(), own.bit_count())

    def _is_copy(self, row: int, peaks: Peaks) -> bool:
        """Tell whether a clip and these peaks share half of the shorter one, or a long passage."""
        own_peaks = np.count_nonzero(sound_prints.unpack(self._clips[row]["peaks"]))
        frames, bands = np.nonzero(peaks)
        needed = max(min(len(frames) / 2, int(own_peaks) / 2, _PASSAGE_PEAKS), MIN_PEAKS)
        # Each pair of equal peaks votes for a shift, and only shifts with enough votes are compared.
        voters, places = np.nonzero(self._peaks_of(row)[1:].T[bands] == peaks[frames, bands][:, None])
        lowest_shift = -_PHASES * len(peaks)
        votes = np.bincount(places - _PHASES * frames[voters] - lowest_shift)
        shifts = np.flatnonzero(votes > needed / 2) + lowest_shift
        return self._compare(row, peaks, shifts).is_copy(needed)

    def _peaks_of(self, row: int) -> Peaks:
        """Return a clip's peaks in fine frames, between two frames of zeros that stand for its outside."""
        if row not in self._fine_peaks:
            own, _ = sound_prints.find_peaks(self._read(row), _FINE_HOP)
            self._fine_peaks[row] = np.pad(own, ((1, 1), (0, 0)))
        return self._fine_peaks[row]

    def _compare(self, row: int, peaks: Peaks, shifts: np.ndarray) -> Match:
        """Compare loud peaks with a clip's, at each of these shifts."""
        own = self._peaks_of(row)
        frames, bands = np.nonzero(peaks)
        places = shifts[:, None] + _PHASES * frames + 1  # (shifts, loud peaks)
        found = own[places.clip(0, len(own) - 1), bands]
        return Match.of(found, peaks[frames, bands], found > 0)


def agree(peaks: Peaks, others: Peaks) -> np.ndarray:
    """Tell which peaks are in the same bin as the others, or in the next."""
    return np.abs(peaks.astype(np.int16) - others) <= 1


def _last_name(clip: Fingerprint) -> str:
    return clip["recording"].rpartition("/")[2]


def _is_same_row(clip: Fingerprint, other: Fingerprint) -> bool:
    is_as_long = abs(clip["seconds"] - other["seconds"]) < _MIN_SHARED_SECONDS
    return is_as_long and (clip["corpus"], clip["id"]) == (other["corpus"], other["id"])


def _is_among(values: pa.Array | pa.ChunkedArray, known: dict[Any, list[int]]) -> np.ndarray:
    return np.array(pc.is_in(values, pa.array(list(known), values.type)))


def _as_bits(peaks: Peaks) -> int:
    """Return a number that has a bit for each bin in which a loud peak occurs."""
    occurs = np.zeros((peaks.shape[1], 256), bool)
    occurs[np.arange(peaks.shape[1]), peaks] = True
    occurs[:, 0] = False
    return int.from_bytes(np.packbits(occurs).tobytes())
