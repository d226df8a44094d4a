"""Seconds of speech that Whisper trains on per second, beside transformers' seq2seq recipe.

Both get the same corpora, the same windows in a batch, the same precision and the same trained weights. The
recipe's features are computed before its clock starts. Other flags go to our training, such as a recipe.
"""

import argparse
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from peft import LoraConfig, inject_adapter_in_model
from transformers import (
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    TrainerCallback,
    WhisperForConditionalGeneration,
    WhisperProcessor,
)

from benchmarks.common import corpora, models
from benchmarks.common.turns import isolated, ratios, spread
from klaam_pipeline import terminal
from klaam_pipeline.config.defaults import WHISPER_SECONDS
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.data.joining import join_clips
from klaam_pipeline.data.readers import StoredAudio
from klaam_pipeline.training.arguments import make_arguments, with_starting_defaults
from klaam_pipeline.training.run import build_trainer
from klaam_pipeline.training.trainer import SpeechTrainer

WARM_STEPS = 1
SYNTHETIC_CLIPS = 400
PLANNED_STEPS = 200  # over which the speech in a step is averaged, since the timed steps are few


@dataclass(frozen=True)
class Speed:
    step_time: float
    step_speech: float  # in seconds


class Stopwatch(TrainerCallback):
    """Ends training after the timed steps."""

    def __init__(self, steps: int) -> None:
        self._steps = steps
        self._times: list[float] = []

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._times.append(models.now())
        control.should_training_stop = state.global_step == WARM_STEPS + self._steps

    @property
    def step_time(self) -> float:
        return (self._times[-1] - self._times[WARM_STEPS - 1]) / self._steps


def make_trainer(flags: list[str], scratch: Path) -> SpeechTrainer:
    quiet = [f"--output_dir={scratch}/run", "--save_strategy=no", "--no_eval", "--disable_tqdm"]
    recipe = with_starting_defaults(load_recipe(None, [*flags, *quiet, f"--max_steps={PLANNED_STEPS}"]))
    trainer = build_trainer(recipe, make_arguments(recipe))
    assert trainer, "no run finishes here"
    return trainer


def draw_clips(trainer: SpeechTrainer) -> tuple[list[tuple[int, int]], float]:
    """Return the corpus and row of each clip that our run trains on, and the speech in one of its steps."""
    packed = join_clips(
        trainer.corpora, trainer.recipe, trainer.task.featurizer.count_frames, trainer.task.window
    )
    windows = []
    for number, corpus in enumerate(packed):
        stored = StoredAudio(corpus)
        windows += [[(number, clip) for clip in stored.members(row)] for row in range(len(corpus.seconds))]
    batches = trainer.get_train_dataloader().sampler
    clips = [clip for batch in batches for row in batch.rows for clip in windows[row]]
    return clips, sum(trainer.corpora[number].seconds[row] for number, row in clips) / PLANNED_STEPS


def time_ours(flags: list[str], scratch: Path, steps: int) -> Speed:
    trainer = make_trainer(flags, scratch)
    stopwatch = Stopwatch(steps)
    trainer.add_callback(stopwatch)
    assert not trainer.fit()["train_skipped_steps"], "a skipped step spares the optimiser"
    return Speed(stopwatch.step_time, draw_clips(trainer)[1])


def load_stock_model(ours: SpeechTrainer) -> WhisperForConditionalGeneration:
    """Return transformers' model, in which the same weights are trained as in ours."""
    model = WhisperForConditionalGeneration.from_pretrained(
        ours.recipe.model_name_or_path, dtype=torch.float32
    )
    trained = {name for name, weight in ours.model.named_parameters() if weight.requires_grad}
    if rank := ours.recipe.lora_rank:
        targets = sorted({name.partition(".lora_")[0] for name in trained})
        inject_adapter_in_model(LoraConfig(r=rank, target_modules=targets), model)
    for name, weight in model.named_parameters():
        weight.requires_grad = name in trained
    return model


def time_stock(flags: list[str], scratch: Path, steps: int) -> Speed:
    ours = make_trainer(flags, scratch)
    model = load_stock_model(ours)
    processor = WhisperProcessor.from_pretrained(ours.recipe.model_name_or_path)
    batch_clips = int(float(ours.recipe.batch_seconds) // WHISPER_SECONDS)
    step_clips = batch_clips * ours.args.gradient_accumulation_steps
    clips, _ = draw_clips(ours)
    examples = []
    for place in np.random.default_rng(0).choice(len(clips), step_clips * (WARM_STEPS + steps)):
        corpus = ours.corpora[clips[place][0]]
        samples = StoredAudio(corpus).decode(clips[place][1])
        features = processor.feature_extractor(samples, sampling_rate=16_000, return_tensors="pt")
        labels = processor.tokenizer(corpus.targets[clips[place][1]], return_tensors="pt").input_ids
        examples.append({"input_features": features.input_features[0], "labels": labels[0, 1:]})
    mean_seconds = np.mean([ours.corpora[number].seconds[row] for number, row in clips])
    args = Seq2SeqTrainingArguments(
        output_dir=str(scratch / "stock"),
        per_device_train_batch_size=batch_clips,
        gradient_accumulation_steps=ours.args.gradient_accumulation_steps,
        learning_rate=ours.args.learning_rate,
        bf16=ours.args.bf16,
        fp16=ours.args.fp16,
        use_cpu=ours.args.use_cpu,
        save_strategy="no",
        disable_tqdm=True,
    )
    del ours
    stopwatch = Stopwatch(steps)
    Seq2SeqTrainer(model, args, collate, examples, callbacks=[stopwatch]).train()
    return Speed(stopwatch.step_time, step_clips * float(mean_seconds))


def collate(examples: list[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    labels = torch.nn.utils.rnn.pad_sequence([example["labels"] for example in examples], True, -100)
    return {
        "input_features": torch.stack([example["input_features"] for example in examples]),
        "labels": labels,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument(
        "--model", default="openai/whisper-small", help="or whisper-small, with random weights"
    )
    parser.add_argument("--steps", type=int, default=6, help="that are timed in each round")
    parser.add_argument("--rounds", type=int, default=2)
    arguments, flags = parser.parse_known_args()
    speeds: dict[str, list[Speed]] = {"ours": [], "seq2seq recipe": []}
    with TemporaryDirectory() as name:
        scratch = Path(name)
        if not any(flag.startswith(("--recipe", "--dataset_name")) for flag in flags):
            corpus = corpora.write_prepared(scratch, corpora.draw_lengths(SYNTHETIC_CLIPS))
            flags += [f"--dataset_name={corpus}", f"--cache_dir={scratch}"]
        flags.append(f"--model={models.find_model(arguments.model, scratch)}")
        for round_number in range(arguments.rounds):
            for contender, time_it in zip(speeds, (time_ours, time_stock), strict=True):
                work = partial(time_it, [*flags, f"--seed={round_number}"], scratch, arguments.steps)
                speeds[contender].append(isolated(work))
    rates = {
        name: [speed.step_speech / speed.step_time for speed in rounds] for name, rounds in speeds.items()
    }
    rows = [
        (
            name,
            spread(rates[name]),
            ratios(rates["ours"], rates[name]),
            spread(speed.step_speech for speed in rounds),
            spread(speed.step_time for speed in rounds),
        )
        for name, rounds in speeds.items()
    ]
    print(terminal.table(["", "speech s/s", "ours is faster by", "speech in a step", "s a step"], rows))


if __name__ == "__main__":
    main()
