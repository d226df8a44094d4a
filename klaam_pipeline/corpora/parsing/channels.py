"""Understand how a file labels audio channels: from 0, from 1, or with letters."""

from collections.abc import Collection

_BY_NAME = {"a": 1, "b": 2, "l": 1, "r": 2, "left": 1, "right": 2}
_MAX_CHANNELS = 64


def channel_number(label: str, all_labels: Collection[str]) -> int | None:
    """Return the channel, from 1, or None if the label names none. Numbers count from 0 if any is 0."""
    if not label.isdecimal():
        return _BY_NAME.get(label.lower())
    if len(label) > 2 or int(label) > _MAX_CHANNELS:
        return None
    return int(label) + 1 if "0" in all_labels or int(label) == 0 else int(label)
