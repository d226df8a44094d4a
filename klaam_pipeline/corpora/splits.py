"""The train, dev and test splits, and the other names that corpora give them."""

import re

SPLITS = ("train", "dev", "test")
_SPLIT_NAMES = {
    **dict.fromkeys(["train", "training", "adapt"], "train"),
    **dict.fromkeys(["dev", "devel", "development", "val", "valid", "validation"], "dev"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}


def canonical_split(name: str) -> str | None:
    """Return the split that a name such as `adapt.20170322` or `ar_dev` stands for, if any."""
    words = re.findall("[a-z]+", name.lower())
    return next((_SPLIT_NAMES[word] for word in words if word in _SPLIT_NAMES), None)
