"""Fitting Whisper's encoder to the length of a crop."""

import math

from torch import nn
from transformers import PreTrainedModel, WhisperFeatureExtractor

from klaam_pipeline.config.recipe import Recipe
from klaam_pipeline.errors import InputError

FRAMES_PER_SECOND = 50


def shorten_window(
    model: PreTrainedModel, extractor: WhisperFeatureExtractor, recipe: Recipe
) -> WhisperFeatureExtractor:
    """Keep only the positions that a crop fills, and return an extractor that pads to that length.

    Whisper pads every clip to its window, and costs as much for 1 s as for all 30.
    """
    seconds = math.ceil(recipe.window_seconds or 0)
    positions = seconds * FRAMES_PER_SECOND
    encoder = model.encoder
    if positions > encoder.max_source_positions:
        raise InputError(
            f"{recipe.model_name_or_path}: hears {encoder.max_source_positions / FRAMES_PER_SECOND:g} s at "
            "once; set crop_seconds to that or less"
        )
    kept = encoder.embed_positions.weight.data[:positions].clone()
    encoder.embed_positions = nn.Embedding.from_pretrained(kept, freeze=True)
    encoder.max_source_positions = positions
    model.config.max_source_positions = positions
    return WhisperFeatureExtractor(
        feature_size=extractor.feature_size,
        hop_length=extractor.hop_length,
        n_fft=extractor.n_fft,
        chunk_length=seconds,
    )
