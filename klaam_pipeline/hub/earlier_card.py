"""Put a new card into a repository's README, and keep all that a person has written there.

A comment at the end of a card has a hash of each paragraph and each metadata value that a push wrote.
Only those are replaced by the next push.
"""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from klaam_pipeline.errors import InputError
from klaam_pipeline.storage.fingerprints import digest_value

UNKNOWN_LICENSE = "unknown"
_METADATA = re.compile(r"\s*---[ \t]*\n(.*?)^---[ \t]*$\n?", re.DOTALL | re.MULTILINE)
_RECORD = re.compile(r"<!-- The next push of klaam-pipeline replaces only these parts: ([0-9a-f ]*) -->")
_FENCE = re.compile("`{3,}")
# The releases that left no record wrote this sentence, and these values, which describe their upload.
_UNRECORDED_SENTENCE = re.compile(r"(prepared|fine-tuned from .*) with klaam-pipeline\.")
_UNRECORDED_KEYS = ("base_model", "model-index", "pipeline_tag", "task_categories")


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
