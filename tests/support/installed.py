"""Everything in the process that a meter changes while it is open, to compare before and after."""

import os
import sys

import torch
from torch.optim import optimizer
from torch.utils import _python_dispatch
from transformers import GenerationMixin

from mfu_meter.flops.counting import kernels
from mfu_meter.torch_glue import private, private_profiler


def key_guard_places():
    return [(guard.owner, name) for guard in private.key_guards() for name in (*guard.entries, guard.exit)]


def installed():
    places = [
        *key_guard_places(),
        *(private.BACKWARD, private.FETCH, private.COMPILE_START, private.MODE_ENTRY),
        *(private.compiled_call_edge(), private.compiler_entry()),
        *((private.FUNCTION_NODE, name) for name in ("__init__", *private.FUNCTION_BACKWARDS)),
        *((torch, "save"), (sys, "exit"), (torch.nn.Module, "__getstate__")),
        *((torch.nn.Module, "state_dict"), (torch.nn.Parameter, "__reduce_ex__"), (os, "_exit")),
        *((torch.nn.Module, "__call__"), (GenerationMixin, "_sample"), (GenerationMixin, "_beam_search")),
        (torch.utils.data.DataLoader, "__iter__"),
        *((torch.cuda.CUDAGraph, name) for name in ("capture_begin", "capture_end", "replay")),
        *(
            private_profiler.PROFILER_PREPARE,
            *private_profiler.PROFILER_STARTS,
            private_profiler.PROFILER_STOP,
        ),
        (torch.profiler.record_function, "__enter__"),
        (torch.distributed.ProcessGroup, "allreduce"),
        *filter(None, (private.GLOBAL_HOOK_CHECK, *private.export_entries())),
    ]
    return {
        **{f"{owner!r}.{name}": vars(owner).get(name) for owner, name in places},
        **dispatcher(),
        "kernels": len(kernels.ops),
        "profiling": private_profiler.is_profiling(),
        "module hooks": [
            len(getattr(torch.nn.modules.module, f"_global_forward_{name}"))
            for name in ("pre_hooks", "hooks", "hooks_always_called")
        ],
        "optimizer hooks": len(
            optimizer._global_optimizer_pre_hooks | optimizer._global_optimizer_post_hooks
        ),
    }


def dispatcher():
    return {
        "modes": private.modes(),
        "function modes": torch._C._len_torch_function_stack(),
        "torch functions": torch._C._is_torch_function_enabled(),
        "included keys": str(torch._C._dispatch_tls_local_include_set()),
        "excluded keys": str(torch._C._dispatch_tls_local_exclude_set()),
        "in a mode": _python_dispatch.is_in_torch_dispatch_mode(),
        "compile is off": _python_dispatch.is_in_any_mode_without_ignore_compile_internals(),
        "grad": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
    }


def hooks_on(*models):
    return [hook for model in models for hook in (*model._forward_pre_hooks, *model._forward_hooks)]


def differences_from(before):
    return [name for name, now in installed().items() if now != before[name]]
