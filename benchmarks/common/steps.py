"""Timing training steps, ours and the stock recipe's."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import TrainerCallback

from benchmarks.common.models import now, training_flops
from benchmarks.common.ours import make_trainer
from benchmarks.common.stock import Collator, Plan, Stock
from benchmarks.common.turns import mebibytes
from klaam_pipeline import audio, terminal
from klaam_pipeline.modeling.ctc.vocabulary import build_vocabulary
from klaam_pipeline.prepare import prepared_folder
from klaam_pipeline.sampling.bucketing import Lengths
from klaam_pipeline.sampling.schedule import PlannedBatch
from klaam_pipeline.training.loader.workers import make_loader

LEARNING_RATE = 1e-5
_PROFILED_STEPS, _PROFILED_OPERATIONS = 4, 25


@dataclass(frozen=True)
class Round:
    model: str
    corpus: Path
    lengths: Lengths
    dtype: str
    batch_seconds: float
    warm_steps: int
    timed_steps: int
    offset: float  # from 0 to 1; each round takes other batches


@dataclass(frozen=True)
class Timing:
    seconds: float  # of the timed steps
    audio_seconds: float
    flops: float
    ready_at: float  # on the monotonic clock, which processes share
    warm_up_seconds: float  # compiling included
    peak_mebibytes: float


class _Stopwatch(TrainerCallback):
    def __init__(self, round: Round) -> None:
        self._round, self._times = round, list[float]()

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._times.append(now())

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step in (self._round.warm_steps, state.max_steps):
            self._times.append(now())

    def time(self, trainer: Any, train: Callable[[], Any], plan: Plan) -> Timing:
        round, args = self._round, trainer.args
        args.max_steps = round.warm_steps + round.timed_steps
        trainer.add_callback(self)
        train()
        assert all(weight.isfinite().all() for weight in trainer.model.parameters()), "training diverged"
        ready, warm, done = self._times
        timed = round.lengths[np.concatenate(plan[round.warm_steps * args.gradient_accumulation_steps :])]
        flops = sum(training_flops(trainer.model.config, seconds) for seconds in timed.tolist())
        return Timing(done - warm, float(timed.sum()), flops, ready, warm - ready, _peak_mebibytes())


def time_ours(round: Round, flags: Sequence[str], *, profile: bool = False) -> Timing:
    """With `profile`, a few more steps follow the timed ones, and where their time goes is printed."""
    usual = [f"--model_name_or_path={round.model}", f"--dataset_name={round.corpus}", "--num_train_epochs=1"]
    usual += [f"--batch_seconds={round.batch_seconds}", "--layerdrop=0", f"--learning_rate={LEARNING_RATE}"]
    trainer = make_trainer(round.corpus.parent, [*usual, f"--dtype={round.dtype}", *flags])
    assert trainer.model.forward_path == "fast" or "--no_fast_path" in flags, "the fast path failed its check"
    epoch = [batch.rows.tolist() for batch in trainer.get_train_dataloader().sampler]
    plan = _sample(epoch, round, trainer.args.gradient_accumulation_steps)
    planned = [PlannedBatch(number, np.array(rows), np.ones(len(rows))) for number, rows in enumerate(plan)]
    trainer.get_train_dataloader = lambda: make_loader(trainer.train_dataset, planned, trainer.args)  # type: ignore[method-assign]

    def train() -> None:
        assert not trainer.fit()["train_skipped_steps"], "a skipped step spares the optimiser"

    timing = _Stopwatch(round).time(trainer, train, plan)
    if profile:
        _print_profile(trainer, min(round.timed_steps, _PROFILED_STEPS))
    return timing


def _print_profile(trainer: Any, steps: int) -> None:
    """Train the first steps again, on the warm model, under torch's profiler."""
    trainer.pop_callback(_Stopwatch)
    trainer.args.max_steps = steps
    with torch.profiler.profile() as profiler:
        trainer.fit()
    order = "self_device_time_total" if torch.cuda.is_available() else "self_cpu_time_total"
    rows = sorted(profiler.key_averages(), key=lambda row: -getattr(row, order))
    # On a GPU each kernel is listed under its operation too.
    rows = [row for row in rows if row.device_type == torch.autograd.DeviceType.CPU]
    total = sum(getattr(row, order) for row in rows)
    lines = [
        (
            row.key[:60],
            f"{row.count:,}",
            f"{getattr(row, order) / 1000:,.1f}",
            f"{getattr(row, order) / total:.1%}",
        )
        for row in rows[:_PROFILED_OPERATIONS]
    ]
    print(f"Profile of {steps} steps: {total / 1000:,.0f} ms in operations")
    print(terminal.table(["operation", "calls", "ms", "share"], lines))


def time_stock(round: Round, epoch: Plan, accumulation: int) -> Timing:
    clips, plan = prepared_folder.load(round.corpus)["train"], _sample(epoch, round, accumulation)
    stock = Stock.load(round.model, build_vocabulary(clips["text"][:]), layerdrop=0.0)
    stored = ((row, clips[row]) for row in set(itertools.chain(*plan)))
    examples = {row: stock.example(audio.from_flac(c["audio"]["bytes"]), c["text"]) for row, c in stored}
    settings = {"gradient_accumulation_steps": accumulation, "learning_rate": LEARNING_RATE, "max_steps": 1}
    settings["bf16"] = round.dtype == "bfloat16"
    trainer = stock.trainer(examples, plan, round.corpus.with_name("stock"), **settings)
    return _Stopwatch(round).time(trainer, trainer.train, plan)


def largest_fixed_batch(round: Round, limit_mebibytes: float) -> int:
    """The most clips of the greatest length that the stock model can train on within our peak memory.

    It is never less than batch_seconds holds, even where the stock model needs more memory for that.
    """
    longest, device = float(round.lengths.max()), "cuda" if torch.cuda.is_available() else "cpu"
    stock = Stock.load(round.model, build_vocabulary(["ab"]), layerdrop=0.0)
    model = stock.model.to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)

    def step(clips: int, seconds: float) -> None:
        noise = np.random.default_rng(0).standard_normal(int(seconds * audio.SAMPLE_RATE), np.float32)
        batch = Collator(stock.extractor)([stock.example(noise, "ab")] * clips)
        with torch.autocast(device, torch.bfloat16, enabled=round.dtype == "bfloat16"):
            loss = model(**{key: value.to(device) for key, value in batch.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step(1, 1)  # makes the optimiser's state
    least, most = int(round.batch_seconds // longest), int(round.batch_seconds / round.lengths.mean())
    for clips in range(least + 1, most + 1):
        try:
            step(clips, longest)
        except torch.OutOfMemoryError:
            return clips - 1
        if _peak_mebibytes() > limit_mebibytes:
            return clips - 1
    return most  # more would put more audio into a step than ours has


def _sample(epoch: Plan, round: Round, accumulation: int) -> Plan:
    """Batches spaced evenly from an epoch's shortest to its longest, since its first few may be untypical.

    Those that warm up include the longest, so that the peak memory is the epoch's.
    """
    ordered = sorted(epoch, key=lambda rows: round.lengths[rows].max())

    def spaced(count: int) -> Plan:
        places = (np.random.default_rng(0).permutation(count) + round.offset) / count
        return [ordered[int(place * len(ordered))] for place in places]

    return [
        ordered[-1],
        *spaced(round.warm_steps * accumulation)[1:],
        *spaced(round.timed_steps * accumulation),
    ]


def _peak_mebibytes() -> float:
    return torch.cuda.max_memory_allocated() / 2**20 if torch.cuda.is_available() else mebibytes()
