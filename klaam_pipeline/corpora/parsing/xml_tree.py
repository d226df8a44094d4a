"""Parse an XML file into elements that know their line numbers, which ElementTree does not keep."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from xml.sax import InputSource, SAXParseException
from xml.sax.handler import ContentHandler
from xml.sax.xmlreader import AttributesImpl, Locator

from defusedxml import sax

from klaam_pipeline.errors import InputError
from klaam_pipeline.files import MAX_DOCUMENT_BYTES, decode, read_bytes

MAX_DEPTH = 100

_DECLARED_ENCODING = re.compile(rb"""\A(\s*<\?xml[^>]*?)\sencoding=["']([\w.-]+)["']""")


@dataclass(kw_only=True, slots=True)
class Element:
    """An XML element. Names have no namespace prefix, and those of attributes are in lower case."""

    name: str
    line: int
    attributes: dict[str, str]
    content: list["str | Element"] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join([part for part in self.content if isinstance(part, str)])

    @property
    def children(self) -> list["Element"]:
        return [part for part in self.content if not isinstance(part, str)]

    def find_all(self, name: str) -> Iterator["Element"]:
        """Yield the elements of this name at any depth below this one, in the order of the file."""
        pending = self.children[::-1]
        while pending:
            element = pending.pop()
            if element.name == name:
                yield element
            else:
                pending += reversed(element.children)


class _TreeBuilder(ContentHandler):
    """Collects the parser's events under `document`."""

    def __init__(self, skipped_lines: int) -> None:
        super().__init__()
        self.document = Element(name="", line=0, attributes={})
        self._open_elements = [self.document]
        self._skipped_lines = skipped_lines

    def setDocumentLocator(self, locator: Locator) -> None:
        self._position = locator

    def startElement(self, name: str, attrs: AttributesImpl) -> None:
        line = self._skipped_lines + (self._position.getLineNumber() or 0)
        if len(self._open_elements) > MAX_DEPTH:
            raise ValueError(f"its elements are nested over {MAX_DEPTH} deep")
        attributes = {key.rpartition(":")[2].lower(): value for key, value in attrs.items()}
        element = Element(name=name.rpartition(":")[2], line=line, attributes=attributes)
        self._open_elements[-1].content.append(element)
        self._open_elements.append(element)

    def endElement(self, name: str) -> None:
        self._open_elements.pop()

    def characters(self, content: str) -> None:
        self._open_elements[-1].content.append(content)


def parse_xml(file: Path, encoding: str | None = None) -> Element:
    """Return the document, whose only child is the root element. A broken file raises InputError."""
    data = read_bytes(file, MAX_DOCUMENT_BYTES)
    # An editor that saves a file in another encoding leaves its declaration as it was. So the encoding
    # is settled as for any text file, without the declaration, which chardet would believe.
    text = decode(_DECLARED_ENCODING.sub(rb"\1", data), file, encoding or _declared_encoding(data))
    # The parser allows nothing before the declaration.
    document = InputSource()
    document.setCharacterStream(io.StringIO(text.lstrip()))
    skipped_lines = text.count("\n", 0, len(text) - len(text.lstrip()))
    builder = _TreeBuilder(skipped_lines)
    try:
        # The standard parser fetches no external DTD, so a file may name one.
        sax.parse(document, builder, forbid_external=False)
    except SAXParseException as error:
        line = skipped_lines + (error.getLineNumber() or 0)
        raise InputError(
            f"{file}:{line}: is not a valid transcript ({error.getMessage()}); download it again"
        ) from None
    except ValueError as error:  # entity definitions
        raise InputError(
            f"{file}: is not a valid transcript ({error}); download it again, or save it as plain UTF-8 XML"
        ) from None
    return builder.document


def _declared_encoding(data: bytes) -> str | None:
    """Return the encoding that the file declares, unless it is a tool's default such as UTF-8 or Latin-1."""
    declaration = _DECLARED_ENCODING.match(data)
    declared = declaration[2].decode() if declaration else "utf-8"
    try:
        is_arabic_code_page = len("ا".encode(declared)) == 1
    except (LookupError, ValueError):
        return None
    return declared if is_arabic_code_page else None
