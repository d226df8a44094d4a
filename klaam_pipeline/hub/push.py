"""Pushing whatever a folder holds."""

from pathlib import Path

from klaam_pipeline import terminal
from klaam_pipeline.clips import prepared_folder
from klaam_pipeline.errors import InputError
from klaam_pipeline.hub.dataset_upload import DatasetUpload
from klaam_pipeline.hub.model_upload import ModelUpload
from klaam_pipeline.hub.repository import Repository
from klaam_pipeline.run_layout import is_finished_run


def push(folder: Path, repo_id: str, public: bool, license: str | None, dry_run: bool) -> str:
    """What was sent, or would be. A dry run needs no token and no network."""
    kind = _kind(folder)
    if not dry_run:
        return send(folder, Repository(repo_id, kind, public=public), license)
    upload = _upload(folder, repo_id, license)
    files = [
        (name, f"{size / 1e6:,.1f}")
        for name, size in (upload.sizes | {"README.md": len(upload.card)}).items()
    ]
    heading = f"Would send to the {'public' if public else 'private'} {kind} {repo_id}:"
    return terminal.printable("\n\n".join([upload.card, heading, terminal.table(["file", "MB"], files)]))


def send(folder: Path, destination: Repository, license: str | None = None) -> str:
    _upload(folder, destination.repo_id, license).send(destination)
    return f"Pushed to {destination}, which is {'public' if destination.public else 'private'}"


def _kind(folder: Path) -> str:
    if prepared_folder.is_prepared(folder):
        return "dataset"
    if is_finished_run(folder):
        return "model"
    raise InputError(
        f"{folder}: is neither a prepared dataset nor a finished run; give an output_dir of prepare or train"
    )


def _upload(folder: Path, repo_id: str, license: str | None) -> DatasetUpload | ModelUpload:
    return (
        DatasetUpload(folder, license)
        if _kind(folder) == "dataset"
        else ModelUpload(folder, repo_id, license)
    )
