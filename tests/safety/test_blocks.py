"""A count that begins or ends inside the user's own blocks, in the ways that the random loops do not reach."""

import os
import threading
from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

from mfu_meter import Meter, attach
from mfu_meter.torch_glue import private
from tests.safety.random_loops import BLOCKS, Rounding
from tests.support.installed import differences_from, installed
from tests.support.lin import FORWARD, LIN, layer, rows


@pytest.fixture(autouse=True)
def nothing_is_left():
    before = installed()
    yield
    assert (torch.ones(1, 2) @ torch.ones(2, 1) + 1).item() == 3  # kernels that had to stay go with it
    assert differences_from(before) == []
    torch.compiler.reset()


def in_a_counted_step():
    model = layer()
    meter = attach(model, torch.optim.SGD(model.parameters()), peak_flops=1e12)
    model(rows()).sum().backward()
    assert len(private.modes()) == 1
    return meter, model


@pytest.mark.parametrize("block", BLOCKS)
def test_closing_inside_a_block(block):
    meter, _ = in_a_counted_step()
    with BLOCKS[block]():
        meter.close()
        rows().sum()
    assert (meter.snapshot().model_flops, meter.snapshot().flops_exact) == (LIN, True)


@pytest.mark.parametrize("block", BLOCKS)
def test_opening_inside_a_block_that_ends_in_the_middle_of_the_step(block):
    teacher, model = layer().requires_grad_(False), layer()
    with BLOCKS[block]():
        meter = attach([model, teacher], torch.optim.SGD(model.parameters()), peak_flops=1e12)
        teacher(torch.ones(8, 64))
    model(rows()).sum().backward()
    meter.close()
    assert (meter.snapshot().model_flops, meter.snapshot().flops_exact) == (LIN + FORWARD, True)


def test_closing_inside_a_compiled_call():
    meter, _ = in_a_counted_step()
    close = torch.compiler.disable(meter.close)
    torch.compile(lambda x: (x.sin(), close(), x.cos()), backend="eager")(rows())


def test_closing_inside_a_backward_pass():
    meter, _ = in_a_counted_step()
    (x := rows()).register_hook(lambda gradient: meter.close())
    x.sum().backward()


def test_closing_inside_an_op_as_a_signal_handler_may():
    class Closing(Rounding):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            meter.close()
            return func(*args, **(kwargs or {}))

    meter, model = in_a_counted_step()
    with Closing():
        loss = model(rows()).sum()
    loss.backward()


def test_closing_from_another_thread():
    meter, model = in_a_counted_step()
    (closer := threading.Thread(target=meter.close)).start()
    closer.join()
    model(rows()).sum().backward()
    assert meter.snapshot().model_flops == LIN


def test_a_thread_that_ends_in_the_middle_of_a_counted_step():
    meters = []
    (trainer := threading.Thread(target=lambda: meters.append(in_a_counted_step()))).start()
    trainer.join()
    meters[0][0].close()
    assert meters[0][0].snapshot().model_flops == LIN


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_in_a_counted_step_has_no_mode():
    meter, _ = in_a_counted_step()
    if not (child := os.fork()):
        os._exit(len(private.modes()))
    meter.close()
    assert os.waitpid(child, 0)[1] == 0


def test_a_block_that_the_meter_does_not_know_costs_no_matmul_and_spares_the_users_mode():
    model = layer()
    with Meter(model, peak_flops=1e12) as meter, meter.step(x := rows()):
        private.set_mode_keys(False)  # as such a block would on its way out
        hidden = model(x)
        with FlopCounterMode(display=False) as users:
            loss = model(hidden).sum()
        loss.backward()
    assert users.get_total_flops() == FORWARD
    assert (meter.snapshot().model_flops, meter.snapshot().flops_exact) == (2 * LIN, True)


def test_two_meters_whose_counts_overlap():
    models = [layer(), layer()]
    meters = [attach(model, torch.optim.SGD(model.parameters()), peak_flops=1e12) for model in models]
    with torch.inference_mode(False):
        models[0](rows()).sum().backward()
    with torch.inference_mode(False):
        models[1](rows()).sum().backward()
        meters[0].close()
    with torch.inference_mode():
        meters[1].close()
    assert meters[1].snapshot().model_flops == LIN


@pytest.mark.parametrize("with_teacher", [False, True])
def test_a_whole_model_under_selective_checkpointing(with_teacher):
    model, teacher = torch.nn.Sequential(layer(), torch.nn.Tanh(), layer()), layer().requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters())

    def contexts():
        return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    with attach([model, teacher], optimizer, peak_flops=1e12) as meter:
        for _ in range(5):
            with torch.no_grad() if with_teacher else nullcontext():
                x = teacher(rows()).requires_grad_() if with_teacher else rows()
            checkpoint(model, x, use_reentrant=False, context_fn=contexts).sum().backward()
            optimizer.step()
            assert private.modes() == []
    figures = meter.snapshot()
    assert (figures.model_flops, figures.recomputed_flops) == (5 * (2 * LIN + with_teacher * FORWARD), 0)
