"""What decoding and alignment need of a CTC model, whether it is a checkpoint or an export."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from klaam_pipeline.audio import Samples
from klaam_pipeline.inference.alphabet import Alphabet, Emissions, Frames
from klaam_pipeline.scoring.protocols import ScoringRules

Item = TypeVar("Item")


class AcousticModel:
    """A CTC model, which turns audio into emissions.

    Attributes:
        name: The folder or Hub id.
        recorded: The settings that training stored with it. Only our own models have any.
        alphabet: What the columns of the emissions stand for.
        frame_samples: The samples from one frame to the next.
        dtype_name: The precision that it computes in.
        reader_threads: How many recordings to read at once.
    """

    name: str
    recorded: Mapping[str, Any]
    alphabet: Alphabet
    frame_samples: int
    dtype_name: str
    reader_threads: int

    @property
    def rules(self) -> ScoringRules:
        """The text normalisation that the model was trained with."""
        return ScoringRules.recorded_in(self.recorded)

    @property
    def longest_clip_seconds(self) -> float | None:
        """The length of its longest training clip, if that is known."""
        return self.recorded.get("longest_clip_seconds")

    def emit_each(
        self, items: Iterable[Item], audio_of: Callable[[Item], Samples]
    ) -> Iterator[tuple[Item, Emissions]]:
        """Yield each item with its emissions, in order."""
        raise NotImplementedError

    def best_tokens_of_each(
        self, items: Iterable[Item], audio_of: Callable[[Item], Samples]
    ) -> Iterator[tuple[Item, Frames]]:
        """Yield each item with the best token of each frame, in order."""
        for item, emissions in self.emit_each(items, audio_of):
            yield item, self.alphabet.best_tokens(emissions)
