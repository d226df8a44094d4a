"""Giving a whole clip one label, such as its dialect."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from klaam_pipeline import terminal
from klaam_pipeline.config.options import DEFAULT_LABEL_COLUMN
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.config.tasks import DEFAULT_CROP_SECONDS
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.targets import read_vocabulary_file
from klaam_pipeline.errors import InputError
from klaam_pipeline.evaluation.result_files import describe_unscored, predictions_of, write_evaluation
from klaam_pipeline.frames import place_windows
from klaam_pipeline.modeling.classifier import fit_to_labels, load_checkpoint
from klaam_pipeline.modeling.families import Family
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.scoring.accuracy import LABEL_LENGTHS, MAX_CLASSES, LabelScores, accuracy_of
from klaam_pipeline.scoring.summary import LABEL_RATE_NAMES, MAX_GROUPS
from klaam_pipeline.scoring.utterances import Utterance, named_groups
from klaam_pipeline.segment import NO_GROUP
from klaam_pipeline.training.loader.collator import Batch, Collator
from klaam_pipeline.training.tasks.task import Pass, Task

logger = logging.getLogger(__name__)

Logits = NDArray[np.float32]


class LabelCollator(Collator):
    """Collation of one label for each clip."""

    def __init__(self, featurizer: Featurizer, labels: Sequence[str]) -> None:
        super().__init__(featurizer)
        self._label_ids = {label: number for number, label in enumerate(labels)}

    def encode(self, samples: Sequence[int], targets: Sequence[str]) -> Batch:
        return {
            "labels": torch.tensor([self._label_ids.get(label, 0) for label in targets]),
            "token_counts": [1] * len(targets),
            "unalignable": [False] * len(targets),
        }


@dataclass(frozen=True, kw_only=True)
class ClassificationResult:
    """One evaluation of a classifier during or after training. Printing it gives a table.

    Attributes:
        step: The step whose weights were scored.
        predictions: Each clip's label, reference and probabilities.
        metrics: `loss`, `accuracy`, `precision`, `recall`, `f1` and `cavg` of all corpora together, and the
            accuracy of each corpus and group, as `<corpus>_accuracy` and `<column>/<value>_accuracy`.
        clips: The number of clips of each corpus and group.
        notes: Which clips were selected, and which had no audio.
    """

    step: int
    predictions: list[Utterance]
    metrics: dict[str, float]
    clips: dict[str, int]
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        rates = [
            f"{name} {self.metrics[key]:.1%}" for key, name in LABEL_RATE_NAMES.items() if key in self.metrics
        ]
        rows = [
            (name, f"{self.metrics[f'{name}_accuracy']:.1%}", f"{count:,}")
            for name, count in self.clips.items()
        ]
        table = terminal.table(["corpus", "accuracy", "clips"], rows[: 2 * MAX_GROUPS])
        heading = f"Evaluation at step {self.step}: {', '.join(rates)}"
        return terminal.printable("\n".join([heading, table, *self.notes]))


class Classification(Task):
    """A long clip is cropped in training. Its score is the mean of its windows' logits."""

    name = "classification"
    failure_metric = "error_rate"

    @staticmethod
    def supports(family: Family) -> bool:
        return family.has_classifier

    def __init__(self, recipe: Recipe) -> None:
        self._listed_labels = read_vocabulary_file(recipe)
        self._checkpoint = load_checkpoint(recipe, recipe.window_seconds or DEFAULT_CROP_SECONDS)
        self.model = self._checkpoint.model
        self.featurizer = Featurizer(self.model.config, self._checkpoint.feature_extractor)
        self._smoothing = recipe.training_arguments.get("label_smoothing_factor", 0.0)
        self._group_by = recipe.group_by or []
        # A saved classifier records these, so that it is scored as it was in training.
        self.model.config.klaam_pipeline |= {
            "label_column": recipe.label_column or DEFAULT_LABEL_COLUMN,
            "window_seconds": recipe.window_seconds,
        }

    def fit_head(
        self, train: Sequence[ClipSet], evaluation: Sequence[ClipSet], kept: list[str] | None = None
    ) -> list[str]:
        found = {label for corpus in train if corpus.share != 0 for label in corpus.known_targets}
        self._labels = sorted(found.union(self._listed_labels) - {NO_GROUP})
        if not 2 <= len(self._labels) <= MAX_CLASSES:
            raise InputError(
                f"the training clips have {len(self._labels):,} different label(s), such as "
                f"{self._labels[0][:60]}; give a label_column with 2 to {MAX_CLASSES:,}"
            )
        for corpus in evaluation:
            if unseen := sorted(set(corpus.targets).difference(self._labels)):
                raise InputError(
                    f"{corpus.name}: has the label {unseen[0]} to evaluate on, and no training clip has it; "
                    "add some, or leave it out with where"
                )
        self._warn_of_empty_window(train)
        fit_to_labels(self._checkpoint, self._labels)
        self.collate = LabelCollator(self.featurizer, self._labels)
        return self._labels

    def losses(self, logits: Tensor, batch: Batch) -> Tensor:
        return nn.functional.cross_entropy(
            logits.float(), batch["labels"], reduction="none", label_smoothing=self._smoothing
        )

    def failures(self, logits: Tensor, batch: Batch) -> Tensor:
        return logits.argmax(-1) != batch["labels"]

    def predict(self, model: nn.Module, batch: Batch, how: Pass) -> list[Logits]:
        return list(self.logits(model, batch, how).float().cpu().numpy())

    def score(
        self, step: int, corpora: Sequence[ClipSet], predictions: Sequence[Logits]
    ) -> ClassificationResult:
        logits = _mean_over_windows(corpora, np.stack(predictions))
        clips = predictions_of(corpora, logits, self._labels, self._group_by)
        label_ids = self.collate.encode([], [clip.reference for clip in clips[: len(logits)]])["labels"]
        loss = nn.functional.cross_entropy(torch.from_numpy(logits), label_ids)
        metrics = {"loss": float(loss), "samples": len(clips), **LabelScores(clips).rates()}
        groups = {
            name: [clips[row] for row in rows]
            for name, rows in named_groups(clips, self._group_by, LABEL_LENGTHS).items()
        }
        metrics |= {f"{name}_accuracy": accuracy_of(members) for name, members in groups.items()}
        counts = {name: len(members) for name, members in groups.items()}
        notes = list(describe_unscored(corpora))
        return ClassificationResult(step=step, predictions=clips, metrics=metrics, clips=counts, notes=notes)

    def write_evaluation(
        self, folder: Path, evaluation: ClassificationResult, corpora: Sequence[ClipSet]
    ) -> None:
        write_evaluation(folder, LabelScores(evaluation.predictions), corpora, {})

    def save_preprocessor(self, folder: Path) -> None:
        self.featurizer.extractor.save_pretrained(folder)

    def _warn_of_empty_window(self, train: Sequence[ClipSet]) -> None:
        longest = max(corpus.seconds.max() for corpus in train)
        window = train[0].crop_seconds or 0
        if self.featurizer.has_fixed_window and np.ceil(longest) < window / 2:
            message = "Whisper pads each clip to %g s, and the longest lasts %.1f s; lower crop_seconds"
            logger.warning(message, window, longest)


def _mean_over_windows(corpora: Sequence[ClipSet], window_logits: Logits) -> NDArray[np.float64]:
    samples = np.concatenate([corpus.samples for corpus in corpora])
    clips, _, weights = place_windows(samples, corpora[0].crop_samples or int(samples.max()))
    logits = np.zeros((len(samples), window_logits.shape[1]))
    np.add.at(logits, clips, weights[:, None] * window_logits)
    return logits
