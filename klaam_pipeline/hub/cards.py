"""The README of a pushed dataset or model."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import yaml

from klaam_pipeline.clips.prepared_folder import Manifest
from klaam_pipeline.corpora.hub_download import HUB_ID
from klaam_pipeline.segment import Rejection

_TASK = "automatic-speech-recognition"
_BAR_WIDTH = 40


def dataset_card(
    manifest: Manifest,
    shards: Mapping[str, Sequence[str]],
    seconds: Sequence[float],
    rejections: Sequence[Rejection],
    license: str | None,
) -> str:
    # Every shard is named, so that an unfinished push fails to load and is not taken for the whole.
    files = [{"split": split, "path": list(names)} for split, names in shards.items()]
    metadata = {"task_categories": [_TASK], "configs": [{"config_name": "default", "data_files": files}]}
    splits = [
        (split, f"{clips:,}", f"{manifest.seconds[split] / 3600:,.2f}")
        for split, clips in manifest.clips.items()
    ]
    reasons = ", ".join(
        f"`{reason}` {count:,}" for reason, count in Counter(r.reason for r in rejections).most_common()
    )
    source = manifest.source if HUB_ID.fullmatch(manifest.source) else manifest.name
    steps = [
        f"Each segment was cut at its timestamps to 16 kHz mono FLAC, and kept if it lasts from "
        f"{manifest.min_seconds:g} to {manifest.max_seconds:g} s.",
        "`text` is the transcript in its native script, not normalised. `references` has every annotator's.",
        "`start` and `end` are seconds into the source recording; the audio is already cut.",
        f"Rows that became no clip: {reasons or 'none'}.",
        *map(_plain, manifest.notes),
    ]
    return _page(
        metadata,
        license,
        f"# {_plain(manifest.name)}",
        "Speech clips with transcripts, prepared with klaam-pipeline.",
        "## Splits",
        _table(["Split", "Clips", "Hours"], splits),
        "## Clip lengths",
        _fenced(_histogram(seconds)),
        "## Source and licence",
        f"Read from {_plain(source)}, in the `{manifest.format}` format. {_terms(license)}",
        "## How it was cut",
        "\n".join(f"- {step}" for step in steps),
    )


def model_card(
    repo_id: str,
    base_model: str,
    rates: Mapping[str, tuple[float, float]],
    normalization: str,
    recipe: str,
    license: str | None,
) -> str:
    """`rates` holds each evaluation corpus's WER and CER."""
    metadata: dict[str, Any] = {"library_name": "transformers", "pipeline_tag": _TASK}
    if HUB_ID.fullmatch(base_model):
        metadata["base_model"] = base_model
    results = [
        {
            "task": {"type": _TASK},
            "dataset": {"name": name, "type": re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)},
            "metrics": [
                {"type": "wer", "value": round(100 * wer, 2)},
                {"type": "cer", "value": round(100 * cer, 2)},
            ],
        }
        for name, (wer, cer) in rates.items()
    ]
    if results:
        metadata["model-index"] = [{"name": repo_id.rpartition("/")[2], "results": results}]
    rows = [(_plain(name), f"{wer:.2%}", f"{cer:.2%}") for name, (wer, cer) in rates.items()]
    scored = f"Greedy decoding, with text normalised by klaam-pipeline's `{normalization}` rules."
    return _page(
        metadata,
        license,
        f"# {_plain(repo_id)}",
        f"A CTC speech recogniser for 16 kHz audio, fine-tuned from {_plain(base_model)} "
        f"with klaam-pipeline. {_terms(license)}",
        _fenced(
            f'from transformers import pipeline\n\npipeline("{_TASK}", model="{repo_id}")("speech.wav")',
            "python",
        ),
        "## Results",
        *([scored, _table(["Corpus", "WER", "CER"], rows)] if rows else ["The model was not evaluated."]),
        "## Recipe",
        _fenced(recipe, "yaml"),
    )


def _page(metadata: dict[str, Any], license: str | None, *blocks: str) -> str:
    header = {"language": ["ar"], "license": license or "unknown", "tags": ["klaam-pipeline"], **metadata}
    return f"---\n{yaml.safe_dump(header, sort_keys=False)}---\n\n" + "\n\n".join(blocks) + "\n"


def _terms(license: str | None) -> str:
    return (
        f"Licence: {_plain(license)}." if license else "No licence was given; the terms of its sources apply."
    )


def _histogram(seconds: Sequence[float]) -> str:
    width = max(int(np.ceil(max(seconds) / 10)), 1)
    counts, edges = np.histogram(seconds, np.arange(0, max(seconds) + width, width))
    bars = ["█" * int(np.ceil(_BAR_WIDTH * count / counts.max())) for count in counts]
    rows = zip(edges, counts, bars, strict=False)
    return "\n".join(
        f"{low:4.0f} to {low + width:4.0f} s {count:9,} {bar}".rstrip() for low, count, bar in rows
    )


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.rstrip()}\n{fence}"


def _plain(text: str) -> str:
    """A user's text, which Markdown and HTML leave alone."""
    return re.sub(r"[\\`*_\[\]<>|&#!~$]", lambda match: f"\\{match[0]}", " ".join(text.split()))
