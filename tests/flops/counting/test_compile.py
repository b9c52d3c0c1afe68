"""Under torch.compile the count is exact, and the run compiles and computes what it would have anyway."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from mfu_meter import Meter, attach, register_op
from mfu_meter.flops.counting import graphs
from mfu_meter.torch_glue import private
from tests.support import lin, zoo
from tests.support.compiling import Backend
from tests.support.counting import count, differences, job_or_skip, state_of, step_of

STEPS = 4


def whole(model, **options):
    return torch.compile(model, **options)


def in_place(model, **options):
    model.compile(**options)
    return model


def blocks(model, **options):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, **options)
    return model


def with_a_break(block, x):
    torch._dynamo.graph_break()
    return block(x)


def loop(way, model, compile_step, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(ids):
        optimizer.zero_grad()
        loss = zoo.mean_square(model(ids))
        loss.backward()
        optimizer.step()
        return loss

    step, losses = compile_step(step), []
    meter = Meter(model) if way == "Meter" else attach(model, optimizer) if way == "attach" else None
    for ids in batches:
        with step_of(meter if way == "Meter" else None, ids):
            losses.append(step(ids))
    if meter:
        meter.close()
    return meter, losses


def fit(way, model, compile_step, batches):
    import lightning

    from mfu_meter.lightning import MFUCallback

    losses, loss_of = [], compile_step(lambda ids: zoo.mean_square(model(ids)))

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, ids):
            losses.append(loss_of(ids))
            return losses[-1]

        def configure_optimizers(self):
            return torch.optim.SGD(model.parameters(), lr=0.1)

    callbacks = [MFUCallback()] if way else []
    trainer = lightning.Trainer(
        max_epochs=1,
        accelerator="cpu",
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), DataLoader(batches, batch_size=None))
    return callbacks[0].meter if way else None, losses


# How the model is compiled (None: the step function is), how it runs a block, and compile's options.
SETUPS = {
    "whole": (whole, None, {}),
    "in_place_fullgraph": (in_place, None, {"fullgraph": True}),
    "blocks_dynamic": (blocks, None, {"dynamic": True}),
    "step_function": (None, None, {}),
    "graph_breaks": (whole, with_a_break, {}),
    "checkpoints_inside": (whole, zoo.non_reentrant, {"fullgraph": True}),
    "checkpoints_outside": (blocks, zoo.non_reentrant, {}),
    "reentrant_outside": (blocks, zoo.reentrant, {}),
}


def train(driver, way, setup, lengths, inner="aot_eager"):
    torch.compiler.reset()
    torch.manual_seed(0)
    (how, run_block, options), backend = SETUPS[setup], Backend(inner)
    plain = zoo.GPT(run_block) if run_block else zoo.GPT()
    model = how(plain, backend=backend, **options) if how else plain
    compile_step = (lambda step: step) if how else partial(torch.compile, backend=backend, **options)
    meter, losses = driver(way, model, compile_step, [zoo.ids(length=length) for length in lengths])
    return meter, {**state_of(plain, losses), "graphs": backend.graphs, "runs": backend.runs}


_unmetered = {}


@pytest.mark.slow
@pytest.mark.parametrize("way", ["Meter", "attach", "MFUCallback"])
@pytest.mark.parametrize("setup", SETUPS)
def test_every_way_in_is_exact_and_changes_nothing(setup, way):
    driver = fit if way == "MFUCallback" else loop
    lengths = [16, 12, 20, 12] if "dynamic" in setup else [16] * STEPS
    if (driver, setup) not in _unmetered:
        _unmetered[driver, setup] = train(driver, None, setup, lengths)[1]
    meter, state = train(driver, way, setup, lengths)
    figures = meter.snapshot()
    assert differences(_unmetered[driver, setup], state) == []
    assert state["runs"] >= STEPS
    assert (figures.steps, figures.optimizer_steps) == (STEPS, STEPS)
    assert figures.model_flops == sum(zoo.gpt_flops(length=length) for length in lengths)
    assert figures.flops_exact and figures.seconds["compile"] > 0
    assert figures.counted_steps <= len(set(lengths)) + 1  # and an audit
    again = zoo.BLOCK * (SETUPS[setup][1] in (zoo.reentrant, zoo.non_reentrant))
    scores = sum(2 * zoo.B * length * length * zoo.D for length in lengths)
    assert figures.recomputed_flops == zoo.LAYERS * (STEPS * again + scores)


@pytest.mark.parametrize("inner", ["eager", "inductor"])
def test_other_backends(inner):
    def run(way):
        torch.compiler.reset()
        torch.manual_seed(0)
        layers, backend = nn.Sequential(lin.layer(), nn.Dropout(0.5), lin.layer(), nn.Tanh()), Backend(inner)
        model = nn.ModuleList([layers])
        model.forward = torch.compile(lambda x: zoo.non_reentrant(layers, x), backend=backend)
        meter, losses = loop(way, model, lambda step: step, [lin.rows(), lin.rows()])
        return meter, {**state_of(layers, losses), "graphs and runs": (backend.graphs, backend.runs)}

    (_, plain), (meter, state) = run(None), run("Meter")
    figures = meter.snapshot()
    assert differences(plain, state) == [] and state["graphs and runs"] == (1, 2)
    again = 0 if inner == "eager" and torch.__version__ < "2.12" else lin.FORWARD  # which drops checkpoints
    assert (figures.model_flops, figures.recomputed_flops) == (2 * 2 * lin.LIN, 2 * 2 * again)
    assert figures.flops_exact


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    ["cnn", "lora", "mixtral_grouped", "checkpoint_selective", "gan"],
)
def test_compiled_models_come_to_their_closed_forms(name):
    if name == "mixtral_grouped" and version("transformers").startswith("5.0."):
        pytest.skip("this release cannot compile grouped experts on a CPU")
    job = job_or_skip(name)
    for part in job.model if name == "gan" else [job.model]:
        part.forward = torch.compile(
            part.forward,
            backend="aot_eager",
        )
    figures = count(partial(job.train, autocast=True), job.batch, job.model, steps=2)
    assert figures.model_flops == pytest.approx(2 * job.flops, rel=job.tolerance, abs=0)
    assert not figures.uncounted_ops
    assert figures.flops_exact and figures.flops_by_precision["bf16"] > 0


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", **options)


@pytest.mark.parametrize("whole_step", [True, False])
def test_a_compiled_muon_update_is_left_out(whole_step):
    if not hasattr(torch.optim, "Muon"):
        pytest.skip("needs torch.optim.Muon")
    layer, x = lin.layer(), lin.rows()
    optimizer = torch.optim.Muon(layer.parameters(), ns_steps=1)
    update = optimizer.step if whole_step else compiled(optimizer.step)

    def step():
        layer(x).sum().backward()
        update()

    figures = count(compiled(step) if whole_step else step, x, layer, steps=3)
    assert (figures.model_flops, figures.optimizer_steps, figures.flops_exact) == (3 * lin.LIN, 3, True)


def test_a_backend_that_runs_its_graphs_as_modules_recomputes_nothing():
    from functorch.compile import make_boxed_func
    from torch._dynamo.backends.common import aot_autograd

    model = torch.compile(
        lin.layer(), backend=aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph))
    )
    figures = count(lambda: model(lin.rows()).sum().backward())
    assert (figures.model_flops, figures.recomputed_flops) == (lin.LIN, 0)


def test_an_output_that_gets_no_gradient_costs_no_backward():
    used, unused, x = lin.layer(), lin.layer(), lin.rows()
    both = compiled(lambda: (used(x), unused(x)))
    assert count(lambda: both()[0].sum().backward()).model_flops == lin.LIN + lin.FORWARD


def test_each_backward_pass_through_one_graph_counts():
    first, second, x = lin.layer(), lin.layer(), lin.rows()
    both = compiled(lambda: (first(x), second(x)))

    def step():
        one, other = both()
        (one + other).sum().backward(retain_graph=True)
        one.sum().backward()

    assert count(step).model_flops == 2 * lin.LIN + 2 * lin.FORWARD


def test_a_gradient_that_enters_through_a_changed_input():
    layer, x = lin.layer(), lin.rows()
    add_in_place = compiled(lambda stream: stream.add_(layer(stream.tanh())).sum())

    def step():
        add_in_place(stream := x.clone())
        stream.sum().backward()

    assert count(step).model_flops == lin.LIN


def test_a_graph_in_another_thread_is_not_the_steps():
    layer, x = lin.layer(), lin.rows()
    prefetch = compiled(lambda: layer(x))

    def step():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(prefetch).result()
        layer(x).sum().backward()

    assert count(step).model_flops == lin.LIN


def test_float_arguments_that_are_dynamic():
    layer, x = lin.layer(), lin.rows()
    run = compiled(lambda x, rate: F.dropout(layer(x), rate) * rate, dynamic=True)
    rates = iter([0.1, 0.2, 0.3])
    figures = count(lambda: run(x, next(rates)).sum().backward(), steps=3)
    assert (figures.model_flops, figures.flops_exact) == (3 * lin.LIN, True)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.T, x.T @ gradient


@torch.compiler.nested_compile_region
def _half(x, weight):
    return x @ weight


def region(x, weight):
    return torch.cat([_half(x[:4], weight), _half(x[4:], weight)])


def in_autocast(x, weight):
    with torch.autocast("cpu", torch.bfloat16):
        return x @ weight


def mapped(x, weight):
    return torch.vmap(lambda row: row @ weight)(x)


def changing_its_input(x, weight):
    return x.mul_(2) @ weight


@pytest.mark.parametrize("function", [Product.apply, region, in_autocast, mapped, changing_its_input])
def test_what_a_graph_may_hold(function):
    x, weight = lin.rows(), lin.rows(64)
    run = compiled(lambda x: function(x, weight), fullgraph=True)
    figures = count(lambda: run(x.clone()).sum().backward())
    assert (figures.model_flops, figures.flops_exact) == (lin.LIN, True)
    assert set(figures.flops_by_precision) == {"bf16" if function is in_autocast else "fp32"}


def test_compiled_autograd_is_not_counted_twice():
    layer, x = lin.layer(), lin.rows()
    with torch._dynamo.config.patch(compiled_autograd=True):
        figures = count(compiled(lambda: layer(x).sum().backward()), steps=3)
    assert figures.model_flops == 3 * lin.LIN


@pytest.mark.slow
def test_compiled_autograd_compiles_no_more_than_without_the_meter():
    def graphs(enabled):
        torch.compiler.reset()
        layer, backend = lin.layer(), Backend()
        with torch._dynamo.config.patch(compiled_autograd=True):
            step = torch.compile(lambda: layer(lin.rows()).sum().backward(), backend=backend)
            count(lambda: (step(), layer.zero_grad()), steps=3, enabled=enabled)
        return backend.graphs

    assert graphs(True) == graphs(False)


def test_attach_says_so_when_the_backward_pass_is_compiled_too(warnings):
    def run(way):
        torch.compiler.reset()
        torch.manual_seed(0)
        model, backend = nn.Sequential(lin.layer(), nn.Dropout(0.5)), Backend()
        with torch._dynamo.config.patch(trace_autograd_ops=True):

            def step(x):
                loss = model(x).sum()
                return loss.detach(), torch.autograd.grad(loss, model[0].weight)

            step = torch.compile(step, backend=backend, fullgraph=True)
            meter = attach(model, torch.optim.SGD(model.parameters())) if way else None
            losses = [step(torch.ones(8, 64))[0] for _ in range(5)]
        return meter, {**state_of(model, losses), "graphs and runs": (backend.graphs, backend.runs)}

    if not hasattr(torch._dynamo.config, "trace_autograd_ops"):
        pytest.skip("this torch cannot trace a backward pass")
    (_, plain), (meter, state) = run(None), run("attach")
    meter.close()
    assert differences(plain, state) == [] and meter.snapshot().mfu is None
    assert len(warnings()) == 1 and "meter.step" in warnings()[0]


def test_a_backward_pass_inside_the_graph():
    if not hasattr(torch._dynamo.config, "trace_autograd_ops"):
        pytest.skip("this torch cannot trace a backward pass")
    layer, x = lin.layer(), lin.rows()
    with torch._dynamo.config.patch(trace_autograd_ops=True):
        figures = count(compiled(lambda: layer(x).sum().backward(), fullgraph=True), x, layer, steps=2)
    assert (figures.model_flops, figures.flops_exact) == (2 * lin.LIN, True)


def test_a_recompile_in_mid_run_is_booked_as_compile(clock):
    def slow(graph, inputs):
        clock.sleep(10)
        return graph

    model = torch.compile(lin.layer(), backend=slow, dynamic=False)
    with Meter(model) as meter:
        for rows in (8, 8, 8, 32, 32, 8):
            with meter.step(x := lin.rows(rows)):
                model(x).sum().backward()
                clock.sleep(1)
    figures = meter.snapshot()
    assert figures.seconds["compile"] == 20 and figures.wall_seconds == 26
    assert figures.model_flops == (4 + 2 * 4) * lin.LIN


def test_another_graph_at_the_same_shape_is_noticed():
    layer, x = lin.layer(), lin.rows()
    run = compiled(lambda twice: layer(layer(x)) if twice else layer(x))
    depths = iter([False] * 5 + [True] * 15)
    figures = count(lambda: run(next(depths)).sum().backward(), x, steps=20)
    assert (figures.model_flops, figures.flops_exact) == ((5 + 2 * 15) * lin.LIN, True)


def inexact_with_one_warning(figures, warnings):
    said = [text for text in warnings() if "could not be replayed" in text]
    return not figures.flops_exact and len(said) == 1


@pytest.mark.parametrize("inner", ["aot_eager", "eager"])
def test_a_graph_from_before_the_meter_is_watched_and_marked(inner, warnings):
    backend, x = Backend(inner), lin.rows()
    model = torch.compile(lin.layer(), backend=backend, fullgraph=True)
    model(x).sum().backward()
    figures = count(lambda: model(x).sum().backward(), x, model, steps=3)
    assert (figures.model_flops, backend.graphs, backend.runs) == (3 * lin.LIN, 1, 4)
    assert inexact_with_one_warning(figures, warnings)


def test_a_later_meter_counts_the_graphs_of_an_earlier_one():
    model, x = compiled(lin.layer()), lin.rows()
    for _ in range(2):
        figures = count(lambda: model(x).sum().backward(), x, model)
        assert (figures.model_flops, figures.flops_exact) == (lin.LIN, True)


def test_moved_internals_fall_back_on_watching(monkeypatch, warnings):
    monkeypatch.setattr(private, "compiler_entry", lambda: (nn.Module, "moved_away"))
    model, x = compiled(lin.layer()), lin.rows()
    figures = count(lambda: model(x).sum().backward(), x, model, steps=2, strict=False)
    assert figures.model_flops == 2 * lin.LIN
    assert inexact_with_one_warning(figures, warnings)


def test_a_replay_that_fails_midway_leaves_no_setting_behind(warnings):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    @torch.library.custom_op("compile_test::fragile", mutates_args=())
    def fragile(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    fragile.register_fake(torch.empty_like)
    layer, x = lin.layer(), lin.rows()

    @partial(compiled, fullgraph=True)
    def run():
        with torch.no_grad(), torch.autocast("cpu"), sdpa_kernel(SDPBackend.MATH):
            return fragile(layer(x))

    register_op(fragile, lambda args, kwargs, result: 0)
    with Meter() as meter, meter.step():
        run()
        fragile.register_fake(lambda x: 1 / 0)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    assert torch.backends.cuda.flash_sdp_enabled()
    assert meter.snapshot().model_flops == lin.FORWARD
    assert inexact_with_one_warning(meter.snapshot(), warnings)


def test_close_puts_back_what_was_patched():
    class Fused(nn.Linear):
        pass

    register_op(Fused, lambda args, kwargs, result: 0)
    places = (private.compiler_entry(), private.BACKWARD, private.COMPILE_START, (Fused, "forward"))
    before = [vars(owner).get(name) for owner, name in places]
    model, x = compiled(lin.layer()), lin.rows()
    count(lambda: model(x).sum().backward(), x, model)
    assert [vars(owner).get(name) for owner, name in places] == before
    assert not graphs.captured.users and torch._C._len_torch_dispatch_stack() == 0
