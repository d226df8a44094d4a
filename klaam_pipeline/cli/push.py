"""`push`: upload to the Hub."""

from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Literal

from klaam_pipeline import api
from klaam_pipeline.cli.flags import Command, CommandOptions, flag


@dataclass(frozen=True, kw_only=True)
class Options(CommandOptions):
    folder: Path = flag(MISSING, "the output folder of prepare or train", positional=True)
    repo_id: str = flag(MISSING, "the repository, as owner/name", positional=True)
    repo_type: Literal["model", "dataset"] | None = flag(None, "what to push, from a folder that holds both")
    public: bool = flag(
        False, "make the repository public; by default it is private, as most corpora may not be shared"
    )
    with_lm: bool = flag(
        False, "let a public repository hold the model's language model, whose n-grams are the corpus's text"
    )
    license: str | None = flag(None, "the Hub's name for the licence, such as cc-by-4.0")
    hub_revision: str | None = flag(
        None, "the branch to push to, which is created if need be; by default main", alias="--revision"
    )
    dry_run: bool = flag(False, "show what would be uploaded, and upload nothing")


def run(options: Options) -> None:
    print(api.push(**options.keywords()))


COMMAND = Command(
    run=run,
    options=Options,
    usage="folder repo_id [options]",
    examples=["runs/mgb3 me/egyptian --license apache-2.0", "prepared/mgb3 me/mgb3-clips --dry_run"],
)
