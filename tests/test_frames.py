import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from klaam_pipeline.frames import (
    DecoderWindow,
    convolved_frames,
    convolved_length,
    ctc_frames_needed,
    wav2vec2_frames,
)


@given(st.integers(9, 60), st.integers(1, 9), st.integers(1, 5), st.integers(0, 2))
def test_convolved_length_is_that_of_a_real_convolution(length, kernel, stride, padding):
    output = torch.conv1d(torch.zeros(1, length), torch.zeros(1, 1, kernel), stride=stride, padding=padding)
    assert convolved_length(length, kernel, stride, padding) == output.shape[1]
    assert convolved_length(torch.tensor(length), kernel, stride, padding) == output.shape[1]


def test_wav2vec2_frames_are_those_of_its_seven_convolutions():
    samples = range(4_000)
    expected = convolved_frames(samples, kernels=[10, 3, 3, 3, 3, 2, 2], strides=[5, 2, 2, 2, 2, 2, 2])
    assert wav2vec2_frames(samples).tolist() == expected.tolist()
    assert wav2vec2_frames([0, 399, 400, 3_280, 16_000]).tolist() == [0, 0, 1, 10, 49]


def test_padding_gives_no_frames_to_an_empty_input():
    assert convolved_frames([0, 1], kernels=[2], strides=[2], padding=1).tolist() == [0, 1]


@pytest.mark.parametrize("labels", [[1, 2], [1, 1], [1, 1, 1, 2, 1]])
def test_ctc_frames_needed_is_the_fewest_with_a_finite_loss(labels):
    def loss(frames):
        log_probabilities = torch.zeros(frames, 1, 3).log_softmax(-1)
        return torch.nn.functional.ctc_loss(
            log_probabilities, torch.tensor([labels]), [frames], [len(labels)]
        )

    assert loss(ctc_frames_needed(labels)).isfinite()
    assert loss(ctc_frames_needed(labels) - 1).isinf()


@given(st.text("aب€ ", max_size=20), st.integers(1, 3))
def test_a_text_fits_the_decoder_exactly_when_its_tokens_do(text, bytes_in_token):
    def count_tokens(text):
        return len(f" {text}".encode()[::bytes_in_token])

    window = DecoderWindow(seconds=30, samples=480_000, positions=15, count_tokens=count_tokens)
    assert window.has_room_for(text) == (count_tokens(text) <= 8)
