"""The README of a pushed dataset or model."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import yaml
from huggingface_hub import CardData, DatasetCardData, EvalResult, ModelCardData

from klaam_pipeline.corpora.hub_datasets import HUB_ID
from klaam_pipeline.errors import InputError
from klaam_pipeline.hub.privacy import is_category, without_paths
from klaam_pipeline.prepare.groups import MAX_SHOWN, measure_groups
from klaam_pipeline.prepare.prepared_folder import Manifest
from klaam_pipeline.prepare.schema import SCHEMA, count_teachers
from klaam_pipeline.segment import Rejection
from klaam_pipeline.storage.fingerprints import digest_value

UNKNOWN_LICENSE = "unknown"
_METADATA = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)
_RECORD = re.compile(r"<!-- The next push of klaam-pipeline replaces only these parts: ([0-9a-f ]*) -->")
_FENCE = re.compile("`{3,}")
# The releases that left no record wrote this sentence, and these values, which describe their upload.
_UNRECORDED_SENTENCE = re.compile(r"(prepared|fine-tuned from .*) with klaam-pipeline\.")
_UNRECORDED_KEYS = ("base_model", "model-index", "pipeline_tag", "task_categories")
CARD_NAME = "README.md"
_RECOGNITION = "automatic-speech-recognition"
_CLASSIFICATION = "audio-classification"
_RATE_NAMES = {"wer": "WER", "cer": "CER", "accuracy": "Accuracy"}
_LANGUAGE = "ar"
_TAG = "klaam-pipeline"
_HISTOGRAM_BINS = 10
_BAR_WIDTH = 40  # characters
_MARKUP_CHARACTER = re.compile(r"[\\`*_\[\]<>|&#!~$]")


# A comment at the end of a card has a hash of each paragraph and each metadata value that a push wrote.
# Only those are replaced by the next push.
class EarlierCard:
    """The README that a repository has, which may be empty."""

    def __init__(self, text: str, repo_id: str) -> None:
        try:
            self.metadata, body = _split(text)
        except (yaml.YAMLError, TypeError, RecursionError) as error:
            raise InputError(f"{repo_id}: the metadata of its README.md cannot be read; mend it") from error
        record = _RECORD.search(body)
        self._ours = set(record[1].split()) if record else set()
        self._paragraphs = list(_paragraphs(_RECORD.sub("", body)))
        self._is_unrecorded = not record and _UNRECORDED_SENTENCE.search(body) is not None

    @property
    def license(self) -> str | None:
        license = self.metadata.get("license")
        if not license or license == UNKNOWN_LICENSE:
            return None
        return ", ".join(map(str, license)) if isinstance(license, list) else str(license)

    def updated(self, card: str, *, forced_keys: tuple[str, ...]) -> str:
        """Return `card` with this one's own parts. The `forced_keys` of its metadata always win."""
        new_metadata, body = _split(card)
        kept = {key: value for key, value in self.metadata.items() if not self._is_replaced(key, value)}
        written = {key: value for key, value in new_metadata.items() if key not in kept or key in forced_keys}
        new_paragraphs = list(_paragraphs(body))
        hashes = [_hash(part) for part in [*written.items(), *new_paragraphs]]
        record = f"<!-- The next push of klaam-pipeline replaces only these parts: {' '.join(hashes)} -->"
        metadata = yaml.safe_dump(new_metadata | kept | written, allow_unicode=True, sort_keys=False)
        return f"---\n{metadata}---\n\n" + "\n\n".join([*self._merged(new_paragraphs), record]) + "\n"

    def _is_replaced(self, key: str, value: Any) -> bool:
        if key == "license":  # one that an earlier push was given stays too
            return self.license is None
        return _hash((key, value)) in self._ours or (self._is_unrecorded and key in _UNRECORDED_KEYS)

    def _merged(self, new_paragraphs: list[str]) -> list[str]:
        """Return the person's paragraphs, with the new ones where the first earlier one stood."""
        if self._is_unrecorded:  # nothing tells which of its paragraphs were edited
            return [*new_paragraphs, "# The card of an earlier upload", *self._paragraphs]
        is_ours = [_hash(paragraph) in self._ours for paragraph in self._paragraphs]
        first = is_ours.index(True) if any(is_ours) else len(is_ours)
        later = [paragraph for paragraph in self._paragraphs[first:] if _hash(paragraph) not in self._ours]
        return [*self._paragraphs[:first], *new_paragraphs, *later]


def _split(card: str) -> tuple[dict[str, Any], str]:
    """Return a card's metadata and its text."""
    card = card.replace("\r\n", "\n")
    block = _METADATA.match(card)
    return ({**(yaml.safe_load(block[1]) or {})}, card[block.end() :]) if block else ({}, card)


def _paragraphs(text: str) -> Iterator[str]:
    """Yield the parts between blank lines. A block of code stays whole."""
    lines: list[str] = []
    fence = ""
    for line in [*text.split("\n"), None]:
        if line is None or not (line.strip() or fence):
            if lines:
                yield "\n".join(lines)
            lines = []
            continue
        lines.append(line)
        if (mark := _FENCE.match(line)) and len(mark[0]) >= len(fence):
            fence = "" if fence else mark[0]


def _hash(part: object) -> str:
    return digest_value(yaml.safe_dump(list(part) if isinstance(part, tuple) else part))[:8]


@dataclass(frozen=True, kw_only=True)
class CorpusResult:
    """A model's rates on one evaluation corpus or group, as fractions."""

    name: str
    rates: dict[str, float]  # wer and cer, or accuracy


def dataset_card(
    manifest: Manifest,
    *,
    configs: list[dict[str, Any]],
    other_splits: Sequence[str],
    rejections: Sequence[Rejection],
    license: str | None,
    clips: pa.Table,
) -> str:
    """Return a dataset's README. `clips` are the rows of all the splits that are pushed."""
    has_text = pc.any(pc.not_equal(clips["text"], "")).as_py()
    card_data = DatasetCardData(
        language=[_LANGUAGE],
        license=license or UNKNOWN_LICENSE,
        task_categories=[_RECOGNITION if has_text else _CLASSIFICATION],
        tags=[_TAG],
        configs=configs,
    )
    split_rows = [
        (split, f"{clip_count:,}", f"{manifest.seconds[split] / 3600:,.2f}")
        for split, clip_count in manifest.clips.items()
    ]
    reason_counts = Counter(rejection.reason for rejection in rejections)
    reasons = ", ".join(f"`{reason}` {count:,}" for reason, count in reason_counts.most_common())
    contents = "transcripts" if has_text else "labels"
    if teachers := count_teachers(clips):
        contents = f"model-labelled transcripts, by {_escape(', '.join(sorted(teachers)))}"
        if teachers.total() < len(clips):
            contents = f"transcripts, some of them {contents.replace(' transcripts', '')}"
    source = manifest.source if HUB_ID.fullmatch(manifest.source) else manifest.name
    steps = [
        f"Each segment was cut at its timestamps to 16 kHz mono FLAC, and kept for training if it lasts from "
        f"{manifest.min_seconds:g} to {manifest.max_seconds:g} s.",
        "`text` is the transcript in its native script, not normalised. `references` has every annotator's.",
        "`start` and `end` are seconds into the source recording; the audio is already cut.",
        f"Rows that became no clip: {reasons or 'none'}.",
        *map(_escape, manifest.notes),
    ]
    return _readme(
        card_data,
        f"# {_escape(manifest.name)}",
        f"Speech clips with {contents}, prepared with klaam-pipeline.",
        "## Splits",
        _table(["Split", "Clips", "Hours"], split_rows),
        *(
            [f"From earlier uploads, it also has: {_escape(', '.join(other_splits))}."]
            if other_splits
            else []
        ),
        "## Clip lengths",
        _code_block(_histogram(clips["seconds"].to_pylist())),
        "## Columns",
        _columns_section(clips),
        "## Source and licence",
        f"Read from {_escape(source)}, in the `{manifest.format}` format. {_license_sentence(license)}",
        "## How it was cut",
        "\n".join(f"- {step}" for step in steps),
    )


def _columns_section(clips: pa.Table) -> str:
    standard = ", ".join(f"`{name}`" for name in SCHEMA.names)
    others = [field for field in clips.schema if field.name not in SCHEMA.names]
    if not others:
        return f"Every clip has {standard}."
    categories = {name: sizes for name, sizes in measure_groups(clips).items() if is_category(name)}
    rows = []
    for field in others:
        sizes = list(categories.get(field.name, {}).items())[:MAX_SHOWN]
        hours = ", ".join(f"{_escape(name)} {size['hours']:,.2f}" for name, size in sizes)
        rows.append(
            (_escape(field.name), str(field.type), f"{len(clips) - clips[field.name].null_count:,}", hours)
        )
    return f"Besides {standard}:\n\n{_table(['Column', 'Type', 'Clips with a value', 'Hours'], rows)}"


def model_card(
    repo_id: str,
    *,
    base_model: str,
    results: Sequence[CorpusResult],
    normalization: str,
    recipe_yaml: str,
    license: str | None,
    labels: Sequence[str] | None = None,
    notes: Sequence[str] = (),
    teachers: Sequence[str] = (),
    lm_results: Sequence[CorpusResult] | None = None,
) -> str:
    """Return a fine-tuned model's README. Only a classifier has `labels`, which may be withheld.

    `lm_results` is given if the language model is uploaded too, and the card then leads with them.
    """
    task = _RECOGNITION if labels is None else _CLASSIFICATION
    kind = "A speech recogniser"
    method = f"Greedy decoding, with text normalised by klaam-pipeline's `{normalization}` rules."
    if labels is not None:
        kind = f"A classifier ({_escape(', '.join(labels)[:1000])})" if labels else "A classifier"
        method = "Each clip was scored whole, as the mean of its windows' logits."
    card_data = ModelCardData(
        language=[_LANGUAGE],
        license=license or UNKNOWN_LICENSE,
        tags=[_TAG],
        library_name="transformers",
        pipeline_tag=task,
        base_model=base_model if HUB_ID.fullmatch(base_model) else None,
        # Without results, a name would be written as a key of its own.
        model_name=repo_id.rpartition("/")[2] if results else None,
        eval_results=_eval_results(lm_results or results, task) or None,
    )
    usage = f'from transformers import pipeline\n\npipeline("{task}", model="{repo_id}")("speech.wav")'
    return _readme(
        card_data,
        f"# {_escape(repo_id)}",
        f"{kind} for 16 kHz audio, fine-tuned from {_escape(base_model)} "
        f"with klaam-pipeline. {_license_sentence(license)}",
        *(
            [f"Some of its training text is model-labelled, by {_escape(', '.join(teachers))}."]
            if teachers
            else []
        ),
        _code_block(usage, "python"),
        "## Results",
        *_lm_section(repo_id, lm_results),
        _results_section(results, method),
        *(f"{_escape(note)}." for note in notes),
        "## Recipe",
        _code_block(recipe_yaml, "yaml"),
    )


def _eval_results(results: Sequence[CorpusResult], task: str) -> list[EvalResult]:
    """Return the rates in percent, for the Hub's model index."""
    dataset_types = [re.sub(r"[^\w.-]", "_", corpus.name, flags=re.ASCII) for corpus in results]
    eval_results = []
    for corpus, dataset_type in zip(results, dataset_types, strict=True):
        # Arabic names of one length get the same type, and would be merged unless a config told them apart.
        is_ambiguous = dataset_types.count(dataset_type) > 1
        for metric, rate in corpus.rates.items():
            eval_result = EvalResult(
                task_type=task,
                dataset_name=corpus.name,
                dataset_type=dataset_type,
                dataset_config=corpus.name if is_ambiguous else None,
                metric_type=metric,
                metric_value=round(100 * rate, 2),
            )
            eval_results.append(eval_result)
    return eval_results


def _lm_section(repo_id: str, results: Sequence[CorpusResult] | None) -> list[str]:
    if results is None:
        return []
    paragraphs = [
        "The model comes with an n-gram language model. klaam-pipeline decodes with it, and the transformers "
        "pipeline decodes greedily.",
        _code_block(f"klaam-pipeline transcribe speech.wav --model {repo_id}", "sh"),
    ]
    if results:
        method = "With the language model, on the dev clips on which training chose it and its weights."
        paragraphs.append(_results_section(results, method))
    return paragraphs


def _results_section(results: Sequence[CorpusResult], method: str) -> str:
    if not results:
        return "The model was not evaluated."
    rows = [(_escape(corpus.name), *(f"{rate:.2%}" for rate in corpus.rates.values())) for corpus in results]
    return f"{method}\n\n{_table(['Corpus', *(_RATE_NAMES[key] for key in results[0].rates)], rows)}"


def _readme(card_data: CardData, *paragraphs: str) -> str:
    return f"---\n{card_data.to_yaml()}\n---\n\n" + "\n\n".join(paragraphs) + "\n"


def _license_sentence(license: str | None) -> str:
    if license:
        return f"Licence: {_escape(license)}."
    return "No licence was given; the terms of its sources apply."


def _histogram(seconds: Sequence[float]) -> str:
    """Return a histogram of clip lengths as text, with bins a whole number of seconds wide."""
    longest = max(seconds)
    bin_seconds = max(int(np.ceil(longest / _HISTOGRAM_BINS)), 1)
    counts, edges = np.histogram(seconds, np.arange(0, longest + bin_seconds, bin_seconds))
    lines = []
    for start, count in zip(edges[:-1], counts, strict=True):
        bar = "█" * int(np.ceil(_BAR_WIDTH * count / counts.max()))
        lines.append(f"{start:4.0f} to {start + bin_seconds:4.0f} s {count:9,} {bar}".rstrip())
    return "\n".join(lines)


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] * len(header)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def _code_block(text: str, language: str = "text") -> str:
    """Return `text` in a fence that no run of backticks inside it can close."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _escape(text: str) -> str:
    """Return a user's text on one line, escaped so that it is read as neither Markdown nor HTML."""
    return _MARKUP_CHARACTER.sub(r"\\\g<0>", " ".join(without_paths(text).split()))
