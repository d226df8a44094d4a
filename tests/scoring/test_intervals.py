"""Intervals and tests resample speakers or recordings, whose clips err together."""

import numpy as np
import pytest

import klaam_pipeline as kp
from klaam_pipeline.scoring import summary
from klaam_pipeline.scoring.accuracy import LabelScores
from klaam_pipeline.scoring.bootstrap import Units
from klaam_pipeline.scoring.error_rates import Scores
from klaam_pipeline.scoring.protocols import ScoringRules
from klaam_pipeline.scoring.utterances import Utterance


def utterances(speakers=0, recordings=0, is_wrong=lambda number: number % 2):
    return [
        Utterance(
            id=str(number),
            text="لا" if is_wrong(number) else "نعم",
            references=("نعم",),
            speaker=f"s{number % speakers}" if speakers else "",
            recording=f"r{number % recordings}" if recordings else "",
        )
        for number in range(400)
    ]


@pytest.mark.parametrize(
    ("speakers", "recordings", "name", "count"),
    [
        (10, 20, "speakers", 10),
        (2, 20, "recordings", 20),
        (400, 20, "recordings", 20),
        (400, 400, "speakers", 400),
        (2, 400, "clips", 400),
        (0, 9, "clips", 400),
    ],
)
def test_the_units_are_speakers_or_recordings_if_there_are_ten(speakers, recordings, name, count):
    units = Units.of(utterances(speakers, recordings))
    assert units.name == name
    assert len(units) == count


def test_ten_speakers_are_ten_observations():
    by_speaker, by_clip = (Scores(utterances(count), ScoringRules()).results() for count in (10, 2))
    assert np.ptp(by_speaker["wer_interval"]) == pytest.approx(0.6, abs=0.11)
    assert np.ptp(by_clip["wer_interval"]) == pytest.approx(0.1, abs=0.02)
    assert summary.FEW_SPEAKERS in summary.describe_error_rates(by_clip)
    assert summary.FEW_SPEAKERS not in summary.describe_error_rates(by_speaker)


def test_a_gain_on_one_speaker_of_ten_is_not_significant():
    better = Scores(utterances(10, is_wrong=lambda number: number % 2 and number % 10 != 1), ScoringRules())
    assert Scores(utterances(10), ScoringRules()).compare(better)["wer"]["p_value"] == 1


def test_a_classifiers_accuracy_is_as_unsure_as_its_speakers():
    rows = [
        Utterance(id=row.id, text=row.text, references=("نعم",), speaker=row.speaker)
        for row in utterances(10)
    ]
    assert np.ptp(LabelScores(rows).results()["accuracy_interval"]) > 0.4


def test_mgb3_dev_is_resampled_by_programme(real_data):
    folder = real_data / "mgb3-dev"
    metrics = kp.score(
        references=folder / "text_noverlap.Alaa",
        hypotheses=folder / "hyp_chainTDNN_MGB2.QCRI",
        protocol="mgb3",
    )
    assert metrics["resampled"] == "recordings"
    assert metrics["wer_interval"] == pytest.approx([0.58, 0.69], abs=0.015)
