"""`prepare`: cut a corpus into clips."""

from dataclasses import MISSING, dataclass
from typing import Any

from klaam_pipeline import api
from klaam_pipeline.cli.flags import Command, CommandOptions, flag, shared_flags
from klaam_pipeline.config.options import OVERWRITE_HELP, CorpusOptions, DType
from klaam_pipeline.errors import InputError
from klaam_pipeline.run_layout import REJECTED_NAME


@dataclass(frozen=True, kw_only=True)
class Options(CommandOptions):
    source: str = flag(MISSING, "a corpus folder, one transcript file, or a Hub dataset id", positional=True)
    output_dir: str = flag(MISSING, "the folder for the clips")
    split: str | None = flag(None, "prepare only this split; by default all")
    min_seconds: float | None = flag(None, "the minimum duration of a training clip (default: 0.3)")
    max_seconds: float | None = flag(None, "the maximum duration of a training clip (default: 20)")
    num_workers: int | None = flag(None, "the number of processes; by default one for each CPU core")
    group_by: list[str] | None = flag(
        None, "the columns to show the hours of; by default those with categories"
    )
    strict: bool = flag(False, "exit with code 2 if any row is rejected")
    overwrite: bool = flag(False, f"{OVERWRITE_HELP}, and clips whose audio the corpus now lacks")
    align_model: str | None = flag(
        None, "a CTC model that splits long segments between words, and gives every clip an alignment score"
    )
    min_align_score: float = flag(0.0, "reject clips with a lower alignment score, from 0 to 1")
    dtype: DType | None = flag(None, "the precision of --align_model (default: float32)")


def run(options: Options, **reading: Any) -> None:
    from klaam_pipeline.prepare import prepared_folder, summary

    folder = api.prepare(**options.keywords("group_by", "strict"), **reading)
    print("\n\n".join([summary.describe(folder), *summary.describe_categories(folder, options.group_by)]))
    if options.strict and prepared_folder.read_rejections(folder):
        raise InputError(f"{folder / REJECTED_NAME}: lists rejected rows; fix them, or leave out --strict")


COMMAND = Command(
    run=run,
    options=Options,
    usage="source --output_dir DIR [options]",
    examples=[
        "corpora/mgb3 --output_dir prepared/mgb3",
        "clips.csv --text_column sentence --dev_share 0.1 --output_dir prepared/clips",
    ],
    shared=shared_flags(CorpusOptions),
)
