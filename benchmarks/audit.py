"""How many planted errors `audit` ranks among the worst tenth of a corpus, and its speed without a model."""

import argparse
import csv
import json
import random
import resource
import subprocess
import sys
import time
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

KINDS = ("swapped", "missing", "added", "shifted")
PLANTED_SHARE = 0.05
WORDS = 3
SHIFT_SECONDS = 1.0


@dataclass(kw_only=True)
class Clip:
    id: str
    audio: str
    start: float
    end: float
    text: str
    speaker: str


def read_kaldi(folder: Path, recordings: int) -> list[Clip]:
    """Return the clips of a Kaldi folder's first recordings."""
    files = dict(line.split() for line in (folder / "wav.scp").read_text().splitlines()[:recordings])
    texts = dict(line.split(maxsplit=1) for line in (folder / "text").read_text().splitlines())
    speakers = dict(line.split() for line in (folder / "utt2spk").read_text().splitlines())
    return [
        Clip(
            id=name,
            audio=str((folder / files[recording]).resolve()),
            start=float(start),
            end=float(end),
            text=texts[name],
            speaker=speakers[name],
        )
        for name, recording, start, end in map(str.split, (folder / "segments").read_text().splitlines())
        if recording in files
    ]


def plant_errors(clips: list[Clip], rng: random.Random) -> dict[str, str]:
    """Spoil some clips in place, equally many of each kind, and return the kind of each by its id."""
    each = 2 * round(PLANTED_SHARE * len(clips) / len(KINDS) / 2)  # even, since texts are swapped in pairs
    true_texts = [clip.text.split() for clip in clips if len(clip.text.split()) > WORDS]
    eligible = [clip for clip in clips if len(clip.text.split()) > WORDS and clip.start > SHIFT_SECONDS]
    chosen = rng.sample(eligible, each * len(KINDS))
    swapped, missing, added, shifted = (chosen[number :: len(KINDS)] for number in range(len(KINDS)))
    for first, second in zip(swapped[::2], swapped[1::2], strict=True):
        first.text, second.text = second.text, first.text
    for clip in missing:
        words = clip.text.split()
        place = rng.randint(0, len(words) - WORDS)
        clip.text = " ".join(words[:place] + words[place + WORDS :])
    for clip in added:
        words = clip.text.split()
        place = rng.randint(0, len(words))
        clip.text = " ".join(words[:place] + rng.choice(true_texts)[:WORDS] + words[place:])
    for clip in shifted:
        shift = rng.choice([-SHIFT_SECONDS, SHIFT_SECONDS])
        clip.start = round(clip.start + shift, 2)
        clip.end = round(clip.end + shift, 2)
    return {clip.id: KINDS[number % len(KINDS)] for number, clip in enumerate(chosen)}


def plant(arguments: argparse.Namespace) -> None:
    """Write a corpus with errors in 5% of its training clips, and their list beside it."""
    train = []
    dev = []
    for reader in arguments.readers:
        train += read_kaldi(reader / "train", arguments.recordings)
        dev += read_kaldi(reader / "dev", 1)[: arguments.dev_clips]
    planted = plant_errors(train, random.Random(arguments.seed))
    (arguments.folder / "corpus").mkdir(parents=True)
    for split, clips in {"train": train, "dev": dev}.items():
        lines = [json.dumps(asdict(clip), ensure_ascii=False) + "\n" for clip in clips]
        (arguments.folder / f"corpus/{split}.jsonl").write_text("".join(lines))
    (arguments.folder / "planted.json").write_text(json.dumps(planted))
    print(f"Planted errors in {len(planted)} of {len(train)} training clips")


def count(arguments: argparse.Namespace) -> None:
    """Count the planted errors among the first rows of an audit of the training split."""
    planted = json.loads((arguments.folder / "planted.json").read_bytes())
    clips = len((arguments.folder / "corpus/train.jsonl").read_text().splitlines())
    with arguments.table.open(encoding="utf-8-sig", newline="") as table:
        listed = [row["id"] for row in csv.DictReader(table) if row["split"] == "train"]
    for name, ids in {"the worst tenth": listed[: clips // 10], "the whole table": listed}.items():
        found = Counter(planted[id] for id in ids if id in planted)
        by_kind = ", ".join(f"{kind} {found[kind]}/{Counter(planted.values())[kind]}" for kind in KINDS)
        print(f"In {name}, {len(ids)} of {clips} clips: {found.total()} of {len(planted)} ({by_kind})")


def speed(arguments: argparse.Namespace) -> None:
    """Time the whole command without a model. Pin it to one core, as with taskset."""
    hours = (
        sum(json.loads((arguments.prepared / "klaam_dataset.json").read_bytes())["seconds"].values()) / 3600
    )
    with TemporaryDirectory() as folder:
        began = time.perf_counter()
        command = [
            sys.executable,
            "-m",
            "klaam_pipeline",
            "audit",
            arguments.prepared,
            "--output_dir",
            folder,
        ]
        subprocess.run(command, check=True, capture_output=True)
        seconds = time.perf_counter() - began
    peak_mib = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024
    print(
        f"{hours:.1f} h in {seconds:.1f} s: {3600 * hours / seconds:,.0f} times real time, "
        f"in {peak_mib:.0f} MiB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    planting = commands.add_parser("plant", help=plant.__doc__)
    planting.add_argument("folder", type=Path)
    planting.add_argument("readers", type=Path, nargs="+", help="folders with Kaldi's train and dev")
    planting.add_argument("--recordings", type=int, default=4, help="of each reader's train")
    planting.add_argument("--dev_clips", type=int, default=25, help="of each reader")
    planting.add_argument("--seed", type=int, default=0)
    planting.set_defaults(run=plant)
    counting = commands.add_parser("count", help=count.__doc__)
    counting.add_argument("folder", type=Path, help="the folder that plant wrote")
    counting.add_argument("table", type=Path, help="the audit.csv of its corpus")
    counting.set_defaults(run=count)
    timing = commands.add_parser("speed", help=speed.__doc__)
    timing.add_argument("prepared", type=Path, help="a prepared folder")
    timing.set_defaults(run=speed)
    arguments = parser.parse_args()
    arguments.run(arguments)


if __name__ == "__main__":
    main()
