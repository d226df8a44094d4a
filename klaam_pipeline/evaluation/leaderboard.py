"""Transcripts in the form in which the Open Universal Arabic ASR Leaderboard takes a system's output."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora import text_files
from klaam_pipeline.corpora.detection import find_format
from klaam_pipeline.corpora.registry import read_corpus
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.run_layout import LEADERBOARD_NAME
from klaam_pipeline.scoring.utterances import Utterance
from klaam_pipeline.segment import Segment
from klaam_pipeline.storage.outputs import write_json_lines


def write_leaderboard_manifest(
    folder: Path, corpora: Sequence[ClipSet], utterances: Sequence[Utterance]
) -> None:
    """Write each clip's `audio_filepath`, `duration`, `text` and `pred_text`, none of them normalised."""
    rows: list[dict[str, Any]] = []
    for corpus in corpora:
        of_corpus = [utterance for utterance in utterances if utterance.corpus == corpus.name]
        source = _whole_manifest(corpus)
        rows += _manifest_rows(source, of_corpus) if source else map(_clip_row, of_corpus)
    write_json_lines(folder / LEADERBOARD_NAME, rows)


def _whole_manifest(corpus: ClipSet) -> Source | None:
    """Return the corpus's source if it is one file of JSON lines, from which nothing was selected."""
    if not (isinstance(corpus.location, Path) and corpus.location.is_file() and corpus.rows is None):
        return None
    source = Source(corpus.location, CorpusOptions())
    return source if find_format(source) == "jsonl" else None


def _manifest_rows(source: Source, utterances: Sequence[Utterance]) -> Iterator[dict[str, Any]]:
    """Yield the manifest's own rows. One that became no clip has no prediction, and so counts as wrong."""
    text_by_id = {utterance.id: utterance.text for utterance in utterances}
    segments = (row for row in read_corpus(source, "jsonl") if isinstance(row, Segment))
    text_by_line = {segment.origin.line: text_by_id.get(segment.id, "") for segment in segments}
    for origin, record in text_files.read_text_records(source, "jsonl"):
        yield {**record, "pred_text": text_by_line.get(origin.line, "")}


def _clip_row(utterance: Utterance) -> dict[str, Any]:
    return {
        "audio_filepath": utterance.id,
        "duration": utterance.seconds,
        "text": utterance.references[0],
        "pred_text": utterance.text,
    }
