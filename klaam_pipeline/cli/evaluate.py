"""`evaluate`: score a model on a corpus."""

from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from klaam_pipeline import api
from klaam_pipeline.cli.flags import (
    CACHE_HELP,
    CORPUS_HELP,
    PROTOCOL_HELP,
    Command,
    CommandOptions,
    flag,
    shared_flags,
)
from klaam_pipeline.config.options import (
    GROUP_BY_HELP,
    OVERWRITE_HELP,
    WHERE_HELP,
    CorpusOptions,
    DecodingOptions,
    DType,
    Protocol,
    ScoringNormalization,
)
from klaam_pipeline.run_layout import REPORT_NAME


@dataclass(frozen=True, kw_only=True)
class Options(CommandOptions):
    source: str | None = flag(None, CORPUS_HELP, positional=True)
    output_dir: Path = flag(MISSING, "the folder for the metrics, hypotheses and report")
    model: str | None = flag(None, "a CTC model, Whisper or a classifier, as a folder, a Hub id or an export")
    recipe: str | None = flag(None, "a recipe or a run whose evaluation to repeat, by default of its model")
    data_root: str | None = flag(None, "the folder that the recipe's corpus paths start from")
    group_by: list[str] | None = flag(None, GROUP_BY_HELP)
    split: str | None = flag(None, "the split to score; by default dev, or the only one")
    where: list[str] | None = flag(None, WHERE_HELP, repeats=True)
    protocol: Protocol | None = flag(None, PROTOCOL_HELP)
    normalization: ScoringNormalization | None = flag(
        None, "the text normalisation before scoring; by default the model's own"
    )
    dtype: DType = flag(
        "float32", "the precision; in float32 a score depends neither on the hardware nor on batching"
    )
    include_trained: bool = flag(False, "also use the clips that the model was trained on")
    cache_dir: str | None = flag(None, CACHE_HELP)
    overwrite: bool = flag(False, OVERWRITE_HELP)


def run(options: Options, **keywords: Any) -> None:
    from klaam_pipeline.scoring.tasks import scores_of

    metrics = api.evaluate(options.source, **options.keywords("source"), **keywords)
    print(f"{scores_of(metrics).describe(metrics)}\n\nThe report is {options.output_dir / REPORT_NAME}")


COMMAND = Command(
    run=run,
    options=Options,
    usage="(source --model MODEL | --recipe FILE) --output_dir DIR [options]",
    examples=[
        "corpora/mgb3 --model runs/mgb3 --split dev --output_dir scores",
        "--recipe runs/sada/recipe.yaml --group_by dialect gender --output_dir scores",
    ],
    shared=[*shared_flags(DecodingOptions, "dtype", "window_seconds", "vad"), *shared_flags(CorpusOptions)],
)
