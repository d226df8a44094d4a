"""The train, dev and test splits, and the other names that corpora give them."""

import re

SPLITS = ("train", "dev", "test")
_SPLIT_NAMES = {
    **dict.fromkeys(["train", "training", "adapt"], "train"),
    **dict.fromkeys(["dev", "devel", "development", "val", "valid", "validation"], "dev"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
# Words that go with a split's name, as in "test set" and "train clean 100".
_QUALIFIERS = frozenset(
    {"set", "sets", "split", "data", "dataset", "corpus", "files", "audio", "wav", "wavs", "clips", "part"}
    | {"clean", "noisy", "other", "final", "ar", "arabic", "mgb", "the", "my", "v", "copy"}
)


def canonical_split(name: str) -> str | None:
    """Return the split that a name such as `adapt.20170322` or `ar_dev` stands for, if any."""
    words = re.findall("[a-z]+", name.lower())
    return next((_SPLIT_NAMES[word] for word in words if word in _SPLIT_NAMES), None)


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
