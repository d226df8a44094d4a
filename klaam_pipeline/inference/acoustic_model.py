"""Loading any CTC checkpoint, and computing its emissions for batches of audio."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from klaam_pipeline.audio import SAMPLE_RATE, Samples
from klaam_pipeline.config.options import DecodingOptions
from klaam_pipeline.errors import InputError
from klaam_pipeline.inference.alphabet import Alphabet, Emissions
from klaam_pipeline.modeling import devices, fast_path, mms_adapters, precision, pretrained
from klaam_pipeline.modeling.ctc.vocabulary import read_token_to_id
from klaam_pipeline.modeling.encoder import install_forward
from klaam_pipeline.modeling.families import TRAINABLE, WHISPER, blank_id
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.modeling.masked_group_norm import padding_is_neutral
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.text.normalization import TextEdits

logger = logging.getLogger(__name__)

_MIN_INPUT_SAMPLES = SAMPLE_RATE // 2  # for an architecture whose shortest input is not known
_PROBE_SAMPLES = 10_240  # 640 ms, which is a whole number of frames for every encoder

Item = TypeVar("Item")


@dataclass(frozen=True, kw_only=True)
class _Inputs:
    """A padded batch, still on the host."""

    arguments: dict[str, Any]  # of the model's forward pass
    count_frames: Callable[[int], list[int]]  # each clip's frames, from those of the padded batch


@dataclass(frozen=True, kw_only=True)
class _RunningBatch:
    """A batch that the device may still be computing."""

    inputs: _Inputs
    log_probabilities: Tensor  # (clips, frames, tokens)

    def wait(self) -> list[Emissions]:
        """Return each clip's emissions without the padding, once the device has them."""
        padded = self.log_probabilities.cpu().numpy()
        frame_counts = self.inputs.count_frames(padded.shape[1])
        return [emissions[:frames] for emissions, frames in zip(padded, frame_counts, strict=True)]


class AcousticModel:
    """A CTC checkpoint on its device, which turns audio into emissions.

    In float32, a clip's output does not depend on its batch. In half precision, near ties may.

    Attributes:
        name: The folder or Hub id.
        alphabet: What the columns of the emissions stand for.
        frame_samples: The samples from one frame to the next.
        rules: The text normalisation that the model was trained with.
        longest_clip_seconds: The length of its longest training clip, if that is known.
    """

    def __init__(self, name: str, options: DecodingOptions) -> None:
        self.name = name
        self._device = devices.choose_device(options.device)
        self.reader_threads = devices.count_reader_threads(self._device)
        self.dtype = precision.choose_dtype(options.dtype, self._device)
        default_seconds = devices.inference_batch_seconds(self._device)
        self.batch_seconds = default_seconds if options.batch_seconds is None else options.batch_seconds
        if not self.batch_seconds > 0:
            raise InputError(f"batch_seconds is {self.batch_seconds:g}; give more than 0")

        config = pretrained.load_config(name)
        if pretrained.describes_classifier(config):
            raise InputError(
                f"{name}: is a classifier, and writes no text; use classify, or give a CTC model"
            )
        if config.model_type == WHISPER:
            raise InputError(f"{name}: is a Whisper model, and this needs a CTC model, such as a wav2vec2")
        model, missing_keys = pretrained.load_model(name, config)
        tokenizer = pretrained.load_tokenizer(name)
        # Only SpecAugment uses masked_spec_embed, so a checkpoint may lack it.
        if tokenizer is None or any("masked_spec_embed" not in key for key in missing_keys):
            raise InputError(
                f"{name}: has no trained CTC head and tokenizer; give a model fine-tuned for CTC"
            )
        mms_adapters.select_language(model, tokenizer, options.target_lang)
        with devices.explaining_out_of_memory(
            self._device, "the model does not fit, so free memory or use another device"
        ):
            self._model = model.to(self._device).eval().requires_grad_(False)

        self._extractor = pretrained.load_feature_extractor(name, config)
        # An architecture that cannot be trained here runs the transformers forward pass, unpadded.
        self._featurizer = Featurizer(config, self._extractor) if config.model_type in TRAINABLE else None
        self._can_pad = self._featurizer is not None and padding_is_neutral(config)
        self._set_up_forward_pass(options.fast_path)

        self.frame_samples, vocabulary_size = self._measure_output()
        token_to_id = _read_tokens(tokenizer, blank_id(config))
        self.alphabet = Alphabet(token_to_id, vocabulary_size, self.frame_samples / SAMPLE_RATE)

        training_settings = getattr(config, "klaam_pipeline", {})
        normalization = training_settings.get("normalization", "default")
        edits = TextEdits.of(training_settings.get("chars_to_ignore"), training_settings.get("replacements"))
        self.rules = ScoringRules(None, normalization, edits)
        self.longest_clip_seconds: float | None = training_settings.get("longest_clip_seconds")

    def emit(self, clips: Sequence[Samples]) -> list[Emissions]:
        """Return the emissions of clips that form one batch."""
        return self._launch(self._prepare(clips)).wait()

    def emit_each(
        self, items: Iterable[Item], audio_of: Callable[[Item], Samples]
    ) -> Iterator[tuple[Item, Emissions]]:
        """Yield each item with its emissions, in order.

        While a GPU computes one batch, the host hands over the one before and prepares the one after.
        """
        running: _RunningBatch | None = None
        running_items: list[Item] = []
        for batch_items, clips in self._batches(items, audio_of):
            inputs = self._prepare(clips)
            finished = zip(running_items, running.wait() if running else [], strict=True)
            running = self._launch(inputs)
            running_items = batch_items
            yield from finished
        if running:
            yield from zip(running_items, running.wait(), strict=True)

    def _set_up_forward_pass(self, use_fast_path: bool | None) -> None:
        devices.disable_cudnn_attention()
        candidates = fast_path.candidate_paths(self._model, self._device, use_fast_path)
        if self._featurizer:
            install_forward(self._model)
            fast_path.enable_fast_path(self._model, self._featurizer, candidates, self.dtype)
        precision.round_matrices(self._model, self.dtype)
        logger.info("Decoding on %s", fast_path.describe_setup(self._model, self.dtype))

    def _measure_output(self) -> tuple[int, int]:
        """Return the samples per frame and the number of tokens, by running two lengths of silence."""
        (shorter,) = self.emit([np.zeros(_PROBE_SAMPLES, np.float32)])
        (longer,) = self.emit([np.zeros(2 * _PROBE_SAMPLES, np.float32)])
        frame_samples = round(_PROBE_SAMPLES / (len(longer) - len(shorter)))
        return frame_samples, shorter.shape[1]

    def _batches(
        self, items: Iterable[Item], audio_of: Callable[[Item], Samples]
    ) -> Iterator[tuple[list[Item], list[Samples]]]:
        """Yield batches of consecutive items, with their audio."""
        batch_items: list[Item] = []
        clips: list[Samples] = []
        for item in items:
            clip = audio_of(item)
            if clips and not self._can_share_batch([*clips, clip]):
                yield batch_items, clips
                batch_items = []
                clips = []
            batch_items.append(item)
            clips.append(clip)
        if clips:
            yield batch_items, clips

    def _can_share_batch(self, clips: Sequence[Samples]) -> bool:
        """Return whether the clips fit in `batch_seconds`, with no padding that would change the output."""
        lengths = list(map(len, clips))
        fits = max(lengths) * len(lengths) <= self.batch_seconds * SAMPLE_RATE
        return fits and (self._can_pad or len(set(lengths)) == 1)

    def _prepare(self, clips: Sequence[Samples]) -> _Inputs:
        sample_counts = [len(clip) for clip in clips]
        if self._featurizer:
            features, lengths = self._featurizer(clips)
            frame_counts = self._featurizer.count_frames(sample_counts).tolist()
            arguments = {"features": features, "lengths": lengths}
            return _Inputs(arguments=arguments, count_frames=lambda _padded_frames: frame_counts)

        padded = [np.pad(clip, (0, max(_MIN_INPUT_SAMPLES - len(clip), 0))) for clip in clips]
        arguments = dict(self._extractor(padded, sampling_rate=SAMPLE_RATE, return_tensors="pt"))

        def count_frames(padded_frames: int) -> list[int]:
            return [padded_frames * samples // len(padded[0]) for samples in sample_counts]

        return _Inputs(arguments=arguments, count_frames=count_frames)

    @torch.inference_mode()
    def _launch(self, inputs: _Inputs) -> _RunningBatch:
        """Start the forward pass, without waiting for the device."""
        with devices.explaining_out_of_memory(self._device, "lower batch_seconds"):
            with precision.computing_in(self.dtype, self._device):
                output = self._model(**devices.to_device(inputs.arguments, self._device))
            logits = output if self._featurizer else output.logits
            log_probabilities = logits.log_softmax(-1, dtype=torch.float32)
        return _RunningBatch(inputs=inputs, log_probabilities=log_probabilities)


def _read_tokens(tokenizer: PreTrainedTokenizerBase, blank: int) -> dict[str, int]:
    """Return the id of each token, in the case in which the tokenizer decodes it."""
    token_to_id = read_token_to_id(tokenizer, blank)
    if getattr(tokenizer, "do_lower_case", False):
        return {token.lower(): token_id for token, token_id in token_to_id.items()}
    return token_to_id
