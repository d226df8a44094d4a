"""Applying the defaults that depend on a run's clips, and saying what was chosen."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from klaam_pipeline import terminal
from klaam_pipeline.config import defaults
from klaam_pipeline.config.data_settings import DEFAULT_BATCH_SECONDS
from klaam_pipeline.config.defaults import Machine, ModelFacts
from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.config.stages import Stages, Timing
from klaam_pipeline.data import corpus_loader
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.filters import select_trainable
from klaam_pipeline.data.joining import join_clips
from klaam_pipeline.data.load import load_data
from klaam_pipeline.data.packing import in_padded_windows
from klaam_pipeline.data.plan import (
    AnySchedule,
    Method,
    Plan,
    longest_seconds,
    make_schedule,
    require_world_size,
    summarize,
)
from klaam_pipeline.data.streaming.windows import Screening
from klaam_pipeline.data.targets import FrameCounter
from klaam_pipeline.frames import DecoderWindow
from klaam_pipeline.modeling.model_facts import assume_model, assume_window, frame_counter
from klaam_pipeline.storage import disk_space
from klaam_pipeline.storage.cache import cache_folder

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RunSize:
    """What a recogniser's defaults and its expected time follow from."""

    model: ModelFacts
    machine: Machine
    train: Sequence[ClipSet]
    evaluation: Sequence[ClipSet]
    count_frames: FrameCounter
    window: DecoderWindow | None

    def with_defaults(self, recipe: Recipe) -> Recipe:
        """Return the recipe with its length, its stages, its evaluations and its layer cache."""
        model, machine = self.model, self.machine
        hours = _seconds(self.train) / 3600
        longest = longest_seconds(self.train, recipe)
        recipe = defaults.with_length_defaults(recipe, model, machine, hours=hours, longest_clip=longest)
        steps = self._count_steps(recipe)
        has_dev = bool(self.evaluation)
        recipe = defaults.with_stage_defaults(
            recipe, model, machine, hours=hours, steps=steps, has_dev=has_dev
        )
        cached_seconds = _seconds([*self.train, *self.evaluation])
        cache_bytes = self._stages(recipe).cache_bytes(cached_seconds, model.width, steps)
        free_bytes = disk_space.free_bytes(cache_folder(recipe.cache_dir))
        passes = steps * self._step_seconds(recipe) / _seconds(self.train)
        return defaults.with_cache_default(
            recipe, model, machine, hours=hours, passes=passes, disk_share=cache_bytes / max(free_bytes, 1)
        )

    def plan(self, recipe: Recipe) -> tuple[list[ClipSet], AnySchedule]:
        """Return the examples that the run would train on, and their schedule."""
        examples = join_clips(self.train, recipe, self.count_frames, self.window)
        screening = Screening(decoder_window=self.window)
        batch_seconds = assumed_batch_seconds(recipe)
        return examples, make_schedule(recipe, examples, self.machine.world_size, batch_seconds, screening)

    def timing(self, recipe: Recipe) -> Timing:
        return Timing(recipe, self.model, self.machine, self._step_seconds(recipe))

    def describe(self, recipe: Recipe, steps: int) -> Method:
        """Return how a run of so many steps will train, for its plan."""
        arguments = recipe.training_arguments
        eval_steps = arguments.get("eval_steps") or 0
        evaluations = int(steps / eval_steps) if eval_steps >= 1 else 0
        if self.window:
            evaluations += bool(arguments.get("eval_on_start"))
        padded_dev = in_padded_windows(self.evaluation, self.window)
        dev_seconds = sum(float(corpus.padded_seconds.sum()) for corpus in padded_dev)
        stages = self._stages(recipe)
        kept = f", its lowest {stages.layers} layers" if stages.layers < self.model.layers else ""
        is_adapter_new = recipe.add_adapter and not self.model.has_adapter
        return Method(
            model=f"{recipe.model_name_or_path}{kept}{', and a new adapter' if is_adapter_new else ''}",
            has_own_tokens=self.model.is_whisper,
            stages=_describe_stages(recipe, stages, steps, has_decoder=bool(self.window)),
            step_seconds=self._step_seconds(recipe),
            dev=_describe_dev(self.evaluation, recipe),
            machine=str(self.machine),
            expected_seconds=self.timing(recipe).of_run(
                steps, evaluations, _seconds(self.train), dev_seconds
            ),
            defaults={key: value for key, value in recipe.defaults.items() if key not in recipe.given},
        )

    def _stages(self, recipe: Recipe) -> Stages:
        return Stages.of(recipe, defaults.count_layers(recipe, self.model))

    def _step_seconds(self, recipe: Recipe) -> float:
        batches = self.machine.world_size * recipe.training_arguments["gradient_accumulation_steps"]
        return assumed_batch_seconds(recipe) * batches

    def _count_steps(self, recipe: Recipe) -> int:
        if recipe.training_arguments["max_steps"] > 0:
            return recipe.training_arguments["max_steps"]
        _, schedule = self.plan(recipe)
        return schedule.steps


def assumed_batch_seconds(recipe: Recipe) -> float:
    """Return batch_seconds, or a stand-in while auto has not been measured."""
    return DEFAULT_BATCH_SECONDS if recipe.batch_seconds == "auto" else recipe.batch_seconds


def _seconds(corpora: Sequence[ClipSet]) -> float:
    return sum(float(corpus.seconds.sum()) * corpus.scale for corpus in corpora)


def _describe_stages(recipe: Recipe, stages: Stages, steps: int, *, has_decoder: bool) -> list[str]:
    rate = recipe.training_arguments["learning_rate"]
    encoder_rate = rate if recipe.encoder_learning_rate is None else recipe.encoder_learning_rate
    head = "the adapter and the head" if recipe.add_adapter else "the head"
    adapter_steps = min(stages.adapter_steps, steps)
    described = []
    for first_step, count in [(0, adapter_steps), (adapter_steps, steps - adapter_steps)]:
        if not count:
            continue
        trained = stages.layers - stages.frozen_at(first_step)
        layers = f"the top {trained} layers" if stages.frozen_layers else f"all {trained} layers"
        method = f", with LoRA of rank {recipe.lora_rank}," if recipe.lora_rank else ""
        if has_decoder:
            encoder = f" and {layers} of the encoder" if trained else ""
            work = f"fine-tune the decoder{encoder}{method} at {rate:g}"
        elif trained:
            work = f"fine-tune {layers}{method} at {encoder_rate:g}"
        else:
            work = f"train {head} at {rate:g}"
        source = ", on cached layers" if stages.cached_at(first_step) else ""
        described.append(f"{count:,} steps {work}{source}")
    return described


def _describe_dev(evaluation: Sequence[ClipSet], recipe: Recipe) -> str:
    arguments = recipe.training_arguments
    if not evaluation:
        return "none, so the run is unscored"
    eval_steps = arguments.get("eval_steps") or 0
    is_periodic = arguments.get("eval_strategy") == "steps" and eval_steps >= 1
    names = ", ".join(corpus.name for corpus in evaluation)
    when = f", scored every {eval_steps:,.0f} steps" if is_periodic else ""
    return f"{terminal.duration(_seconds(evaluation))} of {names}{when}"


def plan_run(recipe: Recipe, world_size: int) -> Plan:
    """Return what a recipe would train on, without loading its model."""
    require_world_size(world_size)
    machine = Machine.guess(use_cpu=bool(recipe.training_arguments.get("use_cpu")), world_size=world_size)
    recipe = defaults.with_task_defaults(corpus_loader.pin(recipe, corpus_loader.find_commits(recipe)))
    if recipe.batch_seconds == "auto":
        logger.info("Only train can find batch_seconds; this plan assumes %g", assumed_batch_seconds(recipe))
    follows_table = recipe.task_keys.follows_table
    model = ModelFacts()
    if follows_table:
        model = assume_model(recipe)
        recipe = defaults.with_model_defaults(recipe, model, machine)
    count_frames = frame_counter(recipe, model)
    window = assume_window(model)
    train, evaluation = load_data(recipe)
    train, _ = select_trainable(train, recipe, count_frames, window)
    size = RunSize(
        model=model,
        machine=machine,
        train=train,
        evaluation=evaluation,
        count_frames=count_frames,
        window=window,
    )
    if follows_table:
        recipe = size.with_defaults(recipe)
    examples, schedule = size.plan(recipe)
    method = size.describe(recipe, schedule.steps) if follows_table else None
    return summarize(schedule, examples, world_size, recipe, method)
