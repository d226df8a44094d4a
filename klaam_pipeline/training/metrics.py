"""Training loss, throughput, padding and each corpus's share, summed over steps and ranks."""

import logging
import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from numpy.typing import NDArray
from torch import Tensor
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from klaam_pipeline import terminal
from klaam_pipeline.data.plan import AnySchedule
from klaam_pipeline.training.loader.batches import Contents
from klaam_pipeline.training.validation_results import BLANKS_ADVICE

logger = logging.getLogger(__name__)

BLANK_STEPS_PER_WARNING = 500
_MOSTLY_BLANK_SHARE = 0.9  # of the clips since the last log
_SAME_ON_ALL_RANKS = ("steps", "skipped_steps", "wall_seconds")  # so only the first rank's count


@dataclass(frozen=True, kw_only=True)
class BatchOutcome:
    """What one training batch held, and what the model made of it."""

    contents: Contents
    losses: Tensor  # (clips,)
    failures: Tensor  # (clips,), as the task marks them


def copy_to_host(
    scalars: Sequence[Tensor], outcomes: Sequence[BatchOutcome]
) -> tuple[list[float], list[BatchOutcome]]:
    """Copy all that the host needs of a step in one transfer, since each transfer waits for the device."""
    parts = [scalar.reshape(1) for scalar in scalars]
    for outcome in outcomes:
        parts += [outcome.losses, outcome.failures]
    joined = torch.cat([part.float() for part in parts]).cpu()
    copies = iter(joined.split([len(part) for part in parts]))

    numbers = [float(next(copies)) for _ in scalars]
    host_outcomes = []
    for outcome in outcomes:
        losses = next(copies)
        failures = next(copies).bool()
        host_outcomes.append(BatchOutcome(contents=outcome.contents, losses=losses, failures=failures))
    return numbers, host_outcomes


@dataclass(kw_only=True)
class RunningSums:
    """Sums over all ranks by name, such as `clips/<corpus>`. A checkpoint stores them, tokens as `labels`."""

    run: dict[str, float] = field(default_factory=dict)
    since_log: dict[str, float] = field(default_factory=dict)
    blank_steps: int = 0  # steps in a row in which the model emitted mostly blanks


class TrainingMetrics(TrainerCallback):
    """Adds up each step on its rank, and combines the ranks only for a log or a checkpoint."""

    def __init__(
        self,
        schedule: AnySchedule,
        corpus_names: Sequence[str],
        sums: RunningSums,
        failure_metric: str,
    ) -> None:
        self._failure_metric = failure_metric
        self._schedule = schedule
        self._corpus_names = corpus_names
        self._sums = sums
        self._rank_sums: Counter[str] = Counter()  # since the ranks were last combined
        self._zeroed_ids: list[str] = []
        self._step_started = time.monotonic()

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self.restart_clock()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        state.epoch = state.global_step / self._schedule.steps_per_epoch  # Trainer's is a share of the run
        if state.global_step == state.max_steps:
            control.should_log = True

    def restart_clock(self) -> None:
        """Leave the time since the last step, such as that of evaluating or saving, out of the throughput."""
        self._step_started = time.monotonic()

    def count_step(self, outcomes: Sequence[BatchOutcome], skipped: bool) -> None:
        """Add a step's batches, which must be on the host."""
        for outcome in outcomes:
            self._count_batch(outcome, skipped)
        wall_seconds = time.monotonic() - self._step_started
        self._add({"steps": 1, "skipped_steps": int(skipped), "wall_seconds": wall_seconds})
        self.restart_clock()

    def gather(self) -> RunningSums:
        """Add every rank's recent steps to the running sums, and return those. Every rank calls this."""
        ranks = gather_object([(self._rank_sums, self._zeroed_ids)])
        self._rank_sums = Counter()
        self._zeroed_ids = []
        for rank, (rank_sums, zeroed_ids) in enumerate(ranks):
            for key, value in rank_sums.items():
                if rank == 0 or key not in _SAME_ON_ALL_RANKS:
                    self._sums.run[key] = self._sums.run.get(key, 0) + value
                    self._sums.since_log[key] = self._sums.since_log.get(key, 0) + value
            if zeroed_ids:
                logger.warning(
                    "ctc_zero_infinity zeroed %s: too few frames for the text; check the times",
                    ", ".join(zeroed_ids),
                )
        return self._sums

    def take_log_metrics(self) -> dict[str, float]:
        """Return the metrics of the steps since the last call. Shares and counts are of the run so far."""
        sums = self.gather()
        recent = sums.since_log
        sums.since_log = {}
        metrics = self._compute_metrics(recent)
        self._warn_of_blanks(metrics.get("empty", 0), int(recent["steps"]))
        return metrics

    def run_metrics(self) -> dict[str, float]:
        """Return the metrics of the whole run, including the steps before it was resumed."""
        run = self.gather().run
        return self._compute_metrics(run) | {"audio_hours": run["seconds"] / 3600, "steps": int(run["steps"])}

    def estimate_from_this_rank(self, world_size: int) -> dict[str, float]:
        """Return the recent loss and throughput without waiting for the other ranks."""
        return {
            "loss": _ratio(self._rank_sums, "loss", "labels"),
            "audio_seconds_per_second": _ratio(self._rank_sums, "seconds", "wall_seconds") * world_size,
        }

    def _count_batch(self, outcome: BatchOutcome, skipped: bool) -> None:
        contents = outcome.contents
        per_clip: dict[str, NDArray[Any]] = {
            "clips": contents.clips,
            "seconds": contents.seconds,
        }
        if not skipped:
            per_clip["loss"] = outcome.losses.numpy()
            per_clip["labels"] = contents.tokens
            per_clip[self._failure_metric] = outcome.failures.numpy() * contents.clips
            per_clip["zeroed_clips"] = contents.unalignable
            self._zeroed_ids += compress(contents.ids, contents.unalignable)
        for key, values in per_clip.items():
            totals = np.bincount(contents.corpora, values, minlength=len(self._corpus_names)).tolist()
            self._add(
                {f"{key}/{name}": total for name, total in zip(self._corpus_names, totals, strict=True)}
            )
            self._add({key: sum(totals)})
        self._add({"padded_seconds": contents.padded_seconds})

    def _add(self, amounts: dict[str, float]) -> None:
        self._rank_sums.update(amounts)

    def _compute_metrics(self, sums: dict[str, float]) -> dict[str, float]:
        run = self._sums.run
        metrics = {
            "loss": _ratio(sums, "loss", "labels"),
            "audio_seconds_per_second": _ratio(sums, "seconds", "wall_seconds"),
            "padding": max(1 - _ratio(sums, "seconds", "padded_seconds"), 0),
            self._failure_metric: _ratio(sums, self._failure_metric, "clips"),
            "skipped_steps": int(run["skipped_steps"]),
            "zeroed_clips": int(run.get("zeroed_clips", 0)),
        }
        unit = self._schedule.mix_by
        for name in self._corpus_names:
            label = terminal.printable(name)
            metrics[f"share_{label}"] = _ratio(run, f"{unit}/{name}", unit)
            if sums.get(f"labels/{name}"):
                metrics[f"loss_{label}"] = _ratio(sums, f"loss/{name}", f"labels/{name}")
        return metrics

    def _warn_of_blanks(self, empty_share: float, steps: int) -> None:
        before = self._sums.blank_steps
        now = before + steps if empty_share > _MOSTLY_BLANK_SHARE else 0
        self._sums.blank_steps = now
        if now // BLANK_STEPS_PER_WARNING > before // BLANK_STEPS_PER_WARNING:
            logger.warning("The output has been empty for %d steps. %s", now, BLANKS_ADVICE)


def _ratio(sums: Mapping[str, float], numerator: str, denominator: str) -> float:
    return sums.get(numerator, 0) / sums[denominator] if sums.get(denominator) else math.nan
