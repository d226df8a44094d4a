"""What the defaults need to know of the machine, found without importing torch."""

import os
from dataclasses import dataclass
from pathlib import Path

_NVIDIA_DEVICES = ("/dev/nvidiactl", "/dev/dxg")  # on Linux, and under WSL
_CPU_INFO = Path("/proc/cpuinfo")


@dataclass(frozen=True, kw_only=True)
class Machine:
    """The devices that a run trains on. Apple's GPU counts as a CPU, since it is about as fast."""

    has_gpu: bool
    world_size: int = 1
    is_sharded: bool = False  # under FSDP

    @classmethod
    def guess(cls, *, use_cpu: bool, world_size: int) -> "Machine":
        """Return this machine as `plan` sees it. Training asks torch."""
        has_driver = any(Path(device).exists() for device in _NVIDIA_DEVICES)
        is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        return cls(has_gpu=has_driver and not (is_hidden or use_cpu), world_size=world_size)

    @property
    def cpu_cores(self) -> int:
        import joblib  # it imports numpy, which --help does without

        return joblib.cpu_count(only_physical_cores=True)

    @property
    def cpu_has_bfloat16(self) -> bool:
        return _CPU_INFO.exists() and "avx512_bf16" in _CPU_INFO.read_text()

    def __str__(self) -> str:
        return f"{self.world_size} GPU(s)" if self.has_gpu else f"{self.cpu_cores} CPU core(s)"
