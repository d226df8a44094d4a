"""What the steps held and what came of them, summed over ranks."""

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from numpy.typing import NDArray
from torch import Tensor

from klaam_pipeline import terminal
from klaam_pipeline.sampling.bucketing import Rows
from klaam_pipeline.sampling.schedule import Schedule
from klaam_pipeline.training.loader.batches import Contents
from klaam_pipeline.training.validation_results import BLANKS_ADVICE

logger = logging.getLogger(__name__)

BLANK_STEPS_PER_WARNING = 500


@dataclass(frozen=True)
class Outcome:
    contents: Contents
    losses: Tensor  # (clips,)
    empty: Tensor  # (clips,), whether the model emitted only blanks


def read_back(scalars: Sequence[Tensor], outcomes: Sequence[Outcome]) -> tuple[list[float], list[Outcome]]:
    """Copy all that the host needs of a step in one transfer, since each transfer waits for the device."""
    parts = [scalar.reshape(1) for scalar in scalars]
    for outcome in outcomes:
        parts += [outcome.losses, outcome.empty]
    joined = torch.cat([part.float() for part in parts]).cpu()
    copies = iter(joined.split([len(part) for part in parts]))
    values = [float(next(copies)) for _ in scalars]
    return values, [Outcome(outcome.contents, next(copies), next(copies).bool()) for outcome in outcomes]


@dataclass
class RunningSums:
    """Sums by name, such as `labels` and `labels/<corpus>`. A checkpoint stores them."""

    run: dict[str, float] = field(default_factory=dict)
    since_log: dict[str, float] = field(default_factory=dict)
    blank_steps: int = 0  # in a row


class TrainingMetrics:
    def __init__(
        self, schedule: Schedule, names: Sequence[str], ids: Callable[[Rows], list[str]], tally: RunningSums
    ) -> None:
        self._schedule, self._names, self._ids, self._tally = schedule, names, ids, tally
        self._own: Counter[str] = Counter()  # this rank's, since the ranks last met
        self._zeroed: list[str] = []
        self._clock = time.monotonic()

    def restart_clock(self) -> None:
        """Throughput counts loading and training, and not evaluating or saving."""
        self._clock = time.monotonic()

    def count_step(self, outcomes: Sequence[Outcome], skipped: bool) -> None:
        sums: list[dict[str, float]] = [{"steps": 1, "skipped_steps": skipped}]
        for outcome in outcomes:
            contents = outcome.contents
            columns: dict[str, NDArray[Any]] = {
                "clips": np.ones(len(contents.rows)),
                "seconds": contents.seconds,
            }
            if not skipped:
                columns["loss"], columns["labels"] = outcome.losses.numpy(), contents.labels
                columns["empty"], columns["zeroed_clips"] = outcome.empty.numpy(), contents.unalignable
                if contents.unalignable.any():
                    self._zeroed += self._ids(contents.rows[contents.unalignable])
            owners = self._schedule.corpus_of_row[contents.rows]
            for key, values in columns.items():
                totals = np.bincount(owners, values, minlength=len(self._names)).tolist()
                sums.append({f"{key}/{name}": total for name, total in zip(self._names, totals, strict=True)})
                sums.append({key: sum(totals)})
            sums.append({"padded_seconds": float(contents.seconds.max(initial=0)) * len(contents.rows)})
        sums.append({"wall_seconds": time.monotonic() - self._clock})
        for part in sums:
            self._own.update(part)
        self.restart_clock()

    def gather(self) -> RunningSums:
        """Every rank calls this."""
        ranks = gather_object([(self._own, self._zeroed)])
        self._own, self._zeroed = Counter(), []
        for rank, (sums, zeroed) in enumerate(ranks):
            for key, value in sums.items():
                if rank == 0 or key not in ("steps", "skipped_steps", "wall_seconds"):
                    for totals in (self._tally.run, self._tally.since_log):
                        totals[key] = totals.get(key, 0) + value
            if zeroed:
                logger.warning(
                    "ctc_zero_infinity zeroed %s: too few frames for the text; check the times",
                    ", ".join(zeroed),
                )
        return self._tally

    def log_figures(self) -> dict[str, float]:
        """Of the steps since the last call. Shares and counts are of the run so far."""
        tally = self.gather()
        recent, tally.since_log = tally.since_log, {}
        figures = self._figures(recent)
        before = tally.blank_steps
        tally.blank_steps = before + int(recent["steps"]) if figures["empty"] > 0.9 else 0
        if tally.blank_steps // BLANK_STEPS_PER_WARNING > before // BLANK_STEPS_PER_WARNING:
            logger.warning("The output has been empty for %d steps. %s", tally.blank_steps, BLANKS_ADVICE)
        return figures

    def run_figures(self) -> dict[str, float]:
        run = self.gather().run
        return self._figures(run) | {"audio_hours": run["seconds"] / 3600, "steps": int(run["steps"])}

    def _figures(self, sums: dict[str, float]) -> dict[str, float]:
        run, unit = self._tally.run, self._schedule.mix_by

        def ratio(numerator: str, denominator: str) -> float:
            return sums.get(numerator, 0) / sums[denominator] if sums.get(denominator) else math.nan

        figures = {
            "loss": ratio("loss", "labels"),
            "audio_seconds_per_second": ratio("seconds", "wall_seconds"),
            "padding": max(1 - ratio("seconds", "padded_seconds"), 0),
            "empty": ratio("empty", "clips"),
            "skipped_steps": int(run["skipped_steps"]),
            "zeroed_clips": int(run.get("zeroed_clips", 0)),
        }
        for name in self._names:
            label = terminal.printable(name)
            figures[f"share_{label}"] = run[f"{unit}/{name}"] / run[unit]
            if sums.get(f"labels/{name}"):
                figures[f"loss_{label}"] = ratio(f"loss/{name}", f"labels/{name}")
        return figures
