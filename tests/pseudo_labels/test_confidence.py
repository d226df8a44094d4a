import numpy as np
import pytest

from klaam_pipeline.inference.transcript import Transcript
from klaam_pipeline.pseudo_labels.confidence import CTCTranscript, confidence_of, frame_entropies
from klaam_pipeline.segment import Word


def test_a_ctc_confidence_counts_doubt_in_blank_frames_within_its_span():
    sure, torn = [1 - 1e-9, 1e-9], [0.5, 0.5]
    entropies = frame_entropies(np.log([sure, sure, sure, torn, torn, sure]))
    words = (Word("من", 0, 1), Word("لا", 5, 6))
    transcript = CTCTranscript(words=words, seconds=6, entropies=entropies, frame_seconds=1)
    assert confidence_of(transcript, (0, 3)) == 1
    assert confidence_of(transcript, (3, 6)) == 0.5
    assert confidence_of(transcript) == pytest.approx(0.5**0.5, abs=1e-4)
    assert confidence_of(transcript, (2, 4)) == 0


def test_another_confidence_is_a_geometric_mean_over_letters():
    words = (Word("في", 0, 1, confidence=0.125), Word("كتاب", 1, 2, confidence=1))
    assert confidence_of(Transcript(words, 2)) == 0.5
