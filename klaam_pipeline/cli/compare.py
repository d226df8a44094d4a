"""`compare`: show systems side by side."""

import logging
from dataclasses import MISSING, dataclass
from pathlib import Path

from klaam_pipeline import api
from klaam_pipeline.cli.flags import (
    JSON_HELP,
    PROTOCOL_HELP,
    Command,
    CommandOptions,
    as_json,
    flag,
)
from klaam_pipeline.config.options import (
    GROUP_BY_HELP,
    OVERWRITE_HELP,
    Protocol,
    ScoringNormalization,
)
from klaam_pipeline.run_layout import REPORT_NAME

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Options(CommandOptions):
    systems: list[Path] = flag(
        MISSING, "runs, output folders of evaluate, or files of hypotheses", positional=True
    )
    reference: Path | None = flag(None, "the references, for files that lack them")
    group_by: list[str] | None = flag(None, GROUP_BY_HELP)
    protocol: Protocol | None = flag(None, PROTOCOL_HELP)
    normalization: ScoringNormalization | None = flag(
        None, "the text normalisation before scoring; by default the one that the folders were scored with"
    )
    json: bool = flag(False, JSON_HELP)
    output_dir: Path | None = flag(None, "write that JSON and a report.html here")
    overwrite: bool = flag(False, OVERWRITE_HELP)


def run(options: Options) -> None:
    from klaam_pipeline.evaluation import comparison_page

    results = api.compare(**options.keywords("json")).results
    print(as_json(results) if options.json else comparison_page.describe(results))
    if options.output_dir:
        logger.info("The report is %s", options.output_dir / REPORT_NAME)


COMMAND = Command(
    run=run,
    options=Options,
    usage="system system [system ...] [options]",
    examples=[
        "runs/a runs/b --group_by dialect --output_dir comparison",
        "old.txt new.txt --reference dev.txt",
    ],
)
