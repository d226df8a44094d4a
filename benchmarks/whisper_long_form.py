"""Score transformers' own long-form decoding of a recording, by a Whisper model, beside its transcript."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import transformers

import klaam_pipeline as kp
from klaam_pipeline import audio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("recording", type=Path, help="an audio file whose speech is all transcribed")
    parser.add_argument("clips", type=Path, help="the hypotheses.jsonl that evaluate wrote for its clips")
    arguments = parser.parse_args()
    clips = [json.loads(line) for line in arguments.clips.read_bytes().splitlines()]
    reference = " ".join(clip["references"][0] for clip in clips)
    recognise = transformers.pipeline("automatic-speech-recognition", model=arguments.model)
    samples = np.concatenate(list(audio.stream(arguments.recording)))
    greedy = {"language": "ar", "task": "transcribe", "num_beams": 1}
    output: Any = recognise(samples, return_timestamps=True, generate_kwargs=greedy)
    texts = {"clip by clip": " ".join(clip["text"] for clip in clips), "long-form": output["text"]}
    for name, text in texts.items():
        scores: Any = kp.score(references=[reference], hypotheses=[text], normalization="folded")
        print(f"{name}: WER {scores['wer']:.2%}, CER {scores['cer']:.2%}, words {scores['words']}")
    print(f"{len(output['chunks'])} timed segments, for {len(clips)} clips")


if __name__ == "__main__":
    main()
