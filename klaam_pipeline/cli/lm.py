"""`lm`: build an n-gram language model."""

from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from klaam_pipeline import api
from klaam_pipeline.cli.flags import (
    CORPUS_HELP,
    Command,
    CommandOptions,
    flag,
    shared_flags,
)
from klaam_pipeline.config.options import (
    OVERWRITE_HELP,
    WHERE_HELP,
    CorpusOptions,
    ScoringNormalization,
)


@dataclass(frozen=True, kw_only=True)
class Options(CommandOptions):
    sources: list[str] = flag(
        MISSING, f"each is a text file with one sentence on each line, a run, {CORPUS_HELP}", positional=True
    )
    output: Path = flag(MISSING, "the .arpa or .arpa.gz file to write")
    split: str = flag("train", "the split of each corpus")
    where: list[str] | None = flag(None, WHERE_HELP, repeats=True)
    order: int = flag(4, "the n-gram order, 2 to 6")
    normalization: ScoringNormalization | None = flag(
        None,
        "the speech model's text normalisation; by default that of a run among the sources, or else spoken",
    )
    no_prune: bool = flag(
        False, "keep the long n-grams that occur once, which makes the file three times as large"
    )
    overwrite: bool = flag(False, OVERWRITE_HELP)


def run(options: Options, **reading: Any) -> None:
    print(api.build_lm(prune=not options.no_prune, **options.keywords("no_prune"), **reading))


COMMAND = Command(
    run=run,
    options=Options,
    usage="sources [sources ...] --output FILE [options]",
    examples=["corpora/mgb3 news.txt --output arabic.arpa.gz"],
    shared=shared_flags(CorpusOptions, "channel", "audio_track", "join_seconds", "word_times"),
)
