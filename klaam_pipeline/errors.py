"""The errors that a user can act on."""

from collections.abc import Collection
from difflib import get_close_matches


class InputError(ValueError):
    """A problem that the user can fix. The message says where, what was found and what to do.

    It is a mistake in a file or a setting, unless it is one of the subclasses.
    """

    def __str__(self) -> str:
        message = super().__str__()
        # torch raises a loader worker's error again, with the worker's traceback before the message.
        if message.startswith(f"Caught {type(self).__name__} in DataLoader worker"):
            return message.rpartition(f".{type(self).__name__}: ")[2].strip()
        return message


class OutOfMemoryError(InputError):
    """The model or a batch does not fit in the device's memory."""


class DivergenceError(InputError):
    """Training stopped because its gradients or weights are not finite."""


class HubUnreachableError(InputError):
    """The Hugging Face Hub did not answer. The same call may work later."""


def suggestion(name: str, known: Collection[str]) -> str:
    """Return advice for a name that is not one of `known`."""
    if nearest := get_close_matches(name, known, n=1, cutoff=0):
        return f"did you mean {nearest[0]!r}?"
    return "remove it"


def require_choice(setting: str, value: str, choices: Collection[str]) -> None:
    """Refuse a value that is not one of `choices`."""
    if value not in choices:
        raise InputError(f"{setting} is {value!r}; use one of {', '.join(choices)}")


class AudioError(InputError):
    """A recording that cannot be decoded to its end. `advice` says what to do, where it is not damage."""

    def __init__(self, message: str, advice: str | None = None) -> None:
        super().__init__(message)
        self.advice = advice


CUT_SHORT = "it is shorter than its header says"
