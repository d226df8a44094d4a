"""The result files of an evaluation, which `train` and `evaluate` both write."""

import base64
import heapq
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.files import write_json, write_json_lines
from klaam_pipeline.run_layout import HYPOTHESES_NAME, METRICS_NAME, WORST_CLIPS_NAME
from klaam_pipeline.scoring.error_rates import Results, Scored, Scores, Utterance

WORST_CLIPS = 12


def utterances_of(corpora: Sequence[ClipSet], hypotheses: Sequence[str]) -> list[Utterance]:
    """Pair each clip with its hypothesis. `hypotheses` has those of all the corpora, end to end."""
    remaining = iter(hypotheses)
    utterances = []
    for corpus in corpora:
        columns = [corpus.clips[name][:] for name in ("id", "references", "speaker", "seconds")]
        origins = corpus.clips["corpus"][:]
        is_mixed = len(set(origins)) > 1  # as after `interleave`
        for clip_id, references, speaker, seconds, origin in zip(*columns, origins, strict=True):
            utterance = Utterance(
                id=clip_id,
                text=next(remaining),
                references=tuple(references),
                corpus=corpus.name,
                speaker=f"{origin}/{speaker}" if is_mixed and speaker else speaker,
                seconds=seconds,
            )
            utterances.append(utterance)
    return utterances


def collect_metrics(scores: Scores, corpora: Sequence[ClipSet], details: Results) -> Results:
    """Return what metrics.json holds: the error rates, `details` of the decoding, and the rejected rows."""
    rejected_ids = [row_id for corpus in corpora for row_id in corpus.rejected]
    too_long_ids = [row_id for corpus in corpora for row_id in corpus.too_long]
    return scores.results() | details | {"rejected_rows": rejected_ids, "too_long_rows": too_long_ids}


def write_evaluation(folder: Path, scores: Scores, corpora: Sequence[ClipSet], details: Results) -> Results:
    """Write the hypotheses, the worst clips and the metrics to `folder`, and return the metrics."""
    metrics = collect_metrics(scores, corpora, details)
    folder.mkdir(parents=True, exist_ok=True)
    write_json_lines(folder / HYPOTHESES_NAME, [asdict(utterance) for utterance in scores.utterances])
    write_json_lines(folder / WORST_CLIPS_NAME, _worst_clips(scores.rows, corpora))
    write_json(folder / METRICS_NAME, metrics)
    return metrics


def _worst_clips(rows: Sequence[Scored], corpora: Sequence[ClipSet]) -> list[dict[str, Any]]:
    """Return the clips with the highest WER. They hold their audio, so that a report needs no corpus."""
    clips_by_corpus = {corpus.name: corpus.clips for corpus in corpora}
    ids_by_corpus = {corpus.name: corpus.clips["id"][:] for corpus in corpora}
    worst = []
    for row in heapq.nlargest(WORST_CLIPS, rows, key=_smoothed_wer):
        if not row.words[0].errors:
            break
        utterance = row.utterance
        index = ids_by_corpus[utterance.corpus].index(utterance.id)
        flac = clips_by_corpus[utterance.corpus][index]["audio"]["bytes"]
        worst.append(asdict(utterance) | {"flac_base64": base64.b64encode(flac).decode()})
    return worst


def _smoothed_wer(row: Scored) -> float:
    """Return the WER as if the clip had two more words. By plain WER, the worst would all have one word."""
    counts = row.words[0]
    return counts.errors / (counts.length + 2)
