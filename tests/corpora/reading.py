from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.registry import detect_format, read_corpus
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.segment import Segment


def read(path, **options):
    """A corpus's segments, and the file, line and reason of each rejected row."""
    source = Source(path, CorpusOptions(**options))
    rows = list(read_corpus(source, detect_format(source)))
    rejected = sorted((row.file, row.line, row.reason) for row in rows if not isinstance(row, Segment))
    return [row for row in rows if isinstance(row, Segment)], rejected
