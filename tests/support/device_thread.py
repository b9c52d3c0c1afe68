"""Makes autograd run the backward passes of CPU tensors on a device's thread, as it does on a GPU.

The engine starts a thread for each device that is not the CPU. A backward pass that is started on such a
thread stays there. So a device is registered that has no kernels, and each pass is started from the one node
of a graph on that device. Torch carries the caller's modes and settings over, as it would for CUDA.

The engine's threads last for the process, and forbid backward in a forked child. So this is switched on for a
whole run of pytest, by `--device-thread`, before any backward pass.
"""

import torch
from torch._dynamo import compiled_autograd

from mfu_meter.torch_glue.private import in_backward, never_compiled

_registered = []  # torch does not keep these alive


class _Backend:
    """It reports no device, so that nothing else in torch takes the machine to have an accelerator."""

    def is_available(self):
        return False

    def device_count(self):
        return 0

    def manual_seed_all(self, seed):
        pass

    is_initialized = _is_in_bad_fork = is_available
    current_device = device_count


def _register_device():
    accelerator = torch._C._acc

    class Guard(accelerator.DeviceGuard):
        def type_(self):
            return torch._C._autograd.DeviceType.PrivateUse1

    class Hooks(accelerator.PrivateUse1Hooks):
        def is_built(self):
            return True

        def is_available(self):
            return False

        def has_primary_context(self, device_index):
            return False

    torch.utils.rename_privateuse1_backend("threaded")
    torch._register_device_module("threaded", _Backend())
    _registered.extend((guard := Guard(), hooks := Hooks()))
    accelerator.register_python_privateuseone_device_guard(guard)
    accelerator.register_python_privateuseone_hook(hooks)


def _on_device():
    return torch._C._acc.create_empty_tensor((), torch.float32)


class _Engine:
    """Takes the place of autograd's own."""

    def __init__(self, engine):
        self._engine, self._waiting = engine, []

        class Starter(torch.autograd.Function):
            __module__ = "torch.device_thread"  # so that the meter takes it for one of torch's
            forward = staticmethod(lambda ctx, leaf: _on_device())
            backward = staticmethod(lambda ctx, gradient: self._waiting.pop()())

        # One graph serves every pass, because a new node in each would show in a step's path.
        self._output, self._gradient = Starter.apply(torch.zeros((), requires_grad=True)), _on_device()

    def __getattr__(self, name):
        return getattr(self._engine, name)

    @never_compiled
    def run_backward(self, *args, **kwargs):
        if in_backward() or compiled_autograd.compiled_autograd_enabled:  # neither changes threads on a GPU
            return self._engine.run_backward(*args, **kwargs)
        gradients = []
        self._waiting.append(lambda: gradients.append(self._engine.run_backward(*args, **kwargs)))
        self._engine.run_backward(
            tensors=(self._output,),
            grad_tensors=(self._gradient,),
            keep_graph=True,
            create_graph=False,
            inputs=(),
            allow_unreachable=True,
            accumulate_grad=True,
        )
        return gradients.pop()


def install():
    _register_device()
    torch.autograd.Variable._execution_engine = _Engine(torch.autograd.Variable._execution_engine)
