"""Turn what subtitles show into what is said, in any subtitle format.

A cue is timed for reading. It may repeat the cue before, outlast its speech, or name its speaker.
"""

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import pairwise

from klaam_pipeline.segment import Reason, RowError, Word

_MAX_REPEATED_LINES = 4
_MAX_REDRAW_GAP_SECONDS = 1.0  # between two cues that show the same sentence
_MIN_OVERLAP_SECONDS = 0.25  # less is rounding, or a fade
_MAX_WORD_SECONDS = 2.0  # a word that has only a start lasts until the next, but at most this long

_NUMBERED_SPEAKER = r"(?:speaker|spk|(?:ال)?متحدثة?)[ _-]?\d+"
# Such as [SPEAKER_00], Speaker 1: and (Sara): and the >> of a change of speaker.
_CERTAIN_LABEL = re.compile(
    rf"(?:>>\s|-)?\s*(?:[\[(]({_NUMBERED_SPEAKER})[\])]:?|({_NUMBERED_SPEAKER}) ?:"
    r"|[\[(]([^][()]{1,40})[\])] ?:)\s*|>>\s",
    re.IGNORECASE,
)
_BARE_LABEL = re.compile(r"(?:- ?)?([^\W\d_][\w.]{0,19}(?: [^\W\d_][\w.]{0,19}){0,2}) ?:\s+(?=\S)")
_VERB_OF_SAYING = re.compile(r"(?:^| )[وف]?(?:قال|قالت|قالوا|قلت|[يتأن]قول|قوله|تعالى|سأل|أجاب)(?: |$)")


@dataclass(frozen=True, kw_only=True)
class Cue:
    """One subtitle. Times are in seconds."""

    line: int
    start: float = 0.0
    end: float = 0.0
    lines: tuple[str, ...] = ()  # without markup, and not blank
    speaker: str = ""
    words: tuple[Word, ...] = ()
    highlight: int | None = None  # how many words come before the highlighted one
    error: RowError | None = None  # why the cue can give no clip

    @property
    def text(self) -> str:
        return " ".join(self.lines)


def as_lines(text: str) -> tuple[str, ...]:
    """Return the lines of a cue's text that are not blank, with single spaces."""
    return tuple(" ".join(line.split()) for line in text.split("\n") if line.strip())


def words_from_starts(pieces: list[tuple[float, str]], end: float) -> tuple[Word, ...]:
    """Return timed words from the start and the text of each, as YouTube gives them."""
    pieces = [(start, " ".join(text.split())) for start, text in pieces if text.strip()]
    next_starts = [*(start for start, _ in pieces[1:]), end]
    return tuple(
        Word(text, start, max(start, min(next_start, start + _MAX_WORD_SECONDS)))
        for (start, text), next_start in zip(pieces, next_starts, strict=False)
    )


def as_spoken(cues: list[Cue]) -> list[Cue]:
    """Return cues that each hold the words of their own span, once."""
    cues = _join_redrawn(cues)
    cues = _without_rolled_lines(cues)
    cues = _without_speaker_labels(cues)
    return _end_at_the_next(cues)


def _join_redrawn(cues: list[Cue]) -> list[Cue]:
    """Join the cues that draw one sentence again for each word, which they highlight or add."""
    is_growing = sum(_adds_words(*pair) for pair in pairwise(cues)) > len(cues) / 2
    runs: list[list[Cue]] = []
    for cue in cues:
        if runs and _redraws(runs[-1], cue, is_growing):
            runs[-1].append(cue)
        else:
            runs.append([cue])
    return [_join(run) if len(run) > 1 else run[0] for run in runs]


def _adds_words(previous: Cue, cue: Cue) -> bool:
    return len(cue.lines) == len(previous.lines) and cue.text.startswith(f"{previous.text} ")


def _redraws(run: list[Cue], cue: Cue, is_growing: bool) -> bool:
    previous = run[-1]
    if cue.error or previous.error or abs(cue.start - previous.end) > _MAX_REDRAW_GAP_SECONDS:
        return False
    if is_growing and _adds_words(previous, cue):
        return True
    if cue.text != previous.text:
        return False
    # Whisper shows the sentence without a highlight in each pause between its words.
    latest = previous.highlight
    if latest is None and len(run) > 1:
        latest = run[-2].highlight
    if cue.highlight is None:
        return previous.highlight is not None
    return latest is None or cue.highlight > latest


def _join(run: list[Cue]) -> Cue:
    tokens = run[-1].text.split()
    highlighted = [(cue.highlight, cue) for cue in run if cue.highlight is not None]
    firsts = [0, *(position for position, _ in highlighted[1:]), len(tokens)]
    words = [
        Word(" ".join(tokens[first:end]), cue.start, cue.end)
        for (_, cue), (first, end) in zip(highlighted, pairwise(firsts), strict=False)
    ]
    return replace(run[-1], line=run[0].line, start=run[0].start, words=tuple(words))


def _without_rolled_lines(cues: list[Cue]) -> list[Cue]:
    """Keep only the lines that each cue adds. Only rolling captions show a line again in the next cue."""
    shown = [cue.lines for cue in cues]
    repeat_counts = [_count_repeated(*pair) for pair in pairwise([(), *shown])]
    repeating_cues = sum(count > 0 for count in repeat_counts)
    multiline_cues = sum(len(lines) > 1 for lines in shown)
    if repeating_cues <= multiline_cues / 2:
        return cues
    repeated = RowError("shows the cue before again; its words are kept there", Reason.REPEATED_CAPTION)
    trimmed = []
    for previous, cue, count in zip([(), *shown], cues, repeat_counts, strict=False):
        if count == 0 and cue.lines and cue.lines == previous[-len(cue.lines) :]:
            trimmed.append(replace(cue, lines=(), error=cue.error or repeated))
        else:
            trimmed.append(replace(cue, lines=cue.lines[count:]))
    return trimmed


def _count_repeated(previous: tuple[str, ...], lines: tuple[str, ...]) -> int:
    """Return how many lines at the top of a cue, short of all of them, end the previous cue."""
    for count in range(min(len(lines) - 1, _MAX_REPEATED_LINES), 0, -1):
        if previous[-count:] == lines[:count]:
            return count
    return 0


def _without_speaker_labels(cues: list[Cue]) -> list[Cue]:
    """Move labels from the text to `speaker`. A cue with two speakers gets none."""
    has_bare_labels = _has_bare_labels(cues)
    unlabelled = []
    for cue in cues:
        labelled_lines = [_split_label(line, has_bare_labels) for line in cue.lines]
        lines = tuple(text for _, text in labelled_lines if text)
        if lines != cue.lines:
            speakers = {label for label, _ in labelled_lines if label}
            is_one_voice = len(speakers) == 1 and labelled_lines[0][0]
            speaker = cue.speaker or (speakers.pop() if is_one_voice else "")
            cue = replace(cue, lines=lines, speaker=speaker, words=_words_of(cue.words, lines))
        unlabelled.append(cue)
    return unlabelled


def _has_bare_labels(cues: list[Cue]) -> bool:
    """Return whether `Name:` is a label. It is where most cues have one, and a name recurs."""
    labels = Counter(_bare_label(cue.text) for cue in cues)
    unlabelled = labels.pop("", 0)
    return labels.total() > unlabelled and max(labels.values()) > 1


def _bare_label(line: str) -> str:
    label = _BARE_LABEL.match(line)
    return label[1] if label and not _VERB_OF_SAYING.search(label[1]) else ""


def _split_label(line: str, has_bare_labels: bool) -> tuple[str, str]:
    """Return the speaker's label at the head of a line, or "", and the rest of the line."""
    if certain := _CERTAIN_LABEL.match(line):
        return "".join(filter(None, certain.groups())), line[certain.end() :]
    label = _bare_label(line)
    if label and (has_bare_labels or label.isupper()):
        return label, line.partition(":")[2].strip()
    return "", line


def _words_of(words: tuple[Word, ...], lines: tuple[str, ...]) -> tuple[Word, ...]:
    """Return timed words without the label that the first of them may begin with."""
    if not words:
        return ()
    later_tokens = sum(len(word.text.split()) for word in words[1:])
    tokens = " ".join(lines).split()
    first_text = " ".join(tokens[: max(len(tokens) - later_tokens, 0)])
    return (replace(words[0], text=first_text), *words[1:]) if first_text else words[1:]


def _end_at_the_next(cues: list[Cue]) -> list[Cue]:
    """End automatic cues where the next begins. They stay on the screen while it is spoken.

    A few overlaps, or those between two speakers, are people who talk at once, and stay.
    """
    spoken = [index for index, cue in enumerate(cues) if cue.lines and not cue.error]
    overlaps = {
        index: cues[index].end - cues[following].start
        for index, following in pairwise(spoken)
        if _lingers(cues[index], cues[following])
    }
    long_overlaps = sum(seconds > _MIN_OVERLAP_SECONDS for seconds in overlaps.values())
    if long_overlaps < max(2, len(spoken) / 3):
        return cues
    ended = list(cues)
    for index, seconds in overlaps.items():
        end = round(cues[index].end - seconds, 6)
        words = tuple(replace(word, end=max(word.start, min(word.end, end))) for word in cues[index].words)
        ended[index] = replace(cues[index], end=end, words=words)
    return ended


def _lingers(cue: Cue, following: Cue) -> bool:
    return cue.speaker == following.speaker and cue.start < following.start < cue.end <= following.end
