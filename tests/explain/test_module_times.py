"""Each module's time, from sampled steps. The clock is fake, so each module takes exactly what it was told to."""

from functools import partial

import pytest
import torch
from pytest import approx
from torch import nn
from torch.utils.checkpoint import checkpoint

from mfu_meter import Meter, attach
from tests.support.compiling import Backend
from tests.support.device import pretend_card
from tests.support.lin import layer, rows
from tests.support.towers import STEP, Delay, Tower, batch, times_of, train

SECONDS = {"norm": (1, 2), "up": (0.1, 0.2), "head": (0.01, 0.02)}
TIMES = {"blocks.*.norm": (3, 6), "blocks.*.up": (0.3, 0.6), "head": (0.01, 0.02)}
WAYS = pytest.mark.parametrize("way", ["Meter", "attach"])


@WAYS
def test_each_module_gets_its_own_time(clock, way):
    assert times_of(train(Tower(clock.sleep, **SECONDS), way=way)) == TIMES


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoints_second_forward_is_backward_time(clock, reentrant):
    model = Tower(clock.sleep, partial(checkpoint, use_reentrant=reentrant), **SECONDS)
    assert times_of(train(model)) == {**TIMES, "blocks.*.norm": (3, 9), "blocks.*.up": (0.3, 0.9)}


@WAYS
def test_the_root_has_the_time_between_its_children(clock, way):
    model = Tower(clock.sleep, lambda block, x: block(Delay.apply(x, clock.sleep, (5, 7))), **SECONDS)
    assert times_of(train(model, way=way)) == {**TIMES, "(model)": (15, 21)}


@WAYS
def test_a_fetch_a_loss_and_the_update_are_outside(clock, way):
    model = Tower(clock.sleep, **SECONDS)
    meter = train(
        model,
        way=way,
        run=lambda x: Delay.apply(model(x), clock.sleep, (10, 20)),
        between=lambda meter: clock.sleep(100),
        before_update=lambda meter: clock.sleep(1000),
    )
    assert times_of(meter) == {**TIMES, "(outside)": (1110, 20)}


@WAYS
def test_an_update_in_one_step_of_four_has_a_quarter_of_its_time(clock, way):
    meter = train(
        Tower(clock.sleep, **SECONDS), way=way, steps=32, every=4, before_update=lambda _: clock.sleep(8)
    )
    assert times_of(meter) == {**TIMES, "(outside)": (2, 0)}


def test_steps_of_two_sizes_give_the_mean_step(clock):
    model, sizes = Tower(clock.sleep), [4, 8, 8, 8] * 40
    with Meter(model, peak_flops=1e9) as meter:
        for size in sizes:
            model.head.seconds = (size, 0)
            with meter.step(x := batch(size)):
                model(x).sum().backward()
    figures = meter.snapshot()
    assert figures.modules["head"].model_flops == approx(3 * 2 * 7 * 16 * 4)
    assert sum(row.model_flops for row in figures.modules.values()) == approx(figures.model_flops / 160)
    assert times_of(meter) == {"head": (7, 0)}


def test_a_phase_inside_the_step_is_no_modules_time(clock):
    def fetch(meter):
        with meter.phase("data_wait"):
            clock.sleep(50)

    assert times_of(train(Tower(clock.sleep, **SECONDS), between=fetch)) == TIMES


def test_a_shared_module_has_the_time_of_all_its_calls(clock):
    model = Tower(clock.sleep, **SECONDS)
    model.blocks = nn.ModuleList([model.blocks[0]] * 3)
    assert times_of(train(model)) == TIMES


def test_a_pause_in_one_sample_blames_no_module(clock):
    calls = iter(range(10_000))
    model = Tower(clock.sleep, **SECONDS)
    model.head.register_forward_pre_hook(lambda *_: clock.sleep(5 * (next(calls) == 2)))
    assert times_of(train(model)) == TIMES


def test_a_gradient_penalty(clock):
    model = Tower(clock.sleep, **SECONDS)

    def penalty(x):
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return gradient.square()

    times = times_of(train(model, run=penalty))
    assert times["blocks.*.norm"] == (3, 12) and "(outside)" not in times


class Slow(Backend):
    """Each run of a graph takes a second forward and two backward."""

    def __init__(self, clock):
        super().__init__()
        self.clock, self.hooks_seen = clock, 0

    def __call__(self, graph, inputs):
        compiled = super().__call__(graph, inputs)

        def run(*args):
            self.hooks_seen += len(nn.modules.module._global_forward_hooks)
            return [Delay.apply(each, self.clock.sleep, (1, 2)) for each in compiled(*args)]

        return run


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@WAYS
@pytest.mark.parametrize("how", ["wrapper", "in place", "function"])
def test_a_compiled_model_is_one_row_with_no_hook_inside(clock, way, how):
    model, backend = Tower(), Slow(clock)
    if how == "in place":
        model.compile(backend=backend)
    run = {"wrapper": model, "function": lambda x: model(x) * 2}.get(how)
    meter = train(model, way=way, run=model if run is None else torch.compile(run, backend=backend))
    assert times_of(meter) == {"(model)": (1, 2)}
    assert meter.snapshot().modules["head"].forward_seconds is None
    assert (backend.graphs, backend.hooks_seen) == (1, 0)


@pytest.mark.filterwarnings("error::UserWarning")
@WAYS
@pytest.mark.parametrize("in_place", [False, True])
def test_compiled_blocks_are_one_row_beside_the_eager_modules(clock, way, in_place):
    model, backend = Tower(), Slow(clock)
    model.head.spend, model.head.seconds = clock.sleep, (0.01, 0.02)
    for index, block in enumerate(model.blocks):
        if in_place:
            block.compile(backend=backend)
        else:
            model.blocks[index] = torch.compile(block, backend=backend)
    assert times_of(train(model, way=way)) == {"blocks.*": (3, 6), "head": (0.01, 0.02)}
    assert (backend.graphs, backend.hooks_seen) == (1, 0)


def test_under_lightning(clock):
    import lightning
    from torch.utils.data import DataLoader

    from mfu_meter.lightning import MFUCallback
    from tests.support.lit import trainer

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Tower(clock.sleep, **SECONDS)

        def training_step(self, x):
            return self.net(x.requires_grad_()).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    callback = MFUCallback(peak_flops=1e9)
    trainer(callback).fit(Module(), DataLoader([batch().detach() for _ in range(8)], None))
    assert times_of(callback.meter) == {f"net.{name}": times for name, times in TIMES.items()}


def test_on_a_device_the_times_are_its_own_and_nothing_waits(on_card, card):
    alive, card.queue_depth = card.events_alive, 10**6
    model = Tower(lambda seconds: on_card.launch(seconds / 100, 1e-5), **SECONDS)
    with Meter(model) as meter:
        for _ in range(12):
            with meter.step(x := batch()):
                model(x).sum().backward()
        assert card.now - 1000 < 0.01 and times_of(meter) == {}  # the device is over a second behind
    modules = meter.snapshot().modules
    for name, (forward, backward) in TIMES.items():
        assert (modules[name].forward_seconds, modules[name].backward_seconds) == approx(
            (forward / 100, backward / 100), rel=1e-3
        )
    assert card.events_alive == alive


def test_an_accelerator_without_a_clock_gives_flops_and_no_times(clock, monkeypatch):
    pretend_card(monkeypatch, "NVIDIA H200")
    modules = train(Tower(clock.sleep, **SECONDS)).snapshot().modules.values()
    assert sum(row.model_flops for row in modules) == STEP
    assert {row.forward_seconds for row in modules} == {None}


def test_given_flops_leave_the_times(clock):
    meter = train(Tower(clock.sleep, **SECONDS), flops_per_step=1e9)
    assert times_of(meter) == TIMES
    assert {row.model_flops for row in meter.snapshot().modules.values()} == {None}


def test_the_table_adds_up_to_a_step_though_the_first_update_was_slow(clock):
    (model := nn.Sequential(layer())).register_forward_hook(lambda *call: clock.sleep(0.1))
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with attach(model, optimizer, peak_flops=1e12, memory_bandwidth=1e12) as meter:
        for update in range(100):
            for _ in range(4):
                model(rows()).sum().backward()
            clock.sleep(0 if update else 0.5)  # a card loads each kernel when it is first used
            optimizer.step()
    table = meter.snapshot().modules.values()
    assert sum((row.forward_seconds or 0) + (row.backward_seconds or 0) for row in table) == approx(
        0.1, rel=0.02
    )
