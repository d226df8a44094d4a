"""Loading any CTC checkpoint, and computing its emissions for batches of audio."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.lib.recfunctions import unstructured_to_structured
from torch import Tensor
from transformers import AutoModelForCTC, PreTrainedTokenizerBase

from klaam_pipeline.audio import SAMPLE_RATE, Samples
from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.errors import InputError
from klaam_pipeline.inference.acoustic_model import AcousticModel, Item
from klaam_pipeline.inference.alphabet import BEST_TOKEN, Alphabet, Emissions, Frames
from klaam_pipeline.inference.runner import Inputs, ModelRunner
from klaam_pipeline.modeling import fast_path, mms_adapters, pretrained
from klaam_pipeline.modeling.ctc.blank import move_blank_to_pad
from klaam_pipeline.modeling.ctc.vocabulary import read_token_to_id
from klaam_pipeline.modeling.encoder import frame_head
from klaam_pipeline.modeling.families import blank_id, family_of

logger = logging.getLogger(__name__)

_PROBE_SAMPLES = 10_240  # 640 ms, which is a whole number of frames for every encoder


@dataclass(frozen=True, kw_only=True)
class _RunningBatch:
    """A batch that the device may still be computing."""

    inputs: Inputs
    output: Tensor  # (clips, frames, tokens), or in place of the tokens the fields of BEST_TOKEN


class CTCCheckpoint(ModelRunner, AcousticModel):
    """A CTC model in transformers' format, on its device."""

    def __init__(self, name: str, options: DecodingOptions) -> None:
        super().__init__(name, options)
        config = self._config
        family = family_of(config)
        if pretrained.describes_classifier(config):
            raise InputError(
                f"{name}: is a classifier, and writes no text; use classify, or give a CTC model"
            )
        if family.generates_text:
            raise InputError(
                f"{name}: is {family.description}, and this needs a CTC model, such as a wav2vec2"
            )
        lacking = self._load(AutoModelForCTC)
        tokenizer = pretrained.load_tokenizer(name)
        if tokenizer is None or lacking:
            raise InputError(
                f"{name}: has no trained CTC head and tokenizer; give a model fine-tuned for CTC"
            )
        mms_adapters.select_language(self.module, tokenizer, options.target_lang)
        self.module.to(self._device).eval().requires_grad_(False)  # a language may bring a new head
        self._load_extractor()
        move_blank_to_pad(self.module, tokenizer, self._extractor)
        self._set_up_forward_pass(frame_head if family.has_ctc else None, options.fast_path)
        logger.info("Decoding on %s", fast_path.describe_setup(self.module, self.dtype))

        self.frame_samples, vocabulary_size = self._measure_output()
        self.token_to_id = _read_tokens(tokenizer, blank_id(config))
        self.alphabet = Alphabet(self.token_to_id, vocabulary_size, self.frame_samples / SAMPLE_RATE)

    def emit(self, clips: Sequence[Samples]) -> list[Emissions]:
        """Return the emissions of clips that form one batch."""
        return self._wait(self._launch(self._prepare(clips)))

    def emit_each(
        self, items: Iterable[Item], audio_of: Callable[[Item], Samples]
    ) -> Iterator[tuple[Item, Emissions]]:
        return self._run_each(items, audio_of, only_best=False)

    def best_tokens_of_each(
        self, items: Iterable[Item], audio_of: Callable[[Item], Samples]
    ) -> Iterator[tuple[Item, Frames]]:
        for item, columns in self._run_each(items, audio_of, only_best=True):
            yield item, unstructured_to_structured(columns, BEST_TOKEN)

    def _run_each(
        self, items: Iterable[Item], audio_of: Callable[[Item], Samples], *, only_best: bool
    ) -> Iterator[tuple[Item, Emissions]]:
        """While a GPU computes one batch, the host hands over the one before."""
        running: _RunningBatch | None = None
        running_items: list[Item] = []
        for batch_items, inputs in self._prepared_batches(items, audio_of, self._prepare):
            finished = zip(running_items, self._wait(running) if running else [], strict=True)
            running = self._launch(inputs, only_best=only_best)
            running_items = batch_items
            yield from finished
        if running:
            yield from zip(running_items, self._wait(running), strict=True)

    def _measure_output(self) -> tuple[int, int]:
        """Return the samples per frame and the number of tokens, by running two lengths of silence."""
        (shorter,) = self.emit([np.zeros(_PROBE_SAMPLES, np.float32)])
        (longer,) = self.emit([np.zeros(2 * _PROBE_SAMPLES, np.float32)])
        frame_samples = round(_PROBE_SAMPLES / (len(longer) - len(shorter)))
        return frame_samples, shorter.shape[1]

    @torch.inference_mode()
    def _launch(self, inputs: Inputs, *, only_best: bool = False) -> _RunningBatch:
        """Start the forward pass, without waiting for the device."""
        with self._explaining_out_of_memory():
            log_probabilities = self._logits(inputs).log_softmax(-1, dtype=torch.float32)
        if not only_best:
            return _RunningBatch(inputs=inputs, output=log_probabilities)
        best, tokens = log_probabilities.max(-1)
        columns = [tokens.float(), best, log_probabilities[..., self.alphabet.blank]]
        return _RunningBatch(inputs=inputs, output=torch.stack(columns, -1))

    def _wait(self, batch: _RunningBatch) -> list[Emissions]:
        """Return each clip's emissions without the padding, once the device has them."""
        padded = batch.output.cpu().numpy()
        frame_counts = batch.inputs.count_frames(padded.shape[1])
        clips = [emissions[:frames] for emissions, frames in zip(padded, frame_counts, strict=True)]
        for emissions in clips:
            self._require_finite(emissions[:, -1])  # one NaN spreads over its frame
        return clips


def _read_tokens(tokenizer: PreTrainedTokenizerBase, blank: int) -> dict[str, int]:
    """Return the id of each token, in the case in which the tokenizer decodes it."""
    token_to_id = read_token_to_id(tokenizer, blank)
    if getattr(tokenizer, "do_lower_case", False):
        return {token.lower(): token_id for token, token_id in token_to_id.items()}
    return token_to_id
