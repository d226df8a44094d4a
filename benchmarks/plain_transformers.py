"""Run a trained model in plain transformers: on dev clips one by one, and on a speaker's clips joined."""

import argparse
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import transformers

import klaam_pipeline as kp
from klaam_pipeline import audio, terminal
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.data.load import load_evaluation
from klaam_pipeline.run_layout import RECIPE_NAME

JOINED_SECONDS = 20

Clip = dict[str, Any]


def join_by_speaker(clips: list[Clip]) -> Iterator[list[Clip]]:
    """Yield runs of one speaker's clips that last up to JOINED_SECONDS."""
    for _, own_clips in groupby(
        sorted(clips, key=lambda clip: clip["speaker"]), lambda clip: clip["speaker"]
    ):
        run: list[Clip] = []
        for clip in own_clips:
            if run and sum(each["seconds"] for each in [*run, clip]) > JOINED_SECONDS:
                yield run
                run = []
            run.append(clip)
        yield run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a finished run")
    parser.add_argument("--minutes", type=float, default=4, help="of each of its dev corpora")
    arguments = parser.parse_args()
    recognise = transformers.pipeline("automatic-speech-recognition", model=str(arguments.run))

    def transcribe(clips: list[Clip]) -> str:
        return recognise(np.concatenate([audio.from_flac(clip["audio"]["bytes"]) for clip in clips]))["text"]

    rows = []
    for corpus in load_evaluation(load_recipe(arguments.run / RECIPE_NAME)):
        count = int(corpus.seconds.cumsum().searchsorted(60 * arguments.minutes)) + 1
        runs = [run for run in join_by_speaker(corpus.clips.to_list()[:count]) if len(run) > 1]
        references = [" ".join(clip["text"] for clip in run) for run in runs]
        alone = [" ".join(transcribe([clip]) for clip in run) for run in runs]
        scores: Any = kp.score(
            references=references,
            hypotheses=alone,
            compare=list(map(transcribe, runs)),
            normalization="folded",
        )
        rates = [f"{rate:.2%}" for rate in (scores["wer"], scores["comparison"]["wer"]["other"])]
        rows.append([corpus.name, str(sum(map(len, runs))), str(scores["words"]["reference"]), *rates])
    print(terminal.table(["corpus", "clips", "words", "WER one by one", "WER joined"], rows))


if __name__ == "__main__":
    main()
