"""What a model is to predict of a clip, a transcript or a class label, and which clips suit that."""

import logging
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from itertools import chain, repeat
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from klaam_pipeline.audio import SAMPLE_RATE
from klaam_pipeline.config.data_settings import CorpusEntry, DataSettings, TextSettings
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.corpora.parsing.json_lines import read_document
from klaam_pipeline.data.characters import UnusualCharacter, count_characters, find_unusual, is_latin
from klaam_pipeline.data.clip_set import AnyClipSet, ClipSet
from klaam_pipeline.data.left_out import Fault
from klaam_pipeline.data.texts import iterate
from klaam_pipeline.errors import InputError
from klaam_pipeline.files import read_lines
from klaam_pipeline.frames import Counts, ctc_frames_needed
from klaam_pipeline.prepare.dev_choice import Mask
from klaam_pipeline.prepare.groups import require_column
from klaam_pipeline.prepare.schema import NOT_A_TEST_SET, describe_teachers
from klaam_pipeline.sampling.bucketing import Lengths
from klaam_pipeline.segment import NO_GROUP, group_name, require_distinct_labels
from klaam_pipeline.text.marks import has_unclear_speech, strip_marks
from klaam_pipeline.text.normalization import (
    PROFILES,
    RULES_VERSION,
    TextEdits,
    is_affected,
    is_bare_number,
    is_foreign,
)

logger = logging.getLogger(__name__)

FrameCounter = Callable[[Counts], Counts]  # samples to output frames

_DIGIT = re.compile(r"\d")


class TargetKind(ABC):
    """All that loading and planning need to know of a task. It needs no model, so `plan` has it too."""

    are_classes: ClassVar[bool]  # whether samples, dev splits and batches should each hold every target
    outputs_name: ClassVar[str]  # what messages call the outputs of the model's head

    def __init__(self, settings: DataSettings) -> None:
        self.settings = settings

    @abstractmethod
    def column(self, entry: CorpusEntry) -> str:
        """Return the column that the model predicts."""

    @abstractmethod
    def convert(self, cell: Any) -> str:
        """Return the target for a cell of that column."""

    @abstractmethod
    def with_targets(self, corpus: AnyClipSet, entry: CorpusEntry) -> AnyClipSet:
        """Return the corpus with each clip's target."""

    @abstractmethod
    def outputs_for(self, target: str) -> Iterable[str]:
        """Return the outputs that a head needs for a target."""

    @abstractmethod
    def listed(self, lines: Sequence[str], *, are_tokens: bool) -> list[str]:
        """Return the targets that the lines of a vocabulary_file stand for."""

    @abstractmethod
    def faults(self, corpus: ClipSet, count_frames: FrameCounter) -> Iterable[Fault | None]:
        """Return what keeps each clip's target from being trained on, if anything."""

    @abstractmethod
    def max_speeds(
        self, corpus: ClipSet, speeds: Sequence[float], count_frames: FrameCounter
    ) -> Lengths | float:
        """Return the highest speed at which each clip may be played."""

    @abstractmethod
    def for_scoring(self, corpus: ClipSet) -> ClipSet:
        """Return the clips of an evaluation corpus that can be scored, and say what is doubtful."""

    def add_joint_faults(self, corpora: Sequence[ClipSet], faults: list[list[Fault | None]]) -> None:
        """Add the faults that show only over all the training corpora."""
        return

    def require_consistent(self, corpora: Sequence[ClipSet]) -> None:
        """Refuse corpora that spell one target in several ways."""
        return

    def taught(self, evaluation: Sequence[ClipSet], train: Sequence[ClipSet]) -> list[ClipSet]:
        """Return the dev clips that a run has found, without those whose target it cannot learn."""
        return list(evaluation)

    def made_by_model(self, corpus: ClipSet) -> Mask:
        """Tell which clips have a model's output as their target."""
        return np.zeros(len(corpus.seconds), bool)

    def is_unclear(self, text: str) -> bool:
        """Tell whether a clip with this transcript is left out, as its speech is unclear."""
        return False

    def unusual_characters(self, corpora: Sequence[ClipSet]) -> list[UnusualCharacter]:
        return []

    def newest_correction(self, table: pa.Table, text_columns: list[str]) -> int:
        """Return the newest version of the text rules that may have changed any of the targets, or 0."""
        return 0


class TextTargets(TargetKind):
    """A clip's text, normalised as the model is to write it."""

    are_classes = False
    outputs_name = "the vocabulary"

    def __init__(self, settings: DataSettings) -> None:
        super().__init__(settings)
        self._edits = text_edits(settings)

    def column(self, entry: CorpusEntry) -> str:
        return "text"

    def convert(self, cell: Any) -> str:
        return self._edits.normalize(cell, self.settings.normalization)

    def with_targets(self, corpus: AnyClipSet, entry: CorpusEntry) -> AnyClipSet:
        if not any(corpus.values("text")):
            raise InputError(
                f"{corpus.name}: has no transcripts; name their column with --text_column, make some with "
                "klaam-pipeline label, or train a classifier with --task classification"
            )
        return replace(corpus, targets=corpus.keep_targets(map(self.convert, corpus.values("text"))))

    def outputs_for(self, target: str) -> Iterable[str]:
        return target.replace(" ", "")

    def listed(self, lines: Sequence[str], *, are_tokens: bool) -> list[str]:
        return [self.convert(line) for line in lines if len(line) == 1 or not are_tokens]  # not <pad>

    def faults(self, corpus: ClipSet, count_frames: FrameCounter) -> Iterable[Fault | None]:
        frame_counts = _frame_counts(corpus.seconds, count_frames)
        clips = zip(corpus.targets, frame_counts, _written_faults(corpus, self.settings), strict=True)
        return (written_fault or _text_fault(text, frames) for text, frames, written_fault in clips)

    def max_speeds(
        self, corpus: ClipSet, speeds: Sequence[float], count_frames: FrameCounter
    ) -> Lengths | float:
        return _find_max_speeds(corpus, speeds, count_frames)

    def for_scoring(self, corpus: ClipSet) -> ClipSet:
        if corpus.teachers:
            logger.warning("%s: %s. %s", corpus.name, describe_teachers(corpus.teachers), NOT_A_TEST_SET)
        return corpus

    def add_joint_faults(self, corpora: Sequence[ClipSet], faults: list[list[Fault | None]]) -> None:
        if self.settings.min_char_count:
            _add_rare_character_faults(corpora, faults, self.settings.min_char_count)

    def made_by_model(self, corpus: ClipSet) -> Mask:
        return corpus.model_labelled

    def is_unclear(self, text: str) -> bool:
        return self.settings.drop_unclear and has_unclear_speech(text)

    def unusual_characters(self, corpora: Sequence[ClipSet]) -> list[UnusualCharacter]:
        texts = chain.from_iterable(corpus.targets for corpus in corpora)
        return find_unusual(texts, self.settings.normalization)

    def newest_correction(self, table: pa.Table, text_columns: list[str]) -> int:
        columns = [table[name] for name in text_columns if name in table.column_names]
        columns = [
            pc.list_flatten(column) if pa.types.is_nested(column.type) else column for column in columns
        ]
        profile = self.settings.normalization
        for version in range(RULES_VERSION, 1, -1):
            texts = filter(None, chain.from_iterable(map(iterate, columns)))
            if any(is_affected(self._edits.replace(text), profile, version - 1) for text in texts):
                return version
        return 0


class LabelTargets(TargetKind):
    """A clip's value of one column, such as its dialect."""

    are_classes = True
    outputs_name = "the list of labels"

    def column(self, entry: CorpusEntry) -> str:
        return self.settings.label_column_of(entry) or ""

    def convert(self, cell: Any) -> str:
        return group_name(cell)

    def with_targets(self, corpus: AnyClipSet, entry: CorpusEntry) -> AnyClipSet:
        column = self.column(entry)
        require_column(corpus.all_columns, column, "label_column", corpus.name)
        unheard = [
            row | {"references": [group_name(row[column])]}
            for row in corpus.unheard
            if row.get(column) is not None
        ]
        return replace(corpus, targets=corpus.group_names(column), unheard=unheard)

    def outputs_for(self, target: str) -> Iterable[str]:
        return [target]

    def listed(self, lines: Sequence[str], *, are_tokens: bool) -> list[str]:
        return list(filter(None, map(str.strip, lines)))

    def faults(self, corpus: ClipSet, count_frames: FrameCounter) -> Iterable[Fault | None]:
        return (
            ("no_label", "has no label; fill it in") if label == NO_GROUP else None
            for label in corpus.targets
        )

    def max_speeds(
        self, corpus: ClipSet, speeds: Sequence[float], count_frames: FrameCounter
    ) -> Lengths | float:
        return math.inf

    def for_scoring(self, corpus: ClipSet) -> ClipSet:
        has_label = np.array(corpus.targets) != NO_GROUP
        if not has_label.any():
            raise InputError(
                f"{corpus.name}: no clip has a label to score against; use classify to label them"
            )
        if not has_label.all():
            logger.warning("%s: %d clips have no label, and are not scored", corpus.name, (~has_label).sum())
        return _scoring_only(corpus, has_label)

    def require_consistent(self, corpora: Sequence[ClipSet]) -> None:
        labels = chain.from_iterable(corpus.known_targets for corpus in corpora)
        require_distinct_labels(labels, ", ".join(dict.fromkeys(corpus.name for corpus in corpora)))

    def taught(self, evaluation: Sequence[ClipSet], train: Sequence[ClipSet]) -> list[ClipSet]:
        labels = {label for corpus in train for label in _trained_labels(corpus)}
        kept = []
        for corpus in evaluation:
            is_known = np.array([label in labels for label in corpus.targets])
            if not is_known.all():
                unknown = ", ".join(sorted(set(corpus.targets) - labels))
                message = "%s: %d dev clips are not scored, since no training clip has their label: %.500s"
                logger.warning(message, corpus.name, (~is_known).sum(), unknown)
            if is_known.any():
                kept.append(_scoring_only(corpus, is_known))
        return kept


_KINDS: dict[str, type[TargetKind]] = {"recognition": TextTargets, "classification": LabelTargets}


def target_kind(settings: DataSettings) -> TargetKind:
    return _KINDS[settings.task](settings)


def _scoring_only(corpus: ClipSet, is_scored: Mask) -> ClipSet:
    """Set the other clips aside, where the metrics list them."""
    if is_scored.all():
        return corpus
    unscored = corpus.array("id").filter(~is_scored).to_pylist()
    return replace(corpus.select(np.flatnonzero(is_scored)), rejected=[*corpus.rejected, *unscored])


def _trained_labels(corpus: ClipSet) -> set[str]:
    if not (corpus.balance and corpus.balance.shares):
        return set(corpus.known_targets)
    shares = corpus.balance.shares
    values = corpus.group_names(corpus.balance.column)
    return {label for label, value in zip(corpus.targets, values, strict=True) if shares.get(value) != 0}


def text_edits(settings: TextSettings) -> TextEdits:
    return TextEdits.of(settings.chars_to_ignore, settings.replacements)


def _written_faults(corpus: ClipSet, settings: TextSettings) -> Iterable[Fault | None]:
    """Yield the faults that normalising may have hidden, such as those that the drop_ keys name."""
    spells_numbers = PROFILES[settings.normalization].as_spoken
    if not (spells_numbers or settings.drop_unclear or settings.drop_digits or settings.drop_latin):
        yield from repeat(None, len(corpus.targets))
        return

    @cache
    def is_foreign_corpus() -> bool:
        return 2 * sum(map(is_foreign, corpus.targets)) > len(corpus.targets)

    written_texts = map(text_edits(settings).replace, corpus.values("text"))
    for written, normalized in zip(written_texts, corpus.targets, strict=True):
        if spells_numbers and is_bare_number(written) and is_foreign_corpus():
            yield "bare_number", "is only a number, which would be spelt in Arabic; write it in words"
        else:
            yield _written_fault(written, normalized, settings)


def _written_fault(written: str, normalized: str, settings: TextSettings) -> Fault | None:
    if settings.drop_unclear and has_unclear_speech(written):
        return "unclear", "has a mark for unclear speech, and drop_unclear is set"
    if settings.drop_digits and _DIGIT.search(written) and _DIGIT.search(strip_marks(written)):
        return "digits", "has digits, and drop_digits is set"
    if settings.drop_latin and any(map(is_latin, set(normalized))):
        return "latin", "has Latin letters, and drop_latin is set"
    return None


def _add_rare_character_faults(
    corpora: Sequence[ClipSet], faults_by_corpus: list[list[Fault | None]], min_count: int
) -> None:
    """Leave out clips until no character of those that remain is rare. Each makes its others rarer."""
    while True:
        remaining = [
            (faults, row, text)
            for corpus, faults in zip(corpora, faults_by_corpus, strict=True)
            for row, text in enumerate(corpus.targets)
            if not faults[row]
        ]
        counts = count_characters(text for _, _, text in remaining)
        rare = {character for character, count in counts.items() if count < min_count}
        if not rare:
            return
        for faults, row, text in remaining:
            if not rare.isdisjoint(text):
                character = min(rare.intersection(text))
                message = (
                    f"has {character!r}, seen {counts[character]} times, under min_char_count ({min_count})"
                )
                faults[row] = ("rare_character", message)


def _can_align(text: str, frames: int) -> bool:
    # No text needs more than two frames a character, so the first test spares most clips the exact count.
    return frames >= 2 * len(text) or frames >= ctc_frames_needed(text)


def _frame_counts(seconds: Lengths, count_frames: FrameCounter, speed: float = 1.0) -> Iterable[int]:
    samples = np.rint(seconds * SAMPLE_RATE) / speed
    return map(int, count_frames(samples.astype(np.int64)))


def _find_max_speeds(corpus: ClipSet, speeds: Sequence[float], count_frames: FrameCounter) -> Lengths | float:
    """Return for each clip the highest of `speeds` that leaves CTC enough frames for its text."""
    if max(speeds, default=1) <= 1:
        return 1.0
    max_speeds = np.ones(len(corpus.seconds))
    for speed in sorted(speed for speed in speeds if speed > 1):
        frame_counts = _frame_counts(corpus.seconds, count_frames, speed)
        is_alignable = list(map(_can_align, corpus.targets, frame_counts))
        max_speeds[is_alignable] = speed
    limited = np.count_nonzero(max_speeds < max(speeds, default=1))
    if limited:
        logger.info(
            "%s: %d clips keep their own speed where a faster one would leave too few frames for their text",
            corpus.name,
            limited,
        )
    return max_speeds


def _text_fault(text: str, frames: int) -> Fault | None:
    if not text:
        return "no_text", "has no words once normalised; check its transcript"
    if not _can_align(text, frames):
        message = (
            f"has {frames} frames, and CTC needs {ctc_frames_needed(text)} for its text; check its times"
        )
        return "unalignable", message
    return None


def read_vocabulary_file(recipe: Recipe) -> list[str]:
    """Return the file's labels, or its text as the model is to write it."""
    if not recipe.vocabulary_file:
        return []
    file = Path(recipe.vocabulary_file).expanduser()
    if file.suffix.lower() == ".json":
        tokens = read_document(file, None)
        if not isinstance(tokens, dict | list) or not all(isinstance(token, str) for token in tokens):
            raise InputError(
                f"{file}: is no vocab.json or list of strings; give one of those, or a text file"
            )
        lines = list(tokens)
    else:
        lines = read_lines(file)
    targets = target_kind(recipe).listed(lines, are_tokens=file.suffix.lower() == ".json")
    if not (targets and any(map(str.strip, lines))):
        raise InputError(f"{file}: lists no characters or labels; fill it in, or remove vocabulary_file")
    return targets


def warn_of_unread_targets(corpora: Sequence[ClipSet], recipe: Recipe, outputs: Sequence[str]) -> None:
    """Warn if the head is made from a sample, because a corpus's targets lie among its audio."""
    for corpus in corpora:
        if outputs and corpus.known_columns is None and not recipe.vocabulary_file:
            logger.warning(
                "%s: the model's outputs come from a sample of %d clips, and a clip that needs another will "
                "be left out; list them all in a vocabulary_file",
                corpus.name,
                len(corpus.seconds),
            )
