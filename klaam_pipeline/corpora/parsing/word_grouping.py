"""Timed words to utterances."""

from collections.abc import Iterable, Iterator

from klaam_pipeline.corpora.parsing.timestamps import span_id
from klaam_pipeline.segment import AudioRef, Origin, Segment, Word

PAUSE_SECONDS = 0.5  # a longer silence ends an utterance
SILENCES = frozenset(["", "sil", "sp", "<sil>", "<eps>", "!sil", "[sil]", "<s>", "</s>", "<p:>"])


def group_words(
    words: Iterable[tuple[Origin, Word]], split: str, recording: str, audio: AudioRef, speaker: str = ""
) -> Iterator[Segment]:
    """One segment for each run of words, at the line of its first."""
    runs: list[list[tuple[Origin, Word]]] = []
    for origin, word in sorted(words, key=lambda item: item[1].start):
        if word.text.lower() in SILENCES:
            continue
        if not runs or round(word.start - runs[-1][-1][1].end, 6) > PAUSE_SECONDS:
            runs.append([])
        runs[-1].append((origin, word))
    for run in runs:
        spoken = tuple(word for _, word in run)
        start, end, text = (
            spoken[0].start,
            max(word.end for word in spoken),
            " ".join(word.text for word in spoken),
        )
        id = span_id(voice_name(recording, audio, speaker), start, end)
        yield Segment(id, run[0][0], split, recording, audio, start, end, (text,), speaker, spoken)


def voice_name(recording: str, audio: AudioRef, speaker: str) -> str:
    """Keeps ids apart where two people speak over the same span."""
    return "_".join(str(part) for part in (recording, speaker or audio.channel) if part)
