"""The result files of an evaluation, which `train` and `evaluate` both write."""

import base64
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from klaam_pipeline import audio
from klaam_pipeline.config.options import CorpusOptions
from klaam_pipeline.corpora import text_files
from klaam_pipeline.corpora.detection import find_format
from klaam_pipeline.corpora.registry import read_corpus
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.prepare.groups import find_categories
from klaam_pipeline.prepare.prepared_folder import decode_clip
from klaam_pipeline.run_layout import HYPOTHESES_NAME, LEADERBOARD_NAME, METRICS_NAME, WORST_CLIPS_NAME
from klaam_pipeline.scoring import summary
from klaam_pipeline.scoring.accuracy import to_probabilities
from klaam_pipeline.scoring.utterances import Results, Row, TaskScores, Utterance, further_columns
from klaam_pipeline.segment import Segment, group_name
from klaam_pipeline.storage.outputs import write_json, write_json_lines

WORST_CLIPS = 12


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


def _unheard_utterances(corpora: Sequence[ClipSet], group_by: Sequence[str]) -> Iterator[Utterance]:
    """Yield an empty hypothesis for each row that has a reference, and no usable audio."""
    for corpus in corpora:
        for row in corpus.unheard:
            if row["references"]:
                yield Utterance(
                    text="",
                    references=tuple(row["references"]),
                    corpus=corpus.name,
                    groups={column: group_name(row.get(column)) for column in further_columns(group_by)},
                    is_heard=False,
                    **{name: row[name] for name in ("id", "speaker", "recording", "seconds")},
                )


def utterances_of(
    corpora: Sequence[ClipSet], hypotheses: Sequence[str], group_by: Sequence[str] = ()
) -> list[Utterance]:
    """Pair each clip with its hypothesis. `hypotheses` has those of all the corpora, end to end.

    The rows without usable audio come last, with an empty hypothesis.
    """
    references = [tuple(texts) or ("",) for corpus in corpora for texts in corpus.column("references")]
    clips = zip(describe_clips(corpora, group_by), hypotheses, references, strict=True)
    utterances = [Utterance(text=text, references=texts, **clip) for clip, text, texts in clips]
    return utterances + list(_unheard_utterances(corpora, group_by))


def predictions_of(
    corpora: Sequence[ClipSet], logits: NDArray[np.float64], labels: Sequence[str], group_by: Sequence[str]
) -> list[Utterance]:
    """Return what `utterances_of` does, for a classifier with a row of `logits` for each clip."""
    references = [label for corpus in corpora for label in corpus.targets]
    predictions = [
        Utterance(
            text=labels[int(row.argmax())],
            references=(reference,),
            probabilities=to_probabilities(row, labels),
            **clip,
        )
        for clip, reference, row in zip(describe_clips(corpora, group_by), references, logits, strict=True)
    ]
    return predictions + list(_unheard_utterances(corpora, group_by))


def unscored_rows(corpora: Sequence[ClipSet]) -> Results:
    """Return the entries of the metrics that say which rows were not scored as clips."""
    return {
        "rejected_rows": [row_id for corpus in corpora for row_id in corpus.rejected],
        "too_long_rows": [row_id for corpus in corpora for row_id in corpus.too_long],
        "missing_audio_rows": [row["id"] for corpus in corpora for row in corpus.unheard],
        "selection": {corpus.name: list(corpus.selection) for corpus in corpora if corpus.selection},
    } | corrected_rows(corpora)


def corrected_rows(corpora: Sequence[ClipSet]) -> Results:
    """Return the entries of the metrics that say what corrections have changed, if anything."""
    corrected = [row_id for corpus in corpora for row_id in corpus.corrected_ids]
    dropped = [row["id"] for corpus in corpora for row in corpus.dropped]
    return {"corrected_rows": corrected, "dropped_rows": dropped} if corrected or dropped else {}


def describe_unscored(corpora: Sequence[ClipSet]) -> Iterator[str]:
    """Yield the notes that belong beside every score of these corpora."""
    rows = unscored_rows(corpora)
    yield from summary.caveats(rows)
    if unheard := rows["missing_audio_rows"]:
        yield f"Rows whose audio is missing or damaged, which count as errors: {len(unheard):,}"


def write_evaluation(
    folder: Path | None, scores: TaskScores, corpora: Sequence[ClipSet], details: Results
) -> Results:
    """Return the metrics, and write them to any `folder` with the hypotheses and the worst clips."""
    metrics = scores.results() | details | unscored_rows(corpora)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        rows = list(map(scores.as_row, scores.utterances))
        write_json_lines(folder / HYPOTHESES_NAME, with_categories(rows, corpora))
        write_json_lines(folder / WORST_CLIPS_NAME, _worst_clips(scores, corpora))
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


def _worst_clips(scores: TaskScores, corpora: Sequence[ClipSet]) -> list[Row]:
    """Return the rows of the worst clips. They hold their audio, so that a report needs no corpus."""
    clips_by_corpus = {corpus.name: corpus.clips for corpus in corpora}
    ids_by_corpus = {corpus.name: corpus.column("id") for corpus in corpora}
    rows = []
    for utterance, added in scores.worst(WORST_CLIPS):
        index = ids_by_corpus[utterance.corpus].index(utterance.id)
        flac = clips_by_corpus[utterance.corpus][index]["audio"]["bytes"]
        if (utterance.seconds or 0) > scores.max_played_seconds:
            count = round(scores.max_played_seconds * audio.SAMPLE_RATE)
            flac = audio.to_flac(decode_clip(utterance.id, flac, count=count))
        rows.append(scores.as_row(utterance) | added | {"flac_base64": base64.b64encode(flac).decode()})
    return rows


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
