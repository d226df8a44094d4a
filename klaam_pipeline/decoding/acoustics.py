"""Any CTC checkpoint, as a function from audio to emissions."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
import torch

from klaam_pipeline.audio import SAMPLE_RATE, Samples
from klaam_pipeline.decoding.words import Alphabet, Emissions
from klaam_pipeline.errors import InputError
from klaam_pipeline.modeling import adapters, devices, loading, paths, precision
from klaam_pipeline.modeling.anatomy import TRAINABLE, blank_id
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.modeling.forward import use_own_forward
from klaam_pipeline.modeling.padding import padding_is_neutral
from klaam_pipeline.modeling.vocabulary import read_rows
from klaam_pipeline.options import DecodingOptions
from klaam_pipeline.scoring.rules import Rules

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
        config = loading.load_config(name)
        model, missing = loading.load_model(name, config)
        tokenizer = loading.load_tokenizer(name)
        if tokenizer is None or any("masked_spec_embed" not in key for key in missing):
            raise InputError(
                f"{name}: has no trained CTC head and tokenizer; give a model fine-tuned for CTC"
            )
        adapters.select_language(model, tokenizer, options.target_lang)
        self._model = model.to(self._device).eval().requires_grad_(False)
        self._extractor = loading.load_feature_extractor(name, config)
        self._featurizer = Featurizer(config, self._extractor) if config.model_type in TRAINABLE else None
        self._pads = bool(self._featurizer) and padding_is_neutral(config)
        devices.disable_cudnn_attention()
        candidates = paths.candidate_paths(model, self._device, options.fast_path)
        if self._featurizer:
            use_own_forward(model)
            paths.choose_path(model, self._featurizer, candidates, self.dtype)
        precision.round_matrices(model, self.dtype)
        logger.info("Decoding on %s", paths.describe_setup(model, self.dtype))

        # 320 ms is a whole number of frames for every encoder.
        (short, tokens), (long, _) = (self.emit([np.zeros(n * 5120, np.float32)])[0].shape for n in (2, 4))
        self.frame_samples = round(2 * 5120 / (long - short))
        rows = read_rows(tokenizer, blank_id(config))
        if getattr(tokenizer, "do_lower_case", False):
            rows = {token.lower(): row for token, row in rows.items()}
        self.alphabet = Alphabet(rows, tokens, self.frame_samples / SAMPLE_RATE)
        own = getattr(config, "klaam_pipeline", {})
        self.rules = Rules(None, own.get("normalization", "default"), own.get("chars_to_ignore", ""))
        self.longest_clip_seconds: float | None = own.get("longest_clip_seconds")

    @torch.inference_mode()
    def emit(self, clips: Sequence[Samples]) -> list[Emissions]:
        """For one batch, as `emit_each` makes them."""
        if self._featurizer:
            features, lengths = self._featurizer(clips)
            with precision.computing_in(self.dtype, self._device):
                logits = self._model(devices.upload(features, self._device), lengths)
            frames = self._featurizer.count_frames([len(clip) for clip in clips]).tolist()
        else:
            padded = [np.pad(clip, (0, max(_SHORTEST_UNKNOWN - len(clip), 0))) for clip in clips]
            inputs = self._extractor(padded, sampling_rate=SAMPLE_RATE, return_tensors="pt")
            with precision.computing_in(self.dtype, self._device):
                logits = self._model(**inputs.to(self._device)).logits
            frames = [logits.shape[1] * len(clip) // len(padded[0]) for clip in clips]
        emissions = logits.float().log_softmax(-1).cpu().numpy()
        return [own[:count] for own, count in zip(emissions, frames, strict=True)]

    def emit_each(
        self, items: Iterable[Item], audio_of: Callable[[Item], Samples]
    ) -> Iterator[tuple[Item, Emissions]]:
        """In the order given. Neighbours share a batch while they fit, and while padding does no harm."""
        batch: list[tuple[Item, Samples]] = []
        for item in items:
            clip = audio_of(item)
            lengths = [len(clip), *(len(other) for _, other in batch)]
            fits = max(lengths) * len(lengths) <= self.batch_seconds * SAMPLE_RATE
            if batch and not (fits and (self._pads or len(set(lengths)) == 1)):
                yield from self._emit_batch(batch)
                batch = []
            batch.append((item, clip))
        yield from self._emit_batch(batch)

    def _emit_batch(self, batch: list[tuple[Item, Samples]]) -> Iterator[tuple[Item, Emissions]]:
        if not batch:
            return
        items, clips = zip(*batch, strict=True)
        try:
            emissions = self.emit(clips)
        except RuntimeError as error:
            if not devices.is_out_of_memory(error):
                raise
            raise InputError(f"{self._device}: ran out of memory; lower batch_seconds") from error
        yield from zip(items, emissions, strict=True)
