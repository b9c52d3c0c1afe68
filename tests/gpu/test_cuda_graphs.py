"""CUDA graphs that a program captures itself. A capture runs nothing, and a replay costs what it counted."""

import json
from contextlib import contextmanager, nullcontext
from pathlib import Path

import pytest
import torch
from pytest import approx
from torch import nn

from mfu_meter import Meter, attach, register_op
from mfu_meter.flops.formulas import custom
from tests.gpu.comparison import Comparison, assert_counted, assert_cublas_agrees, open_meter, sgd_step
from tests.gpu.models import LINEAR, MLP, ROWS, linear, mlp, rows
from tests.support.counting import step_of
from tests.support.programs import NOTHING, run_python

pytestmark = pytest.mark.gpu
ways = pytest.mark.parametrize("way", ["meter", "attach"])

WARM_UPS, REPLAYS = 3, 70  # past the first audit


@pytest.fixture
def compare(record_property):
    return Comparison("cuda", record_property)


@contextmanager
def side_stream():
    """On which torch's recipe warms up."""
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def captured(function, warm_ups=0, scope=nullcontext):
    with side_stream():
        for _ in range(warm_ups):
            with scope():
                function()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        function()
    return graph


def repeat(function, times, scope=nullcontext):
    for _ in range(times):
        with scope():
            function()


def trained():
    """A model, its optimizer and a batch."""
    model = mlp().cuda()
    return model, torch.optim.SGD(model.parameters(), lr=0.01), rows().cuda()


def warm(function):
    """Unmetered, so that a test may capture with no warm-up of its own."""
    with side_stream():
        function()
    torch.cuda.synchronize()


@ways
@pytest.mark.parametrize("update", ["captured", "eager"])
def test_a_whole_step(compare, way, update):
    def train(metered):
        (model, optimizer, batch), losses = trained(), []

        def forward_and_backward():
            (loss := model(batch).square().mean()).backward()
            losses[:] = [loss.detach()]

        def step():
            optimizer.zero_grad()
            forward_and_backward()
            optimizer.step()

        with open_meter(metered and way, model, optimizer) as meter:
            scope = lambda: step_of(way == "meter" and meter, batch)  # noqa: E731
            with side_stream():
                repeat(step, WARM_UPS, scope)
            optimizer.zero_grad()
            graph = captured(step if update == "captured" else forward_and_backward)
            repeat(lambda: (graph.replay(), update == "eager" and optimizer.step()), REPLAYS, scope)
        return meter, model, losses

    snapshot, steps = compare.runs(train), WARM_UPS + REPLAYS
    assert_counted(snapshot, MLP, steps=steps)
    assert_cublas_agrees(2 * steps * MLP)  # the unmetered run's too
    assert (snapshot.optimizer_steps, snapshot.samples) == (steps, steps * ROWS)
    assert list(snapshot.by_kind) == ["train"] and snapshot.seconds["compile"] > 0


@pytest.mark.exclusive
@ways
def test_replays_take_the_time_of_a_synchronised_stopwatch(host, way, record_property):
    size, kind = 8192, {"device": "cuda", "dtype": torch.bfloat16}
    model, batch = nn.Linear(size, size, bias=False, **kind), torch.randn(size, size, **kind)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with open_meter(way, model, optimizer) as meter:
        scope = lambda: step_of(way == "meter" and meter, batch)  # noqa: E731
        graph = captured(lambda: sgd_step(model, optimizer, batch), WARM_UPS, scope)
        torch.cuda.synchronize()
        started = host.monotonic()
        repeat(graph.replay, 500, scope)
        torch.cuda.synchronize()
        stopwatch = host.monotonic() - started
    snapshot = meter.snapshot()
    true_mfu = 500 * 2 * 2 * size**3 / stopwatch / snapshot.peak_flops
    record_property("MFU", f"{snapshot.mfu:.1%}, and {true_mfu:.1%} by the stopwatch")
    assert snapshot.mfu == approx(true_mfu, abs=0.01)
    assert meter._core.details().reading.recompiles == 0


@pytest.mark.parametrize("replays_at_once", [False, True])
def test_a_capture_inside_a_step_adds_nothing_to_it(replays_at_once):
    model, optimizer, batch = trained()
    with Meter(model) as meter:
        with side_stream():
            repeat(lambda: sgd_step(model, optimizer, batch), WARM_UPS, lambda: meter.step(batch))
        with meter.step(batch):
            graph = captured(lambda: sgd_step(model, optimizer, batch))
            if replays_at_once:
                graph.replay()
        repeat(graph.replay, REPLAYS, lambda: meter.step(batch))
    snapshot, ran = meter.snapshot(), WARM_UPS + replays_at_once + REPLAYS
    assert (snapshot.model_flops, snapshot.optimizer_steps, snapshot.flops_exact) == (ran * MLP, ran, True)
    assert_cublas_agrees(ran * MLP)


def test_a_step_inside_a_capture_is_each_replay():
    model, optimizer, batch = trained()
    with Meter(model) as meter:

        def step():
            with meter.step(batch):
                sgd_step(model, optimizer, batch)

        repeat(captured(step, WARM_UPS).replay, REPLAYS)
    assert_counted(meter.snapshot(), MLP, steps=WARM_UPS + REPLAYS)
    assert meter.snapshot().samples == (WARM_UPS + REPLAYS) * ROWS


@ways
def test_a_graph_for_each_size_of_batch(way):
    """The steps are given no batch, so only the graph tells them apart. Most are never counted."""
    model, optimizer, _ = trained()
    warm(lambda: sgd_step(model, optimizer, rows().cuda()))
    batches = {size: rows(size * ROWS).cuda() for size in (1, 2, 3, 5, 8)}
    sizes = torch.tensor(list(batches))[torch.randint(5, (200,))].tolist()
    with open_meter(way, model, optimizer) as meter:
        graphs = {size: captured(lambda x=x: sgd_step(model, optimizer, x)) for size, x in batches.items()}
        for size in sizes:
            with step_of(way == "meter" and meter, None):
                graphs[size].replay()
    snapshot = meter.snapshot()
    assert (snapshot.steps, snapshot.model_flops, snapshot.flops_exact) == (200, sum(sizes) * MLP, True)
    assert snapshot.counted_steps < 20
    assert_cublas_agrees((1 + sum(sizes)) * MLP)


@ways
def test_an_eager_teacher_beside_a_replay(way):
    (student, optimizer, batch), teacher = trained(), mlp().cuda().eval().requires_grad_(False)
    warm(lambda: sgd_step(student, optimizer, batch))
    with open_meter(way, [student, teacher], optimizer) as meter:
        graph = captured(lambda: sgd_step(student, optimizer, batch))
        for _ in range(REPLAYS):
            with step_of(way == "meter" and meter, batch):
                with torch.no_grad():
                    teacher(batch)
                graph.replay()
    assert_counted(meter.snapshot(), MLP + 2 * LINEAR, steps=REPLAYS)


def test_micro_batches_in_one_graph_all_give_their_samples():
    model, optimizer, batch = trained()
    warm(lambda: sgd_step(model, optimizer, batch))
    with attach(model, optimizer) as meter:
        graph = captured(lambda: ([model(batch).sum().backward() for _ in range(4)], optimizer.step()))
        repeat(graph.replay, 10)
    assert_counted(meter.snapshot(), 4 * MLP, steps=10)
    assert (meter.snapshot().samples, meter.snapshot().optimizer_steps) == (10 * 4 * ROWS, 10)


@pytest.mark.exclusive
def test_replays_that_accumulate_end_before_the_wait_after_them(host):
    model, optimizer, batch = trained()
    warm(lambda: sgd_step(model, optimizer, batch))
    with attach(model, optimizer) as meter:
        graph = captured(lambda: model(batch).sum().backward())
        for number in range(1, 21):
            graph.replay()
            if number % 4 == 0:
                optimizer.step()
            host.sleep(0.05)
    snapshot = meter.snapshot()
    assert_counted(snapshot, MLP, steps=20)
    assert snapshot.optimizer_steps == 5 and snapshot.seconds["other"] == approx(20 * 0.05, rel=0.1)


def test_nor_do_they_lose_time_when_the_host_is_hundreds_of_steps_ahead(card_clock):
    model, optimizer, batch = trained()
    with attach(model, optimizer) as meter:
        graph = captured(lambda: (model(batch).sum().backward(), card_clock.launch(0.01)))
        for number in range(1, 801):
            graph.replay()
            if number % 4 == 0:
                optimizer.step()
            card_clock.sleep(0.0001)
    assert meter.snapshot().seconds["step"] == approx(799 * 0.01, rel=0.01)


def test_a_replay_in_eval_mode_is_evaluation():
    model, optimizer, batch = trained()
    with attach(model, optimizer) as meter:
        repeat(lambda: sgd_step(model, optimizer, batch), 5)
        with torch.no_grad():
            model.eval()
            graph = captured(lambda: model(batch))
        for _ in range(3):
            model.eval()
            repeat(graph.replay, 10)
            model.train()
            repeat(lambda: sgd_step(model, optimizer, batch), 5)
    assert_counted(meter.snapshot(), MLP, steps=20)
    assert meter.snapshot().seconds["eval"] > 0


@ways
@pytest.mark.parametrize("graphed", ["a part", "the model", "a function"])
def test_graphed_callables(compare, way, graphed):
    def train(metered):
        model, losses = nn.Sequential(linear(), nn.Tanh(), linear()).cuda(), []
        optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), rows().cuda()
        with open_meter(metered and way, model, optimizer) as meter:
            forward, sample = model, (torch.randn_like(batch),)
            if graphed == "a part":
                torch.cuda.make_graphed_callables(model[2], (sample[0].requires_grad_(),))
            elif graphed == "the model":
                torch.cuda.make_graphed_callables(model, sample)
            else:
                call = torch.cuda.make_graphed_callables(
                    lambda x, *weights: model(x), (*sample, *model.parameters())
                )
                forward = lambda x: call(x, *model.parameters())  # noqa: E731
            for _ in range(REPLAYS):
                with step_of(way == "meter" and meter, batch):
                    losses.append(sgd_step(forward, optimizer, batch).clone())
        return meter, model, losses

    assert_counted(compare.runs(train), MLP, steps=REPLAYS)


def test_a_compiled_model_in_a_graph():
    model, optimizer, batch = trained()
    compiled = torch.compile(model, backend="aot_eager")
    with attach(compiled, optimizer) as meter:
        repeat(captured(lambda: sgd_step(compiled, optimizer, batch), WARM_UPS).replay, REPLAYS)
    assert_counted(meter.snapshot(), MLP, steps=WARM_UPS + REPLAYS)
    assert_cublas_agrees((WARM_UPS + REPLAYS) * MLP)


@pytest.mark.parametrize("tokens_in_a_graph", [1, 4])
@pytest.mark.parametrize("way", ["rollout", "meter", "attach"])
def test_a_captured_decode_step(way, tokens_in_a_graph):
    pytest.importorskip("transformers")
    from tests.support.language import Gpt, gpt_flops, ids

    model, prompts, cache = Gpt().cuda().eval(), ids(2, 8).cuda(), []
    token = prompts[:, -1:].clone()

    def decode():
        for _ in range(tokens_in_a_graph):
            token.copy_(model(token, cache=list(cache)).argmax(-1, keepdim=True))  # a cache of a fixed size

    with torch.no_grad():
        model(prompts, cache=cache)
        warm(decode)
        options = {} if way == "rollout" else {"no_grad": "work"}
        with open_meter("attach" if way == "attach" else "meter", model, None, **options) as meter:
            graph = captured(decode)
            for _ in range(3):
                with meter.rollout() if way == "rollout" else nullcontext():
                    model(prompts, cache=[])
                    repeat(graph.replay, 20)
    snapshot, tokens = meter.snapshot(), 3 * 20 * tokens_in_a_graph
    flops = {kind: each.model_flops for kind, each in snapshot.by_kind.items() if each.model_flops}
    assert flops == {"prefill": 3 * gpt_flops(2, 8), "decode": tokens * gpt_flops(2, 1, 9)}
    assert (snapshot.generated_tokens, snapshot.flops_exact) == (2 * (3 + tokens), True)


def test_a_graph_that_calls_no_model_counts_in_a_rollout():
    model, _, batch = trained()
    warm(multiply := lambda: batch @ model[0].weight.detach())
    with Meter(model) as meter:
        graph = captured(multiply)
        with meter.rollout():
            repeat(graph.replay, 50)
    assert (meter.snapshot().model_flops, meter.snapshot().flops_exact) == (50 * LINEAR, True)


@pytest.mark.parametrize("way", ["meter", "attach", "rollout", "after eager steps", "a part"])
def test_a_graph_from_before_the_meter_gives_no_mfu_and_says_why(host, way, warnings):
    model, optimizer, batch = trained()
    step = lambda: sgd_step(model, optimizer, batch)  # noqa: E731
    if way == "a part":
        torch.cuda.make_graphed_callables(model[3], (rows().cuda().requires_grad_(),))
    graph = None if way == "a part" else captured(step, WARM_UPS)
    replay = (lambda: graph.replay()) if graph else step
    with open_meter("attach" if way == "attach" else "meter", model, optimizer) as meter:
        scope = {"attach": nullcontext, "rollout": meter.rollout}.get(way, lambda: meter.step(batch))
        repeat(step, 10 if way == "after eager steps" else 0, scope)
        repeat(lambda: (replay(), host.sleep(0.002)), 100, scope)
    snapshot = meter.snapshot()
    assert (snapshot.mfu, snapshot.flops_per_second, snapshot.flops_exact) == (None, None, False)
    assert ["Open the meter before the graph is captured" in each for each in warnings()] == [True]


def test_such_a_graph_needs_no_count_if_its_flops_are_given(warnings):
    model, optimizer, batch = trained()
    graph = captured(lambda: sgd_step(model, optimizer, batch), WARM_UPS)
    with Meter(model, flops_per_step=MLP) as meter:
        repeat(graph.replay, 20, meter.step)
    assert_counted(meter.snapshot(), MLP, steps=20)
    assert meter.snapshot().mfu > 0 and warnings() == []


def test_a_graph_that_is_captured_again_has_its_new_count():
    model, optimizer, batch = trained()
    warm(lambda: sgd_step(model, optimizer, batch))
    graph, doubled = torch.cuda.CUDAGraph(), rows(2 * ROWS).cuda()
    with Meter(model) as meter:
        for each in (batch, doubled):
            graph.reset()
            with torch.cuda.graph(graph):
                sgd_step(model, optimizer, each)
            repeat(graph.replay, 10, meter.step)
    assert (meter.snapshot().model_flops, meter.snapshot().flops_exact) == (10 * MLP + 10 * 2 * MLP, True)


def test_a_formula_whose_backward_is_in_another_graph_is_not_called_exact(monkeypatch):
    class Layer(nn.Linear):
        pass

    monkeypatch.setattr(custom, "CLASSES", {})
    register_op(Layer, lambda *call: 1000, backward=2)
    model, batch = Layer(64, 64, device="cuda"), rows().cuda()
    with Meter(model) as meter:
        torch.cuda.make_graphed_callables(model, (batch,))
        repeat(lambda: model(batch).sum().backward(), 5, meter.step)
    assert not meter.snapshot().flops_exact


def test_a_capture_that_raises_leaves_the_meter_working():
    model, optimizer, batch = trained()
    with attach(model, optimizer) as meter:
        repeat(step := lambda: sgd_step(model, optimizer, batch), 5)
        with pytest.raises(ZeroDivisionError):
            captured(lambda: model(batch) + 1 / 0)
        repeat(step, 5)
    assert_counted(meter.snapshot(), MLP, steps=10)


SCRIPT = """
import sys, torch
model = torch.nn.Sequential(*(torch.nn.Linear(64, 64, bias=False, device="cuda") for _ in range(2)))
batch = torch.randn(32, 64, device="cuda")
if sys.argv[1] == "callables":  # before there is an optimizer
    torch.cuda.make_graphed_callables(model[1], (torch.randn_like(batch, requires_grad=True),))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def step():
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()

with torch.cuda.stream(torch.cuda.Stream()):
    for _ in range(3):
        step()
if sys.argv[1] == "step":
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    step = graph.replay
for _ in range(70):
    step()
"""


@pytest.mark.parametrize("graphed", ["step", "callables"])
def test_an_unedited_script(graphed):
    Path("train.py").write_text(SCRIPT)
    run_python("-m", "mfu_meter", "run", "--run-dir", "run", "train.py", graphed, on_gpu=True)
    report = json.loads(run_python("-m", "mfu_meter", "report", "run", "--json", imported=NOTHING).stdout)
    assert (report["steps"], report["model_flops"], report["flops_exact"]) == (73, 73 * MLP, True)
