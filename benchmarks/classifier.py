"""Seconds of audio that a classifier trains on per second, beside transformers' audio classification."""

import argparse
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np
import torch
import transformers
from torch.utils.data import DataLoader

from benchmarks.common import corpora, models
from benchmarks.common.ours import make_trainer
from benchmarks.common.turns import ratios, spread, take_turns
from klaam_pipeline import audio, terminal
from klaam_pipeline.modeling.devices import disable_cudnn_attention
from klaam_pipeline.prepare import prepared_folder

# Percentiles, in seconds, of the 8,955 clips of ADI-17's dev set.
PERCENTILES: dict[float, float] = {
    0: 3.0,
    10: 3.4,
    20: 3.9,
    30: 4.5,
    40: 5.3,
    50: 6.2,
    60: 7.5,
    70: 9.4,
    80: 12.5,
    90: 19.5,
    99: 58.7,
}
DIALECTS = ["EGY", "GLF", "LAV", "MSA", "NOR"]
CROP_SECONDS = 10
WARM_STEPS = 2


@dataclass(frozen=True, kw_only=True)
class Setup:
    model: str
    corpus: Path
    dtype: str
    batch_seconds: float


class Stopwatch(transformers.TrainerCallback):
    """Times one epoch, from the end of the warm-up."""

    seconds = 0.0

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step == WARM_STEPS:
            self._started = models.now()
        elif state.global_step == state.max_steps:
            self.seconds = models.now() - self._started


def time_ours(setup: Setup) -> float:
    flags = [f"--model={setup.model}", f"--dataset_name={setup.corpus}", f"--dtype={setup.dtype}"]
    flags += [f"--batch_seconds={setup.batch_seconds}", f"--crop_seconds={CROP_SECONDS}"]
    flags += ["--task=classification", "--num_train_epochs=1", "--layerdrop=0"]
    trainer = make_trainer(setup.corpus.parent, flags)
    stopwatch = Stopwatch()
    trainer.add_callback(stopwatch)
    trainer.fit()
    schedule = trainer.get_train_dataloader().sampler.schedule  # type: ignore[attr-defined]
    return (
        sum(schedule.lengths[batch.rows].sum() for batch in list(schedule)[WARM_STEPS:]) / stopwatch.seconds
    )


def time_stock(setup: Setup, *, by_length: bool) -> float:
    """Train as transformers' example does: a random crop of each clip, padded into batches of a fixed size.

    The audio is decoded beforehand. `by_length` sorts all clips into batches, which the example does not.
    """
    disable_cudnn_attention()
    stored = prepared_folder.load(setup.corpus)["train"]
    clips = [audio.from_flac(cell["bytes"]) for cell in stored["audio"][:]]
    labels = list(map(DIALECTS.index, stored["dialect"][:]))
    crop = CROP_SECONDS * audio.SAMPLE_RATE
    lengths = np.minimum(list(map(len, clips)), crop)
    batch_size = max(round(setup.batch_seconds * audio.SAMPLE_RATE / lengths.mean()), 1)
    rng = np.random.default_rng(0)
    order = lengths.argsort() if by_length else rng.permutation(len(clips))
    batches = [order[start : start + batch_size].tolist() for start in range(0, len(clips), batch_size)]
    batches = [batches[index] for index in rng.permutation(len(batches))]

    extractor = transformers.AutoFeatureExtractor.from_pretrained(setup.model, return_attention_mask=True)

    def collate(rows: list[int]) -> dict[str, torch.Tensor]:
        starts = [rng.integers(len(clips[row]) - lengths[row] + 1) for row in rows]
        crops = [clips[row][start : start + crop] for row, start in zip(rows, starts, strict=True)]
        inputs = extractor(crops, sampling_rate=audio.SAMPLE_RATE, padding=True, return_tensors="pt")
        return {**inputs, "labels": torch.tensor([labels[row] for row in rows])}

    model = transformers.AutoModelForAudioClassification.from_pretrained(
        setup.model, num_labels=len(DIALECTS), layerdrop=0.0
    )
    model.freeze_feature_encoder()
    torch.nn.init.uniform_(model.base_model.masked_spec_embed)  # base-960h lacks it
    arguments = transformers.TrainingArguments(
        mkdtemp(dir=setup.corpus.parent),
        max_steps=len(batches),
        learning_rate=1e-5,
        bf16=setup.dtype == "bfloat16",
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        disable_tqdm=True,
    )
    stopwatch = Stopwatch()
    trainer = transformers.Trainer(model, arguments, train_dataset=range(len(clips)), callbacks=[stopwatch])
    trainer.get_train_dataloader = lambda: DataLoader(
        range(len(clips)),  # type: ignore[arg-type]
        batch_sampler=batches,
        collate_fn=collate,
    )
    trainer.train()
    return sum(lengths[rows].sum() for rows in batches[WARM_STEPS:]) / audio.SAMPLE_RATE / stopwatch.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h", help="a checkpoint, xls-r or tiny")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16"))
    parser.add_argument("--batch_seconds", type=float, default=60)
    parser.add_argument("--clips", type=int, default=80)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    lengths = corpora.draw_lengths(arguments.clips, PERCENTILES)
    with TemporaryDirectory() as scratch:
        setup = Setup(
            model=models.find_model(arguments.model, Path(scratch)),
            corpus=corpora.write_prepared(Path(scratch), lengths, columns={"dialect": DIALECTS}),
            dtype=arguments.dtype,
            batch_seconds=arguments.batch_seconds,
        )
        contenders = {
            "ours": partial(time_ours, setup),
            "transformers": partial(time_stock, setup, by_length=False),
            "transformers, sorted by length": partial(time_stock, setup, by_length=True),
        }
        speeds = take_turns(contenders, arguments.rounds)
    rows = [(name, spread(rounds), ratios(speeds["ours"], rounds)) for name, rounds in speeds.items()]
    print(terminal.table(["", "audio s/s", "ours / this"], rows))


if __name__ == "__main__":
    main()
