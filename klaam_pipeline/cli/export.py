"""`export`: write a CTC model as ONNX."""

from dataclasses import MISSING, dataclass
from pathlib import Path

from klaam_pipeline import api
from klaam_pipeline.cli.flags import Command, CommandOptions, flag
from klaam_pipeline.config.options import OVERWRITE_HELP, ExportDType


@dataclass(frozen=True, kw_only=True)
class Options(CommandOptions):
    model: str = flag(MISSING, "a run, or any fine-tuned CTC model as a folder or a Hub id", positional=True)
    output_dir: Path = flag(MISSING, "the folder to write, which --model then takes")
    dtype: ExportDType = flag("float32", "the precision of the matrices; int8 is smaller and faster")
    target_lang: str | None = flag(None, "the language adapter of MMS; by default Arabic")
    overwrite: bool = flag(False, OVERWRITE_HELP)


def run(options: Options) -> None:
    print(api.export(**options.keywords()))


COMMAND = Command(
    run=run,
    options=Options,
    usage="model --output_dir DIR [options]",
    examples=["runs/mgb3 --output_dir models/mgb3 --dtype int8"],
)
