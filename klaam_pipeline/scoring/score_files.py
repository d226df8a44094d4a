"""Score files: pair each hypothesis with its references, and report the ids that have no partner."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from klaam_pipeline.errors import InputError, require_choice
from klaam_pipeline.scoring.error_rates import Results, Scores, Utterance
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.score_texts import expects_buckwalter
from klaam_pipeline.scoring.transcript_files import Line, Transcripts, read_transcripts
from klaam_pipeline.text.buckwalter import is_buckwalter_file

_LinesByChannel = dict[str, list[Line]]


@dataclass(frozen=True)
class _Pairing:
    """The utterances to score, and the results that say what could not be paired."""

    utterances: list[Utterance]
    unpaired: Results


def score_files(
    hypothesis: Path,
    references: Sequence[Path],
    rules: ScoringRules,
    script: str = "auto",
    other: Path | None = None,
    *,
    encoding: str | None = None,
) -> Results:
    """Return the error rates of a hypothesis file. Each file is Kaldi text, JSON lines, STM or CTM.

    Args:
        hypothesis: A system's output.
        references: One file for each annotator.
        rules: How the texts are normalised and aligned.
        script: "buckwalter", "native", or "auto" to detect it in each file.
        other: A second system's output, to compare with `hypothesis`.
        encoding: The encoding of the files that are not UTF-8 and have no byte order mark.

    Raises:
        InputError: A file cannot be read, has a bad line, or shares no id with the references.
    """
    require_choice("script", script, ("auto", "buckwalter", "native"))
    systems = [hypothesis, other] if other else [hypothesis]
    files = [read_transcripts(file, encoding=encoding) for file in [*systems, *references]]
    files, converted_names = _convert_buckwalter(files, rules, script)
    reference_files = files[len(systems) :]
    pairings = [_pair(system, reference_files) for system in files[: len(systems)]]

    scores = Scores(pairings[0].utterances, rules)
    results: Results = scores.results() | pairings[0].unpaired | {"read_as_buckwalter": converted_names}
    if len(references) > 1:
        for reference_results, file in zip(results.get("by_reference", ()), references, strict=False):
            reference_results["file"] = str(file)
    if other:
        comparison = scores.compare(Scores(pairings[1].utterances, rules))
        results["comparison"] = {"file": str(other), **comparison, **pairings[1].unpaired}
    return results


def _convert_buckwalter(
    files: list[Transcripts], rules: ScoringRules, script: str
) -> tuple[list[Transcripts], list[str]]:
    """Return the files with Buckwalter converted to Arabic script, and the names of those converted."""
    is_arabic = expects_buckwalter((transcripts.texts for transcripts in files), rules)
    native_files = []
    converted_names = []
    for transcripts in files:
        if is_buckwalter_file(transcripts.file, transcripts.texts, script, expected=is_arabic):
            transcripts = transcripts.in_arabic_script()
            converted_names.append(str(transcripts.file))
        native_files.append(transcripts)
    return native_files, converted_names


def _pair(system: Transcripts, references: Sequence[Transcripts]) -> _Pairing:
    """Pair a system's lines with the references by id, or by time if they are CTM."""
    reference_lines = _lines_by_id(references)
    unpaired: Results = {}
    if system.format == "ctm":
        segments = [lines[0] for lines in reference_lines.values()]
        hypotheses, unpaired["words_outside_segments"] = _assign_words_by_time(system, segments)
    else:
        hypotheses = {line.id: line.text for line in system.lines}
    scored = {id: lines for id, lines in reference_lines.items() if not lines[0].ignored}
    if scored.keys().isdisjoint(hypotheses):
        hypothesis_id = next(iter(hypotheses), "none at all")
        reference_id = next(iter(scored), "none at all")
        raise InputError(
            f"{system.file}: shares no id with {references[0].file}; it has {hypothesis_id}, and that has "
            f"{reference_id}; give files of the same test set"
        )
    utterances = [_to_utterance(hypotheses.get(id, ""), lines) for id, lines in scored.items()]
    unpaired["missing_in_hypothesis"] = [id for id in scored if id not in hypotheses]
    unpaired["missing_in_reference"] = [id for id in hypotheses if id not in reference_lines]
    return _Pairing(utterances, unpaired)


def _lines_by_id(references: Sequence[Transcripts]) -> dict[str, list[Line]]:
    lines_by_id = defaultdict(list)
    for reference in references:
        if reference.format == "ctm":
            raise InputError(f"{reference.file}: is CTM, which has no segments; give references as STM")
        for line in reference.lines:
            lines_by_id[line.id].append(line)
    return lines_by_id


def _to_utterance(hypothesis: str, reference_lines: list[Line]) -> Utterance:
    first = reference_lines[0]
    return Utterance(
        id=first.id,
        text=hypothesis,
        references=tuple(text for line in reference_lines for text in line.as_references),
        corpus=first.corpus,
        speaker=first.speaker,
        seconds=first.seconds,
    )


def _assign_words_by_time(system: Transcripts, segments: list[Line]) -> tuple[dict[str, str], int]:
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
