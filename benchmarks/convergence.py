"""Training time until the dev CER falls to 20%, for recipes/commands and for the stock recipe.

Both have the same checkpoint, layers, dropout, learning rates, mix of corpora and audio per step. The stock
recipe starts a new vocabulary from a random head. Other flags go to the recipe, and so to both.
"""

import argparse
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jiwer
import numpy as np
import torch
from datasets import Dataset, interleave_datasets
from transformers import TrainerCallback, set_seed

from benchmarks.common.ours import make_trainer
from benchmarks.common.stock import Example, Stock, grouped_batches
from benchmarks.common.turns import isolated, ratios
from klaam_pipeline import BucketBatchSampler, audio
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.data.clip_set import ClipSet
from klaam_pipeline.data.load import load_data
from klaam_pipeline.modeling.ctc.vocabulary import build_vocabulary, make_tokenizer

RECIPE = Path(__file__).parents[1] / "recipes/commands/recipe.yaml"
TARGET_CER = 0.2
PATIENCE = 5  # the stock recipe is stopped after this many times our time
EVAL_STEPS = 20
_SHARED = ("learning_rate", "warmup_steps", "max_steps", "adam_beta2", "seed")


@dataclass
class Progress:
    seconds: float = 0.0  # of training, without evaluations
    scores: list[tuple[int, float]] = field(default_factory=list)  # step and CER

    @property
    def reached(self) -> bool:
        return self.scores[-1][1] <= TARGET_CER

    def __str__(self) -> str:
        scores = ", ".join(f"{step}: {cer:.0%}" for step, cer in self.scores)
        return f"{'reached' if self.reached else 'stopped'} after {self.seconds:.0f} s; CER by step {scores}"


class Race(TrainerCallback):
    def __init__(self, measure_cer: Callable[[], float], limit_seconds: float) -> None:
        self.progress, self._measure_cer, self._limit = Progress(), measure_cer, limit_seconds

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._since = time.monotonic()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.progress.seconds += time.monotonic() - self._since
        is_over = self.progress.seconds >= self._limit or state.global_step == state.max_steps
        if is_over or not state.global_step % EVAL_STEPS:
            self.progress.scores.append((state.global_step, self._measure_cer()))
            control.should_training_stop = is_over or self.progress.reached
        self._since = time.monotonic()


def race_ours(scratch: Path, recipe_file: Path, flags: list[str]) -> Progress:
    trainer = make_trainer(scratch, flags, recipe_file)
    trainer.add_callback(race := Race(lambda: trainer.evaluate()["eval_cer"], math.inf))
    trainer.fit()
    return race.progress


def race_stock(scratch: Path, recipe_file: Path, flags: list[str], limit_seconds: float) -> Progress:
    recipe = load_recipe(recipe_file, [*flags, f"--cache_dir={scratch}"])
    (train, dev), given = load_data(recipe), recipe.training_arguments
    set_seed(given["seed"])
    vocabulary = build_vocabulary(text for corpus in train for text in corpus.targets)
    config = {own.name: getattr(recipe, own.name) for own in fields(recipe) if own.metadata.get("in_config")}
    config = {key: value for key, value in config.items() if value is not None}
    stock = Stock.load(recipe.model_name_or_path, vocabulary, **config)
    examples, scored = (_examples(stock, corpora) for corpora in (train, dev))
    tokenizer, references = make_tokenizer(vocabulary), [text for corpus in dev for text in corpus.targets]

    @torch.no_grad()
    def measure_cer() -> float:
        """Of the first clips only, once their errors alone miss the target."""
        model, errors, letters = stock.model.eval(), 0.0, 0
        for own, reference in zip(scored, references, strict=True):
            logits = model(torch.tensor(own["input_values"], device=model.device)[None]).logits[0]
            errors += jiwer.cer(reference, tokenizer.decode(logits.argmax(-1))) * len(reference)
            letters += len(reference)
            if errors > TARGET_CER * sum(map(len, references)):
                break
        return errors / letters

    rows = _mix(train, given["seed"])
    lengths = np.concatenate([corpus.seconds for corpus in train])[rows]
    # It holds as much audio as ours on average, and at its worst far more.
    clips = round(len(rows) / len(BucketBatchSampler(lengths, float(recipe.batch_seconds))))
    epochs = range(math.ceil(given["max_steps"] * clips / len(rows)))
    plan = [batch for epoch in epochs for batch in grouped_batches(lengths, clips, 1, given["seed"] + epoch)]
    settings = {key: given[key] for key in _SHARED if key in given}
    trainer = stock.trainer({n: examples[row] for n, row in enumerate(rows)}, plan, scratch, **settings)
    trainer.add_callback(race := Race(measure_cer, limit_seconds))
    trainer.train()
    return race.progress


def _examples(stock: Stock, corpora: list[ClipSet]) -> list[Example]:
    pairs = (
        pair for corpus in corpora for pair in zip(corpus.clips["audio"][:], corpus.targets, strict=True)
    )
    return [stock.example(audio.from_flac(stored["bytes"]), text) for stored, text in pairs]


def _mix(corpora: list[ClipSet], seed: int) -> list[int]:
    ends = np.cumsum([len(corpus.targets) for corpus in corpora])
    parts = [Dataset.from_dict({"row": rows}) for rows in np.split(np.arange(ends[-1]), ends[:-1])]
    shares = [corpus.probability for corpus in corpora] if corpora[0].probability else None
    return interleave_datasets(parts, shares, seed, stopping_strategy="all_exhausted")["row"][:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("data_root", help="the commands corpus")
    parser.add_argument("--recipe", type=Path, default=RECIPE)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    given, flags = parser.parse_known_args()
    ours, theirs = [], []
    with TemporaryDirectory() as scratch:
        for seed in given.seeds:
            shared = Path(scratch), given.recipe, [*flags, f"--data_root={given.data_root}", f"--seed={seed}"]
            ours.append(isolated(partial(race_ours, *shared)))
            print(f"Seed {seed}, ours: {ours[-1]}", flush=True)
            if not ours[-1].reached:
                raise SystemExit("The recipe did not reach the target, so there is no ratio")
            theirs.append(isolated(partial(race_stock, *shared, PATIENCE * ours[-1].seconds)))
            print(f"Seed {seed}, stock: {theirs[-1]}", flush=True)
    bound = "" if all(own.reached for own in theirs) else "more than "
    print(f"stock / ours: {bound}{ratios((own.seconds for own in theirs), (own.seconds for own in ours))}")


if __name__ == "__main__":
    main()
