"""Each loss of over a quarter of a run gets a finding that fits it, and none when it is small. The clock is fake."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from pytest import approx
from torch import nn

from mfu_meter import Meter
from mfu_meter.base.breakdown import GRADIENT_SYNC, ModuleRow, Profile
from mfu_meter.report.findings import findings_of
from mfu_meter.report.job import Job
from mfu_meter.report.verdict import verdict
from tests.support.device import pretend_card
from tests.support.jobs import Attempt
from tests.support.towers import STEP, Delay, Linear, Tower, batch, train

pytestmark = pytest.mark.usefixtures("toy_device")

# Of a step's 1 s, in step with the FLOPs. Blocks' own matmuls take no time.
HEALTHY = {"up": (0.05, 0.11), "down": (0.05, 0.11), "head": (0.01, 0.03)}


def run(
    clock, model=None, *, outside=0, update=0, optimizer=torch.optim.SGD, after=None, feed=batch, **options
):
    """After the first step, which is start-up, 20 more. At peak, a tower's would take half a second."""
    model = Tower(clock.sleep, **HEALTHY) if model is None else model
    optimizer = optimizer(model.parameters(), lr=0)
    optimizer.register_step_pre_hook(lambda *_: clock.sleep(update))
    with Meter(model, **{"peak_flops": 2 * STEP, "memory_bandwidth": 1e12, **options}) as meter:
        for _ in range(21):
            with meter.step(x := feed()):
                loss = model(x).sum()
                clock.sleep(outside)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            if after:
                after(meter)
    return meter._core.details()


def found(*ranks):
    return {finding.kind: finding for finding in findings_of(Job(ranks))}


def only(kind, *ranks):
    findings = found(*ranks)
    assert list(findings) == [kind]
    return findings[kind]


def spending(clock, phase, seconds):
    def spend(meter):
        with meter.phase(phase):
            clock.sleep(seconds)

    return spend


def test_a_healthy_run_gets_none_and_is_told_what_binds_it(clock):
    details = run(clock)
    assert found(details) == {}
    assert verdict(Job([details])) == "MFU is 50% of a possible 100%: this model is bound by arithmetic."


def test_small_losses_get_none(clock):
    model = Tower(clock.sleep, **HEALTHY, norm=(0.05, 0.05))
    assert found(run(clock, model, outside=0.3, update=0.3, after=spending(clock, "eval", 0.3))) == {}


@pytest.mark.parametrize(
    ("optimizer", "advice", "saved"),
    [
        (torch.optim.AdamW, "fused=True to AdamW", 0.85),
        (partial(torch.optim.AdamW, fused=True), "larger batch", 1),
        (torch.optim.RMSprop, "larger batch", 1),
    ],
)
def test_a_slow_optimizer(clock, optimizer, advice, saved):
    finding = only("optimizer", run(clock, update=3, optimizer=optimizer))
    assert finding.gain == approx(saved * 0.75 * 20 / 21) and "75.0%" in finding.evidence
    assert advice in finding.action and finding.action.count("fused") == advice.count("fused")


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_recommender_is_told_of_sparse_gradients_unless_its_table_is_tied(clock, is_tied):
    model = nn.Sequential(nn.Embedding(1000, 16), nn.Linear(16, 1000 if is_tied else 1))
    if is_tied:
        model[1].weight = model[0].weight
    details = run(
        clock, model, update=1, optimizer=torch.optim.Adam, feed=lambda: torch.arange(8), peak_flops=1e9
    )
    assert ("sparse=True" in only("optimizer", details).action) != is_tied


def test_an_update_between_steps_is_named(clock):
    optimizer = torch.optim.SGD((model := Tower(clock.sleep, **HEALTHY)).parameters(), lr=0)
    with Meter(model, peak_flops=2 * STEP) as meter:
        for _ in range(10):
            with meter.step(x := batch()):
                model(x).sum().backward()
            clock.sleep(2)
            optimizer.step()
    assert "update runs outside" in only("between_steps", meter._core.details()).action


@pytest.mark.parametrize(("phase", "kind"), [("eval", "evaluation"), ("sampling", "phase")])
def test_evaluation_or_a_phase_of_the_users(clock, phase, kind):
    assert only(kind, run(clock, after=spending(clock, phase, 1))).gain == approx(0.5)


def test_time_outside_the_model(clock):
    finding = only("outside_model", run(clock, outside=3))
    assert finding.gain == approx(0.75 * 20 / 21) and "3.0 s, 75.0% of each step" in finding.evidence


def test_one_slow_module(clock):
    details = run(clock, Tower(clock.sleep, **HEALTHY, norm=(0.1, 0.4)))
    finding = only("slow_module", details)
    assert finding.title == "`blocks.*.norm` is slow" and "backward pass" in finding.action
    assert finding.gain == approx(0.6 * 20 / 21)
    assert (
        verdict(Job([details]))
        == "MFU is 20% of a possible 100%: `blocks.*.norm` takes 60% of the step for none of its FLOPs."
    )


def test_a_slow_module_that_has_most_of_the_flops(clock):
    model = nn.Sequential()
    model.body, model.head = (
        Linear(16, 512, clock.sleep, (0.9, 0.09)),
        Linear(512, 1, clock.sleep, (0.005, 0.005)),
    )
    assert only("slow_module", run(clock, model, peak_flops=1e8)).title == "`body` is slow"
    model.body.seconds = (0.1, 0.1)
    assert found(run(clock, model, peak_flops=1e8)) == {}


def test_a_module_far_above_its_floor_is_slow_only_against_a_peak_that_was_not_given(clock):
    model = nn.Sequential()
    model.body, model.head = (
        Linear(16, 512, clock.sleep, (0.9, 0.05)),
        Linear(512, 1, clock.sleep, (0.03, 0.02)),
    )
    details = run(clock, model, peak_flops=1e8)
    assert found(details) == {} and list(found(replace(details, peak_source="datasheet"))) == ["slow_module"]


def test_a_fetch_after_backward_is_not_blamed_on_the_optimizer(clock):
    meter = train(Tower(clock.sleep, **HEALTHY), before_update=lambda _: clock.sleep(3))
    assert "3.0 s" in only("outside_model", meter._core.details()).evidence


def test_sparse_gradients_are_not_told_to_fuse(clock):
    model = nn.Sequential(nn.Embedding(1000, 16, sparse=True), nn.Linear(16, 1))
    details = run(clock, model, update=1, optimizer=torch.optim.Adagrad, feed=lambda: torch.arange(8))
    assert "fused" not in only("optimizer", details).action


@pytest.mark.parametrize(("seconds", "kinds"), [(0.5, []), (8, ["uneven_steps"])])
def test_work_in_every_seventh_step(clock, seconds, kinds):
    numbers = iter(range(1, 100))
    meter = train(
        Tower(clock.sleep, **HEALTHY),
        steps=70,
        between=lambda _: clock.sleep(seconds * (next(numbers) % 7 == 0)),
    )
    assert list(found(meter._core.details())) == kinds


def test_a_rank_that_is_slow_in_backward_is_named_and_no_module_is_blamed(clock):
    ranks = [run(clock, Tower(clock.sleep, **HEALTHY, norm=(0, seconds))) for seconds in (0, 2)]
    ranks = [replace(each, rank=rank, world_size=2, closed=False) for rank, each in enumerate(ranks)]
    assert "Rank 1" in only("straggler", *ranks).title


def test_a_module_that_hides_its_flops_is_not_called_slow(clock):
    details = run(clock, Tower(clock.sleep, **HEALTHY, norm=(0.1, 0.4)))
    assert list(found(replace(details, uncounted_ops=("mylib::kernel",)))) == ["trust"]


class Gate(nn.Module):
    """Ten products of 8 x 16 floats, each way: 20 x 2 x 512 bytes, and the delay's two."""

    def __init__(self, clock, seconds):
        super().__init__()
        self.delay = lambda x: Delay.apply(x, clock.sleep, (seconds / 2, seconds / 2))

    def forward(self, x):
        for _ in range(10):
            x = x * 1.0
        return self.delay(x)


def test_a_model_that_is_bound_by_memory(clock):
    model = nn.Sequential()
    model.up, model.gate = nn.Linear(16, 16, bias=False), Gate(clock, 0.03)
    flops = 3 * 2 * 8 * 16 * 16
    # The gate moves 22.5 kB, the matmuls 6 kB and the update 3 kB. At 1 MB/s the floor is 32 ms of a step's 40.
    details = run(clock, model, update=0.009, outside=0.001, peak_flops=flops / 0.004, memory_bandwidth=1e6)
    finding = only("memory_bound", details)
    assert "`gate` takes 75% of the step for none" in finding.evidence and "torch.compile" in finding.action
    assert verdict(Job([details])).startswith(
        "MFU is 10% of a possible 13%: this model is bound by memory, and `gate`"
    )
    assert "memory_bound" not in found(run(clock, model, peak_flops=flops / 0.004, memory_bandwidth=1e9))


@pytest.mark.parametrize(("seconds", "kinds"), [(0.003, ["batch_size", "launch_bound"]), (0.3, [])])
def test_many_small_ops(clock, seconds, kinds):
    model = nn.Sequential(*(nn.Linear(16, 16, bias=False) for _ in range(100)))
    model[0].register_forward_pre_hook(lambda *_: clock.sleep(seconds))
    findings = found(run(clock, model, peak_flops=1e11))
    assert list(findings) == kinds
    assert not kinds or "10 us on average" in findings["launch_bound"].evidence


def profile(compute, communication=0.0, copies=0.0):
    """Of two steps, which the profiler has slowed to 3 s each. The arguments are seconds of one."""
    busy = [2 * seconds for seconds in (compute, communication, copies)]
    return Profile(6, *busy, 6 - sum(busy), busy[1], "launch-bound", steps=2)


@pytest.mark.parametrize(
    ("times", "kinds"),
    [
        ((0.9, 0.05, 0.05), []),
        ((0.6, 0.4, 0), ["communication"]),
        ((0.6, 0, 0.4), ["copies"]),
        ((0.6, 0, 0), ["launch_bound"]),
    ],
)
def test_what_a_profile_shows(clock, monkeypatch, times, kinds):
    pretend_card(monkeypatch, "Tesla P100-PCIE-16GB")
    findings = found(replace(run(clock), profile=profile(*times)))
    assert {kind: each.gain for kind, each in findings.items()} == approx(dict.fromkeys(kinds, 0.4 * 20 / 21))


def test_waiting_at_the_end_of_backward_is_communication_only_if_every_rank_waits(clock):
    def rank(number, seconds):
        rows = [row for row in details.modules if row.key != GRADIENT_SYNC]
        waiting = ModuleRow(*GRADIENT_SYNC, forward_seconds=0, backward_seconds=seconds)
        return replace(details, rank=number, world_size=2, modules=(*rows, waiting))

    details = run(clock)
    assert "slower rank" not in only("communication", rank(0, 0.5), rank(1, 0.4)).action
    assert "slower rank" in only("communication", rank(0, 0.5)).action
    assert found(rank(0, 0.5), rank(1, 0.01)) == {}


@pytest.mark.parametrize(("seconds", "kinds"), [(100, []), (400, ["startup"])])
def test_start_up_is_a_fault_only_when_it_is_long(clock, seconds, kinds):
    calls = iter([seconds])
    model = Tower(clock.sleep, **HEALTHY)
    model.register_forward_pre_hook(lambda *_: clock.sleep(next(calls, 0)))
    assert list(found(run(clock, model))) == kinds


def test_start_up_does_not_hide_a_fault_in_a_short_run(clock):
    calls = iter([200])
    model = Tower(clock.sleep, **HEALTHY)
    model.register_forward_pre_hook(lambda *_: clock.sleep(next(calls, 0)))
    assert only("optimizer", run(clock, model, update=1)).gain == approx(20 / 242)


@pytest.mark.parametrize(("downtime", "kinds"), [(10, []), (100, ["downtime"])])
def test_a_long_wait_to_restart(clock, downtime, kinds):
    state = (first := Attempt(clock).steps(50)).save()
    first.crash(downtime)
    assert list(found(Attempt(clock, state).steps(50).meter._core.details())) == kinds
