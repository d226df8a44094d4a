"""Reading a corpus without cutting its audio."""

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.detection import detect_format
from klaam_pipeline.corpora.registry import read_corpus
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import Segment


def read_all(path, **options):
    """Return a corpus's segments and rejections, in the order in which they are read."""
    source = Source(path, CorpusOptions(**options))
    return list(read_corpus(source, detect_format(source)))


def read(path, **options):
    """Return a corpus's segments, and the file, line and reason of each rejected row."""
    rows = read_all(path, **options)
    segments = [row for row in rows if isinstance(row, Segment)]
    rejected = sorted((row.file, row.line, row.reason) for row in rows if not isinstance(row, Segment))
    return segments, rejected
