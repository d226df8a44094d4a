"""All that the trainer needs to know of a task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from torch import Tensor, nn
from transformers import PreTrainedModel

from klaam_pipeline.config.options import TaskName
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.frames import DecoderWindow
from klaam_pipeline.modeling.encoder import HeadFunction
from klaam_pipeline.modeling.families import Family
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.training.loader.collator import Batch, Collator


class Evaluation(Protocol):
    """The scores of one step's weights. Printing it gives the table that training shows."""

    @property
    def step(self) -> int: ...

    @property
    def metrics(self) -> dict[str, float]: ...


@dataclass(frozen=True, kw_only=True)
class Pass:
    """How one forward pass is run."""

    head_only: bool = False  # the encoder gets no gradient
    adapter_only: bool = False  # nothing below the adapter gets a gradient or dropout
    adapter_mask_prob: float = 0.0
    float32: bool = False  # in spite of autocast


class Task(ABC):
    """A recipe's model, with its head, its call, its loss and its predictions.

    What needs no model goes by the task's `name`: its targets are in `data.targets`, and its scores, with its
    part of the report and of the model card, in `scoring.tasks`.
    """

    name: ClassVar[TaskName]
    failure_metric: ClassVar[str]  # the name in the logs of the share of clips that `failures` marks

    model: PreTrainedModel
    featurizer: Featurizer
    collate: Collator  # once the head is fitted
    window: DecoderWindow | None = None  # if the model trains on packed windows

    @staticmethod
    @abstractmethod
    def supports(family: Family) -> bool:
        """Tell whether this task trains the models of a family."""

    @abstractmethod
    def __init__(self, recipe: Recipe) -> None:
        """Load the recipe's model."""

    def logits(self, model: nn.Module, batch: Batch, how: Pass) -> Tensor:
        """Call the model, which may be wrapped by DDP."""
        return self._call(model, batch, how)

    def _call(self, model: nn.Module, batch: Batch, how: Pass, head: HeadFunction | None = None) -> Tensor:
        """Make the call that `install_forward` takes."""
        return model(
            batch["features"],
            batch["lengths"],
            batch.get("time_mask"),
            first_layer=batch["first_layer"],
            head=head,
            **asdict(how),
        )

    @abstractmethod
    def fit_head(
        self, train: Sequence[ClipSet], evaluation: Sequence[ClipSet], kept: list[str] | None = None
    ) -> list[str]:
        """Give the model a head for the corpora's targets, and return what its outputs stand for.

        A resumed run may have `kept` the outputs that it began with.
        """

    @abstractmethod
    def losses(self, logits: Tensor, batch: Batch) -> Tensor:
        """Return each clip's loss, summed over its tokens."""

    @abstractmethod
    def failures(self, logits: Tensor, batch: Batch) -> Tensor:
        """Mark the clips that show that the model is not learning, without waiting for the device."""

    @abstractmethod
    def predict(self, model: nn.Module, batch: Batch, how: Pass) -> Sequence[Any]:
        """Run the model, and return all that `score` needs of each row of a batch, on the host."""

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

    def save_final_files(self, folder: Path) -> None:
        """Save what the final model has beside its weights, and a checkpoint does not."""
        return
