"""Time by module on a real clock, which on a GPU is an event at each mark, recorded from autograd's thread too."""

from functools import partial

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.checkpoint import checkpoint

from mfu_meter import Meter
from tests.support.towers import FLOPS, WIDTH, Tower

STEPS = 24


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_each_modules_flops_and_a_time_for_each_direction(device, reentrant):
    call = partial(checkpoint, use_reentrant=reentrant)
    model = (Tower() if reentrant is None else Tower(call=call)).to(device)
    with Meter(model, peak_flops=1e12) as meter:
        for _ in range(STEPS):
            with meter.step(x := torch.randn(8, WIDTH, device=device, requires_grad=True)):
                model(x).sum().backward()
    modules = meter.snapshot().modules
    assert {name: row.model_flops for name, row in modules.items() if row.model_flops} == FLOPS
    assert all(modules[name].forward_seconds > 0 and modules[name].backward_seconds > 0 for name in FLOPS)


@pytest.mark.gpu
@pytest.mark.exclusive
def test_the_times_are_the_devices_and_the_step_stays_under_its_ceiling(host, record_property):
    model = nn.Sequential()
    model.small, model.act, model.large = nn.Linear(4096, 4096), nn.GELU(), nn.Linear(4096, 16384)
    model.to("cuda", torch.bfloat16)
    x = torch.randn(16384, 4096, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with Meter(model) as meter:
        for number in range(STEPS):
            torch.cuda.set_sync_debug_mode("error" if number else "default")
            try:
                with meter.step(x):
                    model(x).sum().backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
    figures = meter.snapshot()
    seconds = {name: row.forward_seconds + row.backward_seconds for name, row in figures.modules.items()}
    record_property("MFU", f"{figures.mfu:.1%} of a possible {figures.ceiling_mfu:.1%}")
    record_property("MBU", f"{figures.mbu:.1%}")
    assert seconds["large"] / seconds["small"] == approx(4, rel=0.25)
    assert sum(seconds.values()) == approx(figures.model_flops / STEPS / figures.flops_per_second, rel=0.1)
    assert figures.ceiling_mfu / 3 < figures.mfu < figures.ceiling_mfu
