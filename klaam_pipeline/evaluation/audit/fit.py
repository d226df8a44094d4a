"""Compare each clip's text with what a model hears, and find the recordings whose times are shifted."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
from rapidfuzz.distance import Levenshtein

from klaam_pipeline import terminal
from klaam_pipeline.audio import Samples
from klaam_pipeline.evaluation.audit.findings import Clip, Findings, Problem, read_samples
from klaam_pipeline.text.normalization import fold, normalize

if TYPE_CHECKING:
    from klaam_pipeline.inference.decoder import AnyDecoder

# A model mostly mistakes single letters, so those cost little, and right letters make up for them.
_COST_PER_LETTER = {"insert": 1.0, "delete": 1.0, "replace": 0.5, "equal": -0.3}
_EDGE_WEIGHT = 1.5  # wrong times cost a clip only a few letters, at its start or its end
_MIN_MISFIT = 2.5
_MIN_SHIFT_SECONDS = 0.5
_MAX_SHIFT_SECONDS = 60.0
_PEAK_SECONDS = 0.6  # on each side; a word's place in its cue is only a guess
_MIN_CUES = 3
_MIN_VOTES = 6


def comparable_words(text: str) -> list[str]:
    """Return a text's words without all that writers and models spell differently."""
    return fold(normalize(text, "spoken")).split()


def misfit(text: str, heard: str) -> float:
    """Return the cost of the worst stretch of a text, which is roughly its number of wrong letters.

    Missing words are one stretch, where the errors that a model makes by itself are scattered.
    """
    written, recognised = ("".join(comparable_words(side)) for side in (text, heard))
    costs = [
        _COST_PER_LETTER[block.tag] * max(block.src_end - block.src_start, block.dest_end - block.dest_start)
        for block in Levenshtein.opcodes(written, recognised)
    ]
    so_far = np.cumsum([0.0, *costs])
    anywhere = (so_far - np.minimum.accumulate(so_far)).max()
    at_an_edge = max(so_far.max(), so_far[-1] - so_far.min())
    return float(max(anywhere, _EDGE_WEIGHT * at_an_edge))


def listen(findings: Findings, decoder: "AnyDecoder") -> None:
    """Store what the model hears in each clip, and find the texts that fit worse than is usual for it."""
    has_text = "shard IS NOT NULL AND letters IS NOT NULL"
    (total,) = findings.query(f"SELECT count(*) FROM clips WHERE {has_text}").fetchone()
    waiting: deque[Clip] = deque()

    def longest_first() -> Iterator[list[Samples]]:  # so that batches need little padding
        for clip in findings.query(f"SELECT * FROM clips WHERE {has_text} ORDER BY seconds DESC"):
            waiting.append(clip)
            yield [read_samples(clip)]

    with terminal.progress_bar() as progress:
        transcripts = decoder.transcribe_each(longest_first(), vad=False)
        for transcript in progress.track(transcripts, total=total, description="Listening to clips"):
            assert not isinstance(transcript, Exception), "the clips are decoded already"
            clip = waiting.popleft()
            words = json.dumps([(word.text, (word.start + word.end) / 2) for word in transcript.words])
            cells = (transcript.text, words, misfit(clip["text"], transcript.text), clip["number"])
            findings.query("UPDATE clips SET heard = ?, heard_words = ?, misfit = ? WHERE number = ?", *cells)

    median, upper_quartile = (findings.quantile("misfit", share, has_text) or 0.0 for share in (0.5, 0.75))
    # Where half of a text is wrong, it is doubtful even if most of the corpus is.
    doubtful = findings.query(
        "SELECT number, misfit FROM clips WHERE misfit >= ? AND (misfit > ? OR 2 * misfit >= letters)",
        _MIN_MISFIT,
        min(2 * upper_quartile - median, 2 * median + 1),
    )
    for number, cost in doubtful:
        findings.add(number, Problem.POOR_FIT, cost, f"misfit {cost:.1f}, where {median:.1f} is usual")


def find_shifted(findings: Findings) -> dict[str, float]:
    """Return, for each shifted recording, the seconds to add to its times."""
    shifts = {}
    clips = findings.query("SELECT * FROM clips WHERE heard IS NOT NULL ORDER BY corpus, recording, start")
    for (_, recording), group in groupby(clips, lambda clip: (clip["corpus"], clip["recording"])):
        cues = list(group)
        if shift := estimate_shift(cues):
            shifts[recording] = shift
            for cue in cues:
                findings.add(
                    cue["number"], Problem.SHIFTED, abs(shift), f"{recording}: {describe_shift(shift)}"
                )
    return shifts


def describe_shift(seconds: float) -> str:
    return f"the text comes about {abs(seconds):.1f} s {'before' if seconds > 0 else 'after'} its speech"


def estimate_shift(cues: Sequence[Clip]) -> float | None:
    """Return how much later a recording's words are heard than written, if that costs its clips words."""
    if len({cue["start"] for cue in cues}) < _MIN_CUES:
        return None
    delays = np.sort(list(_delays(cues)))
    if not len(delays):
        return None
    firsts, ends = (
        delays.searchsorted(delays - _PEAK_SECONDS),
        delays.searchsorted(delays + _PEAK_SECONDS, "right"),
    )
    best = int((ends - firsts).argmax())
    peak = delays[firsts[best] : ends[best]]
    shift = float(np.median(peak))
    written_words = sum(len(comparable_words(cue["text"])) for cue in cues)
    if abs(shift) < _MIN_SHIFT_SECONDS or len(peak) < max(_MIN_VOTES, 0.15 * written_words):
        return None
    # A cue that only stays on the screen after its speech has a delay too, but still holds all its words.
    edge = -1 if shift > 0 else 0
    lost = [_has_lost_word(cue, edge) for cue in cues]
    return round(shift, 1) if 2 * sum(lost) > len(lost) else None


def _delays(cues: Sequence[Clip]) -> Iterator[float]:
    """Yield the time from each written word to each nearby place where it is heard."""
    heard_at = defaultdict(list)
    for cue in cues:
        for text, seconds in json.loads(cue["heard_words"]):
            for word in comparable_words(text):
                heard_at[word].append(cue["start"] + seconds)
    for cue in cues:
        words = comparable_words(cue["text"])
        lengths = np.array([len(word) + 1 for word in words])
        middles = cue["start"] + cue["seconds"] * (lengths.cumsum() - lengths / 2) / lengths.sum()
        for word, written_at in zip(words, middles.tolist(), strict=True):
            delays = (seconds - written_at for seconds in heard_at.get(word, ()))
            yield from (delay for delay in delays if abs(delay) <= _MAX_SHIFT_SECONDS)


def _has_lost_word(cue: Clip, edge: int) -> bool:
    """Tell whether a clip lacks the first or the last word of its text."""
    written = comparable_words(cue["text"])
    heard = comparable_words(cue["heard"])
    nearby = heard[:3] if edge == 0 else heard[-3:]
    return bool(written) and all(
        Levenshtein.normalized_distance(written[edge], word) > 0.25 for word in nearby
    )
