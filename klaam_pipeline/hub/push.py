"""Pushing a prepared dataset or a finished run."""

from pathlib import Path

from klaam_pipeline import terminal
from klaam_pipeline.errors import InputError
from klaam_pipeline.hub.cards import CARD_NAME
from klaam_pipeline.hub.dataset_upload import DatasetUpload
from klaam_pipeline.hub.model_upload import ModelUpload, has_own_lm
from klaam_pipeline.hub.repository import Repository
from klaam_pipeline.prepare import prepared_folder
from klaam_pipeline.run_layout import is_finished_run, is_run

_LM_WITHHELD = (
    "The language model and its weights are left out, since its n-grams are the corpus's text; if that may "
    "be published, run klaam-pipeline push with --public --with_lm"
)


def push(
    folder: Path,
    repo_id: str,
    public: bool,
    license: str | None,
    dry_run: bool,
    revision: str | None = None,
    *,
    with_lm: bool = False,
    kind: str | None = None,
) -> str:
    """Push a folder, and return what to tell the user. `kind` is needed only if the folder holds both.

    A dry run returns the card and the files that would be sent. It needs no token and no network.
    """
    kind = _repository_kind(folder, kind)
    if with_lm and not (kind == "model" and has_own_lm(folder)):
        raise InputError(f"{folder}: has no language model of its own; leave out --with_lm")
    if not dry_run:
        repository = Repository(repo_id, kind, public=public, revision=revision)
        return send(folder, repository, license, with_lm=with_lm)
    withholds_lm = kind == "model" and has_own_lm(folder) and public and not with_lm
    upload = _plan_upload(folder, kind, repo_id, license, withholds_lm)
    sizes = upload.sizes | {CARD_NAME: len(upload.card)}
    table = terminal.table(["file", "MB"], [(name, f"{size / 1e6:,.1f}") for name, size in sizes.items()])
    heading = f"Would send to the {_visibility(public)} {kind} {repo_id}:"
    paragraphs = [upload.card, heading, table]
    if isinstance(upload, DatasetUpload) and public:
        paragraphs.append(upload.describe_public())
    if withholds_lm:
        paragraphs.append(_LM_WITHHELD)
    return terminal.printable("\n\n".join(paragraphs))


def send(folder: Path, destination: Repository, license: str | None = None, *, with_lm: bool = False) -> str:
    """Push a folder to a repository that has been checked, and return what to tell the user."""
    withholds_lm = False
    if destination.kind == "model" and has_own_lm(folder) and not with_lm:
        destination.refresh()
        withholds_lm = destination.public
    _plan_upload(folder, destination.kind, destination.repo_id, license, withholds_lm).send(destination)
    outcome = f"Pushed to {destination}, which is {_visibility(destination.public)}"
    return f"{outcome}\n{_LM_WITHHELD}" if withholds_lm else outcome


def _repository_kind(folder: Path, asked_for: str | None) -> str:
    holds = {"dataset": prepared_folder.is_prepared(folder), "model": is_finished_run(folder)}
    kinds = [kind for kind, is_there in holds.items() if is_there and asked_for in (None, kind)]
    if len(kinds) > 1 or (kinds == ["dataset"] and is_run(folder) and not asked_for):
        raise InputError(f"{folder}: holds both a dataset and a run; say which to push with --repo_type")
    if kinds:
        return kinds[0]
    if any(holds.values()):
        raise InputError(f"{folder}: holds no {asked_for}; leave out --repo_type, or give another folder")
    raise InputError(
        f"{folder}: is neither a prepared dataset nor a finished run; give an output_dir of prepare or train"
    )


def _plan_upload(
    folder: Path, kind: str, repo_id: str, license: str | None, withholds_lm: bool
) -> DatasetUpload | ModelUpload:
    if kind == "dataset":
        return DatasetUpload(folder, license)
    return ModelUpload(folder, repo_id, license, withholds_lm=withholds_lm)


def _visibility(public: bool) -> str:
    return "public" if public else "private"
