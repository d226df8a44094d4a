"""One programme's XML transcript, in MGB-2's schema."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from xml.sax import SAXParseException
from xml.sax.handler import ContentHandler
from xml.sax.saxutils import unescape
from xml.sax.xmlreader import AttributesImpl, Locator

from defusedxml import DefusedXmlException, sax

from klaam_pipeline.corpora.parsing.timestamps import parse_seconds, span_id
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import read_lines
from klaam_pipeline.segment import AudioRef, Origin, Reason, Row, RowError, Segment, Word
from klaam_pipeline.text import to_arabic

_DECLARATION = re.compile(r"^\s*<\?xml[^>]*\?>")  # it may name an encoding that the file no longer has


@dataclass
class _Element:
    line: int
    attributes: dict[str, str]
    text: str = ""
    children: list["_Element"] = field(default_factory=list)

    def span(self) -> tuple[float, float]:
        return parse_seconds(self.attributes.get("starttime", "")), parse_seconds(
            self.attributes.get("endtime", "")
        )


class _Transcript(ContentHandler):
    def __init__(self) -> None:
        super().__init__()
        self.filename = ""
        self.annotations: dict[str, list[_Element]] = defaultdict(list)
        self._annotation = ""
        self._word: _Element | None = None

    def setDocumentLocator(self, locator: Locator) -> None:
        self._place = locator

    def startElement(self, name: str, attrs: AttributesImpl) -> None:
        element = _Element(
            self._place.getLineNumber() or 0, {key.lower(): value for key, value in attrs.items()}
        )
        if name == "recording":
            self.filename = element.attributes.get("filename", "")
        elif name == "segments":
            self._annotation = element.attributes.get("annotation_id", "")
        elif name == "segment":
            self.annotations[self._annotation].append(element)
        elif name == "element" and element.attributes.get("type", "word") == "word":
            for segment in self.annotations[self._annotation][-1:]:
                segment.children.append(element)
                self._word = element

    def endElement(self, name: str) -> None:
        self._word = None

    def characters(self, content: str) -> None:
        if self._word:
            self._word.text += content

    def segments(self) -> list[_Element]:
        """Other annotations in the file are other versions of the same speech."""
        order = ["transcript_manual", "transcript_align", *self.annotations]
        return next((self.annotations[name] for name in order if self.annotations.get(name)), [])


def read_xml(source: Source, file: Path) -> Iterator[Row]:
    name, transcript = source.relative(file), _Transcript()
    try:
        text = _DECLARATION.sub(lambda match: "\n" * match[0].count("\n"), "\n".join(read_lines(file)))
        # The standard parser fetches no external DTD, so a file may name one.
        sax.parseString(text.encode(), transcript, forbid_external=False)
    except (SAXParseException, DefusedXmlException, InputError) as error:
        line, cause = (
            (error.getLineNumber(), error.getMessage())
            if isinstance(error, SAXParseException)
            else (0, error)
        )
        yield Origin(name, line or 0).reject(
            "", Reason.MALFORMED, f"is not a valid transcript ({cause}); download it again"
        )
        return
    segments = transcript.segments()
    if not segments:
        yield Origin(name).reject("", Reason.NO_TEXT, "has no segments; download it again, or remove it")
    words = [word for segment in segments for word in segment.children]
    for word in words:
        word.text = unescape(word.text.strip(), {"&apos;": "'"})  # Buckwalter's < > & are escaped twice
    if source.converts(file, [word.text for word in words]):
        for word in words:
            word.text = to_arabic(word.text)
    locate = cache(lambda: source.audio.named(file.stem, file, otherwise=Path(transcript.filename).name))
    for segment in segments:
        origin = Origin(name, segment.line)
        try:
            yield _to_segment(source, file, origin, segment, locate())
        except RowError as error:
            yield error.at(origin, segment.attributes.get("id", ""))


def _to_segment(source: Source, file: Path, origin: Origin, segment: _Element, audio: AudioRef) -> Segment:
    wmer, limit = segment.attributes.get("wmer") or "0", source.options.max_wmer
    try:
        kept = float(wmer) <= limit
    except ValueError:
        raise RowError(f"its WMER is {wmer!r}; give a number") from None
    if not kept:
        raise RowError(
            f"its WMER is {wmer}, over max_wmer ({limit:g}); raise that to keep it", Reason.FILTERED
        )
    (start, end), recording = segment.span(), audio.path.stem
    spoken = [word for word in segment.children if word.text]
    timed = all(word.attributes.get("starttime") and word.attributes.get("endtime") for word in spoken)
    who = segment.attributes.get("who")
    return Segment(
        id=segment.attributes.get("id") or span_id(recording, start, end),
        origin=origin,
        split=source.split_of(file, by_name=False),
        recording=recording,
        audio=audio,
        start=start,
        end=end,
        references=(" ".join(word.text for word in spoken),),
        speaker=f"{recording}/{who}" if who else "",  # speakers are numbered anew in each programme
        words=tuple(Word(word.text, *word.span()) for word in spoken) if timed else (),
    )
