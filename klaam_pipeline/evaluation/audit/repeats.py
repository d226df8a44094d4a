"""Find the audio that occurs twice, and the dev and test speakers that are in train."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise

import numpy as np
import pyarrow as pa

from klaam_pipeline.evaluation.audit.findings import Clip, Findings, Problem, read_samples
from klaam_pipeline.prepare import sound_prints
from klaam_pipeline.prepare.sound_index import MIN_PEAKS, PLACE_COLUMNS, SoundIndex, agree

_HEARD = "SELECT * FROM clips WHERE shard IS NOT NULL"
_ROWS_AT_ONCE = 2048
_MAX_PADDING_SECONDS = 0.15  # that a codec adds to a copy
_MAX_NEIGHBOURS = 16  # of one text and about one length, that a clip is compared with
_MIN_AGREEING_SHARE = 0.5  # of the peaks at no shift; only such clips are decoded and compared


def find_held_out_in_train(findings: Findings) -> None:
    """Find the dev and test clips that training would leave out the twins of, and the shared speakers."""
    held_out = findings.query(f"{_HEARD} AND split != 'train'").fetchall()
    if not held_out:
        return
    index = _index(held_out)
    training = findings.query(f"{_HEARD} AND split = 'train'")
    while clips := training.fetchmany(_ROWS_AT_ONCE):
        for row, twins in index.find_all(_prints(clips)):
            for twin in twins:
                detail = f"has the sound of {clips[row]['id']} in train"
                findings.add(held_out[twin]["number"], Problem.IN_TRAIN, 0, detail, clips[row]["number"])
    shared = findings.query(
        """SELECT number, speaker, clips_in_train FROM clips JOIN (
            SELECT corpus, speaker, count(*) AS clips_in_train FROM clips
            WHERE split = 'train' AND speaker != '' AND shard IS NOT NULL GROUP BY corpus, speaker
        ) USING (corpus, speaker) WHERE split != 'train' AND shard IS NOT NULL"""
    )
    for number, speaker, count in shared:
        findings.add(number, Problem.SPEAKER_IN_TRAIN, count, f"{speaker} has {count:,} clip(s) in train")


def find_duplicates(findings: Findings) -> None:
    """Find each later copy of a clip, among the training clips and among the others."""
    for side in ("split = 'train'", "split != 'train'"):
        by_samples = findings.query(f"{_HEARD} AND {side} ORDER BY samples_hash, file, line, number")
        for _, equal in groupby(by_samples, lambda clip: clip["samples_hash"]):
            first, *copies = equal
            for clip in copies:
                _add_duplicate(findings, first, clip)
        by_text = findings.query(f"{_HEARD} AND {side} AND letters ORDER BY text_hash, seconds")
        by_time = findings.query(f"{_HEARD} AND {side} ORDER BY corpus, recording, speaker, start")
        for pairs in (_alike_in_text_and_peaks(by_text), _overlapping_in_time(by_time)):
            for pair in pairs:
                first, later = sorted(pair, key=lambda clip: (clip["file"] or "", clip["line"] or 0))
                if first["samples_hash"] != later["samples_hash"] and any(
                    _index([first]).find_all(_prints([later]))
                ):
                    _add_duplicate(findings, first, later)


def _add_duplicate(findings: Findings, first: Clip, later: Clip) -> None:
    has_other_text = first["text_hash"] != later["text_hash"]  # then one of the two is wrong
    detail = f"has the sound of {first['id']}" + (", and another text" if has_other_text else "")
    findings.add(later["number"], Problem.DUPLICATE, has_other_text, detail, first["number"])


def _alike_in_text_and_peaks(clips: Iterable[Clip]) -> Iterator[tuple[Clip, Clip]]:
    """Yield the pairs that may be one clip in two formats. The clips come by text, and then by length."""
    for _, same_text in groupby(clips, lambda clip: clip["text_hash"]):
        shorter: deque[Clip] = deque(maxlen=_MAX_NEIGHBOURS)
        for clip in same_text:
            for other in shorter:
                if clip["seconds"] - other["seconds"] <= _MAX_PADDING_SECONDS and _peaks_agree(clip, other):
                    yield other, clip
            shorter.append(clip)


def _peaks_agree(clip: Clip, other: Clip) -> bool:
    size = min(len(clip["peaks"]), len(other["peaks"]))
    peaks, others = (np.frombuffer(each["peaks"], np.uint8, size) for each in (clip, other))
    is_loud = (peaks > 0) & (others > 0)
    return bool(
        np.count_nonzero(is_loud & agree(peaks, others))
        >= _MIN_AGREEING_SHARE * max(is_loud.sum(), MIN_PEAKS)
    )


def _overlapping_in_time(clips: Iterable[Clip]) -> Iterator[tuple[Clip, Clip]]:
    """Yield the neighbours in a recording that share most of their span, as a repeated cue does."""
    for _, in_order in groupby(clips, lambda clip: (clip["corpus"], clip["recording"], clip["speaker"])):
        for previous, clip in pairwise(in_order):
            shared = min(previous["end"], clip["end"]) - clip["start"]
            # Clips that come ready cut all start at 0.
            if clip["start"] and 2 * shared > max(previous["seconds"], clip["seconds"]):
                yield previous, clip


def _prints(clips: Sequence[Clip]) -> pa.Table:
    sounds = [
        {
            "samples": int(clip["samples_hash"]),
            "text_keys": sound_prints.stored_keys(clip["text"]),
            "peaks": clip["peaks"],
        }
        for clip in clips
    ]
    prints = pa.Table.from_pylist(sounds, sound_prints.SCHEMA)
    for name in PLACE_COLUMNS:
        prints = prints.append_column(name, pa.array([clip[name] for clip in clips]))
    return prints


def _index(clips: Sequence[Clip]) -> SoundIndex:
    texts = pa.array([clip["text"] for clip in clips])
    return SoundIndex(_prints(clips).append_column("text", texts), lambda row: read_samples(clips[row]))
