"""Telling the Hub's passing failures from its refusals, and trying again after the former."""

import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import TypeVar

from huggingface_hub import HfApi
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    OfflineModeIsEnabled,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import httpx, parse_ratelimit_headers

from klaam_pipeline.errors import HubUnreachableError, InputError

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Result = TypeVar("Result")

RETRY_SECONDS = (1, 2, 4, 8, 8)  # as huggingface_hub waits for the requests that it retries itself
MAX_RETRY_AFTER_SECONDS = 3700  # the limit on commits is hourly
TRAINING_OUTAGE_SECONDS = 660  # a run rides out ten minutes
_OUTAGE_SECONDS = 30  # no try begins later; one may take 23 s, as the Hub's client retries inside it
_TRANSFER_SECONDS = 120  # a try that lasted longer was a download under way, and no outage
_MAX_FRESH_STARTS = 20  # of one request, after a rate limit or a broken download
_SLEEP_SECONDS = 10  # a longer wait is divided, so that a run can be stopped during it
_PATIENCE_VARIABLE = "KLAAM_PIPELINE_PATIENCE"
_MAX_CAUSE_LENGTH = 300  # characters
_DROPPED = (httpx.RemoteProtocolError, httpx.ReadError, httpx.WriteError, httpx.ReadTimeout)
_NO_ANSWER = (
    httpx.TransportError,
    OfflineModeIsEnabled,
    LocalEntryNotFoundError,
    ConnectionError,
    TimeoutError,
)


def with_retries(call: Callable[[], Result]) -> Result:
    """Return what a call gives. A rate limit is waited out, and an outage is tried for a while."""
    is_patient = _is_patient()
    outage = _Outage()
    fresh_starts = 0
    while True:
        began = monotonic()
        try:
            return call()
        except Exception as error:  # the client's errors share no base class
            wait = _rate_limit_wait(error)
            if wait is not None or monotonic() - began > _TRANSFER_SECONDS:
                outage = _Outage(delay=wait or 0)
                fresh_starts += 1
            if wait is None:
                wait = outage.next_wait(error, is_patient=is_patient)
            if wait is None or wait > MAX_RETRY_AFTER_SECONDS or fresh_starts > _MAX_FRESH_STARTS:
                raise
            logger.warning("The Hub failed (%s); trying again in %g s", describe(error), wait)
            if not _sleep(wait, is_patient=is_patient):
                raise


class _Outage:
    """The failed tries of one request."""

    def __init__(self, delay: float = 0) -> None:
        self._began = monotonic() + delay
        self._waits: list[float] = []

    def next_wait(self, error: Exception, *, is_patient: bool) -> float | None:
        """Return the seconds to wait before the next try, or None to give up."""
        seconds = max(monotonic() - self._began, sum(self._waits))
        wait = _retry_after(error) or RETRY_SECONDS[min(len(self._waits), len(RETRY_SECONDS) - 1)]
        if is_patient:
            tries_again = seconds < TRAINING_OUTAGE_SECONDS
        else:  # a refused connection is more often a mistyped path, on a machine without a network
            was_answered = _response_error(error) or any(
                isinstance(cause, _DROPPED) for cause in _causes(error)
            )
            has_time = seconds + wait <= _OUTAGE_SECONDS and len(self._waits) < len(RETRY_SECONDS)
            tries_again = bool(was_answered) and has_time
        if not (tries_again and is_outage(error)) or _is_offline(error):
            return None
        self._waits.append(wait)
        return wait


@contextmanager
def riding_out_outages() -> Iterator[None]:
    """Make requests in the block patient, also those of the processes that start in it.

    They are patient while a file exists, which the environment names, so `stop_waiting` reaches them all.
    """
    with TemporaryDirectory() as folder:
        marker = Path(folder, "patient")
        marker.touch()
        os.environ[_PATIENCE_VARIABLE] = str(marker)
        try:
            yield
        finally:
            lose_patience()


def stop_waiting() -> None:
    """End the patience of every process of the run. A signal handler may call this."""
    if marker := os.environ.get(_PATIENCE_VARIABLE):
        Path(marker).unlink(missing_ok=True)


def lose_patience() -> None:
    """End the patience of this process alone."""
    os.environ.pop(_PATIENCE_VARIABLE, None)


def _is_patient() -> bool:
    return Path(os.environ.get(_PATIENCE_VARIABLE, "")).is_file()


def _sleep(seconds: float, *, is_patient: bool) -> bool:
    """Wait, and return False if the run was asked to stop meanwhile."""
    if not is_patient:
        time.sleep(seconds)
        return True
    while seconds > 0 and _is_patient():
        time.sleep(min(seconds, _SLEEP_SECONDS))
        seconds -= _SLEEP_SECONDS
    return _is_patient()


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """Yield the result for each item. After a failure no other begins, since each would wait again."""
    failures: list[BaseException] = []

    def call(item: Item) -> Result:
        if failures:
            raise failures[0]
        try:
            return function(item)
        except BaseException as error:
            failures.append(error)
            raise

    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(call, items)
    finally:
        pool.shutdown(cancel_futures=True)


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


def _rate_limit_wait(error: Exception) -> float | None:
    """Return the seconds until a rate limit ends, if the error is one and says that."""
    answer = _response_error(error)
    if answer is None or answer.response.status_code != HTTPStatus.TOO_MANY_REQUESTS:
        return None
    if limit := parse_ratelimit_headers(answer.response.headers):
        return limit.reset_in_seconds + 1  # the header is rounded down
    return _retry_after(error)


def _retry_after(error: Exception) -> int | None:
    answer = _response_error(error)
    seconds = answer.response.headers.get("Retry-After", "").strip() if answer else ""
    return int(seconds) if seconds.isdecimal() else None


def _is_offline(error: Exception) -> bool:
    return any(isinstance(cause, OfflineModeIsEnabled) for cause in _causes(error))


def _response_error(error: BaseException) -> HfHubHTTPError | None:
    return next((cause for cause in _causes(error) if isinstance(cause, HfHubHTTPError)), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__
