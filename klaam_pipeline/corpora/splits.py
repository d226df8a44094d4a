"""The train, dev and test splits, and the other names that corpora give them."""

import re
from collections.abc import Iterable

SPLITS = ("train", "dev", "test")
_SPLIT_NAMES = {
    **dict.fromkeys(["train", "training", "adapt"], "train"),
    **dict.fromkeys(["dev", "devel", "development", "val", "valid", "validation"], "dev"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
ARABIC_SHEET_NAMES = {"تدريب": "train", "تطوير": "dev", "تحقق": "dev", "اختبار": "test"}
_ALL_SPLITS_AGAIN = "validated"  # Common Voice's
_UNFIT_SPLITS = (
    "invalidated",
    "unvalidated",
    "other",
    "others",
    "reported",
    "rejected",
    "unlabeled",
    "unlabelled",
)
# Words that go with a split's name, as in "test set" and "train clean 100".
_QUALIFIERS = frozenset(
    {"set", "sets", "split", "data", "dataset", "corpus", "files", "audio", "wav", "wavs", "clips", "part"}
    | {"clean", "noisy", "other", "final", "ar", "arabic", "mgb", "the", "my", "v", "copy"}
)


def canonical_split(name: str) -> str | None:
    """Return the split that a name such as `adapt.20170322` or `ar_dev` stands for, if any."""
    words = re.findall("[a-z]+", name.lower())
    return next((_SPLIT_NAMES[word] for word in words if word in _SPLIT_NAMES), None)


def is_other_split(name: str) -> bool:
    """Return whether a name is that of a split which is neither train, dev nor test."""
    return name.removeprefix("partial-") in (_ALL_SPLITS_AGAIN, *_UNFIT_SPLITS)


def find_other_splits(files: Iterable[str]) -> dict[str, str]:
    """Return the files, given as relative paths, of splits that are not to be taken for train.

    Such a name counts only beside a better split. Alone, `validated` or `other` is what the user asks for.
    """
    split_by_file = {file: _split_in_path(file) for file in files}
    present = set(split_by_file.values())
    other_splits: set[str] = set()
    if present & {"train", _ALL_SPLITS_AGAIN}:
        other_splits.update(_UNFIT_SPLITS)
    if "train" in present:
        other_splits.add(_ALL_SPLITS_AGAIN)
    return {file: split for file, split in split_by_file.items() if split in other_splits}


def _split_in_path(file: str) -> str:
    parts = file.split("/")
    if split := next(filter(None, map(canonical_split, parts)), None):
        return split
    words = (word for part in parts for word in re.findall("[a-z]+", part.lower().partition(".")[0]))
    return next((word for word in words if word in (_ALL_SPLITS_AGAIN, *_UNFIT_SPLITS)), "")


def is_title(folder_name: str) -> bool:
    """Return whether a folder's name is a phrase that only mentions a split, as "driving test tips" does."""
    words = re.findall(r"[^\W\d_]+", folder_name.lower())
    positions = [index for index, word in enumerate(words) if word in _SPLIT_NAMES]
    if not positions:
        return False
    is_telling = [word not in _SPLIT_NAMES and word not in _QUALIFIERS for word in words]
    if " " in folder_name:
        return any(is_telling)
    return any(is_telling[: positions[0]]) and any(is_telling[positions[0] :])
