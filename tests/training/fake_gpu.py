"""A GPU made of fake tensors, which have a shape and a device but no values. Host tensors stay real."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import TrainerCallback

from klaam_pipeline.modeling.fast import encoder
from tests.training.running import trainer_for

CUDA = torch.device("cuda", 0)
aten = torch.ops.aten


class FakeGpu(TorchDispatchMode):
    """Lists the operations for which a host would wait. Mixing devices in an operation raises."""

    def __init__(self):
        super().__init__()
        self.waits = []
        self.operations = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        from_gpu = any(isinstance(leaf, FakeTensor) for leaf in tree_leaves([args, kwargs]))
        target = kwargs.get("device") and torch.device(kwargs["device"]).type
        if not from_gpu and target != "cuda":
            with unset_fake_temporarily():
                return func(*args, **kwargs)
        self.operations.add(func.overloadpacket.__name__)
        wait = _describe_wait(func, args, kwargs, from_gpu, target)
        if wait:
            self.waits.append(wait)
        if func is aten._local_scalar_dense.default:
            return 1.0 if args[0].is_floating_point() else 1
        if func is aten._to_copy.default and target == "cpu":
            with unset_fake_temporarily():
                return torch.zeros(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        return _FAKE_KERNELS.get(func.overloadpacket.__name__, func)(*args, **kwargs)


def _describe_wait(func, args, kwargs, from_gpu, target):
    """Return why the host would wait for this operation, or None if it would not."""
    if func is aten._local_scalar_dense.default:
        return "a number is read"
    if func is aten._to_copy.default and target == "cpu":
        return "a tensor is read"
    if func is aten._to_copy.default and not (from_gpu or kwargs.get("non_blocking")):
        return "a blocking copy"
    if func is aten.lift_fresh.default:  # torch.tensor(..., device="cuda")
        return "a blocking copy"
    takes_indices = func in (aten.index.Tensor, aten.index_put_.default)
    if takes_indices and any(index is not None and index.dtype == torch.bool for index in args[1]):
        return "indexing by a mask"
    return None


def _ctc_loss(log_probabilities, labels, frames, token_counts, *_):
    assert labels.device == log_probabilities.device
    assert isinstance(frames, list), "lengths on the device would be copied back"
    return log_probabilities.new_empty(len(frames)), log_probabilities.new_empty(len(frames), 1, 1)


# torch has no fake version of these.
_FAKE_KERNELS = {
    "_use_cudnn_ctc_loss": lambda *_: False,
    "_use_miopen_ctc_loss": lambda *_: False,
    "_ctc_loss": _ctc_loss,
    "_ctc_loss_backward": lambda _gradient, log_probabilities, *_: torch.empty_like(log_probabilities),
}


@torch.no_grad()
def backward(loss):
    """Run the graph's nodes, latest first. autograd's engine would ask the driver for its streams."""
    pending = {loss.grad_fn: {0: torch.ones_like(loss)}}
    while pending:
        node = max(pending, key=lambda node: -1 if hasattr(node, "variable") else node._sequence_nr())
        gradients = pending.pop(node)
        if hasattr(node, "variable"):
            assert gradients[0].device == node.variable.device
            node.variable.grad = gradients[0].to(node.variable.dtype).contiguous()
            continue
        results = node(*(gradients.get(place) for place in range(len(node._input_metadata))))
        results = results if isinstance(results, tuple) else (results,)
        for (parent, place), result in zip(node.next_functions, results, strict=True):
            if parent is not None and result is not None:
                metadata = parent._input_metadata[place]
                result = result.sum_to_size(metadata.shape).to(metadata.dtype)
                sums = pending.setdefault(parent, {})
                sums[place] = sums[place] + result if place in sums else result


def train_on_fake_gpu(recipe, folder, flags, *, has_flash_attention=True):
    """Return the waits from the end of step 1 to the end of step 2, and the operations of the whole run."""
    trainer = trainer_for(recipe, folder, "--use_cpu", "--save_strategy=no", *flags)
    waits_by_step = []

    class WaitCounter(TrainerCallback):
        def on_step_end(self, *_, **__):
            waits_by_step.append(len(gpu.waits))

    def ctc_loss(*arguments, **options):
        """Leave out the waits inside torch's CTC loss, since no caller can avoid them."""
        earlier_waits = len(gpu.waits)
        losses = torch_ctc_loss(*arguments, **options)
        del gpu.waits[earlier_waits:]
        return losses

    torch_ctc_loss = torch.nn.functional.ctc_loss
    trainer.add_callback(WaitCounter)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(trainer.args), "device", CUDA)
        patch.setattr(type(trainer.accelerator), "device", CUDA)
        patch.setattr(trainer.model, "to", lambda _: trainer.model)  # fake parameters cannot be swapped
        patch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
        patch.setattr(torch.cuda.amp.common, "amp_definitely_not_available", lambda: False)
        patch.setattr(torch.cuda, "is_bf16_supported", lambda: True)
        patch.setattr(torch.nn.functional, "ctc_loss", ctc_loss)
        patch.setattr(encoder, "has_flash_attention", lambda *_: has_flash_attention)
        patch.setattr(trainer.accelerator, "backward", backward)
        with FakeTensorMode(allow_non_fake_inputs=True), FakeGpu() as gpu:
            _move_parameters(trainer.model)
            trainer.model.forward = torch.autocast("cuda", torch.bfloat16)(trainer.model.forward)
            trainer.fit()
    return gpu.waits[waits_by_step[0] : waits_by_step[1]], gpu.operations


def _move_parameters(model):
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            fake = torch.empty(parameter.shape, device=CUDA)
            setattr(module, name, torch.nn.Parameter(fake, parameter.requires_grad))
