"""The Arabic Speech Corpus: `orthographic-transcript.txt` has `"<file>" "<Buckwalter>"` on each line."""

import re
from collections.abc import Iterator
from pathlib import Path

from klaam_pipeline.corpora.parsing.columns import Record, read_records
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import Origin, Reason, Rejection, Row
from klaam_pipeline.text.buckwalter import is_buckwalter_file, to_arabic

_LINE = re.compile(r'\s*"(?P<audio>[^"]+\.\w{3,4})"\s+"(?P<text>.*)"\s*')


def find(source: Source) -> list[Path]:
    """Return the lists. phonetic-transcript.txt has the same form, and holds phones."""
    candidates = [
        file
        for file in source.with_suffix(".txt")
        if file == source.path or re.search("(?<!phonetic[-_ ])transcript", file.name, re.IGNORECASE)
    ]
    return [file for file in candidates if any(map(_LINE.fullmatch, source.peek_lines(file)[:10]))]


def read(source: Source) -> Iterator[Row]:
    for file in find(source):
        yield from read_records(source, file, _records(source, file))


def _records(source: Source, file: Path) -> Iterator[tuple[Origin, Record] | Rejection]:
    lines = [(origin, _LINE.fullmatch(line)) for origin, line in source.rows(file)]
    texts = (fields["text"] for _, fields in lines if fields)
    is_buckwalter = is_buckwalter_file(file, texts, source.options.script, expected=True)
    for origin, fields in lines:
        if fields is None:
            yield origin.reject("", Reason.MALFORMED, 'is not "<file>" "<text>"; mend its quotation marks')
        else:
            text = to_arabic(fields["text"]) if is_buckwalter else fields["text"]
            yield origin, {"audio": fields["audio"], "text": text}
