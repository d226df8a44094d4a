"""Any CTC checkpoint, as a function from audio to emissions."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from klaam_pipeline.audio import SAMPLE_RATE, Samples
from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.errors import InputError, OutOfMemoryError
from klaam_pipeline.inference.alphabet import Alphabet, Emissions
from klaam_pipeline.modeling import devices, fast_path, mms_adapters, precision, pretrained
from klaam_pipeline.modeling.ctc.vocabulary import read_token_to_id
from klaam_pipeline.modeling.encoder import install_forward
from klaam_pipeline.modeling.encoder_parts import TRAINABLE, blank_id
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.modeling.masked_group_norm import padding_is_neutral
from klaam_pipeline.scoring.protocols import ScoringRules

logger = logging.getLogger(__name__)

_SHORTEST_UNKNOWN = SAMPLE_RATE // 2  # samples; for a kind of model whose least input is not known

Item = TypeVar("Item")


class AcousticModel:
    """In float32, a clip's output does not depend on its batch. In half precision, near ties may."""

    def __init__(self, name: str, options: DecodingOptions) -> None:
        self.name, self._device = name, devices.choose_device(options.device)
        self.dtype = precision.choose_dtype(options.dtype, self._device)
        default_seconds = devices.inference_batch_seconds(self._device)
        self.batch_seconds = default_seconds if options.batch_seconds is None else options.batch_seconds
        if not self.batch_seconds > 0:
            raise InputError(f"batch_seconds is {self.batch_seconds:g}; give more than 0")
        config = pretrained.load_config(name)
        model, missing = pretrained.load_model(name, config)
        tokenizer = pretrained.load_tokenizer(name)
        if tokenizer is None or any("masked_spec_embed" not in key for key in missing):
            raise InputError(
                f"{name}: has no trained CTC head and tokenizer; give a model fine-tuned for CTC"
            )
        mms_adapters.select_language(model, tokenizer, options.target_lang)
        with self._explaining_out_of_memory(
            "the model does not fit; free memory there or choose another device"
        ):
            self._model = model.to(self._device).eval().requires_grad_(False)
        self._extractor = pretrained.load_feature_extractor(name, config)
        self._featurizer = Featurizer(config, self._extractor) if config.model_type in TRAINABLE else None
        self._pads = bool(self._featurizer) and padding_is_neutral(config)
        devices.disable_cudnn_attention()
        candidates = fast_path.candidate_paths(model, self._device, options.fast_path)
        if self._featurizer:
            install_forward(model)
            fast_path.enable_fast_path(model, self._featurizer, candidates, self.dtype)
        precision.round_matrices(model, self.dtype)
        logger.info("Decoding on %s", fast_path.describe_setup(model, self.dtype))

        # 320 ms is a whole number of frames for every encoder.
        (short, tokens), (long, _) = (self.emit([np.zeros(n * 5120, np.float32)])[0].shape for n in (2, 4))
        self.frame_samples = round(2 * 5120 / (long - short))
        rows = read_token_to_id(tokenizer, blank_id(config))
        if getattr(tokenizer, "do_lower_case", False):
            rows = {token.lower(): row for token, row in rows.items()}
        self.alphabet = Alphabet(rows, tokens, self.frame_samples / SAMPLE_RATE)
        own = getattr(config, "klaam_pipeline", {})
        self.rules = ScoringRules(None, own.get("normalization", "default"), own.get("chars_to_ignore", ""))
        self.longest_clip_seconds: float | None = own.get("longest_clip_seconds")

    def emit(self, clips: Sequence[Samples]) -> list[Emissions]:
        """Return the emissions of one batch, as `emit_each` makes them."""
        inputs = self._prepare(clips)
        return _read_back(self._launch(inputs), inputs)

    def emit_each(
        self, items: Iterable[Item], audio_of: Callable[[Item], Samples]
    ) -> Iterator[tuple[Item, Emissions]]:
        """Yield each item with its emissions, in the order given.

        While a GPU computes one batch, the host hands over the one before and prepares the one after.
        """
        running: tuple[list[Item], Tensor, _Inputs] | None = None
        for batch, clips in self._batches(items, audio_of):
            inputs = self._prepare(clips)
            finished = list(zip(running[0], _read_back(*running[1:]), strict=True)) if running else []
            running = batch, self._launch(inputs), inputs
            yield from finished
        if running:
            yield from zip(running[0], _read_back(*running[1:]), strict=True)

    def _batches(
        self, items: Iterable[Item], audio_of: Callable[[Item], Samples]
    ) -> Iterator[tuple[list[Item], list[Samples]]]:
        """Neighbours share a batch while they fit, and while padding does no harm."""
        batch: list[Item] = []
        clips: list[Samples] = []
        for item in items:
            clip = audio_of(item)
            lengths = [len(clip), *map(len, clips)]
            fits = max(lengths) * len(lengths) <= self.batch_seconds * SAMPLE_RATE
            if batch and not (fits and (self._pads or len(set(lengths)) == 1)):
                yield batch, clips
                batch, clips = [], []
            batch.append(item)
            clips.append(clip)
        if batch:
            yield batch, clips

    def _prepare(self, clips: Sequence[Samples]) -> "_Inputs":
        samples = [len(clip) for clip in clips]
        if self._featurizer:
            features, lengths = self._featurizer(clips)
            frames = self._featurizer.count_frames(samples).tolist()
            return _Inputs({"features": features, "lengths": lengths}, lambda _width: frames)
        padded = [np.pad(clip, (0, max(_SHORTEST_UNKNOWN - len(clip), 0))) for clip in clips]
        arguments = self._extractor(padded, sampling_rate=SAMPLE_RATE, return_tensors="pt")
        return _Inputs(dict(arguments), lambda width: [width * count // len(padded[0]) for count in samples])

    @torch.inference_mode()
    def _launch(self, inputs: "_Inputs") -> Tensor:
        """Return a batch's log probabilities on the device, without waiting for them."""
        with self._explaining_out_of_memory("lower batch_seconds"):
            with precision.computing_in(self.dtype, self._device):
                output = self._model(**devices.to_device(inputs.arguments, self._device))
            logits = output if self._featurizer else output.logits
            return logits.log_softmax(-1, dtype=torch.float32)

    @contextmanager
    def _explaining_out_of_memory(self, advice: str) -> Iterator[None]:
        """Turn torch's out-of-memory errors into an OutOfMemoryError that gives `advice`."""
        try:
            yield
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
            raise OutOfMemoryError(f"{self._device}: ran out of memory; {advice}") from error


@dataclass(frozen=True)
class _Inputs:
    arguments: dict[str, Any]  # of the model
    count_frames: Callable[[int], list[int]]  # each clip's, from those of the padded batch


def _read_back(log_probabilities: Tensor, inputs: _Inputs) -> list[Emissions]:
    padded = log_probabilities.cpu().numpy()
    return [clip[:frames] for clip, frames in zip(padded, inputs.count_frames(padded.shape[1]), strict=True)]
