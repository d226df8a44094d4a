"""Time `plan` on a large prepared corpus with three columns of metadata, beside the same with none."""

import argparse
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import corpora
from benchmarks.common.turns import ratios, spread, take_turns
from klaam_pipeline import terminal
from klaam_pipeline.config.load import load_recipe
from klaam_pipeline.data.run_size import plan_run

SHARD_CLIPS = 2_000
COLUMNS: corpora.Columns = {
    "dialect": ["Najdi", "Hijazi", "Khaliji", "Egyptian", "Levantine"],
    "gender": ["female", "male"],
    "age": [20, 35, 50],
}
USING_THEM = ["--where=age>=20", "--balance_by=dialect", "--group_by", "dialect", "gender"]


def time_plan(corpus: Path, flags: Sequence[str] = ()) -> float:
    from klaam_pipeline.data import filters, plan  # noqa: F401, since imports are not timed

    started = time.monotonic()
    plan_run(load_recipe(None, [f"--dataset_name={corpus}", *flags]), world_size=1)
    return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    lengths = corpora.draw_lengths(min(SHARD_CLIPS, arguments.clips))
    copies = arguments.clips // len(lengths)
    with TemporaryDirectory() as scratch:
        bare = corpora.write_prepared(Path(scratch, "bare"), lengths, copies)
        described = corpora.write_prepared(Path(scratch, "described"), lengths, copies, COLUMNS)
        contenders = {
            "no columns": partial(time_plan, bare),
            "three columns": partial(time_plan, described),
            "with where, balance_by and group_by": partial(time_plan, described, USING_THEM),
        }
        times = take_turns(contenders, arguments.rounds)
    rows = [(name, spread(seconds), ratios(seconds, times["no columns"])) for name, seconds in times.items()]
    print(terminal.table(["", "seconds", "this / no columns"], rows))


if __name__ == "__main__":
    main()
