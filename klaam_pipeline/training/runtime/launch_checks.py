"""Reject misconfigured distributed launches."""

import logging
import os
from collections.abc import Mapping

from accelerate import Accelerator

from klaam_pipeline.errors import InputError

logger = logging.getLogger(__name__)

# How torchrun, srun and two kinds of mpirun tell a process the size of its launch.
_SIZE_VARIABLES = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def require_joined(world_size: int, environment: Mapping[str, str] = os.environ) -> None:
    """Refuse a launch of more processes than have joined. Each would train alone into the same folder."""

    def read_count(name: str) -> int:
        value = environment.get(name, "")
        return int(value) if value.isdigit() else 1

    started = {name: read_count(name) for name in _SIZE_VARIABLES}
    started["SLURM_STEP_NUM_NODES"] = read_count("SLURM_STEP_NUM_NODES") * read_count("LOCAL_WORLD_SIZE")
    for name, count in started.items():
        if count > world_size:
            raise InputError(
                f"{name}: says that {count} processes were started, but this one knows of {world_size}; "
                "start one `accelerate launch --multi_gpu` on each machine, as configs/slurm.sh does"
            )
    # What `accelerate launch` leaves behind when it is asked for several processes and starts one.
    if world_size == 1 and "ACCELERATE_USE_CPU" in environment and "MASTER_ADDR" in environment:
        logger.warning("This is the only process; `accelerate launch` starts several only with --multi_gpu")


def refuse_deepspeed(config: object) -> None:
    if config or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        raise InputError("DeepSpeed is not supported; shard the model with configs/fsdp.yaml")


def require_supported_fsdp(accelerator: Accelerator) -> None:
    """Refuse the FSDP settings with which Trainer would save no model."""
    plugin = getattr(accelerator.state, "fsdp_plugin", None)
    if plugin and (plugin.fsdp_version != 2 or "FULL_STATE_DICT" not in str(plugin.state_dict_type)):
        raise InputError(
            "FSDP must have fsdp_version 2 and FULL_STATE_DICT, or no model is saved; see configs/fsdp.yaml"
        )
