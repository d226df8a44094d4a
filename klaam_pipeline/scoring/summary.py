"""Metrics as tables and notes for people to read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from klaam_pipeline import terminal
from klaam_pipeline.scoring.metrics_schema import ErrorCounts, GroupMetrics
from klaam_pipeline.scoring.utterances import groupings

FOLDED_RATE_NAMES = {"folded_wer": "folded WER", "folded_cer": "folded CER"}
RATE_NAMES = {"wer": "WER", "cer": "CER", "av_wer": "AV-WER", "mr_wer": "MR-WER", **FOLDED_RATE_NAMES}
_COUNTS_OF_RATE = {
    "wer": "words",
    "cer": "characters",
    "mr_wer": "mr_words",
    "folded_wer": "folded_words",
    "folded_cer": "folded_characters",
}
_COUNT_HEADINGS = ("errors", "of", "ins", "del", "sub", "correct")
MAX_GROUPS = 20  # rows of one table; the JSON has all
_IDS_SHOWN = 2
FEW_SPEAKERS = "With fewer than ten known speakers or recordings, the intervals hold for these speakers only"

# Metrics or its Comparison. A TypedDict cannot be indexed by a computed key, as these functions do.
AnyMetrics = Mapping[str, Any]
LABEL_RATE_NAMES = {
    "accuracy": "accuracy",
    "precision": "precision",
    "recall": "recall",
    "f1": "F1",
    "cavg": "Cavg",
}
_PER_LABEL = ("precision", "recall", "f1")


def describe_error_rates(metrics: AnyMetrics) -> str:
    """Return the tables and notes that `evaluate` and `score` print."""
    parts = [
        f"{metrics['utterances']:,} utterances, normalisation: {metrics['normalization']}",
        terminal.table(["", "rate", "95% interval", *_COUNT_HEADINGS], _overall_rows(metrics)),
    ]
    if greedy := metrics.get("greedy"):
        rates = ", ".join(f"{RATE_NAMES[key]} {percent(rate)}" for key, rate in greedy.items())
        parts.append(f"Without the language model: {rates}")
    for grouping in groupings(metrics):
        groups = metrics[f"by_{grouping}"]
        if len(groups) > 1 or grouping in metrics.get("group_by", ()):
            parts.append(_group_table(grouping, groups))
    note_lines = list(notes(metrics))
    if comparison := metrics.get("comparison"):
        parts.append(_comparison_table(comparison))
        note_lines += [f"{comparison['file']}: {note}" for note in notes(comparison)]
    if note_lines:
        parts.append("\n".join(note_lines))
    return terminal.printable("\n\n".join(parts))


def caveats(metrics: AnyMetrics) -> Iterator[str]:
    """Yield a line for each reason that a score may be better than that of the whole, unseen test set."""
    for corpus, steps in metrics.get("selection", {}).items():
        yield f"Only a part of {corpus} is scored: {'; '.join(steps)}"
    if "corrected_rows" in metrics:
        yield describe_corrections(metrics)
    if trained := metrics.get("trained_clips_scored"):
        yield f"Clips that the model was trained on, which flatter the score: {trained:,}"
    if hotwords := metrics.get("hotwords"):
        yield f"Hotwords, which flatter the score if they were taken from these clips: {hotwords:,}"
    if (metrics.get("lm") or {}).get("tuned_on_these_clips"):
        yield "The language model's weights were tuned on these clips, which flatters the score"


def describe_corrections(metrics: AnyMetrics) -> str:
    corrected, dropped = (len(metrics.get(key, ())) for key in ("corrected_rows", "dropped_rows"))
    return (
        f"Corrections, which may flatter the score: {corrected:,} clip(s) corrected, and {dropped:,} dropped"
    )


def notes(metrics: AnyMetrics) -> Iterator[str]:
    """Yield a line for each kind of input that was left out, filled in or converted."""
    incomplete = "not scored" if metrics.get("normalization") == "mgb3" else "left out of AV-WER and MR-WER"
    missing = "counted as wrong" if "accuracy" in metrics else "taken as empty"
    unheard = "counted as wrong" if "accuracy" in metrics else "counted as deleted words"
    yield from caveats(metrics)
    descriptions = {
        "missing_in_hypothesis": f"Ids with no hypothesis, {missing}",
        "missing_in_reference": "Ids with no reference, not scored",
        "not_in_every_reference": f"Ids that some annotator lacks, {incomplete}",
        "rejected_rows": "Rows of the corpus that became no clip",
        "missing_audio_rows": f"Of those, rows whose audio is missing or damaged, {unheard}",
        "too_long_rows": "Of those, long clips that are not scored (dev and test keep up to 120 s)",
        "read_as_buckwalter": "Files read as Buckwalter",
    }
    for key, description in descriptions.items():
        if ids := metrics.get(key):
            examples = ", ".join(ids[:_IDS_SHOWN])
            if len(ids) > _IDS_SHOWN:
                examples += ", ..."
            yield f"{description}: {len(ids):,} ({examples})"
    if word_count := metrics.get("words_outside_segments"):
        yield f"Words outside every segment, given to the nearest: {word_count:,}"
    if metrics.get("resampled") == "clips":
        yield FEW_SPEAKERS


def evaluated_names(keys: Iterable[str], rate: str, prefix: str = "eval_") -> list[str]:
    """Return the corpora and groups in a run's keys <prefix><name>_<rate>. A folded rate names neither."""
    ending = f"_{rate}"
    metrics = [key.removeprefix(prefix) for key in dict.fromkeys(keys) if key.startswith(prefix)]
    names = [metric.removesuffix(ending) for metric in metrics if metric.endswith(ending)]
    folded = {"folded", *(f"{name}_folded" for name in names)}
    return [name for name in names if name not in folded]


def percent(rate: float | None) -> str:
    return "-" if rate is None else f"{rate:.2%}"


def percent_range(interval: Sequence[float] | None) -> str:
    """Return an interval of fractions in percentage points, such as "12.50 to 14.00"."""
    return " to ".join(f"{100 * end:.2f}" for end in interval) if interval else "-"


def _overall_rows(metrics: AnyMetrics) -> Iterator[list[str]]:
    for key, name in RATE_NAMES.items():
        if key in metrics:
            counts = metrics[_COUNTS_OF_RATE[key]] if key in _COUNTS_OF_RATE else None
            interval = metrics.get(f"{key}_interval")
            yield [name, percent(metrics[key]), percent_range(interval), *_count_cells(counts)]
    for number, annotator in enumerate(metrics.get("by_reference", ()), start=1):
        name = annotator.get("file", f"reference {number}").rpartition("/")[2]
        yield [name, percent(annotator["wer"]), percent_range(None), *_count_cells(annotator["words"])]


def _count_cells(counts: ErrorCounts | None) -> list[str]:
    if counts is None:
        return [""] * len(_COUNT_HEADINGS)
    return [
        f"{counts[key]:,}"
        for key in ("errors", "reference", "insertions", "deletions", "substitutions", "hits")
    ]


def _group_table(grouping: str, groups: dict[str, GroupMetrics]) -> str:
    """Return a table of the groups with the most words, in their stored order."""
    largest = sorted(groups, key=lambda name: -groups[name]["words"]["reference"])[:MAX_GROUPS]
    headings = [grouping, "utterances", "words", "WER", "95% interval", "CER"]
    has_folded = any("folded_wer" in group for group in groups.values())
    if has_folded:
        headings.append(RATE_NAMES["folded_wer"])
    rows = [_group_row(name, group, has_folded) for name, group in groups.items() if name in largest]
    table = terminal.table(headings, rows)
    if len(groups) > len(rows):
        table += f"\nand {len(groups) - len(rows):,} more in the JSON"
    return table


def _group_row(name: str, group: GroupMetrics, has_folded: bool) -> list[str]:
    row = [
        name,
        f"{group['utterances']:,}",
        f"{group['words']['reference']:,}",
        percent(group["wer"]),
        percent_range(group.get("wer_interval")),
        percent(group["cer"]),
    ]
    if has_folded:
        row.append(percent(group.get("folded_wer")))
    return row


def _comparison_table(comparison: AnyMetrics) -> str:
    rows = []
    for key, name in RATE_NAMES.items():
        if compared := comparison.get(key):
            difference = f"{100 * compared['difference']:+.2f}"
            interval = percent_range(compared["interval"])
            rows.append(
                (name, percent(compared["other"]), difference, interval, f"{compared['p_value']:.4f}")
            )
    return terminal.table([comparison["file"], "rate", "difference", "95% interval", "p"], rows)


def describe_accuracy(metrics: AnyMetrics) -> str:
    """Return the tables and notes that `evaluate` and `score` print."""
    overall = [
        (name, percent(metrics[key]), percent_range(metrics.get(f"{key}_interval")))
        for key, name in LABEL_RATE_NAMES.items()
        if key in metrics
    ]
    parts = [
        f"{metrics['utterances']:,} clips, {len(metrics['labels']):,} classes; always guessing the largest "
        f"would get {percent(metrics['largest_class_share'])} right",
        terminal.table(["", "rate", "95% interval"], overall),
        _label_table(metrics["per_label"]),
    ]
    for grouping in groupings(metrics):
        groups = metrics[f"by_{grouping}"]
        if len(groups) > 1 or grouping in metrics.get("group_by", ()):
            parts.append(_accuracy_table(grouping, groups))
    if note_lines := list(notes(metrics)):
        parts.append("\n".join(note_lines))
    return terminal.printable("\n\n".join(parts))


def _label_table(labels: AnyMetrics) -> str:
    """Return a table of the classes, or of those with the lowest F1 if there are many."""
    shown = sorted(sorted(labels, key=lambda label: labels[label]["f1"])[:MAX_GROUPS])
    rows = [
        (label, f"{labels[label]['utterances']:,}", *(percent(labels[label][key]) for key in _PER_LABEL))
        for label in shown
    ]
    table = terminal.table(["class", "clips", *(LABEL_RATE_NAMES[key] for key in _PER_LABEL)], rows)
    return table + (
        f"\nand {len(labels) - len(rows):,} better ones in the JSON" if len(labels) > len(rows) else ""
    )


def _accuracy_table(grouping: str, groups: AnyMetrics) -> str:
    largest = sorted(groups, key=lambda name: -groups[name]["utterances"])[:MAX_GROUPS]
    rows = [
        (
            name,
            f"{group['utterances']:,}",
            percent(group["accuracy"]),
            percent_range(group["accuracy_interval"]),
        )
        for name, group in groups.items()
        if name in largest
    ]
    table = terminal.table([grouping, "clips", "accuracy", "95% interval"], rows)
    return table + (f"\nand {len(groups) - len(rows):,} more in the JSON" if len(groups) > len(rows) else "")


def untouched_scores(history: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Return the error rates of a run's evaluation before its first step, if its log has one."""
    first = next((entry for entry in history if entry["step"] == 0 and "eval_wer" in entry), None)
    return {f"untouched_{rate}": first[f"eval_{rate}"] for rate in ("wer", "cer")} if first else {}


def is_worse(run_results: Mapping[str, Any]) -> bool:
    """Tell whether a run ended with a higher WER than its untouched model had."""
    return "untouched_wer" in run_results and run_results["eval_wer"] > run_results["untouched_wer"]


def describe_change(run_results: Mapping[str, Any]) -> str | None:
    """Return what training did to the WER, if the untouched model was scored."""
    if "untouched_wer" not in run_results:
        return None
    change = f"The WER on dev went from {run_results['untouched_wer']:.1%} to {run_results['eval_wer']:.1%}"
    if is_worse(run_results):
        return f"{change}, so this model is worse than the untouched one; lower learning_rate, or add speech"
    return change
