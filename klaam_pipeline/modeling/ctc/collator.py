"""A data collator for training a plain transformers CTC model in your own Trainer or DataLoader."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import ProcessorMixin, SeamlessM4TFeatureExtractor

from klaam_pipeline import audio
from klaam_pipeline.audio.inputs import as_recording
from klaam_pipeline.config.options import Script
from klaam_pipeline.config.settings import validate
from klaam_pipeline.errors import InputError, require_choice
from klaam_pipeline.modeling.ctc.vocabulary import WORD_DELIMITER, encode, has_subwords, read_token_to_id
from klaam_pipeline.modeling.inputs import HOP_SAMPLES, WINDOW_SAMPLES, Filterbank
from klaam_pipeline.modeling.masking import valid_frames
from klaam_pipeline.text.normalization import PROFILES, TextEdits

logger = logging.getLogger(__name__)

IGNORED_LABEL = -100
_MIN_SAMPLES = WINDOW_SAMPLES + HOP_SAMPLES  # enough for one frame of w2v-BERT, and of wav2vec2


class CTCCollator:
    """Turn rows with audio and text into a padded batch for a transformers CTC model.

    A row's `audio` is `{"bytes": ..., "path": ...}`, as in a prepared dataset, or `{"array": ...,
    "sampling_rate": ...}`. It is mixed to mono and resampled to 16 kHz. A row's `text` is normalised and
    then encoded character by character, with no `<s>` or `</s>`. A character that the vocabulary lacks
    becomes the unknown token, and each process warns about it once. The collator can be pickled, so it works
    in loader workers.

    Args:
        processor: The model's processor, which holds its feature extractor and its tokenizer.
        normalization: The text profile: `default`, `diacritized`, `folded`, or `spoken` as in `train`.
        chars_to_ignore: Characters to delete from the text.
        checkpoint_script: How the vocabulary writes Arabic: `native`, `buckwalter`, or `auto` to detect it.
            The rows' text is in Arabic script in every case.

    Raises:
        InputError: A keyword has an unknown value, or the processor is not that of a 16 kHz model with a
            vocabulary of characters.

    Example:
        >>> processor = AutoProcessor.from_pretrained("runs/egyptian")
        >>> model = AutoModelForCTC.from_pretrained("runs/egyptian")
        >>> clips = datasets.load_from_disk("corpora/mgb3")
        >>> batch = CTCCollator(processor)([clips["train"][0], clips["train"][1]])
        >>> model(**batch).loss.backward()

        With `Trainer`, pass it as `data_collator` and set `remove_unused_columns=False`.
    """

    def __init__(
        self,
        processor: ProcessorMixin,
        *,
        normalization: str = "default",
        chars_to_ignore: str = "",
        checkpoint_script: str = "auto",
    ) -> None:
        require_choice("normalization", normalization, PROFILES)
        validate("checkpoint_script", checkpoint_script, Script)
        _require_speech_processor(processor)
        self._normalization = normalization
        self._edits = TextEdits(chars_to_ignore)
        self._character_to_id = _read_character_to_id(processor, checkpoint_script)
        self._reported_characters: set[str] = set()
        self._extractor = processor.feature_extractor
        takes_filterbanks = isinstance(self._extractor, SeamlessM4TFeatureExtractor)
        self._filterbank = Filterbank(self._extractor) if takes_filterbanks else None

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        """Collate `rows` into the keyword arguments of the model.

        Args:
            rows: One mapping for each clip, with the keys `audio` and `text`. Other keys are ignored.

        Returns:
            `input_values` (`input_features` for w2v-BERT), and `labels` padded with -100. There is also an
            `attention_mask` (`padding_mask` for omniASR), unless the feature extractor's
            `return_attention_mask` is false. Padding never affects how a clip's audio is normalised.

        Raises:
            InputError: A row has no audio or no text, or its audio cannot be decoded.
        """
        _require_audio_and_text(rows)
        clips = [_decode_audio(row, index) for index, row in enumerate(rows)]
        batch = self._extract_features(clips)
        batch["labels"] = self._encode_texts([row["text"] for row in rows])
        return batch

    def _extract_features(self, clips: list[audio.Samples]) -> dict[str, Tensor]:
        if self._filterbank:
            features, lengths = self._filterbank(clips)
            mask = torch.from_numpy(valid_frames(lengths, features.shape[1])).int()
            return {"input_features": torch.from_numpy(features), "attention_mask": mask}
        # Without a mask, the extractor would include the padding in each clip's mean and variance.
        inputs = self._extractor(
            clips,
            sampling_rate=audio.SAMPLE_RATE,
            padding=True,
            return_attention_mask=True,
            return_tensors="pt",
        )
        if not self._extractor.return_attention_mask:
            inputs.pop("attention_mask", None)
        return dict(inputs)

    def _encode_texts(self, texts: list[str]) -> Tensor:
        normalized = [self._edits.normalize(text, self._normalization) for text in texts]
        self._warn_of_unknown_characters(normalized)
        token_ids = [encode(text, self._character_to_id) for text in normalized]
        longest = max(map(len, token_ids))
        return pad_token_ids(token_ids, width=max(longest, 1))  # the model raises on labels with no column

    def _warn_of_unknown_characters(self, texts: list[str]) -> None:
        characters = set("".join(texts)) - {" "}
        unknown = characters - self._character_to_id.keys() - self._reported_characters
        if not unknown:
            return
        self._reported_characters |= unknown
        logger.warning(
            "The tokenizer's vocabulary lacks %s, which the labels hold as the unknown token; use a "
            "tokenizer that has these characters, or delete them with chars_to_ignore",
            ", ".join(f"{character} (U+{ord(character):04X})" for character in sorted(unknown)),
        )


def pad_token_ids(token_ids: Sequence[Sequence[int]], width: int) -> Tensor:
    """Return the labels as (clips, width), padded with the value that the CTC loss ignores."""
    labels = np.full((len(token_ids), width), IGNORED_LABEL, np.int64)
    for padded, clip_ids in zip(labels, token_ids, strict=True):
        padded[: len(clip_ids)] = clip_ids
    return torch.from_numpy(labels)


def _require_speech_processor(processor: ProcessorMixin) -> None:
    if not (hasattr(processor, "feature_extractor") and hasattr(processor, "tokenizer")):
        raise InputError(
            f"processor is a {type(processor).__name__}; give one with a feature extractor and a tokenizer, "
            "such as AutoProcessor.from_pretrained returns for a fine-tuned model"
        )
    rate = processor.feature_extractor.sampling_rate
    if rate != audio.SAMPLE_RATE:
        raise InputError(f"the processor expects {rate} Hz audio; give one for {audio.SAMPLE_RATE} Hz")


def _read_character_to_id(processor: ProcessorMixin, script: str) -> dict[str, int]:
    """Return the token id for each character that normalised text can hold."""
    tokenizer = processor.tokenizer
    token_to_id = read_token_to_id(tokenizer, tokenizer.pad_token_id, script)
    if has_subwords(token_to_id) or WORD_DELIMITER not in token_to_id:
        raise InputError(
            f"the processor's {type(tokenizer).__name__} has subwords or no word delimiter; give the "
            "processor of a CTC model whose tokens are characters"
        )
    # Normalised text is in lower case, and English vocabularies are often in capitals.
    lower_case = {token.lower(): token_id for token, token_id in token_to_id.items()}
    return lower_case | token_to_id


def _require_audio_and_text(rows: Sequence[Mapping[str, Any]]) -> None:
    if len(rows) == 0 or not all(isinstance(row, Mapping) for row in rows):
        raise InputError("CTCCollator needs a list of one or more rows, such as [clips[0], clips[1]]")
    for index, row in enumerate(rows):
        missing = [column for column in ("audio", "text") if column not in row]
        if missing:
            columns = ", ".join(map(str, row)) or "none"
            raise InputError(
                f"{_describe_row(row, index)}: has no {' or '.join(missing)} (its columns: {columns}); with "
                "Trainer, set remove_unused_columns=False, and otherwise name the columns audio and text"
            )
        if not isinstance(row["text"], str):
            raise InputError(
                f"{_describe_row(row, index)}: its text is {row['text']!r:.40}; give a string, or filter the "
                "row out"
            )


def _decode_audio(row: Mapping[str, Any], index: int) -> audio.Samples:
    """Return a row's audio as 16 kHz mono. A clip that is too short for one frame gains silence."""
    try:
        blocks = list(as_recording(row["audio"], sampling_rate=None).read())
    except InputError as error:
        raise InputError(f"{_describe_row(row, index)}: its audio cannot be decoded: {error}") from error
    missing_samples = max(_MIN_SAMPLES - sum(map(len, blocks)), 0)
    return np.concatenate([*blocks, np.zeros(missing_samples, np.float32)])


def _describe_row(row: Mapping[str, Any], index: int) -> str:
    return str(row["id"]) if "id" in row else f"row {index} of the batch"
