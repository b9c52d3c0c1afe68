"""Which steps are sampled, what that costs, and that a sampled step runs as it would have."""

import copy
import inspect
import pickle
import sys
import threading
import weakref

import pytest
import torch
from pytest import approx
from torch import nn
from torch.distributed._functional_collectives import all_reduce
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from mfu_meter import Meter
from mfu_meter.explain.module_timer import ModuleTimer
from tests.support.compiling import Backend
from tests.support.counting import bits_of
from tests.support.installed import differences_from, installed
from tests.support.lin import layer, rows
from tests.support.programs import run_python
from tests.support.towers import STEP, Tower, batch, times_of, train


def sampled_in(steps, clock, hook_seconds=0.0, **options):
    """The numbers of the steps of 10 ms that had hooks. Each hook of a module takes `hook_seconds`."""
    model, sampled = nn.Identity(), []
    with Meter(model, peak_flops=1e9, flops_per_step=1e6, **options) as meter:
        for number in range(1, steps + 1):
            with meter.step():
                if _global_forward_hooks:
                    sampled.append(number)
                    meter._core.recorder.explainer.sampler.timer.hook_seconds += hook_seconds
                    clock.sleep(hook_seconds)
                clock.sleep(0.01)
            assert not _global_forward_hooks and not _global_forward_pre_hooks
    return sampled, meter.snapshot()


def test_a_short_run_is_sampled_once_for_each_doubling(clock):
    sampled, _ = sampled_in(1023, clock)
    assert [number.bit_length() for number in sampled] == list(range(2, 11))


def test_in_a_long_run_costly_samples_take_under_a_thousandth_and_leave_the_speed_alone(clock):
    sampled, figures = sampled_in(100_000, clock, hook_seconds=0.02)
    late = [number for number in sampled if number > 30_000]
    assert late and len(late) * 0.02 < 0.001 * 70_000 * 0.01
    assert figures.mfu == approx(0.1) and figures.meter_seconds >= 0.02 * len(sampled)


def test_off_samples_nothing(clock):
    assert sampled_in(40, clock, explain="off")[0] == []


def test_an_encoder_layer_keeps_its_fused_path():
    def outputs(enabled):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.TransformerEncoderLayer(64, 4, batch_first=True).eval(), layer()])
        with Meter(model, peak_flops=1e9, enabled=enabled) as meter:
            for _ in range(6):
                with meter.step(x := torch.randn(2, 8, 64)):
                    with torch.no_grad():
                        features = model[0](x)
                    model[1](features).sum().backward()
                yield bits_of(features)

    assert list(outputs(True)) == list(outputs(False))


def test_copies_and_pickles_that_are_made_in_a_sampled_step_are_clean():
    model, made = nn.Sequential(nn.LSTM(16, 16)), set()

    def keep(meter):
        model.zero_grad()
        made.add(pickle.dumps([sorted(vars(each)) for each in copy.deepcopy(model).modules()]))
        assert b"mfu_meter" not in pickle.dumps(model)

    train(model, run=lambda x: model(x)[0], between=keep)
    assert len(made) == 1


@pytest.mark.slow
@pytest.mark.parametrize("way", ["Meter", "attach"])
def test_a_model_with_hooks_of_its_own_compiles_no_more_often(way):
    def graphs(**options):
        torch.compiler.reset()
        model, backend = Tower(), Backend()
        model.head.register_forward_hook(lambda module, args, output: output * 2)
        model.blocks[0] = torch.compile(model.blocks[0], backend=backend)
        compiled, sizes = torch.compile(model, backend=backend), iter([8, 8, 6, 6, 5, 8, 8, 8, 8, 8, 8, 8])
        with torch._dynamo.config.patch(skip_nnmodule_hook_guards=False):
            train(compiled, way=way, run=lambda x: compiled(x[: next(sizes)]), **options)
        return backend.graphs

    assert graphs() == graphs(explain="off")


def test_a_compiled_optimizer_compiles_no_more_often():
    def graphs(**options):
        torch.compiler.reset()
        model, backend = layer(), Backend("eager")
        optimizer = torch.optim.AdamW(model.parameters())
        update = torch.compile(lambda: optimizer.step(), backend=backend)
        with Meter(model, peak_flops=1e9, **options) as meter:
            for number in range(12):
                with (
                    meter.step(x := rows()),
                    torch.compiler.set_stance("fail_on_recompile" if number > 1 else "default"),
                ):
                    model(x).sum().backward()
                    update()
        return backend.graphs

    assert graphs() == graphs(explain="off")


def test_compiled_code_in_another_thread_meets_no_hook():
    seen = []

    @torch.compile(backend="eager")
    def helper(x):
        return torch.compiler.disable(lambda: seen.append(len(_global_forward_hooks)))(), x + 1

    def in_a_thread(meter):
        (thread := threading.Thread(target=helper, args=(torch.ones(1),))).start()
        thread.join()

    train(Tower(), between=in_a_thread)
    assert seen == [0] * 12


@pytest.mark.slow
def test_compiled_autograd_compiles_no_more_often():
    def graphs(**options):
        torch.compiler.reset()
        backend = Backend("eager")
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend)):
            train(Tower(), steps=6, **options)
        return backend.graphs

    assert graphs() == graphs(explain="off")


def test_a_step_that_raises_leaves_no_hook(clock):
    model, before = Tower(clock.sleep, norm=(1, 2)), installed()
    with Meter(model, peak_flops=1e9) as meter:
        for number in range(1, 13):
            try:
                with meter.step(x := batch()):
                    model(x[:, : 16 - (number == 3)]).sum().backward()
            except RuntimeError:
                assert not _global_forward_hooks
    assert times_of(meter) == {"blocks.*.norm": (3, 6)} and differences_from(before) == []


def test_a_graph_that_outlives_its_step_keeps_no_hook():
    model, calls = layer(), []
    with Meter(model, peak_flops=1e9) as meter:
        for _ in range(3):
            with meter.step(x := rows()):
                (loss := model(x).sum()).backward(retain_graph=True)
        sys.setprofile(lambda frame, event, argument: calls.append(frame.f_code.co_filename))
        loss.backward()
        sys.setprofile(None)
    assert calls and not any("module_timer" in name for name in calls)


@pytest.mark.parametrize("method", ["start", "_before_module", "_hook_nodes", "finish"])
def test_a_failure_of_the_timer_is_one_warning_and_training_goes_on(monkeypatch, warnings, method):
    monkeypatch.setattr(ModuleTimer, method, lambda *args, **kwargs: 1 / 0)
    before = installed()
    figures = train(Tower(), strict=False).snapshot()
    assert (figures.steps, figures.model_flops, figures.flops_exact) == (12, 12 * STEP, True)
    assert len(warnings()) == 1 and "timing modules" in warnings()[0]
    assert figures.modules["head"].forward_seconds is None and differences_from(before) == []


@pytest.mark.slow
def test_a_very_long_chain_of_nodes_does_not_overflow_the_stack():
    script = """
import torch, mfu_meter
model = torch.nn.Linear(8, 8)
with mfu_meter.Meter(model, peak_flops=1e9, memory_bandwidth=1e9) as meter:
    for length in (70_000, 1, 70_000):
        with meter.step(x := torch.ones(2, 8)):
            y = model(x)
            for _ in range(length):
                y = y.neg()
            y.sum().backward()
            del y
print(meter.snapshot().model_flops, meter.snapshot().modules)
"""
    assert run_python("-c", script).stdout.split() == [str(3 * 2 * 2 * 2 * 8 * 8), "{}"]


@pytest.mark.parametrize("strict", [True, False])
def test_a_model_can_be_exported_in_a_sampled_step(strict):
    graphs, other = set(), layer()
    train(
        Tower(),
        steps=3,
        between=lambda _: graphs.add(str(torch.export.export(other, (rows(),), strict=strict).graph)),
    )
    assert len(graphs) == 1


def test_a_compiled_backward_frees_its_incoming_gradient_as_early_as_it_would_have():
    class Boxed(torch.autograd.Function):
        boxed_grads_call = True  # as a compiled graph's is
        forward = staticmethod(lambda ctx, x: x * 2)

        @staticmethod
        def backward(ctx, *given):
            (gradients,) = given if isinstance(given[0], list) else ([*given],)
            result, storage = gradients[0] * 2, weakref.ref(gradients[0].untyped_storage())
            gradients.clear()
            alive.append(storage() is not None)
            return result

    alive = []
    train(model := layer(), steps=4, run=lambda x: model(Boxed.apply(rows())))
    assert alive[2] == alive[1] == alive[3]  # the third step is sampled


def test_a_model_that_recurses_has_as_much_stack_as_it_would_have():
    class Tree(nn.Linear):
        def forward(self, x, depth=0):
            depths[-1] = max(depths[-1], len(inspect.stack(0)) if depth == 100 else 0)
            return super().forward(x) if depth == 100 else self(x, depth + 1)

    depths, model = [], Tree(16, 16)
    train(model, steps=3, run=lambda x: depths.append(0) or model(x))
    assert depths[2] - depths[1] < 40


@pytest.mark.timeout(60)
@pytest.mark.parametrize("way", ["Meter", "attach"])
def test_a_model_that_holds_itself_is_still_counted(way):
    model = nn.Linear(16, 16, bias=False)
    model.module = model
    assert train(model, way=way, steps=4).snapshot().model_flops == 4 * 3 * 2 * 8 * 16 * 16


def test_no_profile_is_taken_on_a_cpu_whose_steps_have_functional_collectives(tmp_path, warnings):
    def reduce(meter):
        all_reduce(torch.ones(1), "sum", torch.distributed.group.WORLD).wait()

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        meter = train(Tower(), between=reduce, explain="profile")
    finally:
        torch.distributed.destroy_process_group()
    assert meter._core.details().profile is None
    assert len(warnings()) == 1 and "functional collectives" in warnings()[0]
