"""Recordings with an ELAN file (.eaf). Each top-level tier is a speaker.

pympi does not serve here: it keeps no line numbers, and expands the entities of untrusted XML.
"""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from urllib.parse import unquote

from klaam_pipeline.corpora.parsing.audio_pairs import audio_beside_or_named, read_pairs
from klaam_pipeline.corpora.parsing.cue_files import read_rows
from klaam_pipeline.corpora.parsing.cues import Cue, as_lines
from klaam_pipeline.corpora.parsing.textgrid_tiers import NON_SPEECH_TIER, speaker_of_tier
from klaam_pipeline.corpora.parsing.timestamps import parse_seconds
from klaam_pipeline.corpora.parsing.xml_tree import Element, parse_xml
from klaam_pipeline.corpora.source import Source
from klaam_pipeline.errors import InputError
from klaam_pipeline.segment import Reason, Row, RowError

SUFFIXES = (".eaf",)
logger = logging.getLogger(__name__)

_MAX_REFERENCE_DEPTH = 20  # annotations that refer to annotations


def find(source: Source) -> list[Path]:
    return source.with_suffix(*SUFFIXES)


def read(source: Source) -> Iterator[Row]:
    skipped_tiers: set[str] = set()
    find_audio = partial(audio_beside_or_named, read_names=_audio_names)
    read_cues = partial(_read_cues, wanted=source.options.tier, skipped_tiers=skipped_tiers)
    read_file = partial(read_rows, read_cues=read_cues, find_audio=find_audio)
    yield from read_pairs(source, find(source), read_file, ".eaf", find_audio)
    if skipped_tiers and not source.options.tier:
        names = ", ".join(sorted(skipped_tiers)[:10])
        logger.warning(
            "%s: skipping the tiers that annotate others (%s); --tier reads one", source.path, names
        )


def _audio_names(document: Element) -> list[str]:
    media = document.find_all("MEDIA_DESCRIPTOR")
    return [unquote(descriptor.attributes.get("media_url", "")) for descriptor in media]


def _read_cues(file: Path, encoding: str | None, wanted: str | None, skipped_tiers: set[str]) -> list[Cue]:
    document = parse_xml(file, encoding)
    tiers = list(document.find_all("TIER"))
    chosen = [tier for tier in tiers if _is_speech(tier, wanted)]
    if not chosen:
        names = ", ".join(repr(_name_of(tier)) for tier in tiers)
        raise InputError(f"has no speech in its tiers ({names}); name one with --tier")
    skipped_tiers.update(_name_of(tier) for tier in tiers if not _is_speech(tier, wanted))
    timeline = _Timeline(document)
    cues = []
    for tier in chosen:
        speaker = tier.attributes.get("participant") or speaker_of_tier(_name_of(tier))
        for annotation in _annotations(tier):
            lines = as_lines(" ".join(value.text for value in annotation.children))
            try:
                start, end = timeline.span_of(annotation)
                cues.append(Cue(line=annotation.line, start=start, end=end, lines=lines, speaker=speaker))
            except RowError as error:
                cues.append(Cue(line=annotation.line, error=error))
    return cues


def _name_of(tier: Element) -> str:
    return tier.attributes.get("tier_id", "")


def _is_speech(tier: Element, wanted: str | None) -> bool:
    if wanted is not None:
        # A tier of one speaker is named as in text@Sara.
        name = _name_of(tier).casefold()
        return wanted.casefold() in (name, name.partition("@")[0])
    return "parent_ref" not in tier.attributes and not NON_SPEECH_TIER.fullmatch(_name_of(tier))


def _annotations(parent: Element) -> list[Element]:
    return [annotation for wrapper in parent.find_all("ANNOTATION") for annotation in wrapper.children]


class _Timeline:
    """Looks up the times of annotations, which name time slots or another annotation."""

    def __init__(self, document: Element) -> None:
        slots = [slot.attributes for slot in document.find_all("TIME_SLOT")]
        self._slot_times = {slot.get("time_slot_id"): slot.get("time_value") for slot in slots}
        self._by_id = {found.attributes.get("annotation_id"): found for found in _annotations(document)}
        self._media = list(document.find_all("MEDIA_DESCRIPTOR"))
        # Such annotations divide their parent's text among them, and have no times of their own.
        self._subdivided = {
            found.attributes.get("annotation_ref")
            for found in self._by_id.values()
            if "previous_annotation" in found.attributes
        }

    def span_of(self, annotation: Element) -> tuple[float, float]:
        """Return an annotation's start and end, in seconds of the recording."""
        for _ in range(_MAX_REFERENCE_DEPTH):
            parent_id = annotation.attributes.get("annotation_ref")
            if parent_id is None or parent_id in self._subdivided or parent_id not in self._by_id:
                break
            annotation = self._by_id[parent_id]
        start, end = (
            self._slot_times.get(annotation.attributes.get(f"time_slot_ref{n}", "")) for n in (1, 2)
        )
        if start is None or end is None:
            raise RowError("is not aligned with the recording; give it times in ELAN", Reason.BAD_TIMES)
        origin = self._origin_milliseconds()
        return (origin + parse_seconds(start)) / 1000, (origin + parse_seconds(end)) / 1000

    def _origin_milliseconds(self) -> float:
        """Return where in the recording the annotations' clock starts."""
        origins = {parse_seconds(media.attributes.get("time_origin", 0)) for media in self._media}
        if len(origins) > 1:
            raise RowError("its media files start at different times; link only one", Reason.BAD_TIMES)
        return origins.pop() if origins else 0.0
