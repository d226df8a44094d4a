"""All that the trainer needs to know of a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, Protocol

from torch import Tensor
from transformers import PreTrainedModel

from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.training.loader.collator import Batch, Collator


class Evaluation(Protocol):
    """The scores of one step's weights. Printing it gives the table that training shows."""

    @property
    def step(self) -> int: ...

    @property
    def metrics(self) -> dict[str, float]: ...


class Task(ABC):
    """A recipe's model, with its head, collation, loss and metrics.

    The targets, and which clips are usable, need no model. `plan` shares them, so they are in `data`.
    """

    failure_metric: ClassVar[str]  # the name in the logs of the share of clips that `failures` marks

    model: PreTrainedModel
    featurizer: Featurizer
    collate: Collator  # once the head is fitted

    @abstractmethod
    def fit_head(
        self, train: Sequence[ClipSet], evaluation: Sequence[ClipSet], kept: list[str] | None = None
    ) -> list[str]:
        """Give the model a head for the corpora's targets, and return what its outputs stand for.

        A resumed run may have `kept` the outputs that it began with.
        """

    @abstractmethod
    def losses(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return each clip's loss, summed over its labels."""

    @abstractmethod
    def failures(self, logits: Tensor, batch: Batch) -> Tensor:
        """Mark the clips that show that the model is not learning, without waiting for the device."""

    @abstractmethod
    def predict(self, logits: Tensor, batch: Batch) -> Sequence[Any]:
        """Return all that `score` needs of each row of a batch, on the host."""

    @abstractmethod
    def score(self, step: int, corpora: Sequence[ClipSet], predictions: Sequence[Any]) -> Evaluation:
        """Score the predictions for the windows of `corpora`, laid end to end."""

    def complete_model(
        self, folder: Path, train: Sequence[ClipSet], evaluation: Evaluation | None
    ) -> dict[str, Any]:
        """Add to the saved model what is fitted after its weights, and return entries for the results.

        Only the first rank calls this. `evaluation` is that of the final weights, if they were scored.
        """
        return {}

    @abstractmethod
    def write_evaluation(self, folder: Path, evaluation: Any, corpora: Sequence[ClipSet]) -> None:
        """Write the result files of what `score` returned."""

    @abstractmethod
    def save_preprocessor(self, folder: Path) -> None:
        """Save what transformers needs beside the model to run it."""
