"""`tune`: choose a language model's weights."""

from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from klaam_pipeline import api
from klaam_pipeline.cli.flags import (
    CACHE_HELP,
    CORPUS_HELP,
    PROTOCOL_HELP,
    SEARCH_SCORES,
    Command,
    CommandOptions,
    flag,
    shared_flags,
)
from klaam_pipeline.config.options import (
    OVERWRITE_HELP,
    WHERE_HELP,
    CorpusOptions,
    DecodingOptions,
    DType,
    Protocol,
    ScoringNormalization,
)


@dataclass(frozen=True, kw_only=True)
class Options(CommandOptions):
    source: str = flag(MISSING, CORPUS_HELP, positional=True)
    model: str = flag(MISSING, "a fine-tuned CTC model, as a folder, a Hub id or an export")
    lm: Path | None = flag(None, "a language model, as ARPA or a KenLM binary; by default the model's own")
    beam_size: int = flag(api.TUNING_BEAM_SIZE, "the beam width")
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
    print(api.tune(options.source, **options.keywords("source"), **keywords))


COMMAND = Command(
    run=run,
    options=Options,
    usage="source --model MODEL [options]",
    examples=["corpora/mgb3 --model runs/mgb3 --lm arabic.arpa.gz"],
    shared=[
        *shared_flags(DecodingOptions, "lm", "beam_size", "dtype", "window_seconds", "vad", *SEARCH_SCORES),
        *shared_flags(CorpusOptions, "label_column"),
    ],
)
