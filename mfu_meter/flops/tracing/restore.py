"""Puts a model and the random generators back as they were before a trial pass."""

import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def restoring_state(model: nn.Module, inputs: Iterable[Tensor]) -> Iterator[None]:
    """Undo what the block does to tensors, modules' attributes and generators. Tensors are copied to the host."""
    held = [value for module in model.modules() for value in vars(module).values()]
    tensors = {*model.parameters(), *model.buffers(), *inputs, *(x for x in held if isinstance(x, Tensor))}
    with ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            undo.callback(numpy.random.set_state, numpy.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        for device in {tensor.device for tensor in tensors if not (tensor.is_cpu or tensor.is_meta)}:
            backend = torch.get_device_module(device)
            undo.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        for value in (*held, *map(vars, model.modules())):
            if isinstance(value, torch.Generator):
                undo.callback(value.set_state, value.get_state())
            elif isinstance(value, dict | list | set):  # attributes, buffers, hooks and caches
                undo.callback(_refill, value, list(value.items() if isinstance(value, dict) else value))
        for tensor in tensors:
            if not tensor.is_meta and tensor.layout == torch.strided and not tensor.is_nested:
                undo.callback(_restore, tensor, tensor.data, tensor.detach().to("cpu", copy=True))
        yield


def _refill(container: Any, items: list[Any]) -> None:
    """Put back the items of a container that has changed. In place, since others may hold it too."""
    now = list(container.items() if isinstance(container, dict) else container)
    if _identities(container, now) != _identities(container, items):
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(items)


def _identities(container: object, items: list[Any]) -> list[object]:
    return [(item[0], id(item[1])) if isinstance(container, dict) else id(item) for item in items]


def _restore(tensor: Tensor, data: Tensor, values: Tensor) -> None:
    with torch.inference_mode(tensor.is_inference()):
        if not torch.equal(data.cpu(), values):
            data.copy_(values)
        tensor.data = data
