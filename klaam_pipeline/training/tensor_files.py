"""Write a safetensors file as any other file is written."""

from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from klaam_pipeline.storage.atomic import atomic_write


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write atomically, with the umask's permissions. A full disk raises OSError."""
    with atomic_write(path) as temporary:
        temporary.touch()
        mode = temporary.stat().st_mode
        try:
            save_file(dict(tensors), temporary)
        except SafetensorError as error:
            raise OSError(f"{path}: cannot be written ({error}); check that the disk has room") from error
        temporary.chmod(mode)  # safetensors lets only the owner read it
