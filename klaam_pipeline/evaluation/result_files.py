"""The files of an evaluation, which `train` and `evaluate` both write."""

import base64
import heapq
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.files import write_json, write_json_lines
from klaam_pipeline.run_layout import HYPOTHESES_NAME, METRICS_NAME, WORST_CLIPS_NAME
from klaam_pipeline.scoring.error_rates import Results, Scored, Scores, Utterance

WORST_CLIPS = 12


def utterances_of(corpora: Sequence[ClipSet], texts: Sequence[str]) -> list[Utterance]:
    """`texts` has a hypothesis for each clip of the corpora, laid end to end."""
    remaining = iter(texts)
    return [
        Utterance(id, next(remaining), tuple(references), corpus.name, speaker, seconds)
        for corpus in corpora
        for id, references, speaker, seconds in zip(
            *(corpus.clips[column][:] for column in ("id", "references", "speaker", "seconds")), strict=True
        )
    ]


def write_evaluation(folder: Path, scores: Scores, corpora: Sequence[ClipSet], about: Results) -> Results:
    rejected = [id for corpus in corpora for id in corpus.rejected]
    results = scores.results() | about | {"rejected_rows": rejected}
    folder.mkdir(parents=True, exist_ok=True)
    write_json_lines(folder / HYPOTHESES_NAME, [asdict(utterance) for utterance in scores.utterances])
    write_json_lines(folder / WORST_CLIPS_NAME, _worst_clips(scores.rows, corpora))
    write_json(folder / METRICS_NAME, results)
    return results


def _worst_clips(rows: Sequence[Scored], corpora: Sequence[ClipSet]) -> list[Results]:
    """With their audio, so that the report can be made again without the corpus."""
    # By WER alone, they would all be clips of one word.
    worst = heapq.nlargest(WORST_CLIPS, rows, key=lambda row: row.words[0].errors / (row.words[0].length + 2))
    by_name = {corpus.name: (corpus.clips, corpus.clips["id"][:]) for corpus in corpora}
    kept = []
    for utterance in (row.utterance for row in worst if row.words[0].errors):
        clips, ids = by_name[utterance.corpus]
        flac = clips[ids.index(utterance.id)]["audio"]["bytes"]
        kept.append(asdict(utterance) | {"flac_base64": base64.b64encode(flac).decode()})
    return kept
