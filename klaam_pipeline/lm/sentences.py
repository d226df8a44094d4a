"""The sentences of a corpus or a text file."""

import logging
import re
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from klaam_pipeline.clips import corpus, prepared_folder, summary
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.parsing import plain_text
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.files import peek_lines
from klaam_pipeline.scoring.transcript_files import kind_of, read_transcripts

logger = logging.getLogger(__name__)

_CORPUS_SUFFIXES = (".csv", ".tsv", ".parquet", ".textgrid", ".xml", ".ctm")
_ID = re.compile(r"(?=.*\d)(?=.*[A-Za-z_-])[!-~]+")


def read_sentences(source: str, split: str, options: CorpusOptions) -> Sequence[str]:
    """Of a corpus only `split` is read, so that the model does not learn the text it is scored on."""
    path, split = Path(source).expanduser(), canonical_split(split) or split
    if prepared_folder.is_prepared(path):
        splits = prepared_folder.load(path)
        if split not in splits:
            raise corpus.no_such_split(source, split, splits)
        return splits[split]["text"][:]
    if path.is_file() and not options.format and path.suffix.lower() not in _CORPUS_SUFFIXES:
        return _read_file(path, options.script, options.encoding)
    whole = corpus.read(source, options, split)
    own = whole.only(whole.resolve_split(split))
    if own.rejections:
        logger.warning("%s: rows left out\n%s", source, summary.by_reason(own.rejections))
    return [segment.references[0] for segment in own.segments]


def _read_file(file: Path, script: str, encoding: str | None) -> list[str]:
    first_lines = list(islice(filter(None, map(str.strip, peek_lines(file, encoding=encoding))), 20))
    ids = [line.split()[0] for line in first_lines]
    is_keyed = len(set(ids)) == len(ids) > 1 and all(map(_ID.fullmatch, ids))
    if not is_keyed and kind_of(file, first_lines) == "kaldi":
        return plain_text.read_text(file, script, encoding=encoding)
    transcripts = read_transcripts(file, encoding=encoding)
    if transcripts.kind == "kaldi":
        logger.info("%s: taking the first word of each line for an id", file)
    texts = [(line.references or [line.text])[0] for line in transcripts.lines if not line.ignored]
    return plain_text.in_native_script(file, texts, script)
