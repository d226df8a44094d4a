"""Telling the Hub's passing failures from its refusals, and trying again after the former."""

import logging
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus
from typing import TypeVar

from huggingface_hub import HfApi
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import httpx

from klaam_pipeline.errors import HubUnreachableError, InputError

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

RETRY_SECONDS = (1, 2, 4, 8, 8)  # as huggingface_hub waits for the requests that it retries itself
MAX_RETRY_AFTER_SECONDS = 3700  # the limit on commits is hourly
_MAX_CAUSE_LENGTH = 300  # characters
_DROPPED = (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError)
_NO_ANSWER = (
    httpx.TransportError,
    OfflineModeIsEnabled,
    LocalEntryNotFoundError,
    ConnectionError,
    TimeoutError,
)


def with_retries(call: Callable[[], Result]) -> Result:
    """Return what a call gives, trying again after a 429, a 5xx or a dropped connection."""
    for default_wait in RETRY_SECONDS:
        try:
            return call()
        except Exception as error:  # the client's errors share no base class
            wait = _wait_after(error, default_wait)
            if wait is None:
                raise
            logger.warning("The Hub failed (%s); trying again in %g s", describe(error), wait)
            time.sleep(wait)
    return call()


def is_outage(error: BaseException) -> bool:
    """Tell whether an error, or one that caused it, is a failed connection or a server that is overloaded."""
    if response := _response_error(error):
        status = response.response.status_code
        return status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR
    return any(isinstance(cause, _NO_ANSWER) for cause in _causes(error))


def describe(error: BaseException) -> str:
    """Return the cause in one line, in the server's own words if it gave any."""
    answer = _response_error(error)
    if answer and answer.server_message:
        cause = f"{answer.response.status_code}: {answer.server_message}"
    else:
        cause = str(answer or error)
    return " ".join(cause.split())[:_MAX_CAUSE_LENGTH]


def download_error(repo_id: str, error: Exception) -> InputError:
    """Return the error for a dataset that cannot be listed or downloaded."""
    cause = describe(error)
    if is_outage(error):
        return HubUnreachableError(
            f"{repo_id}: no such file or folder; check the path. If it is a Hub id, the Hub cannot be "
            f"reached ({cause}); check the connection, HF_ENDPOINT and HF_HUB_OFFLINE, and try again"
        )
    if any(isinstance(cause, GatedRepoError) for cause in _causes(error)):
        return InputError(
            f"{repo_id}: is gated ({cause}); ask for access at {HfApi().endpoint}/datasets/{repo_id}, and "
            "run `hf auth login`"
        )
    answer = _response_error(error)
    if isinstance(answer, RepositoryNotFoundError):  # to a stranger, the Hub words this as a failed login
        return InputError(
            f"{repo_id}: no such file or folder; check the path. If it is a Hub id, it cannot be loaded "
            f"from the Hub ({answer.response.status_code}: no such dataset, or it needs HF_TOKEN)"
        )
    return InputError(
        f"{repo_id}: no such file or folder, and it cannot be loaded from the Hub ({cause}); check the "
        "path, or the id with its config and its revision"
    )


def _wait_after(error: Exception, default: float) -> float | None:
    """Return the seconds to wait before the next try, or None if that would not help."""
    answer = _response_error(error)
    if answer is None:
        return default if any(isinstance(cause, _DROPPED) for cause in _causes(error)) else None
    if not is_outage(answer):
        return None
    retry_after = answer.response.headers.get("Retry-After", "").strip()
    wait = int(retry_after) if retry_after.isdecimal() else default
    return wait if wait <= MAX_RETRY_AFTER_SECONDS else None


def _response_error(error: BaseException) -> HfHubHTTPError | None:
    return next((cause for cause in _causes(error) if isinstance(cause, HfHubHTTPError)), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
