"""Read the sentences that a language model is estimated from."""

import logging
from collections.abc import Sequence
from pathlib import Path

from klaam_pipeline.clips import corpus, prepared_folder, summary
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora.parsing import kaldi_files, plain_text
from klaam_pipeline.corpora.splits import canonical_split
from klaam_pipeline.files import peek_lines
from klaam_pipeline.scoring.transcript_files import DETECTION_LINES, detect_format, read_transcripts
from klaam_pipeline.text.buckwalter import in_native_script

logger = logging.getLogger(__name__)

# A file with one of these suffixes is read as a corpus, with its audio.
_CORPUS_SUFFIXES = (".csv", ".tsv", ".parquet", ".textgrid", ".xml", ".ctm")


def read_sentences(source: str, split: str, options: CorpusOptions) -> Sequence[str]:
    """Return the sentences of a prepared folder, a corpus or a text file.

    Only `split` is read from a corpus, so that the model does not learn the text that it is scored on.
    """
    path = Path(source).expanduser()
    split = canonical_split(split) or split
    if prepared_folder.is_prepared(path):
        splits = prepared_folder.load(path)
        if split not in splits:
            raise corpus.no_such_split(source, split, splits)
        return splits[split]["text"][:]
    if path.is_file() and not options.format and path.suffix.lower() not in _CORPUS_SUFFIXES:
        return _read_file(path, options)
    all_splits = corpus.read(source, options, split)
    chosen_split = all_splits.only(all_splits.resolve_split(split))
    if chosen_split.rejections:
        logger.warning("%s: rows left out\n%s", source, summary.by_reason(chosen_split.rejections))
    return [segment.references[0] for segment in chosen_split.segments]


def _read_file(file: Path, options: CorpusOptions) -> list[str]:
    """Read plain text, subtitles, Kaldi text, JSON lines or STM, without looking for audio."""
    peeked = [line.strip() for line in peek_lines(file, encoding=options.encoding) if line.strip()]
    first_lines = peeked[:DETECTION_LINES]
    # Scoring takes any other text for Kaldi's, but here it may be bare sentences.
    if detect_format(file, first_lines) == "kaldi" and not kaldi_files.lines_start_with_ids(first_lines):
        return plain_text.read_text(file, options.script, encoding=options.encoding)
    transcripts = read_transcripts(file, encoding=options.encoding)
    if transcripts.format == "kaldi":
        logger.info("%s: taking the first word of each line for an id", file)
    texts = [line.as_references[0] for line in transcripts.lines if not line.ignored]
    return in_native_script(file, texts, options.script)
