"""Read the sentences that a language model is estimated from. No audio is needed."""

import logging
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.config.selection import Where, read_where
from klaam_pipeline.corpora import text_files
from klaam_pipeline.corpora.corrections import Corrections
from klaam_pipeline.corpora.detection import detect_kind, find_format
from klaam_pipeline.corpora.parsing import plain_text
from klaam_pipeline.corpora.parsing.columns import Record, require_columns
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.corpora.splits import canonical_split, is_title
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import MAX_TEXT_BYTES, read_blocks
from klaam_pipeline.lm import kneser_ney
from klaam_pipeline.prepare import corpus, prepared_folder, summary
from klaam_pipeline.prepare.where import matching_rows, require_known_values
from klaam_pipeline.scoring.transcript_files import read_transcripts
from klaam_pipeline.segment import DROPPED_COLUMN
from klaam_pipeline.text.buckwalter import in_native_script
from klaam_pipeline.text.normalization import PUNCTUATION

logger = logging.getLogger(__name__)

_SAME_ROW = ["recording", "start", "text"]
_MAX_SPLIT_NAME_WORDS = 4  # as in mgb2_test_non_overlap
# Inside a longer line, a transcript is known by a run of this many words. Fewer recur by chance.
SHORTEST_PASSAGE = 5
_LONGEST_PASSAGE = 8

Words = tuple[str, ...]


def read_sentences(
    location: str,
    split: str,
    options: CorpusOptions,
    where: Where | None = None,
    corrections: Corrections | None = None,
) -> Sequence[str]:
    """Return the sentences of a prepared folder, a corpus, a text file or a folder of them.

    Only `split` is read, so that the model does not learn the text that it is scored on.
    """
    path = Path(location).expanduser()
    split = canonical_split(split) or split
    if prepared_folder.is_prepared(path):
        splits = prepared_folder.load(path)
        if split not in splits:
            raise corpus.no_such_split(location, split, splits)
        others = [clips.data.table for name, clips in splits.items() if name not in ("train", split)]
        corrections = corrections and corrections.within(split)
        return _matching_text(splits[split].data.table, where, location, others, corrections)
    if not path.exists():  # it may be a Hub id
        return _read_corpus(location, split, options, where, corrections)
    source = text_files.open_text(path, options)
    if (where or corrections) and find_format(source):
        return _read_corpus(location, split, options, where, corrections)
    if where:
        logger.warning("%s: is text without a corpus's columns, so where does not apply to it", location)
    if path.is_file():
        return _read_file_of_split(source, split)
    text_file_names = source.with_suffix(".txt", ".txt.gz")
    if text_file_names and find_format(source) in (None, "sidecar") and not _holds_out(options):
        files = [file for file in text_file_names if source.split_of(file) == split]
        return [text for file in files for text in _read_file(text_files.open_text(file, options), split)]
    return _read_corpus(location, split, options)


def read_held_out(location: str, split: str, options: CorpusOptions) -> list[str]:
    """Return the text of a local corpus's dev and test splits, but for the `split` that is to be learnt."""
    path = Path(location).expanduser()
    held_out = {"dev", "test"} - {canonical_split(split)}
    if prepared_folder.is_prepared(path):
        splits = prepared_folder.load(path)
        return [text for name in held_out.intersection(splits) for text in splits[name]["text"][:]]
    if not (path.is_dir() and find_format(text_files.open_text(path, options))):
        return []
    try:
        whole = corpus.read(location, options, needs_audio=_holds_out(options))
    except InputError:  # reading its sentences says why, or takes it for plain text
        return []
    return [segment.text for segment in whole.segments if segment.split in held_out]


def require_within_limit(sources: Sequence[str]) -> None:
    """Refuse text files that have too many words together, without holding them in memory."""
    paths = [Path(source).expanduser() for source in sources]
    files = [file for path in paths for file in (path.rglob("*.txt*") if path.is_dir() else [path])]
    words = 0
    for file in filter(_may_be_long_text, files):
        for block in read_blocks(file, MAX_TEXT_BYTES):
            is_space = np.frombuffer(block, np.uint8) <= ord(" ")
            words += int(np.count_nonzero(is_space[1:] > is_space[:-1]))
            if words > kneser_ney.MAX_WORDS:
                raise InputError(
                    f"{file}: brings the text to over {kneser_ney.MAX_WORDS:,} words; build the model with "
                    "KenLM's lmplz"
                )


def _may_be_long_text(file: Path) -> bool:
    """Tell plain text by its name. In UTF-16, every Arabic letter has a byte that would count as a space."""
    if not (file.is_file() and file.name.lower().endswith((".txt", ".txt.gz"))):
        return False
    start = b"".join(read_blocks(file, 1024))
    return b"\0" not in start and b"\x06" not in start


def _holds_out(options: CorpusOptions) -> bool:
    return bool(options.dev_share or options.test_share)


def _read_corpus(
    location: str,
    split: str,
    options: CorpusOptions,
    where: Where | None = None,
    corrections: Corrections | None = None,
) -> list[str]:
    # A split that is held out depends on which rows have their audio, so it is made as `prepare` makes it.
    all_splits = corpus.read(location, options, split, needs_audio=_holds_out(options))
    chosen_split = all_splits.only(all_splits.resolve_split(split))
    if chosen_split.rejections:
        logger.warning("%s: rows left out\n%s", location, summary.by_reason(chosen_split.rejections))
    held_out = [name for name in all_splits.splits if name not in ("train", *chosen_split.splits)]
    others = [all_splits.only(name).as_table() for name in held_out]
    corrections = corrections and corrections.within(*chosen_split.splits)
    return _matching_text(chosen_split.as_table(), where, location, others, corrections)


def _matching_text(
    clips: pa.Table,
    where: Where | None,
    location: str,
    held_out: list[pa.Table],
    corrections: Corrections | None,
) -> list[str]:
    """Return the text of the clips that match, without those that a held-out split lists too."""
    if corrections:
        clips = corrections.apply(clips)
        clips = clips.filter(~clips[DROPPED_COLUMN].to_numpy())
    conditions = read_where(where)
    require_known_values([clips], conditions, location)
    clips = clips.select(_SAME_ROW).take(matching_rows(clips, conditions, location))
    listed = {row for table in held_out for row in _rows(table)}
    return [text for *place, text in _rows(clips) if (*place, text) not in listed]


def _rows(clips: pa.Table) -> Iterator[tuple[Any, ...]]:
    return zip(*(clips[name].to_pylist() for name in _SAME_ROW), strict=True)


def _read_file_of_split(source: Source, split: str) -> list[str]:
    """Read a file, unless it is named for another held-out split, as one of `corpus/*.jsonl` may be."""
    file = source.path
    name = file.parent.name if file.name.lower().startswith("text") else file.stem  # as in Kaldi's test/text
    is_phrase = is_title(name) or len(re.findall(r"[^\W\d_]+", name)) > _MAX_SPLIT_NAME_WORDS
    named_split = None if is_phrase else canonical_split(name)
    if named_split in ("dev", "test") and named_split != split:
        message = "%s: is left out, since it is named as a %s split; to learn it, give --split %s"
        logger.warning(message, file, named_split, named_split)
        return []
    return _read_file(source, split)


def _read_file(source: Source, split: str) -> list[str]:
    file = source.path
    options = source.options
    kind = detect_kind(source)
    if options.format or _holds_out(options) or kind in ("corpus", "ctm"):
        return _read_corpus(str(file), "train", options)
    if kind in ("jsonl", "table"):
        return in_native_script(file, _read_column(source, kind, split), options.script)
    if kind in ("sentences", "timed") or (kind == "kaldi" and not _has_clear_ids(source)):
        return plain_text.read_text(file, options.script, encoding=options.encoding)
    if kind == "kaldi":
        logger.info("%s: taking the first word of each line for an id", file)
    texts = [line.text for line in read_transcripts(file, options).lines if not line.ignored]
    return in_native_script(file, texts, options.script)


def _has_clear_ids(source: Source) -> bool:
    """Return whether the first words are more than bare letters, which here are the start of sentences."""
    first_words = [line.split()[0] for line in source.peek_lines(source.path)[:100] if line.strip()]
    return len(set(first_words)) == len(first_words) and not any(map(str.isalpha, first_words))


def _read_column(source: Source, kind: str, split: str) -> list[str]:
    """Return the text of the rows that are in `split`, or that name no split."""
    texts = []
    left_out: Counter[str] = Counter()
    for origin, record in text_files.read_text_records(source, kind):
        columns = require_columns(source.path, tuple(record), source.options, "text")
        text = record["references"][0] if _has_references(record) else record[columns["text"]]
        if not isinstance(text, str | None):
            raise InputError(f"{source.path}:{origin.line}: its text is not a string; mend it")
        written_split = str(record.get(columns.get("split", "")) or split)
        if (canonical_split(written_split) or written_split) == split:
            texts.append(text or "")
        else:
            left_out[written_split] += 1
    if left_out:
        counts = ", ".join(f"{name}: {count:,}" for name, count in left_out.most_common(5))
        logger.info("%s: rows of other splits left out (%s)", source.path, counts)
    return texts


def _has_references(record: Record) -> bool:
    """Return whether a row is one of hypotheses.jsonl, whose `text` is a model's."""
    return isinstance(record.get("references"), list) and bool(record["references"])


class HeldOutText:
    """Dev and test transcripts. A language model that had read them would flatter their score."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._sentences = set(map(_bare_words, filter(None, texts)))
        self._passages: defaultdict[Words, set[Words]] = defaultdict(set)  # by their first words
        for words in self._sentences:
            length = min(len(words), _LONGEST_PASSAGE)
            if length >= SHORTEST_PASSAGE:
                for start in range(len(words) - length + 1):
                    passage = words[start : start + length]
                    self._passages[passage[:SHORTEST_PASSAGE]].add(passage)

    def remove_from(self, texts: Iterable[str], source: str) -> Iterator[str]:
        """Yield the texts without the held-out sentences and passages, and say how much was removed."""
        if not self._sentences:
            yield from texts
            return
        removed_words = 0
        for text in texts:
            words = text.split()
            bare = _bare_words(text)
            pieces = [] if bare in self._sentences else [words[span] for span in self._between_passages(bare)]
            removed_words += len(words) - sum(map(len, pieces))
            yield from map(" ".join, pieces)
        if removed_words:
            logger.warning(
                "%s: %s words repeat dev transcripts, and are left out of the language model, since they "
                "would flatter its score",
                source,
                f"{removed_words:,}",
            )

    def _between_passages(self, words: Words) -> list[slice]:
        spans = []
        piece_start = 0
        for start in range(len(words) - SHORTEST_PASSAGE + 1):
            for passage in self._passages.get(words[start : start + SHORTEST_PASSAGE], ()):
                if words[start : start + len(passage)] == passage:
                    spans.append(slice(piece_start, start))
                    piece_start = max(piece_start, start + len(passage))
        spans.append(slice(piece_start, len(words)))
        return [span for span in spans if span.start < span.stop]


def _bare_words(text: str) -> Words:
    """Return a text's words without what the written profile keeps, in which two copies may differ."""
    return tuple(word.strip(PUNCTUATION) for word in text.lower().split())
