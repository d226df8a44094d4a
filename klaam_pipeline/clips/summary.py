"""The account of a preparation, for people to read."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from klaam_pipeline import terminal
from klaam_pipeline.clips import prepared_folder
from klaam_pipeline.segment import Reason, Rejection

_MAX_NAMED = 20  # recordings; the rest are in rejected.jsonl


def describe(folder: Path) -> str:
    manifest, rejections = prepared_folder.read_manifest(folder), prepared_folder.read_rejections(folder)
    rows = [
        (
            split,
            f"{clips:,}",
            f"{manifest.seconds[split] / 3600:,.2f}",
            terminal.duration(manifest.seconds[split] / clips),
        )
        for split, clips in manifest.clips.items()
    ]
    lines = [
        f"{manifest.source} ({manifest.format})",
        terminal.table(["split", "clips", "hours", "mean clip"], rows),
    ]
    lines += manifest.notes
    if rejections:
        lines += [
            f"Rejected rows: {len(rejections):,}, listed in {folder / prepared_folder.REJECTED_NAME}",
            by_reason(rejections),
        ]
    else:
        lines.append("Rejected rows: none")
    return terminal.printable("\n".join(lines))


def by_reason(rejections: Sequence[Rejection]) -> str:
    """A count and an example for each reason, and every recording that is missing or corrupt."""
    lines = []
    for reason, count in Counter(rejection.reason for rejection in rejections).most_common():
        distinct = {r.message: r for r in reversed(rejections) if r.reason == reason}
        examples = sorted(distinct.values(), key=lambda rejection: (rejection.file, rejection.line))
        limit = _MAX_NAMED if reason in (Reason.MISSING_AUDIO, Reason.CORRUPT_AUDIO) else 1
        lines += [f"  {reason}: {count:,}", *(f"    {example}" for example in examples[:limit])]
        if 1 < limit < len(examples):
            lines.append(f"    and {len(examples) - limit:,} more")
    return terminal.printable("\n".join(lines))
