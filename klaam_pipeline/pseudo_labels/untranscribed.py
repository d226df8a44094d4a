"""Finding and naming the recordings to label, without those that a model is evaluated on."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import compress
from pathlib import Path, PurePosixPath

import numpy as np

from klaam_pipeline import audio, terminal
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.load import load_held_out
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare import sound_prints
from klaam_pipeline.prepare.prepared_folder import decode_clip
from klaam_pipeline.prepare.sound_index import MIN_PEAKS, Match, agree

# Two corpora may both have a recording "1" by chance, but not a name as long as a YouTube id.
DISTINCTIVE_NAME_LENGTH = 8
_PROBES = 64  # peaks of each recording
_PHASES = 4  # a recording is probed at this many shifts within a frame
_MAX_DELAY = 16  # frames, or a second, by which a copy may begin earlier or later


def find_recordings(paths: Sequence[Path]) -> dict[Path, str]:
    """Return each audio file's absolute path and name. That is its path in its folder, unless it recurs."""
    names = {}
    for path in paths:
        if not os.path.lexists(path):
            raise InputError(f"{path}: no such file or folder; check the path")
        for file in audio.files_in(path):
            relative = file.relative_to(path) if path.is_dir() else Path(file.name)
            names[Path(os.path.abspath(file))] = relative.with_suffix("").as_posix()  # noqa: PTH100, links keep their names
    counts = Counter(names.values())
    root = os.path.commonpath([file.parent for file in names])
    return {
        file: name if counts[name] == 1 else file.relative_to(root).as_posix() for file, name in names.items()
    }


def find_held_out(files: Sequence[Path], location: str, cache_dir: str | None, track: str) -> list[Path]:
    """Return the files that a corpus evaluates on: by their sound, or by a name too long to be chance."""
    corpora = load_held_out(location, cache_dir)
    names = {PurePosixPath(name).name for corpus in corpora for name in corpus.values("recording")}
    distinctive = {name for name in names if len(name) >= DISTINCTIVE_NAME_LENGTH}
    probes = _Probes(corpora)
    with ThreadPoolExecutor() as pool, terminal.progress_bar() as progress:
        results = pool.map(lambda file: file.stem in distinctive or probes.are_in(file, track), files)
        is_held_out = list(progress.track(results, len(files), description="Looking for held-out audio"))
    return list(compress(files, is_held_out))


class _Probes:
    """The loud peaks of each recording's first clip, at their frames in that recording."""

    def __init__(self, corpora: Sequence[ClipSet]) -> None:
        probes = [probe for corpus in corpora for probe in _first_peaks(corpus)]
        self._frames, self._bands, bins = np.array(probes, np.intp).reshape(-1, 3, _PROBES).swapaxes(0, 1)
        self._peaks = bins.astype(np.uint8)

    def are_in(self, file: Path, track: str) -> bool:
        """Tell whether a file sounds like any of the recordings. Only its start is decoded."""
        length = int(self._frames.max(initial=0)) + 1 + _MAX_DELAY
        peaks = _read_peaks(file, track, length)
        peaks = np.pad(peaks, ((_MAX_DELAY, max(length - len(peaks), 0)), (0, 0)))
        first = np.s_[:, None, :MIN_PEAKS]  # these few rule out nearly every shift
        found = peaks[self._frames[first] + np.arange(2 * _MAX_DELAY + 1)[:, None], self._bands[first]]
        rows, shifts = np.nonzero(agree(found, self._peaks[first]).mean(axis=2) >= 0.5)
        found = peaks[self._frames[rows] + shifts[:, None], self._bands[rows]]
        return Match.of(found, self._peaks[rows], self._peaks[rows] > 0).is_copy()


def _first_peaks(corpus: ClipSet) -> Iterator[np.ndarray]:
    """Yield the probes of each recording's first clip that has enough peaks."""
    clips = corpus.clips.select_columns(["id", "audio"])
    starts, recordings = corpus.column("start"), corpus.column("recording")
    probed: set[str] = set()
    for row in np.argsort(starts, kind="stable").tolist():
        if recordings[row] in probed and starts[row]:  # clips that come ready cut all start at 0
            continue
        clip = clips[row]
        samples = decode_clip(clip["id"], clip["audio"]["bytes"])
        first_frame = round(starts[row] * audio.SAMPLE_RATE / sound_prints.HOP)
        for skipped in range(0, sound_prints.HOP, sound_prints.HOP // _PHASES):
            peaks = sound_prints.loud_peaks(samples[skipped:])
            if np.count_nonzero(peaks) >= MIN_PEAKS:
                probed.add(recordings[row])
                yield _probe(peaks, first_frame)


def _probe(peaks: sound_prints.Peaks, first_frame: int) -> np.ndarray:
    """Return the frames, bands and bins of evenly spread peaks. Zeros fill the places that are left."""
    frames, bands = np.nonzero(peaks)
    count = min(len(frames), _PROBES)
    probe = np.array([frames + first_frame, bands, peaks[frames, bands]])
    return np.pad(probe[:, np.arange(count) * len(frames) // count], ((0, 0), (0, _PROBES - count)))


def _read_peaks(file: Path, track: str, frames: int) -> sound_prints.Peaks:
    """Return the peaks of at least so many frames of a file, or of as many as can be decoded."""
    rest = np.zeros(0, np.float32)
    parts = [sound_prints.loud_peaks(rest)]
    with suppress(audio.AudioError), closing(audio.stream(file, track=track)) as blocks:  # labelling names it
        while frames > 0 and (block := next(blocks, None)) is not None:
            rest = np.concatenate([rest, block])
            peaks, _ = sound_prints.find_peaks(rest)
            parts.append(peaks)
            frames -= len(peaks)
            rest = rest[len(peaks) * sound_prints.HOP :]
    return np.concatenate(parts)
