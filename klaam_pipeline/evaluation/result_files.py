"""The result files of an evaluation, which `train` and `evaluate` both write."""

import base64
import heapq
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Any

from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.prepare.groups import find_categories
from klaam_pipeline.run_layout import HYPOTHESES_NAME, METRICS_NAME, WORST_CLIPS_NAME
from klaam_pipeline.scoring import summary
from klaam_pipeline.scoring.error_rates import Results, Scored, Scores, Utterance
from klaam_pipeline.scoring.groups import further_columns
from klaam_pipeline.segment import group_name
from klaam_pipeline.storage.outputs import write_json, write_json_lines

WORST_CLIPS = 12

Row = dict[str, Any]


def describe_clips(corpora: Sequence[ClipSet], group_by: Sequence[str]) -> Iterator[dict[str, Any]]:
    """Yield each clip's id, and all that a score can be grouped by."""
    group_columns = further_columns(group_by)
    for corpus in corpora:
        origins = corpus.column("corpus")
        is_mixed = len(set(origins)) > 1  # as after `interleave`
        columns = [corpus.column(name) for name in ("id", "speaker", "recording", "seconds")]
        groups = map(corpus.group_names, group_columns)
        for origin, clip_id, speaker, recording, seconds, *values in zip(
            origins, *columns, *groups, strict=True
        ):
            yield {
                "id": clip_id,
                "corpus": corpus.name,
                "speaker": f"{origin}/{speaker}" if is_mixed and speaker else speaker,
                "recording": recording,
                "seconds": seconds,
                "groups": dict(zip(group_columns, values, strict=True)),
            }


def describe_unheard(corpora: Sequence[ClipSet], group_by: Sequence[str]) -> Iterator[tuple[Row, Row]]:
    """Yield what `describe_clips` would for each row without usable audio, and all of the row's columns."""
    for corpus in corpora:
        for row in corpus.unheard:
            groups = {column: group_name(row.get(column)) for column in further_columns(group_by)}
            described = {name: row[name] for name in ("id", "speaker", "recording", "seconds")}
            yield described | {"corpus": corpus.name, "groups": groups}, row


def utterances_of(
    corpora: Sequence[ClipSet], hypotheses: Sequence[str], group_by: Sequence[str] = ()
) -> list[Utterance]:
    """Pair each clip with its hypothesis. `hypotheses` has those of all the corpora, end to end.

    The rows without usable audio come last, with an empty hypothesis.
    """
    references = [tuple(texts) or ("",) for corpus in corpora for texts in corpus.column("references")]
    clips = zip(describe_clips(corpora, group_by), hypotheses, references, strict=True)
    utterances = [Utterance(text=text, references=texts, **clip) for clip, text, texts in clips]
    return utterances + [
        Utterance(text="", references=tuple(row["references"]), is_heard=False, **clip)
        for clip, row in describe_unheard(corpora, group_by)
        if row["references"]
    ]


def unscored_rows(corpora: Sequence[ClipSet]) -> Results:
    """Return the entries of the metrics that say which rows were not scored as clips."""
    return {
        "rejected_rows": [row_id for corpus in corpora for row_id in corpus.rejected],
        "too_long_rows": [row_id for corpus in corpora for row_id in corpus.too_long],
        "missing_audio_rows": [row["id"] for corpus in corpora for row in corpus.unheard],
        "selection": {corpus.name: list(corpus.selection) for corpus in corpora if corpus.selection},
    }


def describe_unscored(corpora: Sequence[ClipSet]) -> Iterator[str]:
    """Yield the notes that belong beside every score of these corpora."""
    rows = unscored_rows(corpora)
    yield from summary.caveats(rows)
    if unheard := rows["missing_audio_rows"]:
        yield f"Rows whose audio is missing or damaged, which count as errors: {len(unheard):,}"


def collect_metrics(scores: Scores, corpora: Sequence[ClipSet], details: Results) -> Results:
    """Return what metrics.json holds: the error rates, `details` of the decoding, and the rejected rows."""
    return scores.results() | details | unscored_rows(corpora)


def write_evaluation(folder: Path, scores: Scores, corpora: Sequence[ClipSet], details: Results) -> Results:
    """Write the hypotheses, the worst clips and the metrics to `folder`, and return the metrics."""
    metrics = collect_metrics(scores, corpora, details)
    folder.mkdir(parents=True, exist_ok=True)
    write_json_lines(
        folder / HYPOTHESES_NAME, with_categories(list(map(_as_row, scores.utterances)), corpora)
    )
    write_json_lines(folder / WORST_CLIPS_NAME, _worst_clips(scores.rows, corpora))
    write_json(folder / METRICS_NAME, metrics)
    return metrics


def with_categories(rows: list[dict[str, Any]], corpora: Sequence[ClipSet]) -> list[dict[str, Any]]:
    """Add each clip's dialect and the like to its row's `groups`, for `score` and `compare` to group by."""
    remaining = iter(rows)
    for corpus in corpora:
        values = {column: corpus.group_names(column) for column in find_categories(corpus.all_columns)}
        for index, row in enumerate(islice(remaining, len(corpus.seconds))):
            if values:
                row["groups"] = {column: names[index] for column, names in values.items()} | row.get(
                    "groups", {}
                )
    return rows


def _as_row(utterance: Utterance) -> dict[str, Any]:
    row = {key: value for key, value in asdict(utterance).items() if value != {}}
    del row["is_heard"]  # the metrics list those that are not
    return row


def _worst_clips(rows: Sequence[Scored], corpora: Sequence[ClipSet]) -> list[dict[str, Any]]:
    """Return the clips with the highest WER. They hold their audio, so that a report needs no corpus."""
    clips_by_corpus = {corpus.name: corpus.clips for corpus in corpora}
    ids_by_corpus = {corpus.name: corpus.column("id") for corpus in corpora}
    worst = []
    for row in heapq.nlargest(
        WORST_CLIPS, (row for row in rows if row.utterance.is_heard), key=_smoothed_wer
    ):
        if not row.words[0].errors:
            break
        utterance = row.utterance
        index = ids_by_corpus[utterance.corpus].index(utterance.id)
        flac = clips_by_corpus[utterance.corpus][index]["audio"]["bytes"]
        worst.append(_as_row(utterance) | {"flac_base64": base64.b64encode(flac).decode()})
    return worst


def _smoothed_wer(row: Scored) -> float:
    """Return the WER as if the clip had two more words. By plain WER, the worst would all have one word."""
    counts = row.words[0]
    return counts.errors / (counts.length + 2)
