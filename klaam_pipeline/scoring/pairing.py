"""Pair each hypothesis with its references, and report the ids that have no partner."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from klaam_pipeline import audio
from klaam_pipeline.errors import InputError
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.transcripts import Line, Transcripts
from klaam_pipeline.scoring.utterances import Results, Utterance, groups_from_cells
from klaam_pipeline.text.alternatives import Choices

_FOLDER_OR_SUFFIX = re.compile(rf"^.*[/\\]|(?:{'|'.join(map(re.escape, audio.SUFFIXES))})(?= at |$)", re.I)

_Value = TypeVar("_Value")
# For each prefix of the hypothesis: the fewest edits that reach it, and the options chosen on the way.
_Row = list[tuple[int, tuple[str, ...]]]
_LinesByChannel = dict[str, list[Line]]


@dataclass(frozen=True)
class Pairing:
    """The utterances to score, and the results that say what could not be paired."""

    utterances: list[Utterance]
    unpaired: Results


def pair(
    system: Transcripts, references: Sequence[Transcripts], rules: ScoringRules, group_by: Sequence[str] = ()
) -> Pairing:
    """Pair a system's lines with the references by id, by time if they are CTM, or else in order."""
    if all(side.is_one_recording for side in (system, *references)):
        system, *references = map(_as_one_utterance, (system, *references))
    elif any(side.kind == "sentences" for side in (system, *references)):
        system, *references = _in_step([system, *references])
    reference_lines = _lines_by_id(references)
    unpaired: Results = {}
    if system.kind == "ctm":
        segments = [lines[0] for lines in reference_lines.values()]
        hypotheses, unpaired["words_outside_segments"] = assign_words_by_time(system, segments)
    else:
        hypotheses = with_reference_ids({line.id: line.text for line in system.lines}, reference_lines)
    scored = {id: lines for id, lines in reference_lines.items() if not lines[0].ignored}
    unpaired["missing_in_hypothesis"] = [id for id in scored if id not in hypotheses]
    unpaired["missing_in_reference"] = [id for id in hypotheses if id not in reference_lines]
    _require_most_paired(system, references[0], unpaired, len(scored))
    utterances = [_to_utterance(hypotheses.get(id, ""), lines, rules) for id, lines in scored.items()]
    if group_by:
        system_cells = with_reference_ids({line.id: line.metadata for line in system.lines}, reference_lines)
        cells = [{**system_cells.get(id, {}), **lines[0].metadata} for id, lines in scored.items()]
        groups = groups_from_cells(cells, group_by, references[0].file)
        utterances = [replace(row, groups=values) for row, values in zip(utterances, groups, strict=True)]
    return Pairing(utterances, unpaired)


def _as_one_utterance(transcripts: Transcripts) -> Transcripts:
    in_order = sorted(transcripts.lines, key=lambda line: line.start)
    return replace(transcripts, lines=[Line(id="recording", text=" ".join(line.text for line in in_order))])


def _in_step(sides: list[Transcripts]) -> list[Transcripts]:
    """Return files without ids, cut to the same number of lines. Only blank lines at the end may differ."""
    without_ids = next(side for side in sides if side.kind == "sentences")
    for side in sides:
        if side.kind != "sentences":
            raise InputError(
                f"{without_ids.file}: has no ids, and {side.file} has; begin each line with its id, or give "
                "both as bare sentences in the same order"
            )
    counts = [
        max((n for n, line in enumerate(side.lines, 1) if line.text.strip()), default=0) for side in sides
    ]
    longest = sides[counts.index(max(counts))]
    for side, count in zip(sides, counts, strict=True):
        if len(side.lines) < max(counts):
            raise InputError(
                f"{side.file}: has {count:,} sentences, and {longest.file} has {max(counts):,}; lines "
                "without ids are paired in order, so keep a blank line for an empty one"
            )
    return [replace(side, lines=side.lines[: max(counts)]) for side in sides]


def _lines_by_id(references: Sequence[Transcripts]) -> dict[str, list[Line]]:
    lines_by_id = defaultdict(list)
    for reference in references:
        if reference.kind == "ctm":
            raise InputError(f"{reference.file}: is CTM, which has no segments; give references as STM")
        for line in reference.lines:
            lines_by_id[line.id].append(line)
    return lines_by_id


def with_reference_ids(hypotheses: dict[str, _Value], reference_ids: Collection[str]) -> dict[str, _Value]:
    """If no id matches, pair by the audio's bare name, where that is unique. Folders differ by machine."""
    if any(id in hypotheses for id in reference_ids):
        return hypotheses
    id_by_name = {_FOLDER_OR_SUFFIX.sub("", id): id for id in reference_ids}
    renamed = {id_by_name.get(_FOLDER_OR_SUFFIX.sub("", id), id): text for id, text in hypotheses.items()}
    is_unique = len(id_by_name) == len(reference_ids) and len(renamed) == len(hypotheses)
    return renamed if is_unique else hypotheses


def _require_most_paired(system: Transcripts, reference: Transcripts, unpaired: Results, total: int) -> None:
    missing = unpaired["missing_in_hypothesis"]
    if 2 * len(missing) <= total and total:
        return
    shared = "no id" if len(missing) == total else f"only {total - len(missing):,} of {total:,} ids"
    hypothesis_id = next(
        iter(unpaired["missing_in_reference"]), "none at all" if not system.lines else "no others"
    )
    reference_id = next(iter(missing), "none at all")
    raise InputError(
        f"{system.file}: shares {shared} with {reference.file}; it has {hypothesis_id}, and that has "
        f"{reference_id}; give files of the same test set"
    )


def _to_utterance(hypothesis: str, reference_lines: list[Line], rules: ScoringRules) -> Utterance:
    references: list[str] = []
    for line in reference_lines:
        references += (
            [closest_reference(line.choices, hypothesis, rules)] if line.choices else line.as_references
        )
    first = reference_lines[0]
    return Utterance(
        id=first.id,
        text=hypothesis,
        references=tuple(references),
        corpus=first.corpus,
        speaker=first.speaker,
        recording=first.source,
        seconds=first.seconds,
    )


def closest_reference(choices: Choices, hypothesis: str, normalize: Callable[[str], str]) -> str:
    """Return the way to write the reference that needs the fewest word edits."""
    hypothesis_words = normalize(hypothesis).split()
    row: _Row = [(insertions, ()) for insertions in range(len(hypothesis_words) + 1)]
    for options in choices:
        rows = []
        for option in options:
            extended = [(edits, (*chosen, option)) for edits, chosen in row]
            for word in normalize(option).split():
                extended = _next_row(extended, word, hypothesis_words)
            rows.append(extended)
        row = [min(cells, key=_edits) for cells in zip(*rows, strict=True)]
    _, chosen = row[-1]
    return " ".join(chosen)


def _next_row(above: _Row, word: str, hypothesis_words: list[str]) -> _Row:
    """Return the next row of the edit distance table, for one more reference word."""
    row = [(above[0][0] + 1, above[0][1])]
    for column, hypothesis_word in enumerate(hypothesis_words):
        substitution_cost = 0 if word == hypothesis_word else 1
        diagonal = (above[column][0] + substitution_cost, above[column][1])
        deletion = (above[column + 1][0] + 1, above[column + 1][1])
        insertion = (row[column][0] + 1, row[column][1])
        row.append(min(diagonal, deletion, insertion, key=_edits))
    return row


def _edits(cell: tuple[int, tuple[str, ...]]) -> int:
    return cell[0]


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
