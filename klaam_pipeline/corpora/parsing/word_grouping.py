"""Timed words to utterances."""

from collections.abc import Iterable, Iterator

from klaam_pipeline.corpora.parsing.timestamps import span_id
from klaam_pipeline.pauses import split_at_long_pauses
from klaam_pipeline.segment import AudioRef, Origin, Segment, Word

PAUSE_SECONDS = 0.5  # a longer silence ends an utterance
SILENCES = frozenset(["", "sil", "sp", "<sil>", "<eps>", "!sil", "[sil]", "<s>", "</s>", "<p:>"])


def group_words(
    words: Iterable[tuple[Origin, Word]], split: str, recording: str, audio: AudioRef, speaker: str = ""
) -> Iterator[Segment]:
    """One segment for each run of words, at the line of its first."""
    rows = sorted(words, key=lambda row: row[1].start)
    rows = [(origin, word) for origin, word in rows if word.text.lower() not in SILENCES]
    in_order = tuple(word for _, word in rows)
    for run in split_at_long_pauses(in_order, lambda seconds: seconds > PAUSE_SECONDS):
        spoken = in_order[run]
        origin, _ = rows[run.start]
        start = spoken[0].start
        end = max(word.end for word in spoken)
        text = " ".join(word.text for word in spoken)
        id = span_id(voice_name(recording, audio, speaker), start, end)
        yield Segment(id, origin, split, recording, audio, start, end, (text,), speaker, spoken)


def voice_name(recording: str, audio: AudioRef, speaker: str) -> str:
    """Keeps ids apart where two people speak over the same span."""
    return "_".join(str(part) for part in (recording, speaker or audio.channel) if part)
