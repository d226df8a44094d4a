"""The error for a recording that cannot be decoded."""

from klaam_pipeline.errors import InputError


class AudioError(InputError):
    """A recording that cannot be decoded to its end. `advice` says what to do, where it is not damage."""

    def __init__(self, message: str, advice: str | None = None) -> None:
        super().__init__(message)
        self.advice = advice


CUT_SHORT = "it is shorter than its header says"
