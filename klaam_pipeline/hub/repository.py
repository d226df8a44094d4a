"""Checking a repository on the Hub, and committing files to it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled, RepositoryNotFoundError
from huggingface_hub.utils import httpx, validate_repo_id

from klaam_pipeline.errors import HubUnreachableError, InputError

_MAX_CAUSE_CHARACTERS = 300
_NO_ANSWER = (
    httpx.NetworkError,
    httpx.TimeoutException,
    httpx.ProxyError,
    httpx.RemoteProtocolError,
    OfflineModeIsEnabled,
)
# A gateway sends these when the Hub behind it is down.
_OUTAGE_STATUSES = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)


class Repository:
    """A "dataset" or "model" repository that the user may push to.

    The token and the visibility are checked at once. Nothing is created before the first commit. Any method
    raises HubUnreachableError if the Hub does not answer, and InputError if it refuses.
    """

    def __init__(self, repo_id: str, kind: str, *, public: bool, token: str | None = None) -> None:
        self.repo_id = repo_id
        self.public = public
        self._kind = kind
        token = token or get_token()
        if not token:
            raise InputError(
                "there is no Hugging Face token; run `hf auth login`, or set HF_TOKEN to one that may write"
            )
        self._api = HfApi(token=token)
        with self._explain_failure("check the id and your token"):
            validate_repo_id(repo_id)
            user = self._api.whoami()
            if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
                raise InputError("the Hugging Face token may only read; log in with one that may write")
            if "/" not in repo_id:
                self.repo_id = f"{user['name']}/{repo_id}"
            self._exists = self._check_visibility()

    def __str__(self) -> str:
        prefix = "datasets/" if self._kind == "dataset" else ""
        return f"{self._api.endpoint}/{prefix}{self.repo_id}"

    def files(self) -> set[str]:
        """Return the paths of the files that the repository holds now."""
        if not self._exists:
            return set()
        with self._explain_failure("check that your token may read the repository"):
            return set(self._api.list_repo_files(self.repo_id, repo_type=self._kind))

    def commit(self, message: str, add: Mapping[str, Path | bytes], delete: Sequence[str] = ()) -> None:
        """Add and delete files in one commit, after creating the repository if there is none."""
        with self._explain_failure("run the same push again to resume it"):
            if not self._exists:
                self._api.create_repo(
                    self.repo_id, repo_type=self._kind, private=not self.public, exist_ok=True
                )
                self._exists = self._check_visibility()  # someone may have made it in the meantime
            additions = [CommitOperationAdd(name, content) for name, content in add.items()]
            deletions = [CommitOperationDelete(name) for name in delete]
            self._api.create_commit(
                self.repo_id, [*additions, *deletions], commit_message=message, repo_type=self._kind
            )

    def _check_visibility(self) -> bool:
        """Refuse a private push to a public repository, and return whether the repository exists.

        The Hub heeds `private` only when it creates a repository, so an existing one decides `self.public`.
        """
        try:
            is_private = self._api.repo_info(self.repo_id, repo_type=self._kind).private
        except RepositoryNotFoundError:
            return False
        if not is_private and not self.public:
            raise InputError(
                f"{self.repo_id}: is public, and this push is private; choose another id, or agree to "
                "publish with --public (in training, --hub_private_repo false)"
            )
        self.public = not is_private
        return True

    @contextmanager
    def _explain_failure(self, advice: str) -> Iterator[None]:
        """Turn the client's errors into ours. `advice` is for when the Hub answered."""
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # the client's errors share no base class
            cause = " ".join(str(error.__cause__ or error).split())[:_MAX_CAUSE_CHARACTERS]
            if _is_unreachable(error):
                raise HubUnreachableError(
                    f"{self.repo_id}: the Hugging Face Hub cannot be reached ({cause}); "
                    "check the connection, then run the same push again"
                ) from error
            raise InputError(f"{self.repo_id}: the push failed ({cause}); {advice}") from error


def _is_unreachable(error: BaseException | None) -> bool:
    """Return whether an error, or one that it wraps, means that the Hub gave no answer."""
    while error is not None:
        if isinstance(error, HfHubHTTPError):
            return error.response.status_code in _OUTAGE_STATUSES
        if isinstance(error, _NO_ANSWER):
            return True
        error = error.__cause__
    return False
