"""Train a classifier on the 40 words of Arabic Speech Commands, and score it on the dev speakers."""

import argparse
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from klaam_pipeline.cli import main as run_command
from klaam_pipeline.storage.outputs import write_json_lines

SETTINGS = [
    *("--task=classification", "--label_column=word", "--model=openai/whisper-base", "--crop_seconds=1"),
    *("--batch_seconds=24", "--max_steps=400", "--learning_rate=2e-4", "--mask_time_prob=0.1"),
    *("--speed_perturbation", "0.9", "1", "1.1", "--save_strategy=no"),
]


def write_manifest(corpus: Path, file: Path, *, with_dev: bool) -> None:
    """Write a row for each line of words.ctm. A recording is one speaker's."""
    dev_lines = "".join(text.read_text("utf-8") for text in corpus.glob("mgb3/dev/*/text*"))
    rows = []
    for line in (corpus / "words.ctm").read_text("utf-8").splitlines():
        recording, _, start, duration, word = line.split(maxsplit=4)
        audio = str((corpus / "mgb3" / "wav" / f"{recording}.flac").resolve())
        split = "dev" if recording in dev_lines else "train"
        if with_dev or split == "train":
            rows.append({"audio": audio, "start": start, "duration": duration, "word": word, "split": split})
    write_json_lines(file, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to train.")
    parser.add_argument("corpus", type=Path, help="the folder with words.ctm and mgb3")
    parser.add_argument("--tune", action="store_true", help="score on training speakers that are set aside")
    arguments, flags = parser.parse_known_args()
    with TemporaryDirectory() as scratch:
        manifest = Path(scratch, "words.jsonl")
        write_manifest(arguments.corpus, manifest, with_dev=not arguments.tune)
        folders = [f"--dataset_name={manifest}", f"--cache_dir={scratch}", f"--output_dir={scratch}/run"]
        started = time.monotonic()
        holdout = ["--dev_share=0.25"] if arguments.tune else []
        run_command(["train", *SETTINGS, *folders, *holdout, *flags])
        print(f"{(time.monotonic() - started) / 60:.1f} minutes, from the corpus's files to the score")


if __name__ == "__main__":
    main()
