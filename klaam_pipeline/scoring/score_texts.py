"""Score transcripts that are given as Python lists, and paired in order."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from klaam_pipeline.config.options import Script
from klaam_pipeline.errors import InputError
from klaam_pipeline.scoring.error_rates import Scores
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.utterances import Results, Utterance
from klaam_pipeline.text.buckwalter import has_arabic_letters, is_buckwalter, is_buckwalter_file, to_arabic

_Texts = list[list[str]]  # for each utterance, its hypothesis or its references


def score_texts(
    hypotheses: object, references: object, rules: ScoringRules, script: Script = "auto", other: object = None
) -> Results:
    """Return the error rates of a list of hypotheses. `other` is a second system's, to compare with."""
    sides = {"references": as_references(references)}
    systems = {"hypotheses": hypotheses} if other is None else {"hypotheses": hypotheses, "compare": other}
    for name, system in systems.items():
        sides[name] = [[text] for text in as_hypotheses(name, system, len(sides["references"]))]
    buckwalter_names = _names_in_buckwalter(sides, rules, script)
    for name in buckwalter_names:
        sides[name] = [[to_arabic(text) for text in texts] for texts in sides[name]]

    scores = Scores(_utterances(sides["hypotheses"], sides["references"]), rules)
    results = scores.results() | {"read_as_buckwalter": buckwalter_names}
    if other is not None:
        results["comparison"] = scores.compare(
            Scores(_utterances(sides["compare"], sides["references"]), rules)
        )
    return results


def as_hypotheses(argument: str, values: object, references: int) -> list[str]:
    """Return the value of `argument` as a list of strings, with one for each of the `references`."""
    rows = _as_list(argument, values)
    if len(rows) != references:
        raise InputError(
            f"there are {len(rows):,} {argument} and {references:,} references; give one reference for each "
            "utterance, or one list of references if there are several annotators"
        )
    hypotheses = []
    for row, hypothesis in enumerate(rows):
        if not isinstance(hypothesis, str):
            raise InputError(f"{argument}[{row}] is {hypothesis!r:.60}; give the text as a string")
        hypotheses.append(hypothesis)
    return hypotheses


def as_references(values: object) -> _Texts:
    """Return each utterance's references as a list, with a text for each annotator."""
    return [_as_annotations(row, reference) for row, reference in enumerate(_as_list("references", values))]


def _as_list(argument: str, values: object) -> list[object]:
    # Iterating over a string or a dictionary would score its characters or its keys.
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"{argument} is {values!r:.60}; give a list of transcripts, one for each utterance")
    return list(values)


def _as_annotations(row: int, reference: object) -> list[str]:
    if isinstance(reference, str):
        return [reference]
    if isinstance(reference, Iterable) and not isinstance(reference, Mapping):
        texts = list(reference)
        if texts and all(isinstance(text, str) for text in texts):
            return texts
    raise InputError(
        f"references[{row}] is {reference!r:.60}; give a string, or a list with a string for each annotator"
    )


def _names_in_buckwalter(sides: dict[str, _Texts], rules: ScoringRules, script: Script) -> list[str]:
    flat = {name: [text for texts in side for text in texts] for name, side in sides.items()}
    is_arabic = expects_buckwalter(flat.values(), rules)
    return [name for name in flat if is_buckwalter_file(Path(name), flat[name], script, expected=is_arabic)]


def expects_buckwalter(sides: Iterable[list[str]], rules: ScoringRules) -> bool:
    """Return whether Latin letters on one side of a score are probably Buckwalter.

    A short text may not show that by itself, but it does beside Arabic in either script.
    """
    return bool(rules.protocol) or any(has_arabic_letters(texts) or is_buckwalter(texts) for texts in sides)


def _utterances(hypotheses: _Texts, references: _Texts) -> list[Utterance]:
    return [
        Utterance(id=f"row {row}", text=hypothesis, references=tuple(references[row]))
        for row, (hypothesis,) in enumerate(hypotheses)
    ]
