"""Each module's FLOPs and bytes, from a counted step."""

from functools import partial

import pytest
import torch
from pytest import approx
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from mfu_meter import Meter, register_op
from tests.support.counting import count
from tests.support.lin import FORWARD, LIN, layer, rows
from tests.support.towers import FLOPS, Linear, Tower, batch, flops_of, train

CALLS = {
    "plain": lambda block, x: block(x),
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant checkpoint": partial(checkpoint, use_reentrant=True),
}
compiled = partial(torch.compile, backend="aot_eager")


def flops_in(snapshot):
    return {name: row.model_flops for name, row in snapshot.modules.items() if row.model_flops}


@pytest.mark.parametrize("way", ["Meter", "attach"])
@pytest.mark.parametrize("call", CALLS)
def test_forward_and_backward_go_to_the_module_that_ran_them(call, way):
    meter = train(Tower(call=CALLS[call]), way=way, steps=2)
    figures = meter.snapshot()
    assert flops_of(meter) == FLOPS
    assert sum(row.bytes_moved for row in figures.modules.values()) == figures.bytes_moved / 2


def whole(model):
    return compiled(model)


def in_place(model):
    model.compile(backend="aot_eager")
    return model


def each_block(model):
    model.blocks = nn.ModuleList(map(compiled, model.blocks))
    return model


def in_a_function(model):
    return compiled(lambda x: model(x) * 2)


def with_graph_breaks(model):
    model.call = lambda block, x: (torch._dynamo.graph_break(), block(x))[1]
    return compiled(model)


@pytest.mark.parametrize("call", ["plain", "checkpoint"])
@pytest.mark.parametrize("compile", [whole, in_place, each_block, in_a_function, with_graph_breaks])
def test_a_compiled_graph_gives_the_same_flops(compile, call):
    model = Tower(call=CALLS[call])
    assert flops_of(train(model, run=compile(model), steps=1)) == FLOPS


def test_one_graph_that_runs_for_two_modules_goes_to_each():
    model = nn.ModuleDict({name: Tower().blocks[0] for name in ("encoder", "decoder")})
    for block in model.values():
        block.compile(backend="aot_eager")
    flops = flops_of(train(model, run=lambda x: model.decoder(model.encoder(x)), steps=1))
    assert flops["encoder.up"] == flops["decoder.up"] == FLOPS["blocks.*.up"] / 3


def test_wrappers_are_no_part_of_a_name():
    model = Tower()
    model.blocks = nn.ModuleList(map(checkpoint_wrapper, model.blocks))
    assert flops_of(train(nn.DataParallel(model), steps=1)) == FLOPS


def test_a_child_that_is_called_module_keeps_its_name_beside_others():
    model = nn.Sequential()
    model.module, model.head = layer(), layer()
    assert flops_in(count(lambda: model(rows()).sum().backward(), model=model)) == {
        "module": LIN,
        "head": LIN,
    }


def test_a_shared_module_has_one_row_for_all_its_calls():
    model = nn.Sequential()
    model.first = model.second = layer()
    assert flops_in(count(lambda: model(rows()).sum().backward(), model=model)) == {"first": 2 * LIN}


def test_the_root_and_what_runs_in_no_module_have_rows():
    model, weight = layer(), torch.ones(64, 64)
    figures = count(lambda: (model(rows()) @ weight).sum().backward(), model=model)
    assert flops_in(figures) == {"(model)": LIN, "(outside)": 2 * FORWARD}


def test_further_models_go_by_their_class():
    student, teacher, other = (nn.Sequential(layer()) for _ in range(3))

    def step():
        with torch.no_grad():
            teacher(other(rows()))
        student(rows()).sum().backward()

    assert flops_in(count(step, model=[student, teacher, other])) == {
        "*": LIN,
        "Sequential.*": FORWARD,
        "Sequential#3.*": FORWARD,
    }


def test_a_gradient_penalty_goes_to_the_modules_that_it_differentiates():
    model = nn.Sequential()
    model.first, model.second = layer(), nn.Linear(64, 32, bias=False)

    def step():
        (gradient,) = torch.autograd.grad(model(x := rows()).sum(), x, create_graph=True)
        gradient.square().sum().backward()

    # Forward and the input's gradient, and then that gradient's own two. The last layer's is of ones, so it has one.
    assert flops_in(count(step, model=model)) == {"first": 4 * FORWARD, "second": 3 * FORWARD / 2}


def test_a_formula_goes_to_its_module(monkeypatch):
    monkeypatch.setattr("mfu_meter.flops.formulas.custom.CLASSES", {})

    class Kernel(nn.Tanh):
        pass

    register_op(Kernel, lambda *call: 1000, backward=lambda *call: 500)
    model = nn.Sequential()
    model.up, model.kernel = layer(), Kernel()
    assert flops_in(count(lambda: model(rows()).sum().backward(), model=model)) == {"up": LIN, "kernel": 1500}


def test_a_modules_bytes_are_those_of_its_ops_in_both_directions():
    model = nn.Sequential()
    model.up, model.act = layer(), nn.Tanh()
    gradient, tensor, weight = torch.ones(8, 64), 8 * 64 * 4, 64 * 64 * 4
    modules = count(lambda: model(rows().detach()).backward(gradient), model=model).modules
    assert modules["up"].bytes_moved == 2 * (2 * tensor + weight)  # forward, and the weight's gradient
    assert modules["act"].bytes_moved == (2 + 3) * tensor


def test_a_table_of_very_many_rows_still_adds_up():
    model = nn.ModuleDict({f"table_{index}": Linear(16, 16) for index in range(250)})
    meter = train(model, run=lambda x: sum(each(x) for each in model.values()), steps=1)
    flops = flops_of(meter)
    assert len(flops) <= 201 and sum(flops.values()) == 250 * 3 * 2 * 8 * 16 * 16


def test_models_that_take_turns_each_have_their_share_of_the_mean_step():
    model = nn.ModuleDict({"critic": layer(), "generator": nn.Sequential(layer(), nn.Tanh(), layer())})
    with Meter(model, peak_flops=1e9) as meter:
        for name in ["critic", "generator"] * 20:
            with meter.step(x := rows(8 if name == "critic" else 16)):
                model[name](x).sum().backward()
    assert flops_of(meter) == approx({"critic": LIN / 2, "generator.*": 4 * LIN / 2})


def test_there_is_no_table_when_it_is_off_or_without_a_model():
    off = train(Tower(), explain="off").snapshot()
    assert off.modules == {} and off.ceiling_mfu
    model = Tower()
    assert count(lambda: model(batch()).sum().backward(), steps=6).modules == {}
