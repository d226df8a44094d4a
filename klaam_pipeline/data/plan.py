"""Making a recipe's schedule of batches, and summarising what it will train on."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from klaam_pipeline import terminal
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.data.balance import corpus_shares
from klaam_pipeline.data.characters import UnusualCharacter, describe_unusual
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.streaming.windows import Screening, block_corpora
from klaam_pipeline.data.targets import target_kind
from klaam_pipeline.errors import InputError
from klaam_pipeline.prepare.groups import GroupSizes, describe_groups, measure_groups, sum_groups
from klaam_pipeline.prepare.schema import SCHEMA
from klaam_pipeline.sampling.bucketing import Lengths, require_room
from klaam_pipeline.sampling.label_mixing import Labels
from klaam_pipeline.sampling.schedule import Batching, Schedule
from klaam_pipeline.sampling.streamed import StreamedSchedule

MAX_WORLD_SIZE = 16_384
MAX_WALKED_BATCHES = 500_000  # about ten seconds
MAX_WALKED_STREAMED_BATCHES = 50_000

AnySchedule = Schedule | StreamedSchedule


@dataclass(frozen=True, kw_only=True)
class CorpusPlan:
    """How much of a run one corpus takes up."""

    name: str
    clips: int
    hours: float
    planned_share: float  # of what mix_by counts
    clip_share: float
    audio_share: float
    repeats: float  # times that the run goes through the corpus
    teachers: list[str]  # the models that labelled some of its clips
    is_streamed: bool
    sampled_clips: int | None  # those that its figures are estimated from, if its lengths are not listed


@dataclass(frozen=True, kw_only=True)
class Method:
    """How a recogniser will be trained."""

    model: str
    has_own_tokens: bool  # if so, the characters of the text add nothing to the model
    stages: list[str]
    step_seconds: float  # of padded audio, over all ranks
    dev: str
    machine: str
    expected_seconds: float
    defaults: dict[str, Any]  # the keys that the user left out, and what was chosen for them

    def __str__(self) -> str:
        lines = [f"Model    {self.model}"]
        lines += [f"Stage {number}  {stage}" for number, stage in enumerate(self.stages, start=1)]
        lines += [
            f"Step     {self.step_seconds:g} s of audio",
            f"Dev      {self.dev}",
            f"Time     expect roughly {terminal.duration(self.expected_seconds)} on {self.machine}",
        ]
        return terminal.printable("\n".join(lines))


@dataclass(frozen=True)
class Plan:
    """What a run will train on. `plan` prints it, and a run stores it."""

    corpora: list[CorpusPlan]
    task: str
    groups: dict[str, GroupSizes]  # of the clips to train on, by column
    mix_by: str
    world_size: int
    batch_seconds: float
    steps: int
    epochs: float
    hours: float  # of audio trained on, repeats included
    clips_per_batch: float
    padding: float  # the share of all batches' samples
    share_drift: float  # the furthest that a corpus is from its share in a quarter of the run
    normalization: str
    unusual_characters: list[UnusualCharacter]
    single_label_share: float  # of a classifier's batches, those that hold only one class
    is_estimate: bool  # whether the figures are scaled up from the start of a very long run
    method: Method | None = None  # a classifier has none

    def __str__(self) -> str:
        rows = [
            (
                corpus.name,
                f"{corpus.clips:,}",
                f"{corpus.hours:,.2f}",
                f"{corpus.clip_share:.1%}",
                f"{corpus.audio_share:.1%}",
                f"{corpus.repeats:.2f}",
            )
            for corpus in self.corpora
        ]
        lines = [
            terminal.table(["corpus", "clips", "hours", "share of clips", "share of audio", "repeats"], rows),
            *(f"\n{table}\n" for table in describe_groups(self.groups)),
            f"{self.steps:,} steps on {self.world_size} device(s): {self.epochs:.2f} epochs, "
            f"{terminal.duration(self.hours * 3600)} of audio",
            f"{self.clips_per_batch:.1f} clips a batch of {self.batch_seconds:g} s, "
            f"{self.padding:.1%} padding",
        ]
        if len(self.corpora) > 1:
            lines.append(
                f"In every quarter of the run the shares hold within {100 * self.share_drift:.1f} points"
            )
        for corpus in self.corpora:
            if corpus.sampled_clips:
                basis = f"its figures are estimated from {corpus.sampled_clips:,} clips"
                lines.append(terminal.printable(f"{corpus.name} lists no lengths, so {basis}"))
            if corpus.is_streamed:
                later = "its audio is checked against dev as it loads, and may then give fewer clips"
                lines.append(terminal.printable(f"{corpus.name} is streamed, so {later}"))
            if corpus.teachers:
                lines.append(
                    terminal.printable(f"{corpus.name} is model-labelled, by {', '.join(corpus.teachers)}")
                )
        if self.single_label_share:
            lines.append(
                f"{self.single_label_share:.1%} of the batches hold only one class; raise batch_seconds, or "
                "balance the classes with balance_by"
            )
        if self.is_estimate:
            is_streamed = any(corpus.is_streamed for corpus in self.corpora)
            walked = MAX_WALKED_STREAMED_BATCHES if is_streamed else MAX_WALKED_BATCHES
            lines.append(f"These figures are estimated from the first {walked:,} batches")
        if self.unusual_characters:
            lines.append(describe_unusual(self.unusual_characters, self.normalization))
        if self.method:
            lines += ["", str(self.method)]
        return "\n".join(lines)


def require_world_size(world_size: int) -> None:
    if not 1 <= world_size <= MAX_WORLD_SIZE:
        raise InputError(f"world_size is {world_size}; give 1 to {MAX_WORLD_SIZE:,}")


def make_schedule(
    recipe: Recipe,
    corpora: Sequence[ClipSet],
    world_size: int,
    batch_seconds: float,
    screening: Screening | None = None,
) -> AnySchedule:
    """Return the schedule of every batch of a run."""
    require_world_size(world_size)
    arguments = recipe.training_arguments
    screening = screening or Screening()
    batching = Batching(
        batch_seconds,
        seed=recipe.data_seed,
        step_batches=world_size * arguments["gradient_accumulation_steps"],
        group_by_length=recipe.group_by_length,
        max_clips=arguments.get("per_device_train_batch_size"),
        # A window has one length at any speed, so its speed is drawn as it is laid out.
        speeds=(1.0,) if screening.decoder_window else recipe.speed_perturbation or (1.0,),
    )
    are_classes = target_kind(recipe).are_classes
    labels = _label_numbers(corpora, screening.outputs) if are_classes else None
    settings = {
        "mix_by": recipe.mix_by,
        "epochs": arguments["num_train_epochs"],
        "max_steps": arguments["max_steps"] if arguments["max_steps"] > 0 else None,
    }
    shares = corpus_shares([corpus.unjoined for corpus in corpora], recipe)
    if any(corpus.is_streamed for corpus in corpora):
        require_room(batch_seconds, longest_seconds(corpora, recipe))
        blocked, stand_ins = block_corpora(corpora, labels, recipe, screening)
        return StreamedSchedule(
            blocked, shares, batching, stand_ins=stand_ins, mixes_classes=are_classes, **settings
        )
    max_speeds = np.concatenate(
        [np.broadcast_to(corpus.max_speeds, corpus.seconds.shape) for corpus in corpora]
    )
    lengths = [corpus.padded_seconds for corpus in corpora]
    amounts = None
    if any(corpus.joins for corpus in corpora):
        seconds = np.concatenate([corpus.played_seconds for corpus in corpora])
        amounts = _clip_counts(corpora) if recipe.mix_by == "clips" else seconds
    return Schedule(lengths, shares, batching, fastest=max_speeds, labels=labels, amounts=amounts, **settings)


def longest_seconds(corpora: Sequence[ClipSet], recipe: Recipe) -> float:
    """Return the length of the longest clip in a batch, or the bound where not all have been measured."""
    longest = 0.0
    for corpus in corpora:
        longest = max(longest, float(corpus.padded_seconds.max()))
        if corpus.scale > 1:
            bound = corpus.bounds.overridden(recipe.min_seconds, recipe.max_seconds).max_seconds
            longest = max(longest, min(bound, corpus.crop_seconds or bound))
    return longest


def summarize(
    schedule: AnySchedule, corpora: Sequence[ClipSet], world_size: int, recipe: Recipe, method: Method | None
) -> Plan:
    """Return the plan of a schedule, by walking the same batches that training will draw."""
    clips = np.zeros((4, len(corpora)))  # (quarter of the run, corpus)
    seconds = np.zeros_like(clips)
    padded_seconds = 0.0
    batches = 0
    single_label_batches = 0
    is_streamed = any(corpus.is_streamed for corpus in corpora)
    walked = min(len(schedule), MAX_WALKED_STREAMED_BATCHES if is_streamed else MAX_WALKED_BATCHES)
    scale = len(schedule) / walked
    played_seconds = np.concatenate([corpus.played_seconds for corpus in corpora])
    row_seconds = np.concatenate([corpus.padded_seconds for corpus in corpora])
    clip_counts = _clip_counts(corpora)
    ends = np.cumsum([len(corpus.seconds) for corpus in corpora])
    kind = target_kind(recipe)
    labels = _label_numbers(corpora) if kind.are_classes else None
    for batch in islice(schedule.preview(), walked):
        quarter = 4 * batch.number // walked
        corpus_numbers = ends.searchsorted(batch.rows, "right")
        lengths = played_seconds[batch.rows] / batch.speeds
        clips[quarter] += np.bincount(corpus_numbers, clip_counts[batch.rows], minlength=len(corpora))
        seconds[quarter] += np.bincount(corpus_numbers, lengths, minlength=len(corpora))
        if len(lengths):
            padded_seconds += (row_seconds[batch.rows] / batch.speeds).max() * len(lengths)
            batches += 1
            if labels is not None and np.ptp(labels[batch.rows]) == 0:
                single_label_batches += 1
    amounts = seconds if schedule.mix_by == "seconds" else clips
    amounts = amounts[clips.any(axis=1)]  # a very short run has empty quarters
    shares = schedule.shares or amounts.sum(axis=0) / amounts.sum()
    shares_by_quarter = amounts / amounts.sum(axis=1, keepdims=True)
    has_vocabulary = not (method and method.has_own_tokens)
    corpora = [corpus.unjoined for corpus in corpora]
    return Plan(
        corpora=[
            CorpusPlan(
                name=corpus.name,
                clips=round(len(corpus.seconds) * corpus.scale),
                hours=float(corpus.seconds.sum() * corpus.scale / 3600),
                planned_share=float(shares[number]),
                clip_share=float(clips[:, number].sum() / clips.sum()),
                audio_share=float(seconds[:, number].sum() / seconds.sum()),
                repeats=float(scale * clips[:, number].sum() / len(corpus.seconds) / corpus.scale),
                teachers=sorted(corpus.teachers),
                is_streamed=corpus.is_streamed,
                sampled_clips=len(corpus.seconds) if corpus.scale != 1 else None,
            )
            for number, corpus in enumerate(corpora)
        ],
        task=recipe.task,
        groups=_measure_groups(corpora, recipe),
        mix_by=schedule.mix_by,
        world_size=world_size,
        batch_seconds=schedule.batching.batch_seconds,
        steps=schedule.steps,
        epochs=schedule.steps / schedule.steps_per_epoch,
        hours=float(scale * seconds.sum() / 3600),
        clips_per_batch=float(clips.sum() / batches),
        padding=max(0.0, float(1 - seconds.sum() / padded_seconds)),
        share_drift=float(np.abs(shares_by_quarter - shares).max()),
        normalization=recipe.normalization,
        unusual_characters=kind.unusual_characters(corpora) if has_vocabulary else [],
        single_label_share=single_label_batches / batches,
        is_estimate=scale > 1,
        method=method,
    )


def _clip_counts(corpora: Sequence[ClipSet]) -> Lengths:
    return np.concatenate([corpus.clip_counts for corpus in corpora], dtype=np.float64)


def _label_numbers(corpora: Sequence[ClipSet], first_labels: Sequence[str] = ()) -> Labels:
    """Number the classes as they appear, after `first_labels`."""
    numbers = {label: number for number, label in enumerate(first_labels)}
    labels = chain.from_iterable(corpus.targets for corpus in corpora)
    return np.fromiter((numbers.setdefault(label, len(numbers)) for label in labels), np.int32)


def _measure_groups(corpora: Sequence[ClipSet], recipe: Recipe) -> dict[str, GroupSizes]:
    """Return the hours by each column of group_by, or else by those that hold categories."""
    wanted = [name for name in recipe.group_by or () if name != "length"]
    measured = []
    for corpus in corpora:
        names = [name for name in corpus.all_columns.column_names if name not in SCHEMA.names]
        columns = {name: corpus.array(name) for name in ["seconds", *names]}
        for name in wanted:
            if name not in columns:
                columns[name] = pa.array(corpus.group_names(name))
        measured.append(measure_groups(pa.table(columns), wanted))
    return sum_groups(measured)
