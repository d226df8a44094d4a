"""Without probabilities, a corpus's share follows its size and its speakers."""

import json

import numpy as np
import pytest

from tests.making import recording, write_rows

CLIPS = 64


def corpus_of(folder, speaker_of):
    recording(folder / "all.wav", np.random.default_rng(len(folder.name)).normal(0, 0.1, CLIPS * 16_000))
    rows = [
        {"audio": "all.wav", "start": clip, "end": clip + 1, "text": "نعم", "speaker": speaker_of(clip)}
        for clip in range(CLIPS)
    ]
    return write_rows(folder / "train.jsonl", rows).parent


@pytest.mark.parametrize(
    ("speaker_of", "flags", "share"),
    [
        (lambda clip: f"voice {clip % 32}", [], 2 / 3),
        (lambda clip: f"voice {clip % 32}", ["--no_weight_by_speakers"], 1 / 2),
        (lambda clip: f"voice {clip % 32}", ["--num_train_epochs=2"], 1 / 2),
        (lambda clip: f"voice {clip % 32}", ["--probabilities", "0.1", "0.9"], 0.1),
        (lambda clip: f"clip {clip}", [], 1 / 2),
        (lambda _: "", [], 1 / 2),
    ],
)
def test_an_hour_of_32_speakers_counts_as_two_of_one(tmp_path, cli, speaker_of, flags, share):
    corpora = [corpus_of(tmp_path / "crowd", speaker_of), corpus_of(tmp_path / "reader", lambda _: "one")]
    settings = [f"--cache_dir={tmp_path}", "--preprocessing_num_workers=1", *flags]
    code, printed, logged = cli("plan", "--json", "--dataset_name", *corpora, *settings)
    assert code == 0, logged
    assert json.loads(printed)["corpora"][0]["planned_share"] == pytest.approx(share, abs=0.01)
