"""`score`: score files of hypotheses."""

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
    CORRECTIONS_HELP,
    ENCODING_HELP,
    GROUP_BY_HELP,
    Protocol,
    ScoringNormalization,
    Script,
    TaskName,
)


@dataclass(frozen=True, kw_only=True)
class Options(CommandOptions):
    hypothesis: Path = flag(
        MISSING,
        "the system's transcripts: Kaldi text, JSON lines, CSV, trn, CTM, subtitles or bare sentences",
    )
    reference: list[Path] = flag(
        MISSING, "the correct transcripts, in one file for each annotator, or a corpus"
    )
    compare: Path | None = flag(None, "a second system's hypotheses, for a paired significance test")
    hypothesis_column: str | None = flag(None, "the column of hypotheses; by default pred_text, or text")
    reference_column: str | None = flag(None, "the column of references; by default text")
    split: str | None = flag(None, "the split of a corpus; by default dev, or the only one")
    group_by: list[str] | None = flag(None, GROUP_BY_HELP)
    corrections: Path | None = flag(None, CORRECTIONS_HELP)
    protocol: Protocol | None = flag(None, PROTOCOL_HELP)
    normalization: ScoringNormalization | None = flag(
        None, "the text normalisation before scoring; by default the profile named default"
    )
    script: Script = flag(
        "auto", "whether transcripts are Buckwalter transliteration; auto decides for each file"
    )
    encoding: str | None = flag(None, ENCODING_HELP)
    task: TaskName = flag("recognition", "whether the files hold text or labels")
    labels: Path | None = flag(None, "the classes of a hypothesis's scores, one on each line")
    json: bool = flag(False, JSON_HELP)


def run(options: Options) -> None:
    from klaam_pipeline.scoring.tasks import scores_of

    keywords = options.keywords("hypothesis", "reference", "json")
    metrics = api.score(hypotheses=options.hypothesis, references=options.reference, **keywords)
    print(as_json(metrics) if options.json else scores_of(metrics).describe(metrics))


COMMAND = Command(
    run=run,
    options=Options,
    usage="--hypothesis FILE --reference FILE [FILE ...] [options]",
    examples=[
        "--hypothesis system.txt --reference dev.txt",
        "--hypothesis old.ctm --compare new.ctm --reference dev.stm",
        "--task classification --hypothesis scores.csv --labels classes.txt --reference utt2lang",
    ],
)
