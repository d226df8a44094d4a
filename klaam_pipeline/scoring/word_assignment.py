"""Give the words of a CTM file to the reference segments that they are spoken in."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from klaam_pipeline.errors import InputError
from klaam_pipeline.scoring.transcripts import Line, Transcripts

_LinesByChannel = dict[str, list[Line]]


def assign_words_by_time(system: Transcripts, segments: list[Line]) -> tuple[dict[str, str], int]:
    """Return the hypothesis of each segment by id, and how many words lie outside every segment."""
    for segment in segments:
        if segment.recording is None:
            raise InputError(
                f"{system.file}: is CTM, but the reference {segment.id} has no times; give an STM"
            )
    segments_by_recording = _by_recording(segments)
    words_by_recording = _by_recording(sorted(system.lines, key=lambda word: word.start))
    hypotheses: dict[str, str] = {}
    words_outside = 0
    for recording, words_by_channel in words_by_recording.items():
        segments_by_channel = segments_by_recording.get(recording, {})
        for channel, words in words_by_channel.items():
            candidates = segments_by_channel.get(channel, [])
            # Files call a recording's only channel 0, 1 or A.
            if not candidates and len(words_by_channel) == 1:
                candidates = [segment for lines in segments_by_channel.values() for segment in lines]
            if not candidates:
                hypotheses[f"{recording} {channel}"] = ""  # so that it is reported as missing in reference
                continue
            channel_hypotheses, channel_outside = _assign_to_nearest(words, candidates)
            hypotheses |= channel_hypotheses
            words_outside += channel_outside
    return hypotheses, words_outside


def _assign_to_nearest(words: list[Line], segments: list[Line]) -> tuple[dict[str, str], int]:
    """Give each word to the segment that holds its middle, or else to the nearest, and count the latter."""
    starts = np.array([segment.start for segment in segments])
    ends = starts + np.array([segment.seconds or 0 for segment in segments])
    assigned: dict[str, list[str]] = {segment.id: [] for segment in segments}
    words_outside = 0
    for word in words:
        middle = word.start + (word.seconds or 0) / 2
        distances = np.maximum(starts - middle, middle - ends)  # negative inside a segment
        assigned[segments[distances.argmin()].id].append(word.text)
        if word.text and distances.min() > 0:
            words_outside += 1
    return {id: " ".join(texts) for id, texts in assigned.items()}, words_outside


def _by_recording(lines: Sequence[Line]) -> dict[str, _LinesByChannel]:
    recordings: dict[str, _LinesByChannel] = defaultdict(lambda: defaultdict(list))
    for line in lines:
        if line.recording is not None:
            recordings[line.recording][line.channel].append(line)
    return recordings
