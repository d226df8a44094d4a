"""`report`: write a folder's report again."""

from dataclasses import MISSING, dataclass
from pathlib import Path

from klaam_pipeline import api
from klaam_pipeline.cli.flags import Command, CommandOptions, flag
from klaam_pipeline.config.options import OVERWRITE_HELP


@dataclass(frozen=True, kw_only=True)
class Options(CommandOptions):
    folder: Path = flag(MISSING, "the output folder of prepare, label, train or evaluate", positional=True)
    overwrite: bool = flag(False, OVERWRITE_HELP)


def run(options: Options) -> None:
    print(api.report(**options.keywords()))


COMMAND = Command(
    run=run,
    options=Options,
    usage="folder",
    examples=["runs/mgb3"],
)
