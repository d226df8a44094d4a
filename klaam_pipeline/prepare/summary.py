"""The summary of a prepared folder, for people to read."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import pyarrow as pa

from klaam_pipeline import terminal
from klaam_pipeline.prepare import prepared_folder
from klaam_pipeline.prepare.groups import GroupSizes, describe_groups, measure_groups, require_column
from klaam_pipeline.run_layout import REJECTED_NAME
from klaam_pipeline.segment import Reason, Rejection

_MAX_NAMED = 20  # recordings; the rest are in rejected.jsonl


def describe(folder: Path) -> str:
    """Return a table of a prepared folder's splits, with its notes and its rejected rows."""
    manifest = prepared_folder.read_manifest(folder)
    rejections = prepared_folder.read_rejections(folder)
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
            f"Rejected rows: {len(rejections):,}, listed in {folder / REJECTED_NAME}",
            by_reason(rejections),
        ]
    else:
        lines.append("Rejected rows: none")
    return terminal.printable("\n".join(lines))


def measure_categories(folder: Path, columns: Sequence[str] | None = None) -> dict[str, GroupSizes]:
    """Return the clips and hours of each value of some columns, over all splits."""
    table = pa.concat_tables([clips.data.table for clips in prepared_folder.load(folder).values()])
    for column in columns or ():
        require_column(table, column, "group_by", folder)
    return measure_groups(table, columns)


def describe_categories(folder: Path, columns: Sequence[str] | None) -> list[str]:
    return describe_groups(measure_categories(folder, columns))


def describe_tracks(track_by_file: Mapping[str, str]) -> str:
    """Return a note that says which track was read from the recordings that have several."""
    files_by_track = defaultdict(list)
    for file, track in track_by_file.items():
        files_by_track[track].append(file)
    choices = [
        f"{track}, from {files[0]}" + (f" and {len(files) - 1:,} more" if len(files) > 1 else "")
        for track, files in files_by_track.items()
    ]
    return f"Of several audio tracks, these were read: {'; '.join(choices)}"


def by_reason(rejections: Sequence[Rejection]) -> str:
    """Return a count and an example for each reason, and name the missing and corrupt recordings."""
    lines = []
    for reason, count in Counter(rejection.reason for rejection in rejections).most_common():
        with_reason = [rejection for rejection in rejections if rejection.reason == reason]
        first_by_message = {rejection.message: rejection for rejection in reversed(with_reason)}
        examples = sorted(first_by_message.values(), key=lambda rejection: (rejection.file, rejection.line))
        limit = _MAX_NAMED if reason in (Reason.MISSING_AUDIO, Reason.CORRUPT_AUDIO) else 1
        lines.append(f"  {reason}: {count:,}")
        lines += [f"    {terminal.one_line(str(example))}" for example in examples[:limit]]
        if 1 < limit < len(examples):
            lines.append(f"    and {len(examples) - limit:,} more")
    return terminal.printable("\n".join(lines))
