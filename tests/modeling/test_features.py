import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import SeamlessM4TFeatureExtractor, Wav2Vec2Config, Wav2Vec2FeatureExtractor

from klaam_pipeline import audio
from klaam_pipeline.modeling.features import Featurizer
from klaam_pipeline.modeling.inputs import Filterbank
from tests.making import spoken


def assert_same_features(clips, extractor, tolerance):
    features, lengths = Filterbank(extractor)(clips)
    features = torch.from_numpy(features)
    expected = extractor(clips, sampling_rate=16_000, return_tensors="pt")
    assert lengths == expected["attention_mask"].sum(-1).tolist()
    torch.testing.assert_close(features, expected["input_features"], atol=tolerance, rtol=0)


@settings(max_examples=25)
@given(
    st.lists(st.integers(1_500, 9_000), min_size=1, max_size=4), st.sampled_from([1e-4, 0.3]), st.floats(0, 1)
)
def test_filterbank_features_and_padding_match_transformers(lengths, level, padding_value):
    rng = np.random.default_rng(0)
    clips = [rng.normal(level / 2, level, length).astype(np.float32) for length in lengths]
    assert_same_features(clips, SeamlessM4TFeatureExtractor(padding_value=padding_value), 1e-4)


def test_filterbank_matches_transformers_on_real_speech(real_data):
    files = sorted((real_data / "arabic/commonlanguage/audio").iterdir())[:4]
    clips = [np.concatenate(list(audio.stream(file))) for file in files]
    assert_same_features(clips, SeamlessM4TFeatureExtractor(), 1e-4)


def test_filterbank_matches_transformers_in_the_empty_bands_of_pure_tones():
    clip = audio.from_flac(audio.to_flac(spoken("باب سلم", np.random.default_rng(0))))
    assert_same_features([clip], SeamlessM4TFeatureExtractor(), 1e-4)


@settings(max_examples=25)
@given(st.lists(st.integers(400, 9_000), min_size=1, max_size=4), st.sampled_from([1e-4, 0.3]), st.booleans())
def test_featurizer_matches_the_waveform_extractor_bit_for_bit(lengths, level, do_normalize):
    rng = np.random.default_rng(0)
    extractor = Wav2Vec2FeatureExtractor(do_normalize=do_normalize)
    clips = [rng.normal(level / 2, level, length).astype(np.float32) for length in lengths]
    expected = extractor(
        clips, sampling_rate=16_000, padding=True, return_attention_mask=True, return_tensors="pt"
    )
    assert torch.equal(Featurizer(Wav2Vec2Config(), extractor)(clips)[0], expected["input_values"])


def test_filterbank_of_digital_silence_gives_zeros():
    features, _ = Filterbank(SeamlessM4TFeatureExtractor())([np.zeros(8_000, np.float32)])
    assert np.abs(features).max() == pytest.approx(0)
