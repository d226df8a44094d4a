"""The stock recipe: plain Trainer and the stock model, on features that were computed beforehand."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import (
    AutoFeatureExtractor,
    AutoModelForCTC,
    PreTrainedModel,
    Trainer,
    TrainingArguments,
    logging,
)
from transformers.trainer_pt_utils import LengthGroupedSampler

from klaam_pipeline import audio
from klaam_pipeline.modeling.ctc.vocabulary import BLANK, encode
from klaam_pipeline.modeling.devices import disable_cudnn_attention
from klaam_pipeline.sampling.bucketing import Lengths

Example = dict[str, Any]  # the model's input, and labels
Plan = list[list[int]]  # the rows of each batch


@dataclass(frozen=True)
class Stock:
    model: PreTrainedModel
    extractor: Any
    vocabulary: Mapping[str, int]

    @classmethod
    def load(cls, name: str, vocabulary: Mapping[str, int], **config: Any) -> "Stock":
        logging.set_verbosity_error()
        disable_cudnn_attention()  # as ours does; it would plan anew for each batch
        config = {"ctc_loss_reduction": "mean", "ctc_zero_infinity": True} | config
        model, report = AutoModelForCTC.from_pretrained(
            name,
            vocab_size=len(vocabulary),
            pad_token_id=vocabulary[BLANK],
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            use_kernels=False,  # they would need the Hub
            **config,
        )
        if "wav2vec2.masked_spec_embed" in report["missing_keys"]:  # it may be uninitialised memory
            torch.nn.init.uniform_(model.wav2vec2.masked_spec_embed)
        if hasattr(model, "freeze_feature_encoder"):  # w2v-BERT has none
            model.freeze_feature_encoder()
        return cls(model, AutoFeatureExtractor.from_pretrained(name), vocabulary)

    def example(self, samples: audio.Samples, text: str) -> Example:
        name = self.model.main_input_name
        values = self.extractor(samples, sampling_rate=audio.SAMPLE_RATE)[name][0]
        return {name: values, "labels": torch.tensor(encode(text, self.vocabulary))}

    def trainer(self, examples: Mapping[int, Example], plan: Plan, folder: Path, **settings: Any) -> Trainer:
        on_gpu = torch.cuda.is_available()
        args = TrainingArguments(
            str(folder),
            use_cpu=not on_gpu,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            logging_nan_inf_filter=False,  # it would wait for the device in every step
            **{"bf16": on_gpu} | settings,
        )
        loader: DataLoader[Any] = DataLoader(
            examples,  # type: ignore[arg-type]
            batch_sampler=plan,
            collate_fn=Collator(self.extractor),
            num_workers=4 if on_gpu else 0,
            pin_memory=on_gpu,
        )
        trainer = Trainer(self.model, args)
        trainer.get_train_dataloader = lambda: loader
        return trainer


@dataclass(frozen=True)
class Collator:
    extractor: Any

    def __call__(self, examples: Sequence[Example]) -> dict[str, torch.Tensor]:
        name = self.extractor.model_input_names[0]
        inputs = [{name: example[name]} for example in examples]
        labels = pad_sequence(
            [example["labels"] for example in examples], batch_first=True, padding_value=-100
        )
        return {**self.extractor.pad(inputs, return_tensors="pt"), "labels": labels}


def grouped_batches(lengths: Lengths, clips: int, accumulation: int, seed: int = 0) -> Plan:
    """Return an epoch as Trainer orders it with length grouping."""
    sampler = LengthGroupedSampler(
        clips * accumulation,
        lengths=np.rint(lengths * audio.SAMPLE_RATE).astype(int).tolist(),
        generator=torch.Generator().manual_seed(seed),
    )
    return _in_batches(list(sampler), clips)


def random_batches(lengths: Lengths, clips: int) -> Plan:
    return _in_batches(np.random.default_rng(0).permutation(len(lengths)).tolist(), clips)


def lhotse_batches(lengths: Lengths, batch_seconds: float) -> Plan:
    from lhotse import CutSet, MonoCut
    from lhotse.dataset import DynamicBucketingSampler

    cuts = CutSet.from_cuts(MonoCut(str(row), 0, seconds, 0) for row, seconds in enumerate(lengths.tolist()))
    sampler = DynamicBucketingSampler(cuts, max_duration=batch_seconds, num_buckets=30, shuffle=True)
    return [[int(cut.id) for cut in batch] for batch in sampler]


def _in_batches(rows: list[int], clips: int) -> Plan:
    return [rows[first : first + clips] for first in range(0, len(rows), clips)]
