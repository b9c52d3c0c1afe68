import copy
import random

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from mfu_meter import register_op, trace_flops
from tests.support import lin, zoo
from tests.support.counting import differences, job_or_skip, state_of
from tests.support.tracing import ONE_PASS, Calling, RawMatmul


@pytest.mark.parametrize("name", ONE_PASS)
def test_training_equals_the_closed_form_and_nothing_changes(name):
    job = job_or_skip(name)
    args, kwargs = job.arguments
    before = state_of(job.model, [])
    trace = trace_flops(job.model, *args, **kwargs)
    assert trace.training == pytest.approx(job.flops, rel=job.tolerance, abs=0)
    assert trace.uncounted_ops == ()
    assert differences(before, state_of(job.model, [])) == []


def test_forward_and_each_module():
    trace = trace_flops(zoo.GPT(), zoo.ids())
    head = 2 * zoo.T * zoo.D * zoo.VOCAB
    assert trace.forward == zoo.LAYERS * zoo.BLOCK + head
    assert trace.by_module[""] == (trace.forward, trace.training)
    assert trace.by_module["blocks.1"] == (zoo.BLOCK, 3 * zoo.BLOCK)
    assert trace.by_module["head"].forward == head and trace.by_module["embedding"].training == 0


def test_the_table():
    model = nn.Sequential(nn.Sequential(lin.layer().requires_grad_(False), nn.ReLU()), lin.layer())
    trace = trace_flops(model, torch.ones(8, 64))
    assert [line.split() for line in trace.table().splitlines()] == [
        ["module", "forward", "training", "share"],
        ["(all)", "131.1", "k", "196.6", "k", "100.0%"],
        ["0", "65.5", "k", "65.5", "k", "33.3%"],
        ["0.0", "65.5", "k", "65.5", "k", "33.3%"],
        ["1", "65.5", "k", "131.1", "k", "66.7%"],
    ]
    assert "0.0 " not in trace.table(depth=1)


@pytest.mark.parametrize("how", ["wrapped", "in place", "forward", "parts"])
def test_a_compiled_model_is_traced_without_compiling(how):
    def backend(graph, inputs):
        pytest.fail("it compiled")

    model = nn.Sequential(lin.layer(), lin.layer())
    if how == "wrapped":
        model = torch.compile(model, backend=backend, fullgraph=True)
    elif how == "in place":
        model.compile(backend=backend)
    elif how == "forward":
        model.forward = torch.compile(model.forward, backend=backend)
    else:
        model[1] = torch.compile(model[1], backend=backend)
    trace = trace_flops(model, lin.rows())
    assert trace.training == 2 * lin.LIN and trace.by_module["1"].training == lin.LIN


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_the_callers_mode_does_not_matter(mode):
    model, x = nn.Sequential(lin.layer(), lin.layer()), lin.rows()
    with mode():
        assert trace_flops(model, x).training == 2 * lin.LIN


def test_a_model_on_the_meta_device():
    with torch.device("meta"):
        assert trace_flops(zoo.GPT(), zoo.ids(8, 4096)).training == zoo.gpt_flops(8, 4096)


@pytest.mark.parametrize("name", [name for name in zoo.JOBS if name.startswith(("conv", "cnn"))])
def test_convolutions_on_the_meta_device(name):
    with torch.device("meta"):
        job = zoo.build(name)
    trace = trace_flops(job.model, *job.batch)
    assert (trace.training, trace.uncounted_ops) == (job.flops, ())


@pytest.mark.parametrize(("padding", "length"), [("same", 10), ("valid", 7), (2, 11)])
@pytest.mark.parametrize("shape", [(1, 2, 10), (2, 10)])
def test_each_kind_of_padding_on_the_meta_device(shape, padding, length):
    with torch.device("meta"):
        trace = trace_flops(nn.Conv1d(2, 3, 4, padding=padding), torch.ones(shape))
    assert trace.training == 2 * 2 * length * 2 * 3 * 4


def test_any_inputs_and_outputs():
    model = Calling(lambda self, batch, *, model: {"out": [self.layer(batch["x"])], "tag": model})
    model.layer = lin.layer()
    assert trace_flops(model, {"x": lin.rows(), "names": ["a"]}, model="text").training == lin.LIN


def test_work_that_no_gradient_reaches_counts_forward_only():
    def forward(self, x):
        self.layer(x)
        return self.layer(x) - self.layer(x).detach()

    assert trace_flops(Calling(forward, layer=lin.layer()), lin.rows()).training == lin.LIN + 2 * lin.FORWARD


def test_a_result_written_into_a_buffer_gets_its_gradient():
    def forward(self, x):
        out = torch.zeros(2, 8, 64)
        out[0] = self.layer(x)
        return out

    assert trace_flops(Calling(forward, layer=lin.layer()), lin.rows()).training == lin.LIN


def test_arguments_worked_out_from_sizes():
    def modulated(self, x):
        return F.conv1d(
            x.flatten(0, 1)[None], self.weight, groups=x.shape[0], padding=[self.weight.shape[2] // 2]
        )

    model = Calling(modulated, weight=nn.Parameter(torch.ones(6, 4, 3)))
    assert trace_flops(model, torch.ones(2, 4, 10)).forward == 2 * 10 * 6 * 4 * 3


@pytest.mark.parametrize("shape", [(1, 2, 10), (2, 10)])
@pytest.mark.parametrize("padding", [1, "same"])
def test_a_gradient_passes_from_one_convolution_to_the_next(shape, padding):
    model = nn.Sequential(*(nn.Conv1d(2, 2, 3, padding=padding) for _ in range(2)))
    assert trace_flops(model, torch.ones(shape)).training == (2 + 3) * 2 * 10 * 2 * 2 * 3


def test_recurrent_cells():
    model = Calling(lambda self, x: self.cell(x, self.cell(x)), cell=nn.LSTMCell(4, 4))
    gates = 2 * 2 * 4 * 16  # one of a cell's two matmuls; only the second state needs a gradient
    assert trace_flops(model, torch.ones(2, 4)).training == (2 + 2 + 2 + 3) * gates


def restless(self, x):
    self.calls += 1
    self.history.append(random.random() + numpy.random.rand() + torch.rand(1, generator=self.generator))
    self.cache = self.norm(self.embedding(torch.arange(8)) + x.mul_(2))
    self.total = self.total + 1
    if self.fails:
        raise ValueError("no such thing")
    return F.dropout(self.cache) @ self.cache.T


@pytest.mark.parametrize("fails", [False, True])
def test_everything_that_a_forward_changes_is_put_back(fails):
    model = Calling(restless, calls=0, history=[], generator=torch.Generator(), fails=fails)
    model.norm, model.embedding = nn.BatchNorm1d(4), nn.Embedding(8, 4, max_norm=0.1)
    model.register_buffer("total", torch.zeros(1))
    x = torch.ones(8, 4)

    def state():
        plain = (model.calls, list(model.history), hasattr(model, "cache"), x.tolist())
        generators = (model.generator.get_state().tolist(), numpy.random.get_state()[1:3][1])
        hooks = [len(part._forward_hooks) + len(part._forward_pre_hooks) for part in model.modules()]
        return {**state_of(model, []), "plain": plain, "generators": generators, "hooks": hooks}

    before = copy.deepcopy(state())
    if fails:
        with pytest.raises(RuntimeError, match=r"Calling could not be traced \(ValueError: no such.*Meter"):
            trace_flops(model, x)
    else:
        assert trace_flops(model, x).forward == 2 * 8 * 4 * 8
    assert differences(before, state()) == []


def test_what_cannot_be_traced_says_why():
    with pytest.raises(TypeError, match=r"pass a torch\.nn\.Module"):
        trace_flops(torch.matmul, lin.rows())
    job = zoo.build("checkpoint_by_hand")
    with pytest.raises(RuntimeError, match=r"GPT could not be traced .* mfu_meter\.Meter"):
        trace_flops(job.model, *job.batch)
    with pytest.raises(RuntimeError, match="lazy modules"):
        trace_flops(nn.LazyLinear(4), lin.rows())


@torch.library.custom_op("trace_test::product", mutates_args=())
def opaque(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return x @ weight


opaque.register_autograd(lambda ctx, gradient: (None, None))


class RawLinear(nn.Module):
    def forward(self, x, weight):
        return x.clone()


@pytest.mark.parametrize("op", [opaque, RawMatmul, RawLinear])
def test_registered_formulas_apply(op, warnings):
    inner = RawLinear() if op is RawLinear else getattr(op, "apply", op)
    model = Calling(lambda self, x: self.inner(x, self.weight), inner=inner, weight=lin.layer().weight)
    if op is not RawLinear:
        name = "trace_test::product" if op is opaque else "RawMatmul"
        trace = trace_flops(model, lin.rows())
        assert trace.uncounted_ops == (name,) and name in trace.table() and name in warnings()[0]
    register_op(op, lambda args, kwargs, result: 2 * result.numel() * args[1].shape[0], backward=2)
    trace = trace_flops(model, lin.rows())
    assert (trace.forward, trace.training, trace.uncounted_ops) == (lin.FORWARD, lin.LIN, ())
