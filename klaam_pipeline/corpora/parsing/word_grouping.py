"""Group timed words into utterances."""

from collections.abc import Iterable, Iterator

from klaam_pipeline.corpora.parsing.timestamps import span_id
from klaam_pipeline.pauses import split_at_long_pauses
from klaam_pipeline.segment import AudioRef, Origin, Segment, Word

PAUSE_SECONDS = 0.5  # a longer silence ends an utterance
SILENCES = frozenset(["", "sil", "sp", "<sil>", "<eps>", "!sil", "[sil]", "<s>", "</s>", "<p:>"])


def group_words(
    words: Iterable[tuple[Origin, Word]], split: str, recording: str, audio: AudioRef, speaker: str = ""
) -> Iterator[Segment]:
    """Yield a segment for each run of words between long pauses. Its origin is that of its first word."""
    rows = sorted(words, key=lambda row: row[1].start)
    rows = [(origin, word) for origin, word in rows if word.text.lower() not in SILENCES]
    sorted_words = tuple(word for _, word in rows)
    for run in split_at_long_pauses(sorted_words, lambda seconds: seconds > PAUSE_SECONDS):
        utterance = sorted_words[run]
        origin, _ = rows[run.start]
        start = utterance[0].start
        end = max(word.end for word in utterance)
        yield Segment(
            id=span_id(voice_name(recording, audio, speaker), start, end),
            origin=origin,
            split=split,
            recording=recording,
            audio=audio,
            start=start,
            end=end,
            references=(" ".join(word.text for word in utterance),),
            speaker=speaker,
            words=utterance,
        )


def voice_name(recording: str, audio: AudioRef, speaker: str) -> str:
    """Return the recording with its speaker or channel, so that overlapping speech gets different ids."""
    return "_".join(str(part) for part in (recording, speaker or audio.channel) if part)
