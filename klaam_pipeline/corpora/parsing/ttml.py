"""Parse the paragraphs of a TTML or DFXP subtitle file.

pysubs2 does not serve here: it cannot read times in frames or ticks, which broadcasters and Netflix use.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from klaam_pipeline.corpora.parsing.cues import Cue, as_lines
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds
from klaam_pipeline.corpora.parsing.xml_tree import Element
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import RowError

_WITH_UNIT = re.compile(r"(?P<count>[\d.]+)(?P<unit>h|ms|m|s|f|t)")
_WITH_FRAMES = re.compile(r"(?P<clock>\d+:\d+:\d+):(?P<frames>\d{1,4})(?:\.\d+)?")
_UNSPOKEN_RUBY = ("text", "textContainer", "delimiter")


@dataclass(frozen=True, kw_only=True)
class _Clock:
    """How an element's times are counted."""

    unit_seconds: dict[str, float]
    origin: float = 0.0  # times count from the parent's begin
    end: float | None = None  # the parent's

    def seconds(self, written: str) -> float:
        if with_unit := _WITH_UNIT.fullmatch(written):
            return parse_seconds(_count(with_unit["count"]) * self.unit_seconds[with_unit["unit"]])
        if with_frames := _WITH_FRAMES.fullmatch(written):
            return parse_seconds(with_frames["clock"]) + int(with_frames["frames"]) * self.unit_seconds["f"]
        return parse_seconds(written)

    def inside(self, element: Element) -> "_Clock":
        """Return the clock of an element's children, whose origin and end are the element's own times."""
        times = {name: element.attributes.get(name, "").strip() for name in ("begin", "end", "dur")}
        begin = self.origin + self.seconds(times["begin"] or "0")
        end = self.end
        if times["end"]:
            end = self.origin + self.seconds(times["end"])
        elif times["dur"]:
            end = begin + self.seconds(times["dur"])
        return replace(self, origin=begin, end=end)


def parse_cues(document: Element) -> list[Cue]:
    (root,) = document.children
    try:
        clock = _Clock(unit_seconds=_unit_seconds(root.attributes))
    except (RowError, ValueError, ZeroDivisionError):
        raise InputError(f"{root.line}: its frame rate or tick rate is no positive number; mend it") from None
    return list(_cues_below(root, clock))


def _unit_seconds(attributes: dict[str, str]) -> dict[str, float]:
    numerator, denominator = map(_count, attributes.get("frameratemultiplier", "1 1").split())
    frame_seconds = denominator / (numerator * _count(attributes.get("framerate", "30")))
    tick_seconds = frame_seconds if "framerate" in attributes else 1.0
    if "tickrate" in attributes:
        tick_seconds = 1 / _count(attributes["tickrate"])
    return {"h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001, "f": frame_seconds, "t": tick_seconds}


def _count(written: str) -> float:
    try:
        return float(written)
    except ValueError:
        raise RowError(f"{written[:40]!r} is not a number; mend this time") from None


def _cues_below(parent: Element, clock: _Clock) -> Iterator[Cue]:
    for element in parent.children:
        try:
            if element.attributes.get("timecontainer") == "seq":
                raise RowError("its times count from one cue to the next; export it as SRT")
            if element.name == "p":
                yield _to_cue(element, clock.inside(element))
            elif element.name in ("body", "div"):
                yield from _cues_below(element, clock.inside(element))
        except RowError as error:
            yield Cue(line=element.line, error=error)


def _to_cue(paragraph: Element, clock: _Clock) -> Cue:
    spans = [clock.inside(span) for span in paragraph.find_all("span")]
    if not paragraph.attributes.keys() & {"begin", "end", "dur"} and any(span != clock for span in spans):
        clock = replace(spans[-1], origin=spans[0].origin)  # only its spans have times
    if clock.end is None:
        raise RowError("has no end; give it begin and end")
    return Cue(
        line=paragraph.line,
        start=round(clock.origin, 6),
        end=round(clock.end, 6),
        lines=as_lines(_shown_text(paragraph)),
        speaker=paragraph.attributes.get("agent", ""),
    )


def _shown_text(element: Element) -> str:
    if element.name == "br":
        return "\n"
    if element.name == "metadata" or element.attributes.get("ruby") in _UNSPOKEN_RUBY:
        return ""
    return "".join(
        part.replace("\n", " ") if isinstance(part, str) else _shown_text(part) for part in element.content
    )
