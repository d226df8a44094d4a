"""The version that each stored format carries, under the key `format_version`."""

from klaam_pipeline.errors import InputError


class NewerFormatError(InputError):
    """A file was written by a later release."""


def require_readable_version(file: object, version: int, newest_known: int) -> None:
    """Refuse a file whose format version is newer than this release knows."""
    if version > newest_known:
        raise NewerFormatError(f"{file}: has format version {version}; upgrade klaam-pipeline to open it")
