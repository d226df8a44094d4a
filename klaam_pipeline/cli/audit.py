"""`audit`: find a corpus's doubtful clips."""

from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from klaam_pipeline import api
from klaam_pipeline.cli.flags import (
    CACHE_HELP,
    CORPUS_HELP,
    SEARCH_SCORES,
    Command,
    CommandOptions,
    flag,
    shared_flags,
)
from klaam_pipeline.config.options import OVERWRITE_HELP, CorpusOptions, DecodingOptions


@dataclass(frozen=True, kw_only=True)
class Options(CommandOptions):
    source: str = flag(MISSING, CORPUS_HELP, positional=True)
    output_dir: Path = flag(MISSING, "the folder for audit.csv and report.html")
    model: str | None = flag(None, "a CTC model or Whisper, to compare each text with what it hears")
    split: str | None = flag(None, "audit only this split; by default all")
    cache_dir: str | None = flag(None, CACHE_HELP)
    overwrite: bool = flag(False, OVERWRITE_HELP)


def run(options: Options, **keywords: Any) -> None:
    print(api.audit(options.source, **options.keywords("source"), **keywords))


COMMAND = Command(
    run=run,
    options=Options,
    usage="source --output_dir DIR [--model MODEL] [options]",
    examples=["corpora/talks --output_dir audit", "corpora/talks --model runs/talks --output_dir audit"],
    shared=[
        *shared_flags(DecodingOptions, "lm", "beam_size", "window_seconds", "vad", *SEARCH_SCORES),
        *shared_flags(CorpusOptions),
    ],
)
