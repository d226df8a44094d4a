"""Checking a repository on the Hub, and committing files to it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import validate_repo_id

from klaam_pipeline.corpora import hub_errors
from klaam_pipeline.errors import HubUnreachableError, InputError

Result = TypeVar("Result")

_RESUME = "run the same push again to resume it"


class Repository:
    """A "dataset" or "model" repository that the user may push to.

    The token and the visibility are checked at once. Nothing is created before the first commit. Any method
    raises HubUnreachableError if the Hub does not answer, and InputError if it refuses.
    """

    def __init__(
        self, repo_id: str, kind: str, *, public: bool, revision: str | None = None, token: str | None = None
    ) -> None:
        self.repo_id = repo_id
        self.public = public
        self._may_be_public = public
        self.kind = kind
        self._revision = revision
        self._has_branch = revision is None
        token = token or get_token()
        if not token:
            raise InputError(
                "there is no Hugging Face token; run `hf auth login`, or set HF_TOKEN to one that may write"
            )
        self._api = HfApi(token=token)
        self._exists = self._call(self._check_access, "check the id and your token")

    def __str__(self) -> str:
        prefix = "datasets/" if self.kind == "dataset" else ""
        branch = f"/tree/{self._revision}" if self._revision else ""
        return f"{self._api.endpoint}/{prefix}{self.repo_id}{branch}"

    def refresh(self) -> None:
        """Check the visibility again. It may have changed while a run trained."""
        self.public = self._may_be_public
        self._exists = self._call(self._check_visibility, "check the id and your token")

    def files(self) -> set[str]:
        """Return the paths of the files that the branch holds now, or that a new one will start with."""
        if not self._exists:
            return set()
        return self._call(self._list_files, "check that your token may read the repository")

    def read_text(self, name: str) -> str:
        """Return a text file of the branch, or nothing if there is no such file."""
        if name not in self.files():
            return ""
        return self._call(lambda: self._download(name), "check that your token may read the repository")

    def upload(self, name: str, content: Path) -> CommitOperationAdd:
        """Send a file ahead of its commit, after which it may be deleted here."""
        self._call(self._create, _RESUME)
        addition = CommitOperationAdd(name, content)
        self._call(
            lambda: self._api.preupload_lfs_files(
                self.repo_id, [addition], repo_type=self.kind, revision=self._revision
            ),
            _RESUME,
        )
        if isinstance(addition.path_or_fileobj, str | Path):  # the Hub takes so small a file with the commit
            return CommitOperationAdd(name, content.read_bytes())
        return addition

    def commit(
        self,
        message: str,
        add: Mapping[str, Path | bytes],
        delete: Sequence[str] = (),
        uploaded: Sequence[CommitOperationAdd] = (),
    ) -> None:
        """Add and delete files in one commit, after creating the repository and the branch if need be."""
        self._call(self._create, _RESUME)
        additions = [*uploaded, *(CommitOperationAdd(name, content) for name, content in add.items())]
        operations: list[CommitOperation] = [*additions, *map(CommitOperationDelete, delete)]
        self._call(
            lambda: self._api.create_commit(
                self.repo_id,
                operations,
                commit_message=message,
                repo_type=self.kind,
                revision=self._revision,
            ),
            _RESUME,
        )

    def _check_access(self) -> bool:
        validate_repo_id(self.repo_id)
        user = self._api.whoami()
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise InputError("the Hugging Face token may only read; log in with one that may write")
        if "/" not in self.repo_id:
            self.repo_id = f"{user['name']}/{self.repo_id}"
        return self._check_visibility()

    def _list_files(self) -> set[str]:
        try:
            return set(self._api.list_repo_files(self.repo_id, repo_type=self.kind, revision=self._revision))
        except RevisionNotFoundError:
            return set(self._api.list_repo_files(self.repo_id, repo_type=self.kind))

    def _download(self, name: str) -> str:
        with TemporaryDirectory() as scratch:
            download = partial(
                self._api.hf_hub_download, self.repo_id, name, repo_type=self.kind, cache_dir=scratch
            )
            try:
                file = download(revision=self._revision)
            except RevisionNotFoundError:  # a new branch starts from main
                file = download()
            return Path(file).read_text("utf-8-sig")

    def _create(self) -> None:
        if not self._exists:
            self._api.create_repo(self.repo_id, repo_type=self.kind, private=not self.public, exist_ok=True)
            self._exists = self._check_visibility()  # someone may have made it in the meantime
        if self._revision and not self._has_branch and not self._revision.startswith("refs/"):
            self._api.create_branch(self.repo_id, branch=self._revision, repo_type=self.kind, exist_ok=True)
            self._has_branch = True

    def _check_visibility(self) -> bool:
        """Refuse a private push to a public repository, and return whether the repository exists.

        The Hub heeds `private` only when it creates a repository, so an existing one decides `self.public`.
        """
        try:
            is_private = self._api.repo_info(self.repo_id, repo_type=self.kind).private
        except RepositoryNotFoundError:
            return False
        if not is_private and not self.public:
            raise InputError(
                f"{self.repo_id}: is public, and this push is private; choose another id, or agree to "
                "publish with --public (in training, --hub_private_repo false)"
            )
        self.public = not is_private
        return True

    def _call(self, request: Callable[[], Result], advice: str) -> Result:
        """Make a request, with retries, and turn the client's errors into ours. `advice` is for a refusal."""
        try:
            return hub_errors.with_retries(request)
        except InputError:
            raise
        except Exception as error:  # the client's errors share no base class
            cause = hub_errors.describe(error)
            if hub_errors.is_outage(error):
                raise HubUnreachableError(
                    f"{self.repo_id}: the Hugging Face Hub cannot be reached ({cause}); "
                    "check the connection, then run the same push again"
                ) from error
            raise InputError(f"{self.repo_id}: the push failed ({cause}); {advice}") from error
