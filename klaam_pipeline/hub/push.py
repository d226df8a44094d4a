"""Pushing a prepared dataset or a finished run, whichever a folder holds."""

from pathlib import Path

from klaam_pipeline import terminal
from klaam_pipeline.clips import prepared_folder
from klaam_pipeline.errors import InputError
from klaam_pipeline.hub.cards import CARD_NAME
from klaam_pipeline.hub.dataset_upload import DatasetUpload
from klaam_pipeline.hub.model_upload import ModelUpload
from klaam_pipeline.hub.repository import Repository
from klaam_pipeline.run_layout import is_finished_run


def push(
    folder: Path, repo_id: str, public: bool, license: str | None, dry_run: bool, revision: str | None = None
) -> str:
    """Push a folder, and return what to tell the user.

    A dry run returns the card and the files that would be sent. It needs no token and no network.
    """
    kind = _repository_kind(folder)
    if not dry_run:
        return send(folder, Repository(repo_id, kind, public=public, revision=revision), license)
    upload = _plan_upload(folder, repo_id, license)
    sizes = upload.sizes | {CARD_NAME: len(upload.card)}
    table = terminal.table(["file", "MB"], [(name, f"{size / 1e6:,.1f}") for name, size in sizes.items()])
    heading = f"Would send to the {_visibility(public)} {kind} {repo_id}:"
    return terminal.printable("\n\n".join([upload.card, heading, table]))


def send(folder: Path, destination: Repository, license: str | None = None) -> str:
    """Push a folder to a repository that has been checked, and return what to tell the user."""
    _plan_upload(folder, destination.repo_id, license).send(destination)
    return f"Pushed to {destination}, which is {_visibility(destination.public)}"


def _repository_kind(folder: Path) -> str:
    if prepared_folder.is_prepared(folder):
        return "dataset"
    if is_finished_run(folder):
        return "model"
    raise InputError(
        f"{folder}: is neither a prepared dataset nor a finished run; give an output_dir of prepare or train"
    )


def _plan_upload(folder: Path, repo_id: str, license: str | None) -> DatasetUpload | ModelUpload:
    if _repository_kind(folder) == "dataset":
        return DatasetUpload(folder, license)
    return ModelUpload(folder, repo_id, license)


def _visibility(public: bool) -> str:
    return "public" if public else "private"
