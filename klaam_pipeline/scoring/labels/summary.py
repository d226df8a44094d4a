"""A classifier's metrics as tables for people to read."""

from klaam_pipeline import terminal
from klaam_pipeline.scoring.groups import groupings
from klaam_pipeline.scoring.labels.metrics import RATE_NAMES
from klaam_pipeline.scoring.summary import MAX_GROUPS, AnyMetrics, notes, percent, percent_range

_PER_LABEL = ("precision", "recall", "f1")


def describe(metrics: AnyMetrics) -> str:
    """Return the tables and notes that `evaluate` and `score` print."""
    overall = [
        (name, percent(metrics[key]), percent_range(metrics.get(f"{key}_interval")))
        for key, name in RATE_NAMES.items()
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
            parts.append(_group_table(grouping, groups))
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
    table = terminal.table(["class", "clips", *(RATE_NAMES[key] for key in _PER_LABEL)], rows)
    return table + (
        f"\nand {len(labels) - len(rows):,} better ones in the JSON" if len(labels) > len(rows) else ""
    )


def _group_table(grouping: str, groups: AnyMetrics) -> str:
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
