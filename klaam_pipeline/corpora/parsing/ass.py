"""Parse the dialogue of an ASS or SSA subtitle file."""

import warnings

from klaam_pipeline.corpora.parsing.cues import Cue, as_lines
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import RowError

_FIELD_COUNT = 10  # pysubs2, like most players, assumes the standard fields


def parse_cues(lines: list[str]) -> list[Cue]:
    """Return a cue for each line of dialogue. Comments and drawings are not speech."""
    cues = []
    for number, line in enumerate(lines, start=1):
        kind, _, rest = line.strip().partition(":")
        if kind.lower() == "format" and "start" in rest.lower():
            _require_standard_fields(number, [name.strip().lower() for name in rest.split(",")])
        elif kind.lower() == "dialogue":
            cues += _parse_dialogue(number, rest)
    # Editors keep the lines in the order in which they were typed.
    return sorted(cues, key=lambda cue: cue.start)


def _require_standard_fields(number: int, names: list[str]) -> None:
    if len(names) != _FIELD_COUNT or names[1:3] != ["start", "end"] or names[-1] != "text":
        raise InputError(f"{number}: does not list ASS's ten standard fields; save it again with Aegisub")


def _parse_dialogue(number: int, fields: str) -> list[Cue]:
    """Parse one line at a time, since pysubs2 keeps no line numbers and stops at the first bad line."""
    from pysubs2 import SSAFile

    try:
        if fields.count(",") < _FIELD_COUNT - 1:
            raise ValueError("it has too few fields")
        with warnings.catch_warnings(action="ignore"):  # about margins and layers
            (event,) = SSAFile.from_string(f"Dialogue:{fields}", format_="ass")
        if event.is_drawing:
            return []
    except ValueError as error:
        return [Cue(line=number, error=RowError(f"is no line of dialogue ({error}); mend or remove it"))]
    cue = Cue(
        line=number,
        start=event.start / 1000,
        end=event.end / 1000,
        lines=as_lines(event.plaintext),
        speaker=event.name.strip(),
    )
    return [cue]
