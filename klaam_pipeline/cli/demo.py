"""`demo`: the whole job on a packaged corpus."""

from dataclasses import dataclass
from pathlib import Path

from klaam_pipeline.cli.flags import Command, CommandOptions, flag


@dataclass(frozen=True, kw_only=True)
class Options(CommandOptions):
    output_dir: Path = flag(Path("runs/demo"), "the folder for the model and its report")


def run(options: Options, flags: list[str]) -> None:
    from klaam_pipeline.demo.run import run_demo

    print(run_demo(options.output_dir, flags))


COMMAND = Command(
    run=run, options=Options, usage="[options]", examples=["--output_dir runs/demo"], takes_recipe_keys=True
)
