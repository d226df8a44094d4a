"""A training run from top to bottom: load the model and the data, train, save and evaluate."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers import IntervalStrategy, TrainerCallback, TrainingArguments, set_seed

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.config.stages import Stages
from klaam_pipeline.corpora import hub_errors
from klaam_pipeline.data import corpus_loader
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.filters import select_trainable
from klaam_pipeline.data.joining import join_clips
from klaam_pipeline.data.load import load_data
from klaam_pipeline.data.overlap import record_trained
from klaam_pipeline.data.packing import in_padded_windows
from klaam_pipeline.data.plan import longest_seconds, make_schedule, summarize
from klaam_pipeline.data.run_size import RunSize
from klaam_pipeline.data.streaming.windows import Screening, require_cache_space
from klaam_pipeline.data.targets import warn_of_unread_targets
from klaam_pipeline.data.window_layout import WindowLayout
from klaam_pipeline.errors import DivergenceError, InputError
from klaam_pipeline.hub.push import send
from klaam_pipeline.hub.repository import Repository
from klaam_pipeline.modeling.families import parts_of
from klaam_pipeline.modeling.lora import lora_base, merge_lora
from klaam_pipeline.modeling.model_facts import describe_model
from klaam_pipeline.scoring.summary import describe_change, is_worse, untouched_scores
from klaam_pipeline.storage.cache import cache_folder
from klaam_pipeline.training import run_folder
from klaam_pipeline.training.arguments import (
    apply_schedule,
    machine_of,
    make_arguments,
    update_arguments,
    with_remaining_defaults,
    with_starting_defaults,
)
from klaam_pipeline.training.checkpoints.resume import (
    earlier_settings,
    find_resume_point,
    kept_vocabulary,
    require_run_folder,
)
from klaam_pipeline.training.checkpoints.run_record import RunRecord, collect_settings
from klaam_pipeline.training.loader.augmentation import Augmentation, check_gain
from klaam_pipeline.training.loader.batches import Batches
from klaam_pipeline.training.loader.layer_cache import CachedFrames, LayerCache
from klaam_pipeline.training.model_setup import place_model, prepare_model, training_dtype
from klaam_pipeline.training.progress import hide_weight_bars
from klaam_pipeline.training.rejected_clips import RejectedClips
from klaam_pipeline.training.result import TrainingRun
from klaam_pipeline.training.runtime.batch_size_finder import fit_to_memory
from klaam_pipeline.training.runtime.stopping import Interrupted
from klaam_pipeline.training.tasks import load_task
from klaam_pipeline.training.tasks.task import Task
from klaam_pipeline.training.trainer import SpeechTrainer
from klaam_pipeline.training.validation import Validator

logger = logging.getLogger(__name__)

_MOSTLY_EMPTY = 0.5  # of the transcripts


def run(recipe: Recipe, callbacks: Sequence[TrainerCallback] = ()) -> TrainingRun:
    """Train, save and evaluate a model, or resume the run that output_dir holds."""
    recipe = with_starting_defaults(recipe)
    args = make_arguments(recipe)
    folder = Path(args.output_dir)
    is_first_rank = args.process_index == 0
    require_run_folder(folder, recipe)
    # A missing token shows now, and not after days of training.
    repository = _hub_repository(recipe, folder) if is_first_rank else None
    lock = run_folder.locked(folder) if is_first_rank else nullcontext()
    with lock, hide_weight_bars():
        trainer = build_trainer(recipe, args, callbacks)
        if trainer is None:
            logger.info("%s: holds this run, which has finished; --overwrite_output_dir repeats it", folder)
            metrics = run_folder.read_results(folder, args)
            step = metrics.get("train_steps", 0)
            result = TrainingRun(output_dir=folder, metrics=metrics, finished=True, step=step)
        else:
            recipe = trainer.recipe
            result = _run_until_stopped(trainer, folder)
    if result.finished and recipe.training_arguments["do_train"]:
        _require_transcripts(result, recipe)
        if is_first_rank and (change := describe_change(result.metrics)):
            logger.log(logging.WARNING if is_worse(result.metrics) else logging.INFO, "%s", change)
    if repository and result.finished:
        logger.info("%s", send(folder, repository))
    return result


def build_trainer(
    recipe: Recipe, args: TrainingArguments, callbacks: Sequence[TrainerCallback] = ()
) -> SpeechTrainer | None:
    """Return a trainer that is ready for its next step, or None if output_dir holds this run, finished."""
    folder = Path(args.output_dir)
    commits = gather_object([corpus_loader.find_commits(recipe)])[0]  # the Hub may change between two ranks
    recipe = corpus_loader.pin(recipe, commits)
    set_seed(args.seed)
    task = load_task(recipe)
    model = task.model
    featurizer = task.featurizer
    place_model(model, featurizer, args, recipe)
    check_gain(recipe, featurizer)

    train, evaluation = load_data(recipe)
    _require_scorable(evaluation, recipe, args)
    augmentation = Augmentation.of(recipe)
    train, left_out = select_trainable(train, recipe, featurizer.count_frames, task.window)
    evaluation = in_padded_windows(evaluation, task.window)
    earlier = earlier_settings(folder, recipe)
    size = _measure_run(recipe, args, task, train, evaluation)
    if size:
        recipe = with_remaining_defaults(recipe, size, earlier)
        update_arguments(args, recipe)
    examples = join_clips(train, recipe, featurizer.count_frames, task.window)
    stages = Stages.of(recipe, len(parts_of(model).layers))
    vocabulary = task.fit_head(train, evaluation, kept_vocabulary(earlier))
    warn_of_unread_targets(train, recipe, vocabulary)
    prepare_model(model, args, recipe)
    model.config.klaam_pipeline["longest_clip_seconds"] = longest_seconds(examples, recipe)

    chooses_batch = earlier is None and "batch_seconds" in recipe.defaults
    if chooses_batch:
        recipe = fit_to_memory(recipe, args, task, examples, evaluation, can_change=True)
        update_arguments(args, recipe)
    settings = collect_settings(
        recipe,
        args,
        train=train,
        evaluation=evaluation,
        vocabulary=vocabulary,
        augmentation=augmentation,
        commits=commits,
        lora_base=lora_base(model),
    )
    start = find_resume_point(folder, recipe, settings)
    if start.finished:
        return None
    if start.record:
        logger.info("Going on from %s", start.checkpoint)
        recipe = replace(recipe, batch_seconds=start.record.batch_seconds)
    if not chooses_batch:
        recipe = fit_to_memory(recipe, args, task, examples, evaluation, can_change=False)
    batch_seconds = float(recipe.batch_seconds)
    if start.record:
        record = replace(start.record, settings=settings)
    else:
        record = RunRecord(settings=settings, batch_seconds=batch_seconds)

    require_cache_space(train, recipe)
    screening = Screening(
        count_frames=featurizer.count_frames, outputs=vocabulary, decoder_window=task.window
    )
    schedule = make_schedule(recipe, examples, args.world_size, batch_seconds, screening)
    apply_schedule(args, recipe, schedule, parts_of(model).config.layerdrop, start)
    if args.should_save:
        method = size.describe(recipe, schedule.steps) if size else None
        plan = summarize(schedule, examples, args.world_size, recipe, method)
        logger.info("\n%s\n", plan)
    depths = stages.cached_depths(max(record.step - 1, 0), schedule.steps)
    train_cache, eval_cache = _cache_layers(recipe, args, task, depths, examples, evaluation)
    if args.should_save:
        run_folder.remove_stale_files(folder, start)
        run_folder.write_start_files(folder, recipe, record, plan, left_out)
        trained = train if args.do_train else []
        record_trained(folder, trained, recipe.model_name_or_path, cache_folder(recipe.cache_dir))
        run_folder.keep_cached_corpora(folder, [*train, *evaluation])
    validator = None
    if evaluation:
        max_clips = recipe.training_arguments.get("per_device_eval_batch_size")
        validator = Validator(evaluation, task, batch_seconds, max_clips, eval_cache)
    cached_layers = partial(stages.cached_in_batch, schedule.batching.step_batches)
    layout = WindowLayout.of(recipe, task.window) if task.window and recipe.streams_any else None
    batches = Batches(
        examples, task.collate, augmentation, args.seed, train_cache, recipe, cached_layers, layout
    )
    return SpeechTrainer(
        task=task,
        args=args,
        recipe=recipe,
        corpora=train,
        schedule=schedule,
        stages=stages,
        timing=size.timing(recipe) if size else None,
        batches=batches,
        validator=validator,
        record=record,
        rejected=RejectedClips.of(train, args, screening.left_out, is_resumed=bool(start.record)),
        callbacks=callbacks,
    )


def _measure_run(
    recipe: Recipe,
    args: TrainingArguments,
    task: Task,
    train: Sequence[ClipSet],
    evaluation: Sequence[ClipSet],
) -> RunSize | None:
    """Return what a recogniser's defaults follow from. A classifier's do not depend on its clips."""
    if not recipe.task_keys.follows_table:
        return None
    return RunSize(
        model=describe_model(recipe.model_name_or_path, recipe.checkpoint_script),
        machine=machine_of(args),
        train=train,
        evaluation=evaluation,
        count_frames=task.featurizer.count_frames,
        window=task.window,
    )


def _run_until_stopped(trainer: SpeechTrainer, folder: Path) -> TrainingRun:
    """Run to the end, or until SIGTERM or Ctrl-C."""
    try:
        with trainer.stop_request.listening(), hub_errors.riding_out_outages():
            _train_and_score(trainer, folder)
    except Interrupted:
        logger.info("Stopped after step %d; the same command resumes the run", trainer.state.global_step)
        finished = False
    else:
        finished = True
    metrics = run_folder.read_results(folder, trainer.args) if finished else {}
    trainer.accelerator.end_training()
    return TrainingRun(
        output_dir=folder,
        metrics=metrics,
        finished=finished,
        step=trainer.state.global_step,
        first_validation=trainer.first_validation,
        latest_validation=trainer.latest_validation,
    )


def _train_and_score(trainer: SpeechTrainer, folder: Path) -> None:
    args = trainer.args
    results: dict[str, Any] = {"forward_path": trainer.model.forward_path}
    if args.do_train:
        results |= trainer.fit()
        if not all(parameter.isfinite().all() for parameter in trainer.model.parameters()):
            raise DivergenceError(
                f"{folder}: training diverged, and the weights are not finite; lower learning_rate"
            )
        if args.load_best_model_at_end and trainer.state.best_global_step:
            results["best_step"] = trainer.state.best_global_step
        results |= trainer.apply_averaging()
        if trainer.recipe.lora_rank:
            merge_lora(trainer.task.model)
        run_folder.save_model(folder, trainer)
    if args.do_eval:
        results |= trainer.final_metrics()
        if args.do_train:
            results |= untouched_scores(trainer.state.log_history)
    if args.should_save:
        if args.do_train:
            scored = trainer.latest_validation if args.do_eval else None
            results |= trainer.task.complete_model(folder, trainer.corpora, scored)
        run_folder.write_results(folder, trainer, results)
    outcome = "Finished" if trainer.validator else "Finished, unscored since there is no dev split"
    logger.info("%s; the model and its report.html are in %s", outcome, folder)


def _require_transcripts(result: TrainingRun, recipe: Recipe) -> None:
    """Say so if the model writes nothing. That is a failure only if the run's length was a default."""
    empty = result.metrics.get("eval_empty", result.metrics.get("train_last_empty", 0))
    if empty <= _MOSTLY_EMPTY:
        return
    message = (
        f"{result.output_dir}: is saved, but after {result.step:,} steps {empty:.0%} of its transcripts are "
        "empty; train longer, with a larger --max_steps and --resume_from_checkpoint last"
    )
    if recipe.defaults.get("max_steps", -1) > 0 and not recipe.given & {"max_steps", "num_train_epochs"}:
        raise InputError(message)
    logger.warning("%s", message)


def _cache_layers(
    recipe: Recipe,
    args: TrainingArguments,
    task: Task,
    depths: Sequence[int],
    train: Sequence[ClipSet],
    evaluation: Sequence[ClipSet],
) -> Sequence[CachedFrames | None]:
    """Return the cached frames for training, and for the evaluations before the last."""
    if not (depths and args.do_train):
        return None, None
    root = cache_folder(recipe.cache_dir)
    cache = LayerCache(root, task.model, task.featurizer, depths, training_dtype(args))
    if args.eval_strategy != "no" or recipe.average_checkpoints:
        return cache.fill([train, evaluation])
    (train_cache,) = cache.fill([train])
    return train_cache, None


def _hub_repository(recipe: Recipe, folder: Path) -> Repository | None:
    """Return the repository that push_to_hub asks for, if it is set."""
    arguments = recipe.training_arguments
    if not arguments.get("push_to_hub"):
        return None
    repo_id = arguments.get("hub_model_id") or folder.resolve().name
    is_public = arguments["hub_private_repo"] is False
    return Repository(
        repo_id,
        "model",
        public=is_public,
        revision=arguments.get("hub_revision"),
        token=arguments.get("hub_token"),
    )


def _require_scorable(evaluation: Sequence[ClipSet], recipe: Recipe, args: TrainingArguments) -> None:
    """Refuse to evaluate without dev clips. A run that was to find its own goes on unscored instead."""
    if evaluation or (args.eval_strategy == "no" and not args.eval_on_start):
        return
    if not recipe.finds_dev:
        raise InputError(
            "evaluation is asked for, but there is no dev split; list a corpus under eval in a recipe"
        )
    logger.warning("Evaluation is asked for, but there are no dev clips, so the run is unscored")
    args.eval_strategy = IntervalStrategy.NO
    args.eval_on_start = False
    args.load_best_model_at_end = False
