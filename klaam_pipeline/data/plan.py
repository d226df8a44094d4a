"""A recipe's schedule, and what it comes to."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from klaam_pipeline import terminal
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.errors import InputError
from klaam_pipeline.sampling import mixing
from klaam_pipeline.sampling.schedule import Batching, Schedule


@dataclass(frozen=True)
class CorpusPlan:
    name: str
    clips: int
    hours: float
    planned_share: float  # of what mix_by counts
    clip_share: float
    audio_share: float
    repeats: float  # times that the run goes through the corpus


@dataclass(frozen=True)
class Plan:
    corpora: list[CorpusPlan]
    mix_by: str
    world_size: int
    batch_seconds: float
    steps: int
    epochs: float
    hours: float  # of audio trained on, repeats included
    clips_per_batch: float
    padding: float
    share_drift: float  # the furthest that a corpus is from its share in a quarter of the run

    def __str__(self) -> str:
        rows = [
            (
                c.name,
                f"{c.clips:,}",
                f"{c.hours:,.2f}",
                f"{c.clip_share:.1%}",
                f"{c.audio_share:.1%}",
                f"{c.repeats:.2f}",
            )
            for c in self.corpora
        ]
        lines = [
            terminal.table(["corpus", "clips", "hours", "share of clips", "share of audio", "repeats"], rows),
            f"{self.steps:,} steps on {self.world_size} device(s): {self.epochs:.2f} epochs, "
            f"{terminal.duration(self.hours * 3600)} of audio",
            f"{self.clips_per_batch:.1f} clips a batch of {self.batch_seconds:g} s, "
            f"{self.padding:.1%} padding",
        ]
        if len(self.corpora) > 1:
            lines.append(
                f"In every quarter of the run the shares hold within {100 * self.share_drift:.1f} points"
            )
        return "\n".join(lines)


def make_schedule(
    recipe: Recipe, corpora: Sequence[ClipSet], world_size: int, batch_seconds: float
) -> Schedule:
    if world_size < 1:
        raise InputError(f"world_size is {world_size}; give 1 or more")
    arguments = recipe.training_arguments
    sizes = [float(mixing.amounts_of(corpus.seconds, recipe.mix_by).sum()) for corpus in corpora]
    probabilities = [corpus.probability for corpus in corpora if corpus.probability is not None]
    batching = Batching(
        batch_seconds,
        seed=arguments["seed"] if arguments.get("data_seed") is None else arguments["data_seed"],
        step_batches=world_size * arguments["gradient_accumulation_steps"],
        group_by_length=recipe.group_by_length,
        max_clips=arguments.get("per_device_train_batch_size"),
        speeds=recipe.speed_perturbation or (1.0,),
    )
    return Schedule(
        [corpus.seconds for corpus in corpora],
        mixing.resolve_shares(sizes, probabilities or None, recipe.temperature),
        batching,
        fastest=np.concatenate([np.broadcast_to(corpus.fastest, corpus.seconds.shape) for corpus in corpora]),
        mix_by=recipe.mix_by,
        epochs=arguments["num_train_epochs"],
        max_steps=arguments["max_steps"] if arguments["max_steps"] > 0 else None,
    )


def summarize(schedule: Schedule, corpora: Sequence[ClipSet], world_size: int) -> Plan:
    """Walk the very batches that training draws."""
    clips, seconds = np.zeros((2, 4, len(corpora)))  # (quarter, corpus)
    padded_seconds, batches = 0.0, 0
    for batch in schedule:
        quarter, owners = 4 * batch.number // len(schedule), schedule.corpus_of_row[batch.rows]
        lengths = schedule.lengths[batch.rows] / batch.speeds
        clips[quarter] += np.bincount(owners, minlength=len(corpora))
        seconds[quarter] += np.bincount(owners, lengths, minlength=len(corpora))
        padded_seconds += lengths.max(initial=0) * len(lengths)
        batches += bool(len(lengths))
    drawn = (seconds if schedule.mix_by == "seconds" else clips)[clips.any(axis=1)]
    shares = schedule.shares or drawn.sum(axis=0) / drawn.sum()
    return Plan(
        corpora=[
            CorpusPlan(
                name=corpus.name,
                clips=len(corpus.seconds),
                hours=float(corpus.seconds.sum() / 3600),
                planned_share=float(shares[number]),
                clip_share=float(clips[:, number].sum() / clips.sum()),
                audio_share=float(seconds[:, number].sum() / seconds.sum()),
                repeats=float(clips[:, number].sum() / len(corpus.seconds)),
            )
            for number, corpus in enumerate(corpora)
        ],
        mix_by=schedule.mix_by,
        world_size=world_size,
        batch_seconds=schedule.batching.batch_seconds,
        steps=schedule.steps,
        epochs=schedule.steps / schedule.steps_per_epoch,
        hours=float(seconds.sum() / 3600),
        clips_per_batch=float(clips.sum() / batches),
        padding=max(0.0, float(1 - seconds.sum() / padded_seconds)),
        share_drift=float(np.abs(drawn / drawn.sum(axis=1, keepdims=True) - shares).max()),
    )
