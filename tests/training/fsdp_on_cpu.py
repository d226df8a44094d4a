"""run_recognition.py, with accelerate made to shard on CPU ranks. By itself it does so only on GPUs."""

import sys

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

from klaam_pipeline.cli import main
from klaam_pipeline.training.runtime import distributed

original_init = AcceleratorState.__init__


def init_with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
    original_init(state, *args, **kwargs)
    if fsdp_plugin:
        if state.mixed_precision != "no":
            fsdp_plugin.set_mixed_precision(state.mixed_precision)
        state.fsdp_plugin = fsdp_plugin
        state.distributed_type = DistributedType.FSDP
        PartialState._shared_state["distributed_type"] = DistributedType.FSDP


AcceleratorState.__init__ = init_with_fsdp
distributed.is_sharded = lambda _: True
sys.exit(main(["train", *sys.argv[1:]]))
