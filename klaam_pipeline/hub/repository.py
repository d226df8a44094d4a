"""A repository that has been checked, and may be written to."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError
from huggingface_hub.utils import validate_repo_id

from klaam_pipeline.errors import InputError


class Repository:
    """Checks the token and the visibility at once, and creates nothing before the first commit."""

    def __init__(self, repo_id: str, kind: str, *, public: bool, token: str | None = None) -> None:
        self.repo_id, self._kind, self.public = repo_id, kind, public
        if not (token := token or get_token()):
            raise InputError(
                "there is no Hugging Face token; run `hf auth login`, or set HF_TOKEN to one that may write"
            )
        self._api = HfApi(token=token)
        with self._explained("check the id, your token and the connection"):
            validate_repo_id(repo_id)
            account = self._api.whoami()
            if account.get("auth", {}).get("accessToken", {}).get("role") == "read":
                raise InputError("the Hugging Face token may only read; log in with one that may write")
            self.repo_id = repo_id if "/" in repo_id else f"{account['name']}/{repo_id}"
            self._exists = self._check_visibility()

    def __str__(self) -> str:
        return f"{self._api.endpoint}/{'datasets/' * (self._kind == 'dataset')}{self.repo_id}"

    def files(self) -> set[str]:
        with self._explained("check the connection"):
            return (
                set(self._api.list_repo_files(self.repo_id, repo_type=self._kind)) if self._exists else set()
            )

    def commit(self, message: str, add: Mapping[str, Path | bytes], delete: Sequence[str] = ()) -> None:
        with self._explained("run the same push again, and it goes on from here"):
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
        """Whether the repository exists. The Hub heeds `private` only when it creates one."""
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
    def _explained(self, remedy: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # the client's errors share no base class
            cause = " ".join(str(error.__cause__ or error).split())[:300]
            raise InputError(f"{self.repo_id}: the push failed ({cause}); {remedy}") from error
