"""Pairing a system's output with the references, and accounting for what has no partner."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from klaam_pipeline.errors import InputError, require_choice
from klaam_pipeline.scoring.error_rates import Results, Scores, Utterance
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.transcript_files import Line, Transcripts, read_transcripts
from klaam_pipeline.text.buckwalter import has_arabic_letters, is_buckwalter


@dataclass(frozen=True)
class Paired:
    utterances: list[Utterance]
    account: Results


def score_files(
    hypothesis: Path,
    references: Sequence[Path],
    rules: ScoringRules,
    script: str = "auto",
    other: Path | None = None,
    *,
    encoding: str | None = None,
) -> Results:
    require_choice("script", script, ("auto", "buckwalter", "native"))
    systems = [hypothesis, other] if other else [hypothesis]
    files, converted = _in_one_script(
        [read_transcripts(file, encoding=encoding) for file in [*systems, *references]], rules, script
    )
    paired, *others = (_pair(system, files[len(systems) :]) for system in files[: len(systems)])
    scores = Scores(paired.utterances, rules)
    results: Results = scores.results() | paired.account | {"read_as_buckwalter": converted}
    if len(references) > 1:
        for own, file in zip(results.get("by_reference", ()), references, strict=False):
            own["file"] = str(file)
    for rival in others:
        comparison = scores.compare(Scores(rival.utterances, rules))
        results["comparison"] = {"file": str(other), **comparison, **rival.account}
    return results


def _in_one_script(
    files: list[Transcripts], rules: ScoringRules, script: str
) -> tuple[list[Transcripts], list[str]]:
    """A short file may not show that it is Buckwalter by itself, but does beside Arabic in either script."""
    arabic = rules.protocol or any(has_arabic_letters(f.texts) or is_buckwalter(f.texts) for f in files)
    converts = [
        script == "buckwalter" or (script == "auto" and is_buckwalter(file.texts, expected=bool(arabic)))
        for file in files
    ]
    return (
        [file.in_arabic_script() if own else file for file, own in zip(files, converts, strict=True)],
        [str(file.file) for file, own in zip(files, converts, strict=True) if own],
    )


def _pair(system: Transcripts, references: Sequence[Transcripts]) -> Paired:
    said: dict[str, list[Line]] = defaultdict(list)
    for reference in references:
        if reference.kind == "ctm":
            raise InputError(f"{reference.file}: is CTM, which has no segments; give references as STM")
        for line in reference.lines:
            said[line.id].append(line)
    account: Results = {}
    if system.kind == "ctm":
        heard, account = _by_time(system, [lines[0] for lines in said.values()])
    else:
        heard = {line.id: line.text for line in system.lines}
    scored = {id: lines for id, lines in said.items() if not lines[0].ignored}
    if not scored.keys() & heard.keys():
        examples = [next(iter(ids), "none at all") for ids in (heard, scored)]
        raise InputError(
            f"{system.file}: shares no id with {references[0].file}; it has {examples[0]}, and that has "
            f"{examples[1]}; give files of the same test set"
        )
    utterances = [
        Utterance(
            id,
            heard.get(id, ""),
            tuple(text for line in lines for text in line.references or [line.text]),
            lines[0].corpus,
            lines[0].speaker,
            lines[0].seconds,
        )
        for id, lines in scored.items()
    ]
    account["missing_in_hypothesis"] = [id for id in scored if id not in heard]
    account["missing_in_reference"] = [id for id in heard if id not in said]
    return Paired(utterances, account)


def _by_time(system: Transcripts, segments: list[Line]) -> tuple[dict[str, str], Results]:
    """Each word goes to the segment that holds its middle, or else to the nearest."""
    if untimed := next((line for line in segments if line.track is None), None):
        raise InputError(f"{system.file}: is CTM, but the reference {untimed.id} has no times; give an STM")
    spoken, wanted = _by_track(sorted(system.lines, key=lambda word: word.start)), _by_track(segments)
    heard: dict[str, list[str]] = {}
    outside = 0
    for recording, channels in spoken.items():
        for label, words in channels.items():
            # Files call a recording's only channel 0, 1 or A.
            known = wanted.get(recording, {})
            alone = len(channels) == 1 and label not in known
            own = [line for lines in known.values() for line in lines] if alone else known.get(label, [])
            if not own:
                heard[f"{recording} {label}"] = []
                continue
            heard |= {line.id: [] for line in own}
            starts, ends = np.array([(line.start, line.start + (line.seconds or 0)) for line in own]).T
            for word in words:
                middle = word.start + (word.seconds or 0) / 2
                distances = np.maximum(starts - middle, middle - ends)  # negative inside
                heard[own[distances.argmin()].id].append(word.text)
                outside += bool(word.text and distances.min() > 0)
    return {id: " ".join(words) for id, words in heard.items()}, {"words_outside_segments": outside}


def _by_track(lines: Sequence[Line]) -> dict[str, dict[str, list[Line]]]:
    tracks: dict[str, dict[str, list[Line]]] = defaultdict(lambda: defaultdict(list))
    for line in lines:
        if line.track:
            tracks[line.track[0]][line.track[1]].append(line)
    return tracks
