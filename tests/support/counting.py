"""Runs steps under a meter, and compares what a run leaves behind."""

import random
from contextlib import nullcontext

import pytest
import torch

from mfu_meter import Meter
from mfu_meter.flops.counting import step_counter
from mfu_meter.flops.counting.count import Depth
from tests.support import zoo


def count(step, batch=None, model=None, steps=1, **options):
    """The snapshot after running `step()`."""
    with Meter(model, **options) as meter:
        for _ in range(steps):
            with meter.step(batch):
                step()
    return meter.snapshot()


def make_counts_dear(monkeypatch):
    """As a large model's are, where the host holds its steps up: each matmul is taken to add 10 ms."""
    monkeypatch.setitem(step_counter._SECONDS_PER_OP, Depth.LIGHT, 0.01)


def job_or_skip(name):
    try:
        return zoo.build(name)
    except zoo.Unavailable as missing:
        pytest.skip(f"needs {missing}")


def step_of(meter, batch):
    return meter.step(batch) if meter else nullcontext()


def state_of(model, losses):
    """Everything that a meter must leave as it would have been."""
    tensors = {"rng": torch.get_rng_state(), **dict(model.named_buffers())}
    tensors |= {f"loss {index}": loss for index, loss in enumerate(losses)}
    for name, parameter in model.named_parameters():
        tensors |= {name: parameter, f"{name}.grad": parameter.grad}
    bits = {name: bits_of(tensor) for name, tensor in tensors.items() if tensor is not None}
    return {**bits, "python rng": random.getstate()}


def bits_of(tensor):
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten())
    return tensor.dtype, flat.view(torch.uint8).numpy().tobytes()


def differences(one, other):
    return sorted(name for name in one.keys() | other.keys() if one.get(name) != other.get(name))
