"""Find a model's files, in its folder or on the Hub, and tell a missing file from a failed download."""

import logging
import os
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    HFValidationError,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import validate_repo_id

from klaam_pipeline.corpora.hub_errors import is_outage
from klaam_pipeline.errors import HubUnreachableError, InputError
from klaam_pipeline.run_layout import CHECKPOINT_PREFIX, EXPORT_NAME, MODEL_CONFIG_NAME, ONNX_NAME, is_export

logger = logging.getLogger(__name__)

_HUB_LOOKUP_SECONDS = 5


def expand_home(name: str) -> str:
    """Return `name` with a leading ~ expanded, which transformers does not do."""
    return os.path.expanduser(name)  # noqa: PTH111, since Path would turn ./name into a Hub id


def require_model(name: str) -> None:
    """Refuse a name that is not a model's folder, unless it may be a model's id on the Hub."""
    path = Path(expand_home(name))
    if path.is_dir():
        _require_config_file(name, path)
        return
    if path.exists():
        raise InputError(f"{name}: is a file; give the folder that holds the model's {MODEL_CONFIG_NAME}")
    if not _is_valid_hub_id(name):
        raise InputError(f"{name}: folder not found; {_advise_on_path(path)}")
    if path.parent.is_dir() and not _is_cached(name):
        # Most likely a mistyped path, but a folder here may share its name with an owner on the Hub.
        logger.warning("%s: folder not found; looking for a model with this id on the Hub", name)
        lookup_error = _look_up(name)
        if lookup_error and not isinstance(lookup_error, GatedRepoError):
            raise InputError(
                f"{name}: folder not found, and no Hub model with this id either; {_advise_on_path(path)}"
            )


def has_any_file(name: str, files: Sequence[str], extras: Sequence[str] = ()) -> bool:
    """Return whether the model has any of `files`. From the Hub, download them and its `extras`.

    transformers takes a file that it fails to download for one that the model lacks, and goes on without it.
    It does fall back on the cache, so call this first.

    Raises:
        HubUnreachableError: A download failed, or the Hub is down and the cache does not hold the answer.
    """
    folder = Path(expand_home(name))
    if folder.is_dir():
        return any(os.path.lexists(folder / file) for file in files)  # a broken link is a damaged file
    # The cache also records the files that the Hub is known to lack.
    unknown = [file for file in (*files, *extras) if try_to_load_from_cache(name, file) is None]
    outage = _look_up(name) if unknown else None
    if outage is None:
        for file in unknown:
            _download_if_present(name, file)
    if any(_is_cached(name, file) for file in files):
        return True
    for file in files:
        if outage and file in unknown:
            raise _download_error(name, file, outage) from outage
    return False


def is_missing_file(error: BaseException) -> bool:
    """Return whether a download got a 404. A mirror's lacks the header by which the client knows one."""
    answers = [found for found in (error, error.__cause__) if isinstance(found, HfHubHTTPError)]
    return any(answer.response.status_code == HTTPStatus.NOT_FOUND for answer in answers)


def explain_hub_error(name: str, error: BaseException) -> InputError | None:
    """Return the error to raise if the Hub is why loading `name` failed, or else None."""
    if Path(expand_home(name)).is_dir():
        return None
    for cause in _find_causes(name, error):
        if isinstance(cause, GatedRepoError):
            return InputError(f"{name}: is a gated model; request access on the Hub, and run `hf auth login`")
        if isinstance(cause, RepositoryNotFoundError):
            return InputError(
                f"{name}: folder not found, and no Hub model with this id either; check the path or the id, "
                "and for a private model run `hf auth login`"
            )
        if is_outage(cause):
            reason = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else "cannot be reached"
            return HubUnreachableError(
                f"{name}: folder not found, and the model is not cached and cannot be downloaded "
                f"({constants.ENDPOINT}: {reason}); check the path, or else the connection to the Hub"
            )
    return None


def _require_config_file(name: str, folder: Path) -> None:
    if (folder / MODEL_CONFIG_NAME).is_file():
        return
    if is_export(folder):
        raise InputError(
            f"{name}: is an export, which only decodes speech; give the run that it was made from"
        )
    if (folder / ONNX_NAME).exists():
        raise InputError(f"{name}: has ONNX but no {EXPORT_NAME}; copy all that klaam-pipeline export wrote")
    if any(folder.glob(f"{CHECKPOINT_PREFIX}*/{MODEL_CONFIG_NAME}")):
        advice = f"let the training run finish, or give one of its {CHECKPOINT_PREFIX}N folders"
    else:
        advice = "give the folder of a saved model, or a model's id on the Hub"
    raise InputError(f"{name}: cannot be loaded, because the folder has no {MODEL_CONFIG_NAME}; {advice}")


def _advise_on_path(path: Path) -> str:
    """Suggest a model folder beside `path` that has a similar name."""
    models = [file.parent.name for file in path.parent.glob(f"*/{MODEL_CONFIG_NAME}")]
    nearest = get_close_matches(path.name, models, n=1)
    return f"did you mean {path.parent / nearest[0]}?" if nearest else "check the path"


def _is_valid_hub_id(name: str) -> bool:
    try:
        validate_repo_id(name)
    except HFValidationError:
        return False
    return True


def _is_cached(repo_id: str, file: str = MODEL_CONFIG_NAME) -> bool:
    return isinstance(try_to_load_from_cache(repo_id, file), str)


def _download_if_present(repo_id: str, file: str) -> None:
    try:
        hf_hub_download(repo_id, file)
    except Exception as error:  # the client's errors share no base class
        if is_missing_file(error):
            return
        raise _download_error(repo_id, file, error) from error


def _download_error(repo_id: str, file: str, error: BaseException) -> InputError:
    cause = error.__cause__ or error
    if constants.HF_HUB_OFFLINE:
        reason = "HF_HUB_OFFLINE is set"
    elif answer := next((found for found in (error, cause) if isinstance(found, HfHubHTTPError)), None):
        reason = f"HTTP {answer.response.status_code}"
    else:
        reason = str(cause).partition("\n")[0] or "cannot be reached"
    return HubUnreachableError(
        f"{repo_id}: {file} is not cached, and cannot be downloaded from the Hub ({constants.ENDPOINT}: "
        f"{reason}); check the connection, and try again"
    )


def _look_up(repo_id: str) -> Exception | None:
    """Ask the Hub for a model once, and return the error, if any.

    Loading the model would retry for half a minute where there is no network.
    """
    try:
        get_hf_file_metadata(hf_hub_url(repo_id, MODEL_CONFIG_NAME), timeout=_HUB_LOOKUP_SECONDS)
    except Exception as error:  # the client's errors share no base class
        return error
    return None


def _find_causes(repo_id: str, error: BaseException) -> Iterator[BaseException]:
    """Yield `error` and the errors behind it. transformers wraps the Hub's in a plain OSError."""
    cause: BaseException | None = error
    while cause is not None:
        yield cause
        cause = cause.__cause__ or cause.__context__
    # When the weights cannot be downloaded, transformers says only that there are none.
    lookup_error = _look_up(repo_id) if isinstance(error, OSError) else None
    if lookup_error:
        yield lookup_error
