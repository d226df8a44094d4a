"""STM: `<recording> <channel> <speaker> <start> <end> [<labels>] <text>`."""

from collections.abc import Iterator
from pathlib import Path

from klaam_pipeline.corpora.formats import ctm
from klaam_pipeline.corpora.parsing import stm_ctm
from klaam_pipeline.corpora.parsing.columns import in_native_script
from klaam_pipeline.corpora.parsing.timestamps import span_id
from klaam_pipeline.corpora.parsing.word_times import voice_name
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import Reason, Row, RowError, Segment
from klaam_pipeline.text.alternatives import first_alternatives

SUFFIXES = (".stm",)


def find(source: Source) -> list[Path]:
    """Return the STM files, and with them any CTM files, which give their word times."""
    files = source.with_suffix(*SUFFIXES)
    return files + ctm.find(source) if files else []


def read(source: Source) -> Iterator[Row]:
    return ctm.with_word_times(source, ctm.find(source), _read_files(source))


def _read_files(source: Source) -> Iterator[Row]:
    for file in source.with_suffix(*SUFFIXES):
        yield from in_native_script(source, file, list(_read_file(source, file)))


def _read_file(source: Source, file: Path) -> Iterator[Row]:
    lines = stm_ctm.read_fields(source, file)
    locate = stm_ctm.locator(source, file, lines)
    split = stm_ctm.split_of(source, file, lines)
    for origin, fields in lines:
        try:
            line = stm_ctm.parse_stm_line(fields)
            if line.is_ignored:
                raise RowError("is marked to be ignored", Reason.FILTERED)
            audio = locate(line.recording, line.channel)
            yield Segment(
                id=span_id(voice_name(line.recording, audio, line.speaker), line.start, line.end),
                origin=origin,
                split=split,
                recording=line.recording,
                audio=audio,
                start=line.start,
                end=line.end,
                references=(first_alternatives(line.text),),
                speaker=line.speaker,
            )
        except RowError as error:
            yield error.at(origin)
